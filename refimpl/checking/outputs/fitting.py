"""Numbers that make a residual vanish, by Gauss-Newton steps on finite differences."""

from collections.abc import Callable, Iterator

import numpy as np

from refimpl.checking.outputs import thresholds
from refimpl.weights import Array

_NUDGE = 1e-6
_PROGRESS = 0.97  # a step must leave less than this share of the residual


def fit(residual: Callable[[Array], Array], numbers: Array) -> Array:
    here = residual(numbers)
    for _ in range(thresholds.FIT_STEPS):
        nudges = _NUDGE * np.diag(np.where(abs(numbers) > 1e-7, abs(numbers), 1e-3))
        slopes = np.array([residual(numbers + nudge) - here for nudge in nudges]).T
        if not np.isfinite(slopes).all():
            break
        for step in _steps(slopes, -here):
            there = residual(numbers + nudges @ step)
            if np.linalg.norm(there) < _PROGRESS * np.linalg.norm(here):
                numbers, here = numbers + nudges @ step, there
                break
        else:
            break
    return numbers


def _steps(slopes: Array, gap: Array) -> Iterator[Array]:
    """The first leave alone what barely matters, such as a scale before a normalization."""
    lengths = np.linalg.norm(slopes, axis=0)
    lengths[lengths <= 1e-13 * np.sqrt(len(gap))] = np.inf  # float64's own noise
    for cutoff in (1e-3, 1e-7):
        step = np.linalg.lstsq(slopes / lengths, gap, rcond=cutoff)[0] / lengths
        yield from (step, step / 2, step / 8) if cutoff == 1e-3 else [step]
