"""A problem small enough to do on paper, and every number that the engine makes of it."""

import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refimpl.backend import Backend, Batch, State
from refimpl.data.examples import Examples
from refimpl.descriptions.layers import Dense
from refimpl.descriptions.losses import MeanSquaredError
from refimpl.descriptions.model import Model
from refimpl.descriptions.optimizers import SGD
from refimpl.descriptions.recipes import FedAvg
from refimpl.engine.backend import NumpyBackend
from refimpl.engine.fedavg import LocalStep, Round, Upload, WeightedMean, run_server, train_client
from refimpl.engine.inference import predict
from refimpl.engine.threads import engine_settings
from refimpl.weights import Array

LINE = Model([Dense(1)], input_shape=(1,), dtype="float64")  # ŷ = w·x + b
NAMES = string.ascii_uppercase  # of the clients
BAD_LABELS = {"missing": np.nan, "wild": -1000.0}  # for the last client's first point

Numbers = list[float]
Pair = tuple[float, float]


@dataclass(frozen=True)
class Problem:
    weighting: str = "examples"
    epochs: int = 1
    rate: float = 0.1
    server_rate: float = 1.0
    bad_client: str | None = None
    rounds: int = 1
    batch_size: int = 2
    start: Pair = (1, 0)  # (w, b)
    points: tuple[tuple[Pair, ...], ...] = (  # each client's (x, y)
        ((1, 3), (2, 5), (0, 1), (-1, -1)),
        ((1, 2), (-1, 0), (2, 4)),
        ((1, -1),),
    )

    @property
    def recipe(self) -> FedAvg:
        optimizers = SGD(self.rate), SGD(self.server_rate)
        return FedAvg(LINE, *optimizers, loss=MeanSquaredError(), weighting=self.weighting)

    @property
    def clients(self) -> dict[str, Examples]:
        rows = [np.array(own, float) for own in self.points]
        if self.bad_client:
            rows[-1][0, 1] = BAD_LABELS[self.bad_client]
        return dict(zip(NAMES, map(_examples, rows), strict=False))

    @property
    def cohort(self) -> Mapping[str, Sequence[Batch]]:
        clients = self.clients.items()
        return {name: own.batches(self.batch_size, epochs=self.epochs) for name, own in clients}

    @property
    def pooled(self) -> Examples:
        """All points, with their true labels."""
        return _examples(np.concatenate(self.points, dtype=float))

    @property
    def best_line(self) -> Numbers:
        """By least squares, as one machine with all the points would find it."""
        x, y = self.pooled.x, self.pooled.y
        w = np.mean((x - x.mean()) * (y - y.mean())) / x.var() if np.ptp(x) else 0.0
        return [float(w), float(y.mean() - w * x.mean())]

    def loss(self, line: Sequence[float]) -> float:
        """The global loss: the mean over all points."""
        backend = NumpyBackend(self.recipe)
        return backend.evaluate(state_at(backend, line), [self.pooled.batches(None)]).pooled["loss"]


@dataclass(frozen=True)
class WorkedStep:
    """Weights and gradients are [w, b]."""

    x: Numbers
    y: Numbers
    before: Numbers
    prediction: Numbers
    loss: float
    gradient: Numbers
    after: Numbers


@dataclass(frozen=True)
class WorkedClient:
    client: str
    steps: list[WorkedStep]
    delta: Numbers
    weight: float
    dropped: bool

    @property
    def end(self) -> Numbers:
        return self.steps[-1].after


@dataclass(frozen=True)
class WorkedRound:
    problem: Problem
    start: Numbers
    clients: list[WorkedClient]
    total_weight: float
    mean_delta: Numbers
    new_weights: Numbers
    averaged_weights: Numbers  # the paper's way, from the weights that the clients ended on
    rejected: bool
    loss_before: float
    loss_after: float


def work_rounds(problem: Problem) -> list[WorkedRound]:
    """Each starts where the one before ended. Plain SGD carries nothing else over."""
    rounds = [work_round(problem)]
    while len(rounds) < problem.rounds:
        rounds.append(work_round(problem, rounds[-1].new_weights))
    return rounds


@engine_settings()
def work_round(problem: Problem, start: Numbers | None = None) -> WorkedRound:
    backend = NumpyBackend(problem.recipe)
    round = backend.plan(state_at(backend, start or problem.start))
    worked = [_work_client(round, name, batches) for name, batches in problem.cohort.items()]
    result = run_server(round, [upload for _, upload in worked])

    deltas, ends = WeightedMean(), WeightedMean()
    for client, upload in worked:
        deltas.add(upload.delta, upload.weight)
        if not upload.dropped:
            ends.add(np.array(client.end), upload.weight)
    before, after = flat(round.broadcast.weights), flat(*result.state.weights)
    return WorkedRound(
        problem,
        before,
        [client for client, _ in worked],
        deltas.weight,
        _mean_or_nan(deltas),
        after,
        _mean_or_nan(ends),
        result.rejected,
        problem.loss(before),
        problem.loss(after),
    )


def _work_client(round: Round, name: str, batches: Sequence[Batch]) -> tuple[WorkedClient, Upload]:
    """Watches the engine train, through its hook."""
    layout = round.broadcast.objective.layout
    steps: list[WorkedStep] = []

    def note(step: LocalStep) -> None:
        x, y = step.batch
        after = step.weights.copy()
        optimizer_state = step.optimizer_state.copy()
        round.broadcast.optimizer.step(optimizer_state, after, step.gradient, step.learning_rate)
        steps.append(
            WorkedStep(
                flat(x),
                flat(y),
                flat(step.weights),
                flat(predict(LINE, layout.unpack(step.weights), x)),
                step.score.loss / len(x),
                flat(step.gradient),
                flat(after),
            )
        )

    upload = train_client(round.with_hook(note).broadcast, name, batches)
    return WorkedClient(name, steps, flat(upload.delta), upload.weight, upload.dropped), upload


def _mean_or_nan(mean: WeightedMean) -> Numbers:
    result = mean.result()
    return [np.nan, np.nan] if result is None else flat(result)


def _examples(points: Array) -> Examples:
    return Examples(points[:, :1], points[:, 1:])


def state_at(backend: Backend, line: Sequence[float]) -> State:
    w, b = line
    return backend.initialize([np.array([[w]], float), np.array([b], float)])


def flat(*arrays: Array) -> Numbers:
    return [float(number) for array in arrays for number in array.flat]
