"""Whether one array can be made from another: a layout, and then a change of values."""

import math
from dataclasses import dataclass

import numpy as np

from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.layouts import Layout, layouts
from refimpl.checking.diff.values import EXACT, Change, changes, holds_everywhere
from refimpl.weights import Array

_LAYOUTS_TRIED = 4
_LIKENESS = 0.5  # no known change turns an array further than this cosine, short of zeroing it


@dataclass(frozen=True, eq=False)
class Match:
    """Applied to the expected array, these reproduce every finite value of the observed one."""

    layout: Layout
    change: Change

    @property
    def effects(self) -> dict[str, str]:
        return self.layout.moves | self.change.effects

    def restored(self, like: Array) -> Array:
        """A new array: the observed values, with the layout and the scale undone."""
        values = self.layout.view.reshape(like.shape)
        if self.change.factor != 1:
            values = values / np.float64(self.change.factor)
        return np.array(values, like.dtype, order="C")


def match(expected: Entry, observed: Entry, floor: float) -> Match | None:
    """Candidates are tried on a sample, and the one that passes is proved on all the values."""
    a, b = expected.array, observed.array
    if a.shape == b.shape and np.array_equal(a, b):
        return Match(Layout(b), EXACT)
    if a.size != b.size or a.size in (expected.non_finite, observed.non_finite):
        return None
    for likeness, layout in likely_layouts(expected, observed):
        ours, theirs = _samples(expected, layout)
        if likeness < _LIKENESS and (layout.moves or _has_own_values(theirs, floor)):
            continue
        values = None
        for change in changes(expected, observed, ours, theirs, floor):
            if change.holds(ours, theirs).all():
                values = layout.view.ravel() if values is None else values
                if holds_everywhere(change.holds, a.ravel(), values):
                    return Match(layout, change)
    return None


def _has_own_values(sample: Array, floor: float) -> bool:
    """False if a cast or rounding could have left it: mostly zeros, or next to nothing."""
    return bool(np.count_nonzero(np.abs(sample) > 1e-3 * floor) > len(sample) / 2)


def likely_layouts(expected: Entry, observed: Entry) -> list[tuple[float, Layout]]:
    """The layouts in which the two arrays point most nearly the same way, with that cosine."""
    found = layouts(observed.array, expected.array.shape)
    scored = [(abs(cosine(*_samples(expected, layout))), layout) for layout in found]
    # Rounded, so that among equals the simplest stays first. The very simplest is always tried.
    best = sorted(scored, key=lambda item: -round(item[0], 6))[:_LAYOUTS_TRIED]
    return best if scored[0] in best else [*best, scored[0]]


def cosine(a: Array, b: Array) -> float:
    lengths = math.sqrt(a @ a) * math.sqrt(b @ b)
    return float(a @ b) / lengths if 0 < lengths < math.inf else 0.0


def _samples(expected: Entry, layout: Layout) -> tuple[Array, Array]:
    a, b = expected.sample, layout.view.flat[expected.probes].astype(np.float64)
    finite = np.isfinite(b)
    if expected.non_finite:
        finite &= np.isfinite(expected.array.flat[expected.probes])
    return a[finite], b[finite]


def rounding_floors(entries: list[Entry]) -> list[float]:
    """For each array, the size of value whose rounding error its small values may carry.

    That is its own large values. A bias also sums errors from the kernels, however small it is.
    """
    own = [float(np.quantile(np.abs(e.sample), 0.9)) if e.array.size else 0.0 for e in entries]
    kernels = [size for size, entry in zip(own, entries, strict=True) if entry.array.ndim > 1]
    shared = float(np.median(kernels)) if kernels else 0.0
    return [
        size if entry.array.ndim > 1 else max(size, shared)
        for size, entry in zip(own, entries, strict=True)
    ]
