"""TFF's metrics: sums over all examples, divided once at the end."""

from dataclasses import dataclass

import numpy as np

from refimpl.backend import Metrics
from refimpl.descriptions import losses
from refimpl.weights import Array


@dataclass
class Tally:
    kind: losses.Loss
    loss: float = 0.0
    correct: float = 0.0
    examples: int = 0
    batches: int = 0

    def add(self, loss: float, output: Array, y: Array) -> None:
        self.loss += loss
        self.examples += len(y)
        match self.kind:
            case losses.SparseCategoricalCrossentropy():
                self.correct += int(np.count_nonzero(output.argmax(axis=1) == y))
            case losses.CategoricalCrossentropy():
                self.correct += int(np.count_nonzero(output.argmax(axis=1) == y.argmax(axis=1)))
            case losses.BinaryCrossentropy(from_logits=from_logits):
                predicted = output > (0.0 if from_logits else 0.5)
                self.correct += int(np.count_nonzero(predicted == y)) / y.shape[1]

    def pool(self, metrics: Metrics) -> None:
        """Adds one client's finished metrics."""
        examples = int(metrics["num_examples"])
        self.loss += metrics["loss"] * examples
        self.correct += metrics.get("accuracy", 0.0) * examples
        self.examples += examples
        self.batches += int(metrics["num_batches"])

    def metrics(self) -> Metrics:
        """Without examples, loss and accuracy are 0, as in TFF."""
        divisor = self.examples or 1
        metrics = {"loss": self.loss / divisor}
        if not isinstance(self.kind, losses.MeanSquaredError):
            metrics["accuracy"] = self.correct / divisor
        return metrics | {"num_examples": self.examples, "num_batches": self.batches}
