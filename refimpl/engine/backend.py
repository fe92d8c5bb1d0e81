"""The engine behind the public `Backend` interface: it checks input and converts arrays."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

from refimpl.backend import Batch, ClientUpdate, Cohort, Evaluation, RoundResult, State
from refimpl.batch_checks import check_batches, clients_of, read_batches
from refimpl.descriptions.aggregators import initial_estimates
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine import runners
from refimpl.engine.algorithms import make_objective, plan_round
from refimpl.engine.default_runner import default_runner, in_memory
from refimpl.engine.external import first_batch, learn_roles
from refimpl.engine.fedavg import Round, Upload, run_round
from refimpl.engine.inference import Predictor
from refimpl.engine.initial_weights import initial_weights
from refimpl.engine.objective import BatchKey, Layout, MetricSums, Objective
from refimpl.engine.optimizers import Optimizer
from refimpl.engine.threads import engine_settings
from refimpl.errors import InputError, check_count, check_kind
from refimpl.files.weights import check_weights, copy_start_weights
from refimpl.weight_checks import check_state, check_update
from refimpl.weights import Array, WeightsLike

Scorer = Callable[[Iterable[Batch]], MetricSums]


class NumpyBackend:
    """Runs a recipe in NumPy. The bits are the same for any of the options.

    By default, clients share the cores that the process may use, in the way that gains most.
    `threads` or `processes` says on how many they run; either 1 keeps all in the calling thread.
    With an `executor` (a Dask `Client`, or any `concurrent.futures.Executor`) they run there.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        threads: int | None = None,
        processes: int | None = None,
        executor: Executor | runners.DaskClient | None = None,
    ) -> None:
        self._use(check_recipe(recipe))
        self.threads = None if threads is None else check_count("threads", threads)
        self.processes = None if processes is None else check_count("processes", processes)
        self.executor = executor
        if processes and (threads or executor is not None):
            hint = "Give only one of threads, processes and executor."
            raise InputError("NumpyBackend", "one way to run clients", "two", hint)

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
            clients, for_each_client = self._checked(cohort, state)
            return run_round(self.plan(state), clients, for_each_client)

    def client_updates(self, state: State, cohort: Cohort) -> Iterator[ClientUpdate]:
        clients, for_each_client = self._checked(cohort, state)
        round = self.plan(state)
        uploads = for_each_client(round.client_half, round.broadcast, clients)
        return (as_client_update(upload, self.layout) for upload in uploads)

    def server_update(self, state: State, updates: Iterable[ClientUpdate]) -> RoundResult:
        round = self.plan(state)
        with engine_settings():
            return round.server_half(round, map(self._pack, updates))

    def evaluate(self, weights: WeightsLike, cohort: Cohort) -> Evaluation:
        model = self.recipe.model
        weights = check_weights(model, weights)
        clients, for_each_client = self._checked(cohort, State(weights))
        score: Scorer
        if isinstance(model, Model):
            score = partial(Predictor(model, weights).score, self.recipe.loss)
        else:
            w = self.layout.pack(weights)
            score = partial(_score_in_training, self.objective, w)
        pooled = MetricSums()
        each = {}
        for client, scores in for_each_client(_score_client, score, clients):
            each[client] = scores.metrics(self.objective)
            pooled.add(MetricSums.of(each[client]))
        return Evaluation(pooled.metrics(self.objective), each)

    def plan(self, state: State) -> Round:
        """The round that starts from `state`, for tools that watch or alter it."""
        return plan_round(self.recipe, self.objective, check_state(self.recipe, state))

    def _use(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.objective = make_objective(recipe)
        self.layout = self.objective.layout

    def _checked(self, cohort: Cohort, state: State) -> tuple[runners.Clients, runners.Runner]:
        """The clients, and a runner that checks their batches on whichever core they run."""
        model = self.recipe.model
        loss = self.recipe.loss
        if self.executor is not None:
            runner = runners.on_executor(self.executor)
        elif self.threads:
            runner = runners.on_threads(self.threads)
        elif self.processes:
            runner = runners.on_processes(self.processes)
        else:
            runner = default_runner(model)
        clients: runners.Clients = (
            (client, in_memory(batches, read_batches(f"client {client!r}", batches)))
            for client, batches in clients_of(cohort)
        )
        if isinstance(model, ExternalModel) and not model.roles_known:
            check_kind("state", state, (State,), "Pass backend.initialize(), or a result's .state.")
            listed = {it: list(check_batches(model, loss, it, batches)) for it, batches in clients}
            if found := first_batch(state.round, listed):
                self._use(learn_roles(self.recipe, check_weights(model, state.weights), *found))
            return listed.items(), runner
        check = partial(check_batches, model, loss)
        return clients, lambda work, shared, clients: runner(
            partial(_on_checked, check, work), shared, clients
        )

    def _pack(self, update: ClientUpdate) -> Upload:
        update = check_update(self.recipe, update)
        gradient = None if update.gradient is None else self.layout.pack(update.gradient)
        delta = self.layout.pack(update.delta)
        return Upload(**vars(update) | {"delta": delta, "gradient": gradient})


def as_client_update(upload: Upload, layout: Layout) -> ClientUpdate:
    gradient = None if upload.gradient is None else layout.unpack(upload.gradient)
    delta = layout.unpack(upload.delta)
    return ClientUpdate(**vars(upload) | {"delta": delta, "gradient": gradient})


def _on_checked(
    check: Callable[[Hashable, Iterable[Batch]], Iterable[Batch]],
    work: runners.Work[runners.Shared, runners.Result],
    shared: runners.Shared,
    client: Hashable,
    batches: Iterable[Batch],
) -> runners.Result:
    return work(shared, client, check(client, batches))


def _score_client(
    score: Scorer, client: Hashable, batches: Iterable[Batch]
) -> tuple[Hashable, MetricSums]:
    return client, score(batches)


def _score_in_training(objective: Objective, w: Array, batches: Iterable[Batch]) -> MetricSums:
    """An ExternalModel has no inference mode, so its loss is the one that comes with gradients."""
    scores = MetricSums()
    for batch in batches:
        scores.add(objective.gradient(w, batch, BatchKey(batches_before=scores.batches))[1])
    return scores
