"""The public `Backend` interface on real TFF."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from refimpl.backend import ClientUpdate, Cohort, Evaluation, Metrics, RoundResult, State
from refimpl.descriptions.aggregators import GaussianDP, initial_estimates, innermost
from refimpl.descriptions.layers import Dropout
from refimpl.descriptions.recipes import MimeLite, Recipe, check_recipe, own_layers
from refimpl.errors import InputError
from refimpl.files.weights import check_weights, copy_start_weights
from refimpl.weight_checks import check_state, check_update
from refimpl.weight_reading.server_state import read_estimates
from refimpl.weights import WeightsLike
from tff_backend import metrics
from tff_backend.aggregators import read_measurements, rule_of, with_estimates
from tff_backend.client_half import run_clients
from tff_backend.feeding import Feed, feeds, in_groups
from tff_backend.forking import check_not_forked
from tff_backend.optimizers import tff_optimizer
from tff_backend.processes import borrows_mime, processes_for
from tff_backend.schedules import round_rates
from tff_backend.server_half import run_server
from tff_backend.states import Translator
from tff_backend.to_keras import initial_weights


class TffBackend:
    """Runs a recipe on TensorFlow Federated's stock builders, in a private worker process."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = check_recipe(recipe)
        self._model = own_layers("TffBackend", recipe)
        if departures := recipe.conventions.departures:
            hint = "NumpyBackend and check follow other frameworks' conventions."
            raise InputError("TffBackend", "TFF's conventions", str(departures), hint)
        if isinstance(last := innermost(recipe.aggregator), GaussianDP) and last.seed is not None:
            hint = "TFF's noise cannot be seeded. Leave the seed out, or use NumpyBackend."
            raise InputError("TffBackend", "GaussianDP without a seed", "one with a seed", hint)
        for node in self._model.nodes:
            if (
                isinstance(node.layer, Dropout)
                and node.layer.seed is not None
                and None in node.inputs
            ):
                hint = "The engine cannot repeat TFF's masks there. Leave the seed out."
                expected = "no seeded Dropout on sequences of open length"
                raise InputError("TffBackend", expected, node.name, hint)
        self._names = Translator(recipe)

    def initialize(self, weights: WeightsLike | None = None) -> State:
        check_not_forked()
        recipe = self.recipe
        names = self._names
        if weights is None:
            weights = initial_weights(self._model, recipe.seed)
        weights = copy_start_weights(recipe.model, weights)
        specs = [tf.TensorSpec(array.shape, array.dtype) for array in names.to_delta(weights)]
        fresh: dict[str, Any] = {
            name: names.read_optimizer(each, tff_optimizer(recipe, each).initialize(specs), 0)
            for name, each in recipe.kept_optimizers.items()
        }
        return State(weights, estimates=initial_estimates(recipe.aggregator), **fresh)

    def next(self, state: State, cohort: Cohort) -> RoundResult:
        check_not_forked()
        recipe = self.recipe
        state = check_state(self.recipe, state)
        clients = list(feeds(recipe, state.round, cohort))
        whole = clients and not rule_of(recipe.aggregator) and not borrows_mime(recipe)
        if whole and (result := self._stock_round(state, clients)):
            return result
        return run_server(recipe, state, list(run_clients(recipe, state, clients)))

    def client_updates(self, state: State, cohort: Cohort) -> Iterator[ClientUpdate]:
        check_not_forked()
        recipe = self.recipe
        state = check_state(self.recipe, state)
        return run_clients(recipe, state, feeds(recipe, state.round, cohort))

    def server_update(self, state: State, updates: Iterable[ClientUpdate]) -> RoundResult:
        check_not_forked()
        recipe = self.recipe
        state = check_state(self.recipe, state)
        return run_server(recipe, state, [check_update(recipe, update) for update in updates])

    def evaluate(self, weights: WeightsLike, cohort: Cohort) -> Evaluation:
        check_not_forked()
        tff_weights = self._names.to_tff(check_weights(self.recipe.model, weights))
        clients: dict[Hashable, Metrics] = {}
        for group in in_groups(feeds(self.recipe, 0, cohort)):
            processes = processes_for(self.recipe, group)
            process = processes.evaluation
            start = process.blank_state()._replace(global_model_weights=tff_weights)
            measured = process.next(start, processes.datasets(group)).metrics["client_work"]
            scores = metrics.finalize_each(self.recipe, measured["eval"]["current_round_metrics"])
            clients.update(zip((feed.client for feed in group), scores, strict=True))
        return Evaluation(metrics.pool(self.recipe, list(clients.values())), clients)

    def _stock_round(self, state: State, clients: list[Feed]) -> RoundResult | None:
        """None if TFF dropped a client. It does not say which, but the halves do."""
        recipe = self.recipe
        processes = processes_for(self.recipe, clients)
        process = processes.whole_round
        start = self._names.write_state(process.blank_state(), state)
        start = start._replace(
            aggregator=with_estimates(start.aggregator, state.estimates, recipe.aggregator)
        )
        after, measured = process.next(start, processes.datasets(clients))
        expected_weight = sum(feed.weight(recipe.weighting) for feed in clients)
        if measured["aggregator"]["total_weight"] != expected_weight:
            return None

        estimates = read_estimates(after.aggregator)
        stepped = None
        if not measured["finalizer"]["update_non_finite"]:
            base = after.client_work[0] if isinstance(recipe, MimeLite) else None
            stepped = self._names.read_step(
                state, after.global_model_weights, after.finalizer, base
            )
        return RoundResult(
            replace(stepped or state, round=state.round + 1, estimates=estimates),
            metrics.read_finalized(recipe, measured["client_work"]["train"]),
            *round_rates(recipe, state),
            read_measurements(recipe, measured["aggregator"]),
            dropped=(),
            empty=tuple(feed.client for feed in clients if not feed.examples),
            rejected=stepped is None,
        )
