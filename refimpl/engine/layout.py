"""All of a model's weights as one vector, so that the code can say `w -= rate * g`."""

import itertools
from collections.abc import Sequence

import numpy as np

from refimpl.descriptions.model import Model, Parameter
from refimpl.weights import Array, Weights


class Layout:
    """The vector is [trainable | statistics | frozen], so each useful part is a prefix of it."""

    def __init__(self, model: Model) -> None:
        self.model = model
        roles = ("trainable", "statistic", "frozen")
        ordered = [parameter for role in roles for parameter in model.with_role(role)]
        ends = itertools.accumulate(parameter.size for parameter in ordered)
        self.slices = {
            p.name: slice(end - p.size, end) for p, end in zip(ordered, ends, strict=True)
        }
        self.trainable = size_of(model.with_role("trainable"))

    def pack(self, weights: Weights) -> Array:
        """A new vector from all the arrays, or from those of a prefix."""
        return np.concatenate([weights[name].ravel() for name in self.slices if name in weights])

    def unpack(self, vector: Array) -> Weights:
        """Views of the arrays that `vector` reaches, in Keras's order."""
        return Weights(
            (parameter.name, vector[place].reshape(parameter.shape))
            for parameter in self.model.parameters
            if (place := self.slices[parameter.name]).stop <= len(vector)
        )


def size_of(parameters: Sequence[Parameter]) -> int:
    return sum(parameter.size for parameter in parameters)
