"""How far a port, with some settings changed, is from what its source gave.

Two frameworks neither name nor divide their layers alike. So each of the source's arrays is paired
with the nearest value of its size on the way through the port, with its channels first or last.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refimpl.checking.outputs import thresholds
from refimpl.checking.outputs.edits import Choice, Port
from refimpl.descriptions.shapes import Shape
from refimpl.weights import Array

_ULP = float(np.finfo(np.float32).eps)


class Pair(NamedTuple):
    """One of the source's arrays beside the port's nearest, as far as a sample of both shows."""

    layer: str
    place: int  # among the values on the way through the port
    channels_first: bool
    theirs: Array
    residual: Array
    distance: float  # the residual's length, as a share of theirs


class Gap(NamedTuple):
    """The largest gap and what rounding explains, as shares of the largest value."""

    size: float
    allowance: float

    @property
    def agrees(self) -> bool:
        return self.size <= self.allowance


@dataclass
class Bench:
    """The last of the source's `arrays` is its output, and is paired with the port's alone."""

    port: Port
    arrays: Sequence[Array]
    tolerance: float | None

    def __post_init__(self) -> None:
        self.last = len(self.arrays) - 1
        output = self.arrays[-1]
        sums_to_one = output.min() >= 0 and np.allclose(output.sum(axis=-1), 1, atol=1e-4)
        # A confident softmax hides large gaps in tiny probabilities. Their logarithms show them.
        self.in_logarithms = sums_to_one and output.shape[-1] > 1 and self.tolerance is None
        self._samples = functools.cache(self._samples_for)

    def pairs(self, choice: Choice) -> dict[int, Pair]:
        """By the array's number. Those of a size that the port never has are left out."""
        pairs: dict[int, Pair] = {}

        def offer(numbers: range, layer: str, place: int, y: Array) -> None:
            ours = y[_sample_of(y.shape)] if numbers else y
            for number, channels_first, theirs in self._samples(numbers, y.shape):
                residual = self._scaled(number, ours) - theirs
                distance = _share(np.linalg.norm(residual), np.linalg.norm(theirs))
                if number not in pairs or distance < pairs[number].distance:
                    pairs[number] = Pair(layer, place, channels_first, theirs, residual, distance)

        for place, (layer, y) in enumerate(self.port.layer_outputs(choice)):
            offer(range(self.last), layer, place, y)
        offer(range(self.last, self.last + 1), layer, place, y)
        return dict(sorted(pairs.items()))

    def gaps(self, choice: Choice, pairs: dict[int, Pair]) -> dict[int, Gap]:
        """Over all values. The port's own error in float32 shows how much rounding to allow."""
        rng = np.random.default_rng(0)
        weights = self.port.weights.items()
        nudged = {name: it * rng.uniform(1 - _ULP, 1 + _ULP, it.shape) for name, it in weights}
        rounded = self.port, Port(self.port.model, nudged, self.port.x)
        others = [port.layer_outputs(choice, np.float32) for port in rounded]
        gaps = {}
        for number, exact, *rough in self._paired(pairs, self.port.layer_outputs(choice), *others):
            theirs = self._scaled(
                number, self._read(number, exact.shape, pairs[number].channels_first)
            )
            peak = max(_peak(theirs), float(number == self.last and self.in_logarithms))
            own_error = max(_ULP, *(_share(_peak(it - exact), peak) for it in rough))
            allowance = self.tolerance or thresholds.ROUNDING_MARGIN * own_error
            size = _share(_peak(theirs - exact), peak)
            gaps[number] = Gap(size, allowance if np.isfinite(allowance) else 0.0)
        return dict(sorted(gaps.items()))

    def response(self, pairs: dict[int, Pair], x: object) -> dict[int, float]:
        """How far each paired value moves when the port gets another input."""
        other = Port(self.port.model, self.port.weights, x)
        both = self._paired(pairs, self.port.layer_outputs({}), other.layer_outputs({}))
        return {number: _share(_peak(moved - y), _peak(y)) for number, y, moved in both}

    def dropout_rate(self, choice: Choice, number: int) -> float | None:
        """The rate, if the array is one of the port's with some values 0 and the rest scaled up."""
        for _, y in self.port.layer_outputs(choice):
            for _, _, theirs in self._samples(range(number, number + 1), y.shape):
                ours, kept = y[_sample_of(y.shape)], theirs != 0
                if len(np.unique(theirs)) > thresholds.SPARE_VALUES and ours[~kept].any():
                    factor = ours[kept] @ theirs[kept] / (ours[kept] @ ours[kept])
                    gap = _share(_peak(factor * ours[kept] - theirs[kept]), _peak(theirs))
                    if factor > 1.005 and gap < (self.tolerance or thresholds.DROPOUT_GAP):
                        return 1 - 1 / factor
        return None

    def _paired(
        self, pairs: dict[int, Pair], *passes: Iterator[tuple[str, Array]]
    ) -> Iterator[tuple]:
        """Each array's number, and its counterpart in each of the passes."""
        for place, values in enumerate(zip(*passes, strict=True)):
            for number in (number for number, pair in pairs.items() if pair.place == place):
                yield number, *(self._scaled(number, y) for _, y in values)

    def _samples_for(self, numbers: range, shape: Shape) -> list[tuple[int, bool, Array]]:
        """Each way to read an array in that shape, with a sample of its values."""
        return [
            (
                number,
                first,
                self._scaled(number, self._read(number, shape, first)[_sample_of(shape)]),
            )
            for number in numbers
            for first in readings(self.arrays[number].shape, shape, strict=number == self.last)
        ]

    def _read(self, number: int, shape: Shape, channels_first: bool) -> Array:
        if channels_first:
            return np.moveaxis(self.arrays[number].reshape(_channels_first(shape)), 1, -1)
        return self.arrays[number].reshape(shape)

    def _scaled(self, number: int, values: Array) -> Array:
        values = values.astype(np.float64, copy=False)
        if number == self.last and self.in_logarithms:
            return np.log(np.maximum(values, thresholds.SMALLEST_PROBABILITY))
        return values


def readings(theirs: Shape, ours: Shape, *, strict: bool) -> list[bool]:
    """Whether the channels come first, for each way that fits. A flattened image fits too."""

    def fits(shape: Shape) -> bool:
        if len(theirs) == 2 and not strict:
            return theirs == (shape[0], np.prod(shape[1:]))
        return [size for size in theirs if size != 1] == [size for size in shape if size != 1]

    return [False] * fits(ours) + [True] * (len(ours) > 2 and fits(_channels_first(ours)))


def _channels_first(shape: Shape) -> Shape:
    return shape[0], shape[-1], *shape[1:-1]


@functools.lru_cache(256)
def _sample_of(shape: Shape) -> tuple[Array, ...]:
    size = int(np.prod(shape))
    places = np.random.default_rng(0).choice(size, min(size, thresholds.SAMPLE), replace=False)
    return np.unravel_index(np.sort(places), shape)


def _peak(values: Array) -> float:
    return float(np.abs(values).max())


def _share(part: float | np.floating, whole: float | np.floating) -> float:
    share = float(part) / (float(whole) or 1.0)
    return share if share < np.inf else np.inf  # a NaN is as far away as can be
