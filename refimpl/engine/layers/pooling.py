"""Layers that shrink an image without weights."""

import math

import numpy as np

from refimpl.engine.layers import Output
from refimpl.engine.primitives.windows import Windows, filled
from refimpl.weights import Array


def max_pool(x: Array, *, windows: Windows) -> Output:
    """y = each window's largest pixel, which gets all of dy. Of equal pixels, the first wins."""
    y = filled(x, windows.positions, -np.inf)
    for positions, pixels in windows.taps.values():
        np.maximum(y[positions], x[pixels], out=y[positions])

    def backward(dy: Array) -> Array:
        dx = filled(x, windows.image)
        unclaimed = np.ones_like(y, bool)
        for positions, pixels in windows.taps.values():
            wins = (x[pixels] == y[positions]) & unclaimed[positions]
            unclaimed[positions] ^= wins
            if windows.overlap:
                dx[pixels] += dy[positions] * wins
            else:  # the same without the sum, which saves a third of the time
                np.multiply(dy[positions], wins, out=dx[pixels])
        return dx

    return y, backward, None


def average_pool(x: Array, *, windows: Windows) -> Output:
    """y = the mean of each window's real pixels: padding is not counted."""
    y = filled(x, windows.positions)
    counts = np.zeros((1, *windows.positions, 1), x.dtype)
    for positions, pixels in windows.taps.values():
        y[positions] += x[pixels]
        counts[positions] += 1

    def backward(dy: Array) -> Array:
        dx = filled(x, windows.image)
        share = dy / counts
        for positions, pixels in windows.taps.values():
            dx[pixels] += share[positions]
        return dx

    return y / counts, backward, None


def global_average_pool(x: Array) -> Output:
    """y = each channel's mean over the whole example."""
    axes = tuple(range(1, x.ndim - 1))

    def backward(dy: Array) -> Array:
        dx = np.empty_like(x)
        dx[...] = np.expand_dims(dy, axes) / math.prod(x.shape[1:-1])
        return dx

    return x.mean(axis=axes), backward, None


def global_max_pool(x: Array) -> Output:
    """y = each channel's largest value. Unlike in `max_pool`, equal ones split dy between them."""
    axes = tuple(range(1, x.ndim - 1))
    y = x.max(axis=axes, keepdims=True)

    def backward(dy: Array) -> Array:
        wins = (x == y).astype(x.dtype)
        return wins * (dy.reshape(y.shape) / wins.sum(axis=axes, keepdims=True))

    return y.squeeze(axes), backward, None
