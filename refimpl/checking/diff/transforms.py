"""How an observed array was made from an expected one: a layout, and then a change of values."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.checking.diff.entries import Entry, are_equal
from refimpl.checking.diff.rearrangements import Rearrangement, rearrangements
from refimpl.weights import Array

_BLOCK = 2**16  # values at a time, so that float64 copies stay in the cache

Test = Callable[[Array, Array], Array]  # (expected, observed) -> where it holds


@dataclass(frozen=True)
class ValueChange:
    """A change that leaves each value in its place, with the test that proves it."""

    holds: Test
    effects: dict[str, str] = field(default_factory=dict)  # kind -> what happened
    factor: float = 1.0
    conclusive: bool = True  # not if almost any pair would pass: 3 is a multiple of any number

    def scales_by(self, factor: float) -> bool:
        return math.isclose(self.factor, factor, rel_tol=thresholds.SAME_FACTOR)


EXACT = ValueChange(np.equal)


@dataclass(frozen=True, eq=False)
class Transform:
    """Applied to the expected array, it reproduces every finite value of the observed one."""

    way: Rearrangement
    change: ValueChange

    @property
    def effects(self) -> dict[str, str]:
        return self.way.moves | self.change.effects

    def undone(self, like: Array) -> Array:
        """A new array: the observed values, with the layout and the scale undone."""
        values = self.way.view.reshape(like.shape)
        if self.change.factor != 1:
            values = values / np.float64(self.change.factor)
        return np.array(values, like.dtype, order="C")


def find_transform(expected: Entry, observed: Entry, floor: float) -> Transform | None:
    """Candidates are tried on a sample, and the one that passes is proved on all the values.

    `floor` is the expected array's entry in `rounding_floors`.
    """
    if are_equal(expected.array, observed.array):
        return Transform(Rearrangement(observed.array), EXACT)
    size = expected.array.size
    if size != observed.array.size or size in (expected.non_finite, observed.non_finite):
        return None
    for similarity, way in likely_rearrangements(expected, observed):
        a, b = _samples(expected, way)
        if similarity < thresholds.MIN_COSINE and (way.moves or not _is_zeroed(b, floor)):
            continue
        values = None
        for change in _changes(expected, observed, a, b, floor):
            if change.holds(a, b).all():
                values = way.view.ravel() if values is None else values
                if holds_everywhere(change.holds, expected.array.ravel(), values):
                    return Transform(way, change)
    return None


def rounding_floors(entries: list[Entry]) -> list[float]:
    """For each array, the magnitude below which its values are allowed no less rounding error.

    It is that of the array's large values. A bias also sums errors from the kernels, so however
    small it is, it has at least a typical kernel's floor.
    """
    own = [_large_value(entry.sample) if entry.array.size else 0.0 for entry in entries]
    kernels = [size for size, entry in zip(own, entries, strict=True) if entry.array.ndim > 1]
    typical = float(np.median(kernels)) if kernels else 0.0
    return [
        size if entry.array.ndim > 1 else max(size, typical)
        for size, entry in zip(own, entries, strict=True)
    ]


def likely_rearrangements(expected: Entry, observed: Entry) -> list[tuple[float, Rearrangement]]:
    """The layouts in which the two arrays point most nearly the same way, with that cosine."""
    found = rearrangements(observed.array, expected.array.shape)
    scored = [(abs(cosine(*_samples(expected, way))), way) for way in found]
    ranked = sorted(scored, key=lambda item: -round(item[0], thresholds.COSINE_DIGITS))
    best = ranked[: thresholds.REARRANGEMENTS_TRIED]
    simplest = scored[0]
    return best if simplest in best else [*best, simplest]


def cosine(a: Array, b: Array) -> float:
    lengths = math.sqrt(a @ a) * math.sqrt(b @ b)
    return float(a @ b) / lengths if 0 < lengths < math.inf else 0.0


def finite_blocks(expected: Array, observed: Array) -> Iterator[tuple[Array, Array]]:
    """Two flat arrays in float64, a block at a time, without the places that are NaN or Inf."""
    for start in range(0, expected.size, _BLOCK):
        a, b = (array[start : start + _BLOCK].astype(np.float64) for array in (expected, observed))
        finite = np.isfinite(a) & np.isfinite(b)
        yield (a, b) if finite.all() else (a[finite], b[finite])


def holds_everywhere(test: Test, expected: Array, observed: Array) -> bool:
    return all(test(a, b).all() for a, b in finite_blocks(expected, observed))


def _samples(expected: Entry, way: Rearrangement) -> tuple[Array, Array]:
    """The expected and the observed values at the same positions, where both are finite."""
    observed = way.view.flat[expected.sample_positions].astype(np.float64)
    finite = np.isfinite(observed)
    if expected.non_finite:
        finite &= np.isfinite(expected.array.flat[expected.sample_positions])
    return expected.sample[finite], observed[finite]


def _large_value(values: Array) -> float:
    return float(np.quantile(np.abs(values), thresholds.LARGE_VALUE_QUANTILE))


def _is_zeroed(sample: Array, floor: float) -> bool:
    remaining = np.count_nonzero(np.abs(sample) > thresholds.NEGLIGIBLE_SHARE * floor)
    return bool(remaining <= len(sample) / 2)


def _changes(
    expected: Entry, observed: Entry, a: Array, b: Array, floor: float
) -> Iterator[ValueChange]:
    """What might turn the sample `a` into `b`, the mildest first."""
    yield EXACT
    if expected.array.dtype.kind != "f":
        return
    scalings = list(_scalings(a, b))
    # A tiny bias stays within rounding at any scale, so a clear multiple is tried before rounding.
    if scalings and scalings[0].conclusive and abs(scalings[0].factor - 1) > thresholds.SAME_FACTOR:
        yield scalings[0]
    yield ValueChange(_is_near(1.0, thresholds.ROUNDING, floor))
    for name, test in _NARROW_TYPES.items():
        yield ValueChange(test, {"precision-loss": name}, conclusive=bool(b.any()))
    integers = observed.array.dtype.kind != "f"
    conclusive = integers or bool(np.abs(b).max(initial=0) > 1)
    yield ValueChange(is_whole, {"precision-loss": "an integer type"}, conclusive=conclusive)
    yield from _quantizations(expected, integers)
    yield from scalings


def _is_near(factor: float, tolerance: float, floor: float) -> Test:
    return lambda a, b: np.abs(a - b / factor) <= tolerance * np.maximum(np.abs(a), floor)


def _scalings(a: Array, b: Array) -> Iterator[ValueChange]:
    """Multiplication by the least-squares factor: alone, or followed by a narrow type."""
    squared_length = float(a @ a)
    if not squared_length or not (factor := float(a @ b) / squared_length):
        return
    magnitudes = np.abs(a[a != 0])
    conclusive = len(np.unique(magnitudes)) >= thresholds.MIN_VALUES_FOR_SCALE
    floor = _large_value(magnitudes)
    test = _is_near(factor, thresholds.ROUNDING, floor)
    yield ValueChange(test, {"scaled": f"{factor:.6g}"}, factor, conclusive)
    for name, ulp in thresholds.NARROW_ULPS.items():
        if conclusive and _NARROW_TYPES[name](b, b).all():
            effects = {"scaled": f"{factor:.3g}", "precision-loss": name}
            yield ValueChange(_is_near(factor, ulp, floor), effects, factor)


def _is_float16(a: Array, b: Array) -> Array:
    return (a.astype(np.float16) == b) | (a.astype(np.float32).astype(np.float16) == b)


def _is_bfloat16(a: Array, b: Array) -> Array:
    """bfloat16 is the upper half of a float32. Converters round to it, or just cut."""
    expected, observed = (array.astype(np.float32).view(np.uint32) for array in (a, b))
    upper_half = np.uint32(0xFFFF0000)
    cut = expected & upper_half
    rounded = (expected + np.uint32(0x8000)) & upper_half
    return (observed == cut) | (observed == rounded)


_NARROW_TYPES: dict[str, Test] = {"float16": _is_float16, "bfloat16": _is_bfloat16}


def is_whole(a: Array, b: Array) -> Array:
    return (b == np.trunc(a)) | (b == np.rint(a))


def _quantizations(expected: Entry, integers: bool) -> Iterator[ValueChange]:
    """Eight bits spread over the array's range: symmetric, or from its least to its greatest."""
    low, high = expected.extremes
    symmetric_step = expected.peak / 127
    affine_step = (high - low) / 255
    if not affine_step:
        return
    effects = {"precision-loss": "8-bit integers"}
    for step, origin in [(symmetric_step, 0.0), (affine_step, low), (affine_step, 0.0)]:
        yield ValueChange(_is_on_grid(step, origin), effects)
    if integers:  # the levels themselves, never multiplied by the step
        effects = effects | {"scaled": f"{1 / symmetric_step:.6g}"}
        yield ValueChange(
            lambda a, b: np.abs(a / symmetric_step - b) <= 1, effects, 1 / symmetric_step
        )


def _is_on_grid(step: float, origin: float) -> Test:
    def test(a: Array, b: Array) -> Array:
        level = (b - origin) / step
        on_a_level = np.abs(level - np.rint(level)) < thresholds.GRID_TOLERANCE
        return on_a_level & (np.abs(a - b) <= step)

    return test
