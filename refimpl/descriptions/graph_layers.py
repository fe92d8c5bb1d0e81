"""Descriptions of the layers that make a model more than a chain: named inputs, and merges."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from refimpl.descriptions.layers import Activation, Layer, check_input_shape
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError, check_count


@dataclass(frozen=True)
class Input(Layer):
    """An input that layers read by its `name`. With several, x is a mapping by those names."""

    shape: Shape

    checks = {**Layer.checks, "shape": check_input_shape}

    def output_shape(self, shape: Shape) -> Shape:
        return self.shape

    def as_identity(self) -> Layer:
        """What takes its place once other layers come before it."""
        return Activation("linear", name=self.name)


class Merge(Layer):
    """It reads two or more `inputs`."""

    mask = "passes"

    def merged_shape(self, shapes: list[Shape]) -> Shape:
        """As in Keras, a size of 1 stretches, and an example with fewer axes gets them in front."""
        rank = max(map(len, shapes))
        merged: list[Any] = []
        for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            if len(others := set(sizes) - {1}) > 1:
                raise self._misfit("the same size, or 1, along each axis", shapes)
            merged.append(others.pop() if others else 1)
        return tuple(merged)

    def _misfit(self, expected: str, shapes: list[Shape]) -> InputError:
        found = " and ".join(map(str, shapes))
        return InputError(str(self.name), f"inputs of {expected}", found, "Check its inputs.")


@dataclass(frozen=True)
class Add(Merge):
    """The sum of two or more `inputs`."""


@dataclass(frozen=True)
class Multiply(Merge):
    """The elementwise product of two or more `inputs`."""


@dataclass(frozen=True)
class Concatenate(Merge):
    """Joins its `inputs` along `axis`, which counts the batch as 0, as in Keras."""

    axis: int = -1

    checks = {**Layer.checks, "axis": partial(check_count, low=-100)}

    def merged_shape(self, shapes: list[Shape]) -> Shape:
        axis = self.axis - 1 if self.axis >= 0 else len(shapes[0]) + self.axis
        others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        if not 0 <= axis < len(shapes[0]) or len(others) > 1:
            raise self._misfit(f"one shape but for axis {self.axis}, which is no batch's", shapes)
        sizes = [shape[axis] for shape in shapes]
        return (*shapes[0][:axis], None if None in sizes else sum(sizes), *shapes[0][axis + 1 :])
