"""The ways in which one array's values get moved about, each with the view that undoes it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from refimpl.checking.diff.thresholds import MAX_AXES
from refimpl.descriptions.shapes import Shape
from refimpl.layouts.table import axes_from_pytorch, axes_to_pytorch
from refimpl.weights import Array

_USUAL: dict[tuple[int, ...], str] = {
    (1, 0): "rows and columns exchanged, as between Keras and PyTorch",
    axes_from_pytorch(4): "PyTorch's OIHW where Keras's HWIO is expected",
    axes_to_pytorch(4): "Keras's HWIO where PyTorch's OIHW is expected",
}


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """`view`, read in row-major order, has the observed values where the expected ones are."""

    view: Array
    moves: dict[str, str] = field(default_factory=dict)  # kind -> what happened
    undo: str = ""  # what to write after the array to get `view`

    def then(self, view: Array, kind: str, move: str, undo: str) -> "Rearrangement":
        return Rearrangement(view, self.moves | {kind: move}, self.undo + undo)


def rearrangements(observed: Array, shape: Shape) -> Iterator[Rearrangement]:
    """Every known way to `shape`, the simplest first. Being views, they cost nothing to list."""
    plain = list(_axis_orders(observed, shape))
    yield from plain
    for way in plain:
        if len(shape) in (3, 4):
            yield from _flips(way)
        elif len(shape) == 2:
            yield from _flatten_orders(way)


def _axis_orders(observed: Array, shape: Shape) -> Iterator[Rearrangement]:
    start = Rearrangement(observed)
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


def _flips(way: Rearrangement) -> Iterator[Rearrangement]:
    """The window's axes come first in Keras, and last in PyTorch."""
    count = way.view.ndim - 2
    steps = ", ".join(["::-1"] * count)
    for start, undo in [(0, f"[{steps}]"), (2, f"[..., {steps}]")]:
        view = np.flip(way.view, tuple(range(start, start + count)))
        yield way.then(view, "flipped-kernel", "every axis of the window reversed", undo)


def _flatten_orders(way: Rearrangement) -> Iterator[Rearrangement]:
    """A dense kernel's inputs, numbered channel by channel instead of pixel by pixel, or back."""
    shape = rows, columns = way.view.shape
    for axis, size in enumerate(shape):
        for outer in _divisors(size):
            inner = size // outer
            split = (rows, outer, inner) if axis else (outer, inner, columns)
            view = way.view.reshape(split).swapaxes(axis, axis + 1)
            move = f"its {size} inputs run {outer} × {inner}, where {inner} × {outer} is expected"
            undo = f".reshape{split}.swapaxes({axis}, {axis + 1}).reshape{shape}"
            yield way.then(view, "flatten-order", move, undo)


def _divisors(number: int) -> list[int]:
    small = [factor for factor in range(2, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
