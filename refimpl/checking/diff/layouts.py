"""The ways in which converters rearrange an array, each with the view that undoes it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from refimpl.checking.diff.thresholds import MAX_AXES
from refimpl.descriptions.shapes import Shape
from refimpl.weights import Array

_USUAL: dict[tuple[int, ...], str] = {
    (1, 0): "rows and columns exchanged, as between Keras and PyTorch",
    (2, 3, 1, 0): "PyTorch's OIHW where Keras's HWIO is expected",
    (3, 2, 0, 1): "Keras's HWIO where PyTorch's OIHW is expected",
}


@dataclass(frozen=True, eq=False)
class Layout:
    """`view`, read in row-major order, has the observed values where the expected ones are."""

    view: Array
    moves: dict[str, str] = field(default_factory=dict)  # kind -> what happened
    undo: str = ""  # what to write after the array to get `view`

    def then(self, view: Array, kind: str, move: str, undo: str) -> "Layout":
        return Layout(view, self.moves | {kind: move}, self.undo + undo)


def layouts(observed: Array, shape: Shape) -> Iterator[Layout]:
    """Every known way to `shape`, the simplest first. Being views, they cost nothing to list."""
    plain = list(_axis_orders(observed, shape))
    yield from plain
    for layout in plain:
        if len(shape) == 4:
            yield from _flips(layout)
        elif len(shape) == 2:
            yield from _flatten_orders(layout)


def _axis_orders(observed: Array, shape: Shape) -> Iterator[Layout]:
    start = Layout(observed)
    if observed.shape == shape:
        yield start
    orders = list(itertools.permutations(range(len(shape))))[1:] if len(shape) <= MAX_AXES else []
    orders.sort(key=lambda axes: axes not in _USUAL)
    for axes in orders:
        if observed.ndim == len(shape) and (view := observed.transpose(axes)).shape == shape:
            move = _USUAL.get(axes, f"axes in the order {tuple(np.argsort(axes).tolist())}")
            yield start.then(view, "transposed", move, _transpose(axes))
    flat = observed.ravel()
    if observed.shape != shape:
        move = "the same values in the same order, in another shape"
        yield start.then(flat.reshape(shape), "reshaped", move, f".reshape{shape}")
    for axes in orders:
        source = tuple(shape[axis] for axis in np.argsort(axes))
        move = "another layout's values, poured into this shape without a transpose"
        undo = f".reshape{source}{_transpose(axes)}"
        yield start.then(flat.reshape(source).transpose(axes), "reshaped", move, undo)


def _transpose(axes: tuple[int, ...]) -> str:
    return ".T" if axes == (1, 0) else f".transpose{axes}"


def _flips(layout: Layout) -> Iterator[Layout]:
    for axes, undo in [((0, 1), "[::-1, ::-1]"), ((2, 3), "[..., ::-1, ::-1]")]:
        move = "both spatial axes reversed"
        yield layout.then(np.flip(layout.view, axes), "flipped-kernel", move, undo)


def _flatten_orders(layout: Layout) -> Iterator[Layout]:
    """A dense kernel's inputs, numbered channel by channel instead of pixel by pixel, or back."""
    shape = rows, columns = layout.view.shape
    for axis, size in enumerate(shape):
        for outer in _divisors(size):
            inner = size // outer
            split = (rows, outer, inner) if axis else (outer, inner, columns)
            view = layout.view.reshape(split).swapaxes(axis, axis + 1)
            move = f"its {size} inputs run {outer} × {inner}, where {inner} × {outer} is expected"
            undo = f".reshape{split}.swapaxes({axis}, {axis + 1}).reshape{shape}"
            yield layout.then(view, "flatten-order", move, undo)


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
