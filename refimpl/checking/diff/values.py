"""The ways in which an array's values change in place, each with the test that proves it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from refimpl.checking.diff.entries import Entry
from refimpl.checking.judge.tolerances import FLOAT32_STEP, ROUNDING_STEPS
from refimpl.weights import Array

_MANY = 6  # different values: fewer can be in proportion by accident
_PLAIN_FACTOR = 1e-4  # factors this far apart differ by much more than rounding
_BLOCK = 2**16  # values at a time, so that float64 copies stay in the cache

Test = Callable[[Array, Array], Array]  # (expected, observed) -> where it holds


@dataclass(frozen=True)
class Change:
    """`telling` is False if almost any pair would pass: one number is a multiple of any other."""

    holds: Test
    effects: dict[str, str] = field(default_factory=dict)  # kind -> what happened
    factor: float = 1.0
    telling: bool = True

    def scales_by(self, factor: float) -> bool:
        return math.isclose(self.factor, factor, rel_tol=_PLAIN_FACTOR)


EXACT = Change(np.equal)


def finite_blocks(expected: Array, observed: Array) -> Iterator[tuple[Array, Array]]:
    """Two flat arrays in float64, a block at a time, without the places that are NaN or Inf."""
    for start in range(0, expected.size, _BLOCK):
        a, b = (array[start : start + _BLOCK].astype(np.float64) for array in (expected, observed))
        finite = np.isfinite(a) & np.isfinite(b)
        yield (a, b) if finite.all() else (a[finite], b[finite])


def holds_everywhere(test: Test, expected: Array, observed: Array) -> bool:
    return all(test(a, b).all() for a, b in finite_blocks(expected, observed))


def changes(expected: Entry, observed: Entry, a: Array, b: Array, floor: float) -> Iterator[Change]:
    """What might turn the sample `a` into `b`, the mildest first.

    A small value is a sum of larger ones and keeps their error, so its rounding is measured in
    the float32 steps of `floor`.
    """
    yield EXACT
    if expected.array.dtype.kind != "f":
        return

    scalings = list(_scalings(a, b))
    # A bias that is all noise stays within rounding at any scale, but a multiple is structure.
    yield from (
        each for each in scalings[:1] if each.telling and abs(each.factor - 1) > _PLAIN_FACTOR
    )
    yield Change(_near(1.0, ROUNDING_STEPS * FLOAT32_STEP, floor))
    integers = observed.array.dtype.kind != "f"
    for name, test in _NARROW.items():
        yield Change(test, {"precision-loss": name}, telling=bool(b.any()))
    telling = integers or bool(np.abs(b).max(initial=0) > 1)
    yield Change(is_whole, {"precision-loss": "an integer type"}, telling=telling)
    yield from _quantized(expected, integers)
    yield from scalings


def _near(factor: float, share: float, floor: float) -> Test:
    return lambda a, b: np.abs(a - b / factor) <= share * np.maximum(np.abs(a), floor)


def _scalings(a: Array, b: Array) -> Iterator[Change]:
    """By the factor of least squares: alone, or with a narrow type after it."""
    if not (length := float(a @ a)) or not (factor := float(a @ b) / length):
        return
    sizes = np.abs(a[a != 0])
    telling, floor = len(np.unique(sizes)) >= _MANY, float(np.quantile(sizes, 0.9))
    test = _near(factor, ROUNDING_STEPS * FLOAT32_STEP, floor)
    yield Change(test, {"scaled": f"{factor:.6g}"}, factor, telling)
    for name, step in [("bfloat16", 2.0**-7), ("float16", 2.0**-10)]:
        if telling and _NARROW[name](b, b).all():
            effects = {"scaled": f"{factor:.3g}", "precision-loss": name}
            yield Change(_near(factor, step, floor), effects, factor)


def _is_float16(a: Array, b: Array) -> Array:
    return (a.astype(np.float16) == b) | (a.astype(np.float32).astype(np.float16) == b)


def _is_bfloat16(a: Array, b: Array) -> Array:
    """bfloat16 is the upper half of a float32. Converters round to it, or just cut."""
    ours, theirs = (array.astype(np.float32).view(np.uint32) for array in (a, b))
    upper, lower = np.uint32(0xFFFF0000), np.uint32(0x8000)
    return (theirs == ours & upper) | (theirs == (ours + lower) & upper)


_NARROW: dict[str, Test] = {"float16": _is_float16, "bfloat16": _is_bfloat16}


def is_whole(a: Array, b: Array) -> Array:
    return (b == np.trunc(a)) | (b == np.rint(a))


def _quantized(expected: Entry, integers: bool) -> Iterator[Change]:
    """Eight bits spread over the array's range: around zero, or from its least to its greatest."""
    low, high = expected.extremes
    step, span = expected.peak / 127, (high - low) / 255
    effects = {"precision-loss": "8-bit integers"}

    def on_grid(step: float, origin: float) -> Test:
        def test(a: Array, b: Array) -> Array:
            level = (b - origin) / step
            return (np.abs(level - np.rint(level)) < 1e-3) & (np.abs(a - b) <= step)

        return test

    if span:
        for grid in [on_grid(step, 0.0), on_grid(span, low), on_grid(span, 0.0)]:
            yield Change(grid, effects)
        if integers:
            codes = effects | {"scaled": f"{1 / step:.6g}"}
            yield Change(lambda a, b: np.abs(a / step - b) <= 1, codes, 1 / step)
