"""The engine behind the public `Backend` interface: it checks input and converts arrays."""

import itertools
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace

from refimpl.backend import Batch, ClientUpdate, Cohort, Evaluation, RoundResult, State
from refimpl.batch_checks import check_batches, clients_of
from refimpl.descriptions.aggregators import initial_estimates
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine import runners
from refimpl.engine.algorithms import plan_round
from refimpl.engine.fedavg import Round, Upload, run_round
from refimpl.engine.inference import Predictor
from refimpl.engine.initial_weights import initial_weights
from refimpl.engine.network import Network
from refimpl.engine.objective import Layout, MetricSums
from refimpl.engine.optimizers import Optimizer
from refimpl.engine.threads import engine_settings, threads_worth_using
from refimpl.errors import check_count
from refimpl.files.weights import copy_start_weights
from refimpl.weight_checks import check_state, check_update
from refimpl.weights import WeightsLike


class NumpyBackend:
    """Runs a recipe in NumPy. The bits are the same for any `threads` and `executor`.

    By default, clients share the cores that the process may use, unless their steps are tiny.
    With an `executor` (a Dask `Client`, or any `concurrent.futures.Executor`) they run there.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        threads: int | None = None,
        executor: Executor | runners.DaskClient | None = None,
    ) -> None:
        self.recipe = check_recipe(recipe)
        self.threads = None if threads is None else check_count("threads", threads)
        self.executor = executor
        self.network = Network.of(recipe)
        self.layout = self.network.layout

    def initialize(self, weights: WeightsLike | None = None) -> State:
        recipe = self.recipe
        if weights is None:
            weights = initial_weights(recipe.model, recipe.seed)
        state = State(
            copy_start_weights(recipe.model, weights),
            estimates=initial_estimates(recipe.aggregator),
        )
        for name, description in recipe.kept_optimizers.items():
            optimizer = Optimizer.of(description, self.layout)
            state = replace(state, **{name: optimizer.unpack(optimizer.initialize())})  # type: ignore[arg-type]
        return state

    def next(self, state: State, cohort: Cohort) -> RoundResult:
        with engine_settings():
            return run_round(self.plan(state), *self._checked(cohort))

    def client_updates(self, state: State, cohort: Cohort) -> Iterator[ClientUpdate]:
        round = self.plan(state)
        clients, for_each_client = self._checked(cohort)
        uploads = for_each_client(round.client_half, round.broadcast, clients)
        return (as_client_update(upload, self.layout) for upload in uploads)

    def server_update(self, state: State, updates: Iterable[ClientUpdate]) -> RoundResult:
        round = self.plan(state)
        with engine_settings():
            return round.server_half(round, map(self._pack, updates))

    def evaluate(self, weights: WeightsLike, cohort: Cohort) -> Evaluation:
        shared = Predictor(self.recipe.model, weights), self.recipe.loss
        clients, for_each_client = self._checked(cohort)
        pooled = MetricSums()
        each = {}
        for client, scores in for_each_client(_score_client, shared, clients):
            each[client] = scores.metrics(self.network)
            pooled.add(MetricSums.of(each[client]))
        return Evaluation(pooled.metrics(self.network), each)

    def plan(self, state: State) -> Round:
        """The round that starts from `state`, for tools that watch or alter it."""
        return plan_round(self.recipe, self.network, check_state(self.recipe, state))

    def _checked(self, cohort: Cohort) -> tuple[runners.Clients, runners.Runner]:
        """The clients, whose batches are checked as they are read, and a runner to suit them."""
        model = self.recipe.model
        loss = self.recipe.loss
        clients = clients_of(cohort)
        first = list(itertools.islice(clients, 1))
        if self.executor is not None:
            runner = runners.on_executor(self.executor)
        else:
            runner = runners.on_threads(self.threads or threads_worth_using(model, first))
        checked = (
            (client, check_batches(model, loss, client, batches))
            for client, batches in itertools.chain(first, clients)
        )
        return checked, runner

    def _pack(self, update: ClientUpdate) -> Upload:
        update = check_update(self.recipe, update)
        gradient = None if update.gradient is None else self.layout.pack(update.gradient)
        delta = self.layout.pack(update.delta)
        return Upload(**vars(update) | {"delta": delta, "gradient": gradient})


def as_client_update(upload: Upload, layout: Layout) -> ClientUpdate:
    gradient = None if upload.gradient is None else layout.unpack(upload.gradient)
    delta = layout.unpack(upload.delta)
    return ClientUpdate(**vars(upload) | {"delta": delta, "gradient": gradient})


def _score_client(
    shared: tuple[Predictor, Loss], client: Hashable, batches: Iterable[Batch]
) -> tuple[Hashable, MetricSums]:
    predictor, loss = shared
    return client, predictor.score(loss, batches)
