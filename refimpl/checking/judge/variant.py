"""One round on the reference: as its recipe says, or with changes put in."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refimpl.backend import Batch, RoundResult, State
from refimpl.descriptions.aggregators import Quantized, innermost, is_noisy, without_noise
from refimpl.descriptions.recipes import FedSGD, Recipe
from refimpl.engine import runners
from refimpl.engine.aggregators import Context, make_aggregator
from refimpl.engine.algorithms import make_objective, plan_round
from refimpl.engine.default_runner import default_runner
from refimpl.engine.fedavg import (
    Aggregate,
    Estimates,
    LocalStep,
    Round,
    Upload,
    WeightedDeltas,
)
from refimpl.engine.network import Network
from refimpl.engine.objective import BatchKey, Layout, MetricSums, Objective
from refimpl.engine.steps import Step
from refimpl.weights import Array

Edit = Callable[[Round], Round]
Gradient = Callable[[Array, Batch, BatchKey], tuple[Array, MetricSums]]
GradientWrapper = Callable[[Gradient, Array, Batch, BatchKey], tuple[Array, MetricSums]]


@dataclass(frozen=True)
class Variant:
    """With only the first three fields, it is the recipe's round, less any aggregator's noise."""

    recipe: Recipe
    state: State
    cohort: Mapping[Hashable, Sequence[Batch]]  # already checked

    edits: tuple[Edit, ...] = ()
    in_turn: bool = False  # an edit makes each client depend on those before it
    shares: Mapping[Hashable, float] | None = None  # other weights for the clients in the mean
    delta_scale: float = 1.0
    step_changes: tuple[Callable[[Sequence[Step]], Sequence[Step]], ...] = ()  # of a network
    trains: bool = True  # if not, an edit supplies recorded uploads
    kept: Mapping[Hashable, Upload] = field(default_factory=dict)  # these clients are not trained
    slack: float = 0.0  # relative error of the deltas, where a setting is known only roughly
    rounding_seed: int | None = None  # with one, a quantizing aggregator does draw its noise

    @functools.cached_property
    def round(self) -> Round:
        return self._planned()

    @property
    def layout(self) -> Layout:
        return self.round.broadcast.objective.layout

    def uploads(self) -> Iterator[Upload]:
        """The first half of the round."""
        round = self._planned() if self.in_turn else self.round  # such edits keep a state
        is_serial = self.in_turn or not self.trains
        runner = runners.serially if is_serial else default_runner(self.recipe.model)
        kept = {} if self.in_turn else self.kept
        others = [(id, batches) for id, batches in self.cohort.items() if id not in kept]
        trained = runner(round.client_half, round.broadcast, others)
        for client in self.cohort:
            yield kept.get(client) or next(trained)
        next(trained, None)  # which lets the runner end

    def finish(
        self, uploads: Iterable[Upload], on_aggregate: Callable[[Array | None], None] | None = None
    ) -> RoundResult:
        """The second half."""
        round = self.round
        if on_aggregate:

            def aggregator(estimates: Estimates, deltas: WeightedDeltas) -> Aggregate:
                aggregate = self.round.aggregator(estimates, deltas)
                on_aggregate(aggregate.delta)
                return aggregate

            round = replace(round, aggregator=aggregator)
        if self.shares is not None:
            uploads = (replace(upload, weight=self.weight_of(upload)) for upload in uploads)
            round = round.with_broadcast(weighting="examples")
        if self.delta_scale != 1:
            uploads = (replace(u, delta=self.delta_scale * u.delta) for u in uploads)
        return round.server_half(round, uploads)

    def weight_of(self, upload: Upload) -> float:
        """The client's weight in the mean."""
        if self.shares is None:
            return self.round.weight_of(upload)
        return 0.0 if upload.dropped else self.shares[upload.client]

    def edited(self, edit: Edit, *, in_turn: bool = False) -> "Variant":
        return replace(self, edits=(*self.edits, edit), in_turn=self.in_turn or in_turn)

    def with_recipe(self, **changes: Any) -> "Variant":
        return replace(self, recipe=replace(self.recipe, **changes))

    def with_server_state(self, other: State) -> "Variant":
        """From the same weights, but with the optimizers and estimates of `other`."""
        return replace(
            self, state=replace(other, weights=self.state.weights, round=self.state.round)
        )

    def in_round(self, other: "Variant") -> "Variant":
        """The same changes, in the round of `other`."""
        # A round's first edit supplies its recorded uploads, if it has any.
        edits = self.edits if self.trains else (*other.edits, *self.edits[1:])
        return replace(self, state=other.state, cohort=other.cohort, edits=edits, kept={})

    def with_steps(self, change: Callable[[Step], Step]) -> "Variant":
        """With `change` applied to each step of the network."""
        return self.with_all_steps(lambda steps: [change(step) for step in steps])

    def with_all_steps(self, change: Callable[[Sequence[Step]], Sequence[Step]]) -> "Variant":
        return replace(self, step_changes=(*self.step_changes, change))

    def with_gradient(self, wrapper: GradientWrapper) -> "Variant":
        """`wrapper(gradient, w, batch, key)` takes the place of the objective's `gradient`."""
        return self.edited(
            lambda round: round.with_broadcast(
                objective=_Wrapped(round.broadcast.objective, wrapper)
            )
        )

    def with_client_rates(self, rate: Callable[[Hashable, int], float]) -> "Variant":
        """`rate(client, batch)` takes the place of the recipe's."""

        def set_rate(step: LocalStep) -> None:
            step.learning_rate = rate(step.client, step.index)

        first = rate(next(iter(self.cohort), None), 0)
        return self.edited(lambda r: replace(r.with_hook(set_rate), client_learning_rate=first))

    def with_client_rate(self, rate: float) -> "Variant":
        return self.with_client_rates(lambda client, batch: rate)

    def with_server_rate(self, rate: float) -> "Variant":
        return self.edited(lambda round: replace(round, server_learning_rate=rate))

    def _planned(self) -> Round:
        objective = _objective(self.recipe)
        for change in self.step_changes:
            if isinstance(objective, Network):
                objective = replace(objective, steps=change(objective.steps), rows_at_once=None)
        round = plan_round(self.recipe, objective, self.state)
        if is_noisy(aggregator := self.recipe.aggregator):
            if self.rounding_seed is None or not isinstance(innermost(aggregator), Quantized):
                aggregator = without_noise(aggregator)
            context = Context(objective.layout, self.rounding_seed or 0, self.state.round)
            round = replace(round, aggregator=make_aggregator(aggregator, context))
        for edit in self.edits:
            round = edit(round)
        return round


@dataclass(frozen=True)
class _Wrapped:
    objective: Objective
    wrapper: GradientWrapper

    @property
    def layout(self) -> Layout:
        return self.objective.layout

    @property
    def metric_names(self) -> Sequence[str]:
        return self.objective.metric_names

    def gradient(self, w: Array, batch: Batch, key: BatchKey) -> tuple[Array, MetricSums]:
        return self.wrapper(self.objective.gradient, w, batch, key)


def _objective(recipe: Recipe) -> Objective:
    shared = {name: getattr(recipe, name) for name in ("loss", "statistics", "conventions")}
    return _cached_objective(FedSGD(recipe.model, **shared))


# A check makes hundreds of variants of one model, and a recipe itself may be unhashable.
_cached_objective = functools.lru_cache(4)(make_objective)
