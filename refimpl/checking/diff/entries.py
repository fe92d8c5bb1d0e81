"""The two weight sets, as lists of arrays with the summaries that `diff` works from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refimpl.checking.diff.thresholds import SAMPLE_SIZE
from refimpl.descriptions.model import Parameter
from refimpl.files.conversion_sides import Given
from refimpl.layouts.sides import without_counters
from refimpl.weight_reading.holders import Order
from refimpl.weight_reading.names import ArrayName, parse
from refimpl.weights import Array

_BLOCK = 2**18  # values


@dataclass(frozen=True, eq=False)
class Entry:
    """One array, with whatever its holder says about it."""

    label: str  # its name, or its position as "[3]"
    array: Array
    named: bool = False
    trainable: bool | None = None
    parameter: Parameter | None = None
    is_pytorch: bool = False
    has_arrived: bool = False  # its layer is known to hold the values that were sent, in some order

    @property
    def name(self) -> ArrayName:
        return parse(self.label)

    @property
    def non_trainable(self) -> bool:
        """Whether the holder or the name says so. For a plain list, neither does."""
        return self.trainable is False or self.name.is_statistic

    @cached_property
    def non_finite(self) -> int:
        return self.array.size - int(np.count_nonzero(np.isfinite(self.array)))

    @cached_property
    def finite(self) -> Array:
        """The flat values, with zeros for NaN and Inf."""
        flat = self.array.ravel()
        return np.where(np.isfinite(flat), flat, 0) if self.non_finite else flat

    @cached_property
    def extremes(self) -> tuple[float, float]:
        flat = self.finite
        return (float(flat.min()), float(flat.max())) if flat.size else (0.0, 0.0)

    @property
    def peak(self) -> float:
        return max(map(abs, self.extremes))

    @property
    def constant(self) -> float | None:
        """The value that fills the array, if one does."""
        low, high = self.extremes
        return low if low == high and not self.non_finite else None

    @cached_property
    def profile(self) -> Array:
        """Three numbers that no layout or scale changes, and that rounding changes little."""
        means = [flat.mean(dtype=np.float64) for flat in (self.finite, np.abs(self.finite))]
        return np.abs([sum(self.extremes), *means]) / (self.peak or 1.0)

    @cached_property
    def sample_positions(self) -> Array:
        """They include the extremes, so that a sparse array's sample is not all zeros."""
        if (size := self.array.size) <= SAMPLE_SIZE:
            return np.arange(size)
        drawn = np.random.default_rng(0).integers(size, size=SAMPLE_SIZE)
        return np.append(drawn, [self.finite.argmin(), self.finite.argmax()])

    @cached_property
    def sample(self) -> Array:
        return self.finite[self.sample_positions].astype(np.float64)


@dataclass(frozen=True)
class Side:
    """The expected or the observed set."""

    entries: list[Entry]
    order: Order = "layers"

    @property
    def named(self) -> bool:
        return all(entry.named for entry in self.entries)


def side_of(given: Given) -> Side:
    is_pytorch = given.layout == "pytorch"
    weights = without_counters(given.weights, given.layout) if is_pytorch else given.weights
    entries = [
        Entry(label, array, weights.named, weights.trainable.get(label), is_pytorch=is_pytorch)
        for label, array in weights.arrays.items()
    ]
    return Side(entries, weights.order)


def are_equal(a: Array, b: Array) -> bool:
    """A block at a time, which stops early and takes no memory to speak of."""
    if a.shape != b.shape or a.size <= _BLOCK:
        return np.array_equal(a, b)
    axis = int(np.argmax(a.shape))
    blocks = (np.array_split(array, min(a.size // _BLOCK, a.shape[axis]), axis) for array in (a, b))
    return all(map(np.array_equal, *blocks))
