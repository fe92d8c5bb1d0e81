"""Uniform quantization of the clients' deltas (Suresh et al. 2017).

A client sends each value of a large array as one of 2ᵇ levels, spaced evenly from the array's
least value to its greatest. A value that lies 30% of the way to the next level goes there with
chance 30%, so the mean is right on average.
"""

import numpy as np

from refimpl.descriptions.aggregators import Quantized
from refimpl.engine.fedavg import Aggregate, Estimates, WeightedDeltas
from refimpl.engine.objective import Layout
from refimpl.weights import Array


def quantized_mean(
    settings: Quantized, layout: Layout, seed: int, estimates: Estimates, deltas: WeightedDeltas
) -> Aggregate:
    rng = np.random.default_rng(seed)
    total = np.zeros(layout.moving, layout.dtype)
    total_weight = 0.0
    for delta, weight in deltas:
        sent = weight * delta
        for part in large_arrays(settings, layout).values():
            levels, least, step = in_levels(sent[part], settings.bits)
            if settings.stochastic:
                below = np.floor(levels)
                levels = below + (rng.random(len(levels), levels.dtype) < levels - below)
            sent[part] = least + step * np.rint(levels)
        total += sent
        total_weight += weight
    return Aggregate(total / total_weight if total_weight else None, estimates, {})


def large_arrays(settings: Quantized, layout: Layout) -> dict[str, slice]:
    """Where in a delta the arrays lie that are quantized."""
    return {
        name: part
        for name, part in layout.slices.items()
        if part.stop <= layout.moving and part.stop - part.start > settings.threshold
    }


def in_levels(values: Array, bits: int) -> tuple[Array, float, float]:
    """(levels, least, step), such that values = least + step·levels, before any rounding."""
    least = values.min()
    span = values.max() - least
    steps = 2**bits - 1
    return (values - least) / (span or 1) * steps, float(least), float(span) / steps
