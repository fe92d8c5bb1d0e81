"""Aggregators beyond the mean. Each takes a state and the deltas, as fedavg.py's contract says."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refimpl import seeds
from refimpl.descriptions import aggregators
from refimpl.descriptions.aggregators import (
    Clipping,
    GaussianDP,
    Mean,
    Median,
    Quantized,
    Rule,
    SecureMean,
    TrimmedMean,
    Zeroing,
)
from refimpl.descriptions.fields import implementation
from refimpl.engine import fedavg
from refimpl.engine.bounds import bound_of, track
from refimpl.engine.fedavg import Aggregate, Aggregator, Estimates, WeightedDeltas
from refimpl.engine.gaussian_dp import private_mean
from refimpl.engine.objective import Layout
from refimpl.engine.quantization import quantized_mean
from refimpl.weight_checks import check_arrays
from refimpl.weights import Array

_BLOCK = 2**14  # weights sorted at a time, so that no second copy of all the deltas is made
_STEPS = 2**32 - 1  # between the ends of a secure sum's range


class Context(NamedTuple):
    """What an aggregator may need to know of the run."""

    layout: Layout
    seed: int  # the recipe's
    round: int


def make_aggregator(description: aggregators.Aggregator, context: Context) -> Aggregator:
    last = aggregators.innermost(description)
    if callable(last):
        return behind_guards(description, partial(_apply_rule, last, context.layout))
    make = implementation(AGGREGATORS, last, "NumpyBackend")
    return behind_guards(description, make(last, context))


def behind_guards(description: aggregators.Aggregator, aggregator: Aggregator) -> Aggregator:
    """`aggregator`, inside the zeroing and clipping of `description`."""
    *guards, _ = aggregators.parts(description)
    for guard in reversed(guards):
        too_long = implementation(GUARDS, guard, "NumpyBackend")
        aggregator = partial(_bound_norms, guard, too_long, aggregator)
    return aggregator


def _bound_norms(
    settings: Clipping | Zeroing,
    too_long: Callable[[Array, float], Array],
    inner: Aggregator,
    estimates: Estimates,
    deltas: WeightedDeltas,
) -> Aggregate:
    """Hands the deltas on to `inner`. One over the bound becomes `too_long(delta, bound/norm)`."""
    bound = bound_of(settings, estimates)
    norms: list[float] = []

    def bounded() -> Iterator[tuple[Array, float]]:
        for delta, weight in deltas:
            norms.append(norm := float(np.linalg.norm(delta, settings.norm_order)))
            yield too_long(delta, bound / norm) if norm > bound else delta, weight

    delta, estimates, inner_measurements = inner(estimates, bounded())
    estimates = track(settings, estimates, norms)
    measured = bound, sum(norm > bound for norm in norms)
    measurements = dict(zip(settings.measurements, measured, strict=True))
    return Aggregate(delta, estimates, {**measurements, **inner_measurements})


def _secure_mean(settings: SecureMean, estimates: Estimates, deltas: WeightedDeltas) -> Aggregate:
    """Δ = Σ round(nₖ·Δₖ) / Σ round(nₖ), since only integers can be summed in secret."""
    # TFF works out the bound in float32, and its last digits decide how each value rounds.
    bound = bound_of(settings, estimates, np.float32)
    total: Array | float = 0.0
    total_weight = 0.0
    highest: list[float] = []
    lowest: list[float] = []
    for delta, weight in deltas:
        weighted = weight * delta
        highest.append(float(weighted.max()))
        lowest.append(float(weighted.min()))
        total += _rounded(weighted, -bound, bound)
        total_weight += _rounded(weight, 0.0, settings.largest_weight) if settings.weighted else 1

    mean = None
    if total_weight:  # TFF's weights are float32, and so is their sum
        mean = np.asarray(total / float(np.float32(total_weight)), delta.dtype)
    norms = [max(high, -low) for high, low in zip(highest, lowest, strict=True)]
    measured = bound, sum(high > bound for high in highest), sum(low < -bound for low in lowest)
    measurements = dict(zip(settings.measurements, measured, strict=True))
    return Aggregate(mean, track(settings, estimates, norms), measurements)


def _rounded(values: Array | float, low: float, high: float) -> Any:
    """What is left of each value as a 32-bit integer that counts steps from `low` to `high`."""
    scale = _STEPS / (high - low)
    first = round(low * scale)
    integers = np.rint(np.clip(np.asarray(values, np.float64), low, high) * scale)
    return np.clip(integers, first, first + _STEPS) / scale


def _mean_of_middle(
    cut: Callable[[int], int], estimates: Estimates, deltas: WeightedDeltas
) -> Aggregate:
    """Of n clients' values for a weight, `cut(n)` are left out at each end."""
    counted = [delta for delta, weight in deltas if weight]
    if not counted:
        return Aggregate(None, estimates, {})
    middle = slice(cut(len(counted)), len(counted) - cut(len(counted)))
    result = np.empty_like(counted[0])
    for start in range(0, len(result), _BLOCK):
        block = slice(start, start + _BLOCK)
        result[block] = np.sort([delta[block] for delta in counted], axis=0)[middle].mean(axis=0)
    return Aggregate(result, estimates, {})


def _median(settings: Median, context: Context) -> Aggregator:
    return partial(_mean_of_middle, lambda n: (n - 1) // 2)


def _trimmed_mean(settings: TrimmedMean, context: Context) -> Aggregator:
    return partial(_mean_of_middle, lambda n: int(settings.fraction * n))


def _gaussian_dp(settings: GaussianDP, context: Context) -> Aggregator:
    return partial(private_mean, settings, context.layout, context.round)


def _quantized(settings: Quantized, context: Context) -> Aggregator:
    seed = seeds.derive(context.seed, context.round, "rounding")
    return partial(quantized_mean, settings, context.layout, seed)


def _apply_rule(
    rule: Rule, layout: Layout, estimates: Estimates, deltas: WeightedDeltas
) -> Aggregate:
    """A user's function, which sees at once all the deltas that have any weight."""
    counted = [(layout.unpack(delta), weight) for delta, weight in deltas if weight]
    if not counted:
        return Aggregate(None, estimates, {})
    combined = rule([delta for delta, _ in counted], [weight for _, weight in counted])
    moving = [p for p in layout.parameters if p.name in counted[0][0]]
    checked = check_arrays("the aggregator's result", combined, moving, layout.dtype)
    return Aggregate(layout.pack(checked), estimates, {})


AGGREGATORS: dict[type, Callable[[Any, Context], Aggregator]] = {
    Mean: lambda settings, context: fedavg.mean,
    Median: _median,
    TrimmedMean: _trimmed_mean,
    SecureMean: lambda settings, context: partial(_secure_mean, settings),
    GaussianDP: _gaussian_dp,
    Quantized: _quantized,
}

# What each makes of a delta over its bound, given bound/norm.
GUARDS: dict[type, Callable[[Array, float], Array]] = {
    Clipping: lambda delta, factor: delta * factor,
    Zeroing: lambda delta, factor: np.zeros_like(delta),
}
