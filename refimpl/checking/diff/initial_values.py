"""Whether an array holds an initializer's values, in place of the ones that were sent."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.transforms import cosine
from refimpl.descriptions import initializers
from refimpl.descriptions.shapes import Shape
from refimpl.engine.initial_weights import distribution_of
from refimpl.weights import Array

# Without a model, any of Keras's named initializers will do, and so will PyTorch's default.
_USUAL = [*initializers.BY_NAME.values(), initializers.VarianceScaling(1 / 3, "fan_in", "uniform")]
_TRUNCATED_DEVIATION = 0.88  # of a standard normal that is cut off at ±2

BiasState = Literal["kept", "reset", "changed"]


@dataclass(frozen=True)
class _Distribution:
    """An initializer's mean and deviation, and its bound: how far from the mean it can reach."""

    mean: float
    deviation: float
    bound: float
    uniform: bool = False

    def share_of_bound(self, entry: Entry) -> float:
        return max(abs(value - self.mean) for value in entry.extremes) / self.bound

    def contains(self, entry: Entry) -> bool:
        return self.share_of_bound(entry) <= 1 + thresholds.BOUND_TOLERANCE

    def fits(self, entry: Entry) -> bool:
        spread = math.sqrt(np.mean((entry.sample - self.mean) ** 2)) / self.deviation
        tolerance = thresholds.SPREAD_TOLERANCE / math.sqrt(len(entry.sample))
        return self.contains(entry) and abs(spread - 1) <= tolerance

    def is_filled_to_bound(self, entry: Entry) -> bool:
        """Many uniform draws come right up to their bound, and any training crosses it."""
        size = entry.array.size
        if not self.uniform or size < thresholds.MIN_VALUES_FOR_EDGE:
            return False
        tolerance = thresholds.EDGE_TOLERANCE / size + thresholds.BOUND_TOLERANCE
        return self.share_of_bound(entry) >= 1 - tolerance


def _distribution(initializer: initializers.Initializer, shape: Shape) -> _Distribution | None:
    match drawn := distribution_of(initializer, shape):
        case initializers.RandomUniform() if drawn.maxval > drawn.minval:
            bound = (drawn.maxval - drawn.minval) / 2
            return _Distribution(drawn.minval + bound, bound / math.sqrt(3), bound, uniform=True)
        case initializers.TruncatedNormal():
            return _Distribution(drawn.mean, _TRUNCATED_DEVIATION * drawn.stddev, 2 * drawn.stddev)
        case initializers.RandomNormal():
            return _Distribution(drawn.mean, drawn.stddev, thresholds.NORMAL_REACH * drawn.stddev)
    return None


def _fitting_distributions(expected: Entry, observed: Entry) -> list[_Distribution]:
    if observed.non_finite or (observed.constant is not None and observed.array.size > 1):
        return []
    shape = observed.array.shape or (1,)
    choices = [expected.parameter.initializer] if expected.parameter else _USUAL
    if observed.is_pytorch:
        # A recurrent layer's bound goes by its units, which are a quarter or a third of its rows.
        fans = [math.prod(shape[1:]), shape[0] / 4, shape[0] / 3]
        choices = [*choices, *(initializers.RandomUniform(-(n**-0.5), n**-0.5) for n in fans)]
        shape = (*shape[2:], *shape[1::-1])
    distributions = (_distribution(initializer, shape) for initializer in choices)
    return [each for each in distributions if each and each.fits(observed)]


def is_reset(expected: Entry, observed: Entry) -> bool:
    """Whether the array is filled with zeros, or with the constant that it starts from."""
    if observed.constant is None:
        return _is_new_lstm_bias(observed.array)
    start = expected.parameter and expected.parameter.initializer
    if isinstance(start, initializers.Constant):
        at_start = math.isclose(observed.constant, start.value, rel_tol=thresholds.BOUND_TOLERANCE)
        return at_start or observed.constant == 0
    return observed.constant in ((0, 1) if observed.array.ndim == 1 else (0,))


def _is_new_lstm_bias(array: Array) -> bool:
    """Keras starts the forget gate's at 1, and the other three at 0."""
    is_quartered = array.ndim == 1 and array.size > 0 and array.size % 4 == 0
    return is_quartered and bool((array.reshape(4, -1).T == [0, 1, 0, 0]).all())


def _is_orthogonal(entry: Entry) -> bool:
    """As a recurrent kernel starts. The first step of training ends that."""
    if entry.array.ndim != 2 or entry.array.size < 2:
        return False
    wide = entry.array if len(entry.array) <= entry.array.shape[1] else entry.array.T
    rows = wide[: thresholds.ORTHOGONAL_ROWS].astype(np.float64)
    return np.allclose(rows @ rows.T, np.eye(len(rows)), 0, thresholds.ORTHOGONAL_TOLERANCE)


def is_drawn(expected: Entry, observed: Entry) -> bool:
    """Whether the array's own initializer, or a usual one, could have drawn these values."""
    return bool(_fitting_distributions(expected, observed))


def is_initial_kernel(expected: Entry, observed: Entry, bias: BiasState) -> bool:
    """Trained kernels often keep an initializer's spread, so its bound and the bias decide."""
    if observed.has_arrived or (
        expected.extremes == observed.extremes and expected.constant is None
    ):
        return False
    if _is_orthogonal(observed):
        return not _is_orthogonal(expected) or _are_unrelated(*_samples(expected, observed))
    if not (fitting := _fitting_distributions(expected, observed)):
        return False
    filled = [each for each in fitting if each.is_filled_to_bound(observed)]
    a, b = _samples(expected, observed)
    if _are_unrelated(a, b):
        return bool(filled) or bias != "changed"
    # Related values may be the very ones that the training of the expected array started from.
    expected_is_trained = bias == "reset" or not all(each.contains(expected) for each in filled)
    return expected_is_trained and bool(np.mean(a != b) > thresholds.MIN_TRAINED_SHARE)


def _samples(expected: Entry, observed: Entry) -> tuple[Array, Array]:
    return expected.sample, observed.finite[expected.sample_positions].astype(np.float64)


def _are_unrelated(a: Array, b: Array) -> bool:
    chance = thresholds.UNRELATED_COSINE + thresholds.UNRELATED_DEVIATIONS / math.sqrt(len(a))
    return abs(cosine(a, b)) < min(chance, thresholds.MAX_UNRELATED_COSINE)
