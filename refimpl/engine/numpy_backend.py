"""The engine behind the public `Backend` interface."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from refimpl.backend import Batch, ClientUpdate, Cohort, Evaluation, Metrics, RoundResult, State
from refimpl.batch_checks import check_batches, clients_of
from refimpl.descriptions.aggregators import initial_estimates
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.recipes import MimeLite, Recipe, check_recipe
from refimpl.engine import parallel
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.client import Upload, run_client
from refimpl.engine.descent import Descent
from refimpl.engine.inference import Predictor
from refimpl.engine.initial_weights import initial_weights
from refimpl.engine.layout import Layout
from refimpl.engine.metrics import Tally
from refimpl.engine.schedules import rate_at
from refimpl.engine.server import run_server
from refimpl.engine.steps import layer_steps, pool_early
from refimpl.engine.threads import one_blas_thread, threads_worth_using
from refimpl.errors import check_count
from refimpl.files.weights import copy_start_weights
from refimpl.weight_checks import check_state, check_update

Result = TypeVar("Result")


class NumpyBackend:
    """Runs a recipe in NumPy. The bits are the same for any `threads` and `executor`.

    By default, clients share the cores that the process may use, unless their steps are tiny.
    With an `executor` (a Dask `Client`, or any `concurrent.futures.Executor`) they run there.
    """

    def __init__(self, recipe: Recipe, *, threads: int | None = None, executor: Any = None) -> None:
        self.recipe, self.executor = check_recipe(recipe), executor
        self.layout = Layout(recipe.model)
        self.steps = pool_early(layer_steps(recipe.model, training=True))
        self.threads = None if threads is None else check_count("threads", threads)

    def initialize(self, weights: Any = None) -> State:
        recipe = self.recipe
        if weights is None:
            weights = initial_weights(recipe.model, recipe.seed)
        fresh: dict[str, Any] = {"estimates": initial_estimates(recipe.aggregator)}
        fresh["server_optimizer"] = Descent(recipe.server_optimizer, self.layout).state()
        if isinstance(recipe, MimeLite):
            fresh["base_optimizer"] = Descent(recipe.base_optimizer, self.layout).state()
        return State(copy_start_weights(recipe.model, weights), **fresh)

    def next(self, state: State, cohort: Cohort) -> RoundResult:
        state = check_state(self.recipe, state)
        broadcast = self.broadcast(state)
        return _serve(broadcast, state, self._map(run_client, broadcast, cohort))

    def client_updates(self, state: State, cohort: Cohort) -> Iterator[ClientUpdate]:
        broadcast = self.broadcast(check_state(self.recipe, state))
        return map(self._public, self._map(run_client, broadcast, cohort))

    def server_update(self, state: State, updates: Iterable[ClientUpdate]) -> RoundResult:
        state = check_state(self.recipe, state)
        return _serve(self.broadcast(state), state, map(self._packed, updates))

    def evaluate(self, weights: Any, cohort: Cohort) -> Evaluation:
        shared = Predictor(self.recipe.model, weights), self.recipe.loss
        clients, pooled = dict(self._map(_score_client, shared, cohort)), Tally(self.recipe.loss)
        for metrics in clients.values():
            pooled.pool(metrics)
        return Evaluation(pooled.metrics(), clients)

    def broadcast(self, state: State) -> Broadcast:
        """What the engine's clients receive in the round that starts from `state`."""
        optimizer = self.recipe.client_optimizer
        rate = rate_at(optimizer.learning_rate, state.round) if optimizer else None
        weights = self.layout.pack(state.weights)
        return Broadcast(
            self.recipe, self.steps, self.layout, weights, state.round, rate, state.base_optimizer
        )

    def _map(self, work: Callable[..., Result], shared: Any, cohort: Cohort) -> Iterator[Result]:
        clients = clients_of(cohort)
        if self.executor is not None:
            return parallel.on_executor(work, shared, clients, self.executor)
        first = list(itertools.islice(clients, 1))
        threads = self.threads or threads_worth_using(self.recipe.model, first)
        return parallel.on_threads(work, shared, itertools.chain(first, clients), threads)

    def _public(self, upload: Upload) -> ClientUpdate:
        gradient = None if upload.gradient is None else self.layout.unpack(upload.gradient)
        delta = self.layout.unpack(upload.delta)
        return ClientUpdate(**vars(upload) | {"delta": delta, "gradient": gradient})

    def _packed(self, update: ClientUpdate) -> Upload:
        update = check_update(self.recipe, update)
        gradient = None if update.gradient is None else self.layout.pack(update.gradient)
        delta = self.layout.pack(update.delta)
        return Upload(**vars(update) | {"delta": delta, "gradient": gradient})


def _serve(broadcast: Broadcast, state: State, uploads: Iterable[Upload]) -> RoundResult:
    with one_blas_thread, np.errstate(all="ignore"):  # an overflow shows as a rejected round
        return run_server(broadcast, state, uploads)


def _score_client(
    shared: tuple[Predictor, Loss], client: Hashable, batches: Iterable[Batch]
) -> tuple[Hashable, Metrics]:
    predictor, loss = shared
    checked = check_batches(predictor.model, loss, client, batches)
    return client, predictor.score(loss, checked).metrics()
