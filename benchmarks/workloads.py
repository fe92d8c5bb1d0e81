"""The models and cohorts that the benchmarks time."""

from dataclasses import dataclass

import numpy as np

import refimpl as ri
from refimpl import zoo
from refimpl.descriptions.layers import Layer
from refimpl.weights import Array

RATE = 0.02


@dataclass(frozen=True)
class Workload:
    model: ri.Model
    clients: int = 10
    examples: int = 100
    batch_size: int = 20
    first_has: int | None = None  # examples, if not as many as the other clients

    @property
    def sizes(self) -> list[int]:
        return [self.first_has or self.examples] + [self.examples] * (self.clients - 1)

    @property
    def logits(self) -> bool:
        last = self.model.layers[-1]
        return isinstance(last, ri.Dense) and last.activation is None

    def recipe(self) -> ri.FedAvg:
        loss = ri.SparseCategoricalCrossentropy(self.logits)
        return ri.FedAvg(self.model, ri.SGD(RATE), loss=loss)

    def data(self) -> list[tuple[Array, Array]]:
        """Each client's x and y. They are noise: a round's time does not depend on the values."""
        rng = np.random.default_rng(0)
        rows = sum(self.sizes)
        x = rng.random((rows, *self.model.input_shape), np.float32)
        if isinstance(first := self.model.layers[0], ri.Embedding):
            x = 1 + x * (first.input_dim - 2)  # 0 may be padding
        *steps, classes = self.model.output_shape
        labels = rng.integers(classes, size=(rows, *steps), dtype=np.int32)
        ends = np.cumsum(self.sizes)[:-1]
        inputs = np.split(x.astype(self.model.input_dtype), ends)
        return list(zip(inputs, np.split(labels, ends), strict=True))

    def cohort(self) -> list[list[tuple[Array, Array]]]:
        size = self.batch_size
        return [
            [(x[start : start + size], y[start : start + size]) for start in range(0, len(y), size)]
            for x, y in self.data()
        ]

    def operations(self) -> int:
        """A round's multiplications and additions in matrix products, forward and backward."""
        positions = {node.name: int(np.prod(node.outputs[:-1])) for node in self.model.nodes}
        kernels = [p for p in self.model.parameters if p.name.endswith("kernel")]
        forward = [2 * p.size * positions[p.layer] for p in kernels]
        # The first layer needs no gradient for its input.
        return (3 * sum(forward) - forward[0]) * sum(self.sizes)


def conv(filters: int, strides: int = 1, padding: str = "same") -> ri.Conv2D:
    return ri.Conv2D(filters, 3, strides, padding, activation="relu")


def classifier(*layers: Layer, shape: tuple[int, ...] = (32, 32, 3)) -> ri.Model:
    return ri.Model([*layers, ri.Dense(10, "softmax")], shape)


_POOL, _FLAT = ri.MaxPooling2D(2), ri.Flatten()
_VALID = [conv(32, 1, "valid"), _POOL, conv(64, 1, "valid"), _POOL, conv(64, 1, "valid")]
_DEEP = [conv(32), conv(32), _POOL, conv(64), conv(64), _POOL]

WORKLOADS = {
    "softmax": Workload(zoo.softmax()),
    "mlp": Workload(zoo.mlp()),
    "story000": Workload(zoo.story000()),
    "story003": Workload(zoo.story003()),
    "colour": Workload(classifier(*_VALID, _FLAT, ri.Dense(64, "relu"))),
    "strided": Workload(classifier(conv(32, 2), conv(64, 2), _FLAT)),
    "deep": Workload(classifier(*_DEEP, _FLAT, ri.Dense(128, "relu"))),
    "tiny-clients": Workload(classifier(ri.Dense(32, "relu"), shape=(64,)), 300, 8, 4),
    "resnet18": Workload(zoo.cifar_resnet18(), 4, 40),
    "shakespeare": Workload(zoo.shakespeare_lstm(), 10, 16, 4),
    "huge-client": Workload(zoo.story000(), 1, 1000),
    "unequal": Workload(zoo.story000(), 10, 20, first_has=800),
    "batch512": Workload(zoo.story000(), 2, 512, 512),
}
