"""The public `Backend` interface on real TFF."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from refimpl.aggregators import Mean, initial_estimates, unwrap
from refimpl.backend import ClientUpdate, Cohort, Evaluation, Metrics, RoundResult, State
from refimpl.recipes import MimeLite, Recipe, check_recipe
from refimpl.weight_checks import (
    check_delta,
    check_state,
    check_update,
    check_weights,
    copy_start_weights,
)
from tff_backend import metrics
from tff_backend.aggregators import read_estimates, read_measurements, write_estimates
from tff_backend.feeding import Feed, feeds
from tff_backend.gathering import unstack
from tff_backend.optimizers import tff_optimizer
from tff_backend.processes import Process, borrows_mime, processes_for
from tff_backend.schedules import rate_at
from tff_backend.states import Translator, write_optimizer
from tff_backend.to_keras import to_keras

_CLIENTS_AT_ONCE = 16  # gathering copies what it has for each further client


class TffBackend:
    """Runs a recipe on TensorFlow Federated's stock builders, in a private worker process."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = check_recipe(recipe)
        self._processes, self._names = processes_for(recipe), Translator(recipe)

    def initialize(self, weights: Any = None) -> State:
        recipe = self.recipe
        if weights is None:
            weights = to_keras(recipe.model, seed=recipe.seed).get_weights()
        weights = copy_start_weights(recipe.model, weights)
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in self._names.to_delta(weights)]
        fresh: dict[str, Any] = {
            name: self._names.read_optimizer(it, tff_optimizer(recipe, it).initialize(specs), 0)
            for name in ("server_optimizer", "base_optimizer")
            if (it := getattr(recipe, name, None))
        }
        return State(weights, estimates=initial_estimates(recipe.aggregator), **fresh)

    def next(self, state: State, cohort: Cohort) -> RoundResult:
        recipe, state = self.recipe, check_state(self.recipe, state)
        clients = list(feeds(recipe, state.round, cohort))
        if clients and isinstance(unwrap(recipe.aggregator)[1], Mean) and not borrows_mime(recipe):
            process = processes_for(recipe, clients).whole_round
            start = self._start(process, state)
            write_estimates(recipe, start.aggregator, state.estimates)
            after, measured = process.next(start, [feed.dataset for feed in clients])
            # TFF does not say whom it dropped, so such a round is run again in halves.
            expected = sum(feed.weight(recipe.weighting) for feed in clients)
            if measured["aggregator"]["total_weight"] == expected:
                return self._stock_result(state, clients, after, measured)
        return self.server_update(state, self._updates(state, clients))

    def client_updates(self, state: State, cohort: Cohort) -> Iterator[ClientUpdate]:
        state = check_state(self.recipe, state)
        return self._updates(state, feeds(self.recipe, state.round, cohort))

    def server_update(self, state: State, updates: Iterable[ClientUpdate]) -> RoundResult:
        recipe, state = self.recipe, check_state(self.recipe, state)
        updates = [check_update(recipe, update) for update in updates]
        counts = [update.weight for update in updates]
        delta, estimates, measurements = self._aggregate(state, updates)

        weights, finalizer = self._names.to_tff(state.weights), self._processes.finalizer
        start = write_optimizer(
            finalizer.blank_state(), self._rates(state)[1], state.server_optimizer
        )
        outputs = [finalizer.next(start, weights, delta)]
        if isinstance(recipe, MimeLite):
            mean, base = self._processes.gradient_mean, self._processes.base_finalizer
            gradients = [self._names.to_delta(u.gradient) for u in updates if u.gradient]
            gradient = mean.next(mean.blank_state(), gradients, counts).result
            start = write_optimizer(base.blank_state(), 0.0, state.base_optimizer)
            outputs.append(base.next(start, weights, gradient))

        stepped = None
        if not any(output.measurements["update_non_finite"] for output in outputs):
            stepped = self._stepped(state, outputs[0].result, *(out.state for out in outputs))
        return self._result(
            state,
            stepped,
            estimates,
            measurements,
            metrics.pool(recipe, [update.metrics for update in updates]),
            dropped=[u.client for u in updates if u.dropped],
            empty=[u.client for u in updates if not u.dropped and not u.metrics["num_examples"]],
        )

    def evaluate(self, weights: Any, cohort: Cohort) -> Evaluation:
        tff_weights = self._names.to_tff(check_weights(self.recipe.model, weights))
        clients: dict[Hashable, Metrics] = {}
        for group in _groups(feeds(self.recipe, 0, cohort)):
            process = processes_for(self.recipe, group).evaluation
            start = process.blank_state()._replace(global_model_weights=tff_weights)
            measured = process.next(start, [feed.dataset for feed in group]).metrics["client_work"]
            scores = metrics.finalize_each(self.recipe, measured["eval"]["current_round_metrics"])
            clients.update(zip((feed.client for feed in group), scores, strict=True))
        return Evaluation(metrics.pool(self.recipe, list(clients.values())), clients)

    def _rates(self, state: State) -> tuple[float | None, float]:
        client, server = self.recipe.client_optimizer, self.recipe.server_optimizer
        return (
            rate_at(client.learning_rate, state.round) if client else None,
            rate_at(server.learning_rate, state.server_optimizer.steps),
        )

    def _start(self, process: Process, state: State) -> Any:
        """`state` as a stock learning process holds it."""
        start, (client_rate, server_rate) = process.blank_state(), self._rates(state)
        write_optimizer(start.finalizer, server_rate, state.server_optimizer)
        if isinstance(self.recipe, MimeLite):
            write_optimizer(start.client_work[0], client_rate or 0.0, state.base_optimizer)
        elif client_rate is not None:
            write_optimizer(start.client_work, client_rate)
        return start._replace(global_model_weights=self._names.to_tff(state.weights))

    def _updates(self, state: State, clients: Iterable[Feed]) -> Iterator[ClientUpdate]:
        recipe = self.recipe
        for group in _groups(clients):
            process = processes_for(recipe, group).client_half
            after, measured = process.next(self._start(process, state), [f.dataset for f in group])
            sent = unstack(after.client_work[1] if borrows_mime(recipe) else after.aggregator)
            gradients = unstack(after.client_work[1]) if isinstance(recipe, MimeLite) else None
            scores = metrics.finalize_each(recipe, measured["client_work"]["train"])
            for index, (feed, (delta, weight)) in enumerate(zip(group, sent, strict=True)):
                dropped = bool(weight == 0 and feed.weight(recipe.weighting))
                delta = self._names.named(delta)
                gradient = self._names.named(gradients[index][0]) if gradients else None
                if dropped:  # stock Mime Lite and FedSGD would keep its NaN gradient and loss
                    delta = delta.map(lambda array: tf.zeros_like(array).numpy())
                    gradient, scores[index] = gradient and delta, metrics.pool(recipe, [])
                yield ClientUpdate(
                    feed.client, delta, float(weight), scores[index], dropped, gradient
                )

    def _aggregate(self, state: State, updates: list[ClientUpdate]) -> tuple[Any, Any, Any]:
        recipe, process = self.recipe, self._processes.aggregator
        start = process.blank_state()
        write_estimates(recipe, start, state.estimates)
        deltas = [self._names.to_delta(update.delta) for update in updates]
        output = process.next(start, deltas, [update.weight for update in updates])
        estimates, centre_state = read_estimates(recipe, output.state)
        delta, rule = output.result, unwrap(recipe.aggregator)[1]
        if not isinstance(rule, Mean):
            unweighted = recipe.weighting == "unweighted"
            held = [
                (self._names.named(d), 1.0 if unweighted else float(n))
                for d, n in unstack(centre_state)
            ]
            if held := [(each, count) for each, count in held if count]:
                combined = rule([each for each, _ in held], [count for _, count in held])
                delta = self._names.to_delta(
                    check_delta(recipe, "the aggregator's result", combined)
                )
            else:
                delta = [zeros + float("nan") for zeros in delta]  # like a mean of nothing
        # Without clients, TFF's adaptive estimates would turn NaN for good.
        estimates = estimates if updates else dict(state.estimates)
        return delta, estimates, read_measurements(recipe, output.measurements)

    def _stock_result(
        self, state: State, clients: list[Feed], after: Any, measured: Any
    ) -> RoundResult:
        stepped = None
        if not measured["finalizer"]["update_non_finite"]:
            base = after.client_work[0] if isinstance(self.recipe, MimeLite) else None
            stepped = self._stepped(state, after.global_model_weights, after.finalizer, base)
        return self._result(
            state,
            stepped,
            read_estimates(self.recipe, after.aggregator)[0],
            read_measurements(self.recipe, measured["aggregator"]),
            metrics.read_finalized(self.recipe, measured["client_work"]["train"]),
            dropped=[],
            empty=[feed.client for feed in clients if not feed.examples],
        )

    def _stepped(self, state: State, weights: Any, server: Any, base: Any = None) -> State | None:
        """None if the step made a NaN or Inf, which stock TFF would keep for ever."""
        if not all(
            tf.reduce_all(tf.math.is_finite(leaf))
            for leaf in tf.nest.flatten([weights, server, base])
            if getattr(leaf, "ndim", 0)
        ):
            return None
        optimizers: dict[str, Any] = {
            name: self._names.read_optimizer(
                getattr(self.recipe, name), it, getattr(state, name).steps + 1
            )
            for name, it in (("server_optimizer", server), ("base_optimizer", base))
            if it is not None
        }
        return replace(state, weights=self._names.named(*weights), **optimizers)

    def _result(
        self,
        state: State,
        stepped: State | None,
        estimates: dict[str, float],
        measurements: dict[str, float],
        train: Metrics,
        dropped: Sequence[Hashable],
        empty: Sequence[Hashable],
    ) -> RoundResult:
        after = replace(stepped or state, round=state.round + 1, estimates=estimates)
        rates, rejected = self._rates(state), stepped is None
        return RoundResult(after, train, *rates, measurements, (*dropped,), (*empty,), rejected)


def _groups(clients: Iterable[Feed]) -> Iterator[list[Feed]]:
    remaining = iter(clients)
    while group := list(itertools.islice(remaining, _CLIENTS_AT_ONCE)):
        yield group
