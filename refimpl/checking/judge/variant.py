"""One round on the reference: as its recipe says, or with changes put in."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from refimpl.backend import Batch, RoundResult, State
from refimpl.descriptions.recipes import FedSGD, Recipe
from refimpl.engine import runners
from refimpl.engine.algorithms import plan_round
from refimpl.engine.fedavg import LocalStep, Round, Upload
from refimpl.engine.network import Network
from refimpl.engine.objective import Layout
from refimpl.engine.steps import Step
from refimpl.engine.threads import threads_worth_using

Edit = Callable[[Round], Round]


@dataclass(frozen=True)
class Variant:
    """With only the first three fields, it is exactly the recipe's round."""

    recipe: Recipe
    state: State
    cohort: Mapping[Hashable, Sequence[Batch]]  # already checked

    edits: tuple[Edit, ...] = ()
    in_turn: bool = False  # an edit makes each client depend on those before it
    shares: Mapping[Hashable, float] | None = None  # other weights for the clients in the mean
    delta_scale: float = 1.0
    slack: float = 0.0  # relative error of the deltas, where a setting is known only roughly

    @functools.cached_property
    def round(self) -> Round:
        return self._planned()

    @property
    def layout(self) -> Layout:
        return self.round.broadcast.objective.layout

    def uploads(self) -> Iterator[Upload]:
        """The first half of the round."""
        round = self._planned() if self.in_turn else self.round  # such edits keep a state
        clients = list(self.cohort.items())
        threads = 1 if self.in_turn else threads_worth_using(self.recipe.model, clients[:1])
        return runners.on_threads(threads)(round.client_half, round.broadcast, clients)

    def finish(self, uploads: Iterable[Upload]) -> RoundResult:
        """The second half."""
        round = self.round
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

    def with_steps(self, change: Callable[[Step], Step]) -> "Variant":
        """With `change` applied to each step of the network."""
        return self.with_all_steps(lambda steps: [change(step) for step in steps])

    def with_all_steps(self, change: Callable[[Sequence[Step]], Sequence[Step]]) -> "Variant":
        def edit(round: Round) -> Round:
            network = round.broadcast.objective
            assert isinstance(network, Network)
            return round.with_broadcast(objective=replace(network, steps=change(network.steps)))

        return self.edited(edit)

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
        round = plan_round(self.recipe, _network(self.recipe), self.state)
        for edit in self.edits:
            round = edit(round)
        return round


def _network(recipe: Recipe) -> Network:
    return _cached_network(FedSGD(recipe.model, loss=recipe.loss, statistics=recipe.statistics))


# A check makes hundreds of variants of one model, and a recipe itself may be unhashable.
_cached_network = functools.lru_cache(4)(Network.of)
