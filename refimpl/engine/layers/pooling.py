"""Layers that shrink an image without weights."""

import math

import numpy as np

from refimpl.engine.layers import Output
from refimpl.engine.layers.windows import Windows
from refimpl.weights import Array


def max_pool(x: Array, *, windows: Windows) -> Output:
    """y = each window's largest pixel, which gets all of dy. Of equal pixels, the first wins."""
    padded = windows.pad(x, -np.inf)
    y = padded[windows.taps[0]].copy(order="K")
    for tap in windows.taps[1:]:
        np.maximum(y, padded[tap], out=y)

    def backward(dy: Array) -> Array:
        dx, unclaimed = windows.zeros(x), np.empty_like(y)
        unclaimed[...] = dy
        for tap in windows.taps:
            claimed = unclaimed * (padded[tap] == y)
            dx[tap] += claimed
            unclaimed -= claimed
        return dx[windows.inside]

    return y, backward, None


def average_pool(x: Array, *, windows: Windows) -> Output:
    """y = the mean of each window's real pixels: padding is not counted."""

    def window_sums(image: Array) -> Array:
        padded = windows.pad(image)
        return sum((padded[tap] for tap in windows.taps[1:]), padded[windows.taps[0]])

    counts = window_sums(np.ones_like(x[:1, :, :, :1]))

    def backward(dy: Array) -> Array:
        dx, share = windows.zeros(x), dy / counts
        for tap in windows.taps:
            dx[tap] += share
        return dx[windows.inside]

    return window_sums(x) / counts, backward, None


def global_average_pool(x: Array) -> Output:
    """y = each channel's mean over the whole example."""
    axes = tuple(range(1, x.ndim - 1))

    def backward(dy: Array) -> Array:
        dx = np.empty_like(x)
        dx[...] = np.expand_dims(dy, axes) / math.prod(x.shape[1:-1])
        return dx

    return x.mean(axis=axes), backward, None
