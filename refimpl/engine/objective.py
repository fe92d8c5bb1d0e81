"""What clients minimize, as FedAvg sees it: a vector of weights, a gradient and a score."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from refimpl.backend import Batch, Metrics
from refimpl.descriptions.model import Parameter
from refimpl.weights import Array, Weights


class Layout:
    """Where each array lies in the one vector, so that the code can say `w -= rate * g`.

    The vector is [trainable | statistics | frozen]. Optimizers step the first `trainable` numbers,
    and a round changes the first `moving`, which include the statistics if they are averaged.
    """

    def __init__(
        self, parameters: Sequence[Parameter], moving: Sequence[Parameter], dtype: str
    ) -> None:
        roles = ("trainable", "statistic", "frozen")
        ordered = sorted(parameters, key=lambda parameter: roles.index(parameter.role))
        ends = itertools.accumulate(parameter.size for parameter in ordered)
        self.parameters = parameters
        self.dtype = dtype
        self.slices = {
            p.name: slice(end - p.size, end) for p, end in zip(ordered, ends, strict=True)
        }
        self._places = [(p.name, self.slices[p.name], p.shape) for p in parameters]
        self.trainable = sum(p.size for p in parameters if p.role == "trainable")
        self.moving = sum(p.size for p in moving)

    def pack(self, weights: Weights) -> Array:
        """A new vector from all the arrays, or from those at its start."""
        return np.concatenate([weights[name].ravel() for name in self.slices if name in weights])

    def unpack(self, vector: Array) -> Weights:
        """Views of the arrays that `vector` reaches, in Keras's order."""
        return Weights(self.views(vector))

    def views(self, vector: Array) -> dict[str, Array]:
        size = len(vector)
        return {
            name: vector[at].reshape(shape) for name, at, shape in self._places if at.stop <= size
        }


class BatchKey(NamedTuple):
    """Where a batch stands in the run: all that its random numbers depend on."""

    seed: int = 0
    round: int = 0
    client: Hashable = None
    batches_before: int = 0
    rows_before: int = 0


@dataclass(slots=True)
class MetricSums:
    """TFF's metrics are sums over all examples, divided once at the end."""

    loss: float = 0.0
    correct: float = 0.0
    examples: int = 0
    batches: int = 0
    labels: int = 0  # those that the accuracy counts: one for each example, unless they are tokens

    @classmethod
    def of(cls, metrics: Metrics) -> "MetricSums":
        """The sums behind finished metrics."""
        examples = int(metrics["num_examples"])
        labels = int(metrics.get("num_tokens", examples))
        correct = metrics.get("accuracy", 0.0) * labels
        return cls(
            metrics["loss"] * examples, correct, examples, int(metrics["num_batches"]), labels
        )

    def add(self, other: "MetricSums") -> None:
        self.loss += other.loss
        self.correct += other.correct
        self.examples += other.examples
        self.batches += other.batches
        self.labels += other.labels

    def metrics(self, objective: "Objective") -> Metrics:
        """Without examples, loss and accuracy are 0, as in TFF."""
        metrics = {
            "loss": self.loss / (self.examples or 1),
            "accuracy": self.correct / (self.labels or 1),
            "num_examples": self.examples,
            "num_batches": self.batches,
            "num_tokens": self.labels,
        }
        return {name: metrics[name] for name in objective.metric_names}


class Objective(Protocol):
    """The objective contract. It keeps no state, so all clients can share one."""

    @property
    def layout(self) -> Layout: ...

    @property
    def metric_names(self) -> Sequence[str]: ...

    def gradient(self, w: Array, batch: Batch, key: BatchKey) -> tuple[Array, MetricSums]:
        """∂(the batch's mean loss)/∂w as a new vector of `layout.moving` numbers, and the score.

        A statistic is measured and not learned, so its entry is the amount to subtract from it.
        """
