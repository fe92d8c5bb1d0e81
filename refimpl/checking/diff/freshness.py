"""Whether an array holds starting values instead of the ones that were sent."""

import math
from dataclasses import dataclass

import numpy as np

from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.matching import cosine
from refimpl.descriptions import initializers
from refimpl.descriptions.shapes import Shape
from refimpl.engine.initial_weights import distribution_of

# Without a model, any of Keras's named initializers will do, and so will PyTorch's default.
_USUAL = [*initializers.BY_NAME.values(), initializers.VarianceScaling(1 / 3, "fan_in", "uniform")]
_SLACK = 1 + 1e-6  # a bound is itself rounded to float32


@dataclass(frozen=True)
class _Law:
    """An initializer's mean and deviation, and how far from the mean it can reach."""

    mean: float
    deviation: float
    reach: float
    uniform: bool = False

    def reached(self, entry: Entry) -> float:
        return max(abs(value - self.mean) for value in entry.extremes) / self.reach

    def fits(self, entry: Entry) -> bool:
        spread = math.sqrt(np.mean((entry.sample - self.mean) ** 2)) / self.deviation
        chance = 3 / math.sqrt(len(entry.sample))
        return self.reached(entry) <= _SLACK and abs(spread - 1) <= chance

    def has_edge_of(self, entry: Entry) -> bool:
        """Many uniform draws come right up to their bound, and any training crosses it."""
        size = entry.array.size
        return self.uniform and size >= 200 and self.reached(entry) >= 1 - 12 / size - 1e-6


def _law(initializer: initializers.Initializer, shape: Shape) -> _Law | None:
    match law := distribution_of(initializer, shape):
        case initializers.RandomUniform() if law.maxval > law.minval:
            reach = (law.maxval - law.minval) / 2
            return _Law(law.minval + reach, reach / math.sqrt(3), reach, uniform=True)
        case initializers.TruncatedNormal():
            return _Law(law.mean, 0.88 * law.stddev, 2 * law.stddev)
        case initializers.RandomNormal():
            return _Law(law.mean, law.stddev, 7 * law.stddev)
    return None


def _fitting_laws(expected: Entry, observed: Entry) -> list[_Law]:
    if observed.non_finite or (observed.constant is not None and observed.array.size > 1):
        return []
    shape = observed.array.shape or (1,)
    choices = [expected.parameter.initializer] if expected.parameter else _USUAL
    return [law for each in choices if (law := _law(each, shape)) and law.fits(observed)]


def is_reset(expected: Entry, observed: Entry) -> bool:
    """Whether the array is filled with zeros, or with the constant that it starts from."""
    start = expected.parameter and expected.parameter.initializer
    if observed.constant is None:
        return False
    if isinstance(start, initializers.Constant):
        return observed.constant == 0 or math.isclose(observed.constant, start.value, rel_tol=1e-6)
    return observed.constant in ((0, 1) if observed.array.ndim == 1 else (0,))


def is_drawn(expected: Entry, observed: Entry) -> bool:
    """Whether the array's own initializer, or a usual one, could have drawn these values."""
    return bool(_fitting_laws(expected, observed))


def is_fresh_kernel(expected: Entry, observed: Entry, bias: str) -> bool:
    """`bias` says what became of the layer's next array: "reset", "changed" or "kept".

    Trained kernels often stay near an initializer's spread, so that alone proves nothing.
    """
    laws = _fitting_laws(expected, observed)
    if not laws or (expected.extremes == observed.extremes and expected.constant is None):
        return False
    a, b = expected.sample, observed.finite[expected.probes].astype(np.float64)
    edged = [law for law in laws if law.has_edge_of(observed)]
    if abs(cosine(a, b)) < min(0.95, 0.1 + 4 / math.sqrt(len(a))):
        return bool(edged) or bias != "changed"
    # Related values are fresh too if they are the very ones that the training started from.
    untrained = bias == "reset" or any(law.reached(expected) > _SLACK for law in edged)
    return untrained and bool(np.mean(a != b) > 0.25)
