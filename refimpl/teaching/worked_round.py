"""A problem small enough to do on paper, and every number that the engine makes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refimpl.backend import Batch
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
START = [np.array([[1.0]]), np.array([0.0])]
BATCH_SIZE = 2
POINTS = {
    "A": [(1, 3), (2, 5), (0, 1), (-1, -1)],
    "B": [(1, 2), (-1, 0), (2, 4)],
    "C": [(1, -1)],
}
BAD_LABELS = {"missing": np.nan, "wild": -1000.0}  # for client C's one point

Numbers = list[float]


@dataclass(frozen=True)
class Problem:
    weighting: str = "examples"
    epochs: int = 1
    rate: float = 0.1
    server_rate: float = 1.0
    bad_client: str | None = None

    @property
    def recipe(self) -> FedAvg:
        optimizers = SGD(self.rate), SGD(self.server_rate)
        return FedAvg(LINE, *optimizers, loss=MeanSquaredError(), weighting=self.weighting)

    @property
    def clients(self) -> dict[str, Examples]:
        rows = {client: np.array(points, float) for client, points in POINTS.items()}
        if self.bad_client:
            rows["C"][0, 1] = BAD_LABELS[self.bad_client]
        return {client: Examples(xy[:, :1], xy[:, 1:]) for client, xy in rows.items()}

    @property
    def cohort(self) -> Mapping[str, Sequence[Batch]]:
        clients = self.clients.items()
        return {client: own.batches(BATCH_SIZE, epochs=self.epochs) for client, own in clients}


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


@engine_settings()
def work_round(problem: Problem) -> WorkedRound:
    backend = NumpyBackend(problem.recipe)
    round = backend.plan(backend.initialize(START))
    worked = [_work_client(round, name, batches) for name, batches in problem.cohort.items()]
    result = run_server(round, [upload for _, upload in worked])

    deltas, ends = WeightedMean(), WeightedMean()
    for client, upload in worked:
        deltas.add(upload.delta, upload.weight)
        if not upload.dropped:
            ends.add(np.array(client.end), upload.weight)
    return WorkedRound(
        problem,
        flat(round.broadcast.weights),
        [client for client, _ in worked],
        deltas.weight,
        _mean_or_nan(deltas),
        flat(*result.state.weights),
        _mean_or_nan(ends),
        result.rejected,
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


def flat(*arrays: Array) -> Numbers:
    return [float(number) for array in arrays for number in array.flat]
