"""Normalization: standardize, then `scale` by gamma; beta is an ordinary bias.

Batch, layer and group normalization differ only in which values share a mean.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from refimpl.engine.layers import Output
from refimpl.engine.primitives.products import sum_per_channel
from refimpl.weights import Array


def _standardize(
    x: Array, mean: Callable[[Array], Array], epsilon: float
) -> tuple[Array, Callable[[Array], Array], Array, Array]:
    """y = (x − μ)/σ with σ = √(variance + ε), so dx = (dy − mean(dy) − y·mean(dy·y))/σ."""
    centre = mean(x)
    y = x - centre
    variance = mean(y * y)
    deviation = np.sqrt(variance + epsilon)
    y /= deviation
    return y, lambda dy: (dy - mean(dy) - y * mean(dy * y)) / deviation, centre, variance


def batch_norm(
    x: Array,
    moving_mean: Array,
    moving_variance: Array,
    *,
    epsilon: float,
    decay: float,
    unbiased: bool = False,
) -> Output:
    """In training, each channel is standardized over the batch (Ioffe and Szegedy 2015).

    In place of a gradient, each statistic gets its whole step, decay·(moving − measured). Keras
    measures the biased variance, except in Keras 2's fused kernel.
    """
    count = x.size // x.shape[-1]
    y, backward, mean, variance = _standardize(x, lambda a: sum_per_channel(a) / count, epsilon)
    if unbiased:
        variance = variance * (count / max(count - 1, 1))

    def gradient(dy: Array, dmean: Array, dvariance: Array) -> None:
        dmean[...] = decay * (moving_mean - mean)
        dvariance[...] = decay * (moving_variance - variance)

    return y, backward, gradient


def fixed_norm(x: Array, moving_mean: Array, moving_variance: Array, *, epsilon: float) -> Output:
    """Batch normalization at inference, or frozen: the statistics stand in for the batch's."""
    deviation = np.sqrt(moving_variance + epsilon)
    return (x - moving_mean) / deviation, lambda dy: dy / deviation, None


def preset_norm(x: Array, mean: ArrayLike, variance: ArrayLike) -> Output:
    """y = (x − mean)/max(√variance, 1e-7), with statistics that were measured beforehand."""
    deviation = np.maximum(np.sqrt(np.asarray(variance, x.dtype)), 1e-7)
    return (x - np.asarray(mean, x.dtype)) / deviation, lambda dy: dy / deviation, None


def layer_norm(x: Array, *, epsilon: float) -> Output:
    """Each position is standardized over its channels (Ba et al. 2016)."""
    channels = x.shape[-1]
    y, backward, *_ = _standardize(
        x, lambda a: np.einsum("...c->...", a)[..., None] / channels, epsilon
    )
    return y, backward, None


def group_norm(x: Array, *, epsilon: float, groups: int) -> Output:
    """Each example is standardized over all positions of a run of channels (Wu and He 2018)."""
    positions = tuple(range(1, x.ndim - 1))

    def mean(a: Array) -> Array:
        per_group = a.mean(axis=positions).reshape(len(a), groups, -1).mean(axis=-1)
        return np.expand_dims(per_group.repeat(a.shape[-1] // groups, axis=1), positions)

    y, backward, *_ = _standardize(x, mean, epsilon)
    return y, backward, None


def scale(x: Array, gamma: Array) -> Output:
    """y = x·γ, with one γ for each channel."""
    return x * gamma, lambda dy: dy * gamma, lambda dy, dgamma: sum_per_channel(dy * x, dgamma)
