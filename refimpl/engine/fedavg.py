"""One round of federated averaging (McMahan et al. 2017, algorithm 1), in TFF's form.

    each client k:   w = W;  for each batch:  w ← w − η·∇loss(w);  Δₖ = W − w
    the server:      Δ = Σ nₖ·Δₖ / Σ nₖ;  W ← W − ηₛ·Δ

At a server learning rate ηₛ of 1, W − Δ is the paper's weighted average of the clients' weights.
Treating Δ as a gradient lets the server use any optimizer (Reddi et al. 2021).

All the weights are one vector. The records that the functions pass around follow them.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from refimpl.backend import Batch, Metrics, RoundResult, State
from refimpl.engine.objective import BatchKey, MetricSums, Objective
from refimpl.engine.optimizers import Optimizer, VectorState
from refimpl.engine.runners import Clients, Runner, serially
from refimpl.weights import Array


def run_round(round: Round, cohort: Clients, for_each_client: Runner = serially) -> RoundResult:
    """Every client trains from the server's weights, and the server combines what they send."""
    uploads = for_each_client(round.client_half, round.broadcast, cohort)
    return round.server_half(round, uploads)


def train_client(broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
    """Takes one optimizer step for each batch, and sends Δₖ = W − w."""
    w = broadcast.weights.copy()
    learning_rate = broadcast.learning_rate
    optimizer_state = broadcast.optimizer.initialize()
    scores = MetricSums()

    for batch in batches:
        g, score = broadcast.objective.gradient(w, batch, broadcast.key(client, scores))
        step = LocalStep(
            broadcast, client, scores.batches, batch, score, w, g, learning_rate, optimizer_state
        )
        for hook in broadcast.hooks:  # plain FedAvg has none
            hook(step)
        optimizer_state = broadcast.optimizer.step(
            step.optimizer_state, w, step.gradient, step.learning_rate
        )
        scores.add(score)

    delta = np.subtract(broadcast.weights, w, out=w)
    return make_upload(broadcast, client, delta[: broadcast.objective.layout.moving], scores)


def make_upload(broadcast: Broadcast, client: Hashable, delta: Array, scores: MetricSums) -> Upload:
    """Gives the delta its weight nₖ. One that is not finite is dropped to save the mean."""
    weight = float(scores.examples) if broadcast.weighting == "examples" else 1.0
    if dropped := not is_finite(delta):
        delta = np.zeros_like(delta)
        weight = 0.0
        scores = MetricSums()
    return Upload(client, delta, weight, scores.metrics(broadcast.objective), dropped)


def mean(estimates: Estimates, deltas: WeightedDeltas) -> Aggregate:
    """The plainest aggregator: Δ = Σ nₖ·Δₖ / Σ nₖ."""
    average = WeightedMean()
    for delta, weight in deltas:
        average.add(delta, weight)
    return Aggregate(average.result(), estimates, {})


class WeightedMean:
    """Vectors are added as they arrive, so memory does not grow with their number."""

    def __init__(self) -> None:
        self.total: Array | None = None
        self.weight = 0.0

    def add(self, vector: Array, weight: float) -> None:
        if self.total is None:
            self.total = np.zeros_like(vector)
        self.total += weight * vector
        self.weight += weight

    def result(self) -> Array | None:
        """None if nothing had any weight."""
        return self.total / self.weight if self.total is not None and self.weight else None


def run_server(round: Round, uploads: Iterable[Upload]) -> RoundResult:
    """Aggregates the clients' deltas into one, and steps on it."""
    scores = MetricSums()
    dropped: list[Hashable] = []
    empty: list[Hashable] = []

    def deltas() -> Iterator[tuple[Array, float]]:
        for upload in uploads:
            scores.add(MetricSums.of(upload.metrics))
            if upload.dropped:
                dropped.append(upload.client)
            elif not upload.metrics["num_examples"]:
                empty.append(upload.client)
            yield upload.delta, round.weight_of(upload)

    delta, estimates, measurements = round.aggregator(round.state.estimates, deltas())
    stepped = server_step(round, delta)
    return RoundResult(
        replace(stepped or round.state, round=round.state.round + 1, estimates=estimates),
        scores.metrics(round.broadcast.objective),
        round.client_learning_rate,
        round.server_learning_rate,
        measurements,
        tuple(dropped),
        tuple(empty),
        rejected=stepped is None,
    )


def server_step(round: Round, delta: Array | None) -> State | None:
    """W ← W − ηₛ·Δ. None rejects a round that has no Δ, or would leave a NaN or Inf behind."""
    if delta is None:
        return None
    optimizer = round.server_optimizer
    w = round.broadcast.weights.copy()
    optimizer_state = optimizer.pack(round.state.server_optimizer)
    optimizer_state = optimizer.step(optimizer_state, w, delta, round.server_learning_rate)
    if not is_finite(delta, w, *optimizer_state.slots):
        return None
    weights = optimizer.layout.unpack(w)
    return replace(round.state, weights=weights, server_optimizer=optimizer.unpack(optimizer_state))


def is_finite(*vectors: Array) -> bool:
    return all(np.isfinite(vector).all() for vector in vectors)


@dataclass(frozen=True)
class Broadcast:
    """What the server sends to every client. It is plain data, so it can go to another process."""

    weights: Array  # W
    objective: Objective
    optimizer: Optimizer
    learning_rate: float
    weighting: str
    seed: int
    round: int
    hooks: tuple[Hook, ...] = ()

    def key(self, client: Hashable, so_far: MetricSums) -> BatchKey:
        """Where the client's next batch stands in the run."""
        return BatchKey(self.seed, self.round, client, so_far.batches, so_far.examples)


@dataclass(slots=True)
class LocalStep:
    """A client between a gradient and its step. A hook may change the last three fields."""

    broadcast: Broadcast
    client: Hashable
    index: int  # of the batch
    batch: Batch
    score: MetricSums  # of this batch
    weights: Array  # w, which the step then moves in place
    gradient: Array
    learning_rate: float
    optimizer_state: VectorState


# The one way to watch or alter training. FedProx is a hook, and so is `refimpl explain`.
Hook = Callable[[LocalStep], None]


@dataclass(frozen=True)
class Upload:
    """What a client sends back: a `ClientUpdate` whose arrays are still single vectors."""

    client: Hashable
    delta: Array
    weight: float
    metrics: Metrics
    dropped: bool
    gradient: Array | None = None


Estimates = Mapping[str, float]  # an aggregator's state
WeightedDeltas = Iterable[tuple[Array, float]]


class Aggregate(NamedTuple):
    delta: Array | None  # None if no client had any weight
    estimates: Estimates
    measurements: Mapping[str, float]


# The aggregator contract. It reads all the deltas, once and in order, and changes none of them.
Aggregator = Callable[[Estimates, WeightedDeltas], Aggregate]


@dataclass(frozen=True)
class Round:
    """All that one round needs but its clients. algorithms.py makes it from a recipe."""

    state: State
    broadcast: Broadcast
    aggregator: Aggregator
    server_optimizer: Optimizer
    client_learning_rate: float | None  # as reported; None where clients take no steps
    server_learning_rate: float
    client_half: Callable[[Broadcast, Hashable, Iterable[Batch]], Upload] = train_client
    server_half: Callable[[Round, Iterable[Upload]], RoundResult] = run_server

    def weight_of(self, upload: Upload) -> float:
        """TFF's unweighted mean counts every client, even a dropped one."""
        return 1.0 if self.broadcast.weighting == "unweighted" else upload.weight

    def with_broadcast(self, **changes: object) -> Round:
        return replace(self, broadcast=replace(self.broadcast, **changes))  # type: ignore[arg-type]

    def with_hook(self, hook: Hook) -> Round:
        """`hook` runs after the algorithm's own, just before each step."""
        return self.with_broadcast(hooks=(*self.broadcast.hooks, hook))
