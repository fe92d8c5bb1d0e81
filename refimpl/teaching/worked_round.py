"""A problem small enough to do on paper, and every number that the engine makes of it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refimpl.backend import Batch
from refimpl.data.examples import Examples
from refimpl.descriptions.layers import Dense
from refimpl.descriptions.losses import MeanSquaredError
from refimpl.descriptions.model import Model
from refimpl.descriptions.optimizers import SGD
from refimpl.descriptions.recipes import FedAvg
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.client import Upload
from refimpl.engine.fedavg import WeightedMean
from refimpl.engine.inference import predict
from refimpl.engine.network import Network
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.engine.server import run_server
from refimpl.teaching.watching import watch_client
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


@np.errstate(all="ignore")  # a bad client is meant to overflow
def work_round(problem: Problem) -> WorkedRound:
    backend = NumpyBackend(problem.recipe)
    state = backend.initialize(START)
    broadcast = backend.broadcast(state)
    clients, uploads = [], []
    deltas, ends = WeightedMean(broadcast.weights), WeightedMean(broadcast.weights)
    for name, batches in problem.cohort.items():
        steps, upload = _work_client(broadcast, name, batches)
        uploads.append(upload)
        clients.append(WorkedClient(name, steps, flat(upload.delta), upload.weight, upload.dropped))
        deltas.add(upload.delta, upload.weight)
        if not upload.dropped:
            ends.add(np.array(clients[-1].end), upload.weight)
    result = run_server(broadcast, state, uploads)
    start, new = flat(broadcast.weights), flat(*result.state.weights)
    mean, averaged = flat(deltas.result()), flat(ends.result())
    return WorkedRound(problem, start, clients, deltas.weight, mean, new, averaged, result.rejected)


def _work_client(
    broadcast: Broadcast, client: str, batches: Sequence[Batch]
) -> tuple[list[WorkedStep], Upload]:
    networks: list[Network] = []
    steps: list[WorkedStep] = []

    def noted() -> Iterator[Batch]:
        """The engine asks for the next batch only when it has stepped on the one before."""
        before, loss_so_far = broadcast.weights, 0.0
        for x, y in batches:
            prediction = flat(predict(LINE, broadcast.layout.unpack(before), x))
            yield x, y
            network = networks[-1]
            loss = (network.tally.loss - loss_so_far) / len(x)
            given = flat(x), flat(y), flat(before)
            steps.append(WorkedStep(*given, prediction, loss, flat(network.g), flat(network.w)))
            before, loss_so_far = network.w.copy(), network.tally.loss

    upload = watch_client(broadcast, client, noted(), lambda net, x, y: networks.append(net))
    return steps, upload


def flat(*arrays: Array) -> Numbers:
    return [float(number) for array in arrays for number in array.flat]
