"""Depthwise convolution, and the explicit padding that mobile networks put in front of it."""

import numpy as np

from refimpl.engine.layers import Output
from refimpl.engine.primitives.products import sum_per_channel
from refimpl.engine.primitives.windows import Windows, filled
from refimpl.weights import Array


def convolve_depthwise(x: Array, kernel: Array, *, windows: Windows) -> Output:
    """y[r, c, k] = Σᵢⱼ x[r + i, c + j, k]·K[i, j, k]: no channel meets another.

    With m filters for each channel, every channel of x is first repeated m times.
    """
    filters = kernel.shape[-1]
    wide = x.repeat(filters, axis=-1) if filters > 1 else x
    cells = kernel.reshape(*kernel.shape[:2], -1)
    y = filled(wide, windows.positions)
    for cell, (positions, pixels) in windows.taps.items():
        y[positions] += wide[pixels] * cells[cell]

    def backward(dy: Array) -> Array:
        dx = filled(wide, windows.image)
        for cell, (positions, pixels) in windows.taps.items():
            dx[pixels] += dy[positions] * cells[cell]
        return dx.reshape(*x.shape, filters).sum(axis=-1) if filters > 1 else dx

    def gradient(dy: Array, dkernel: Array) -> None:
        dkernel[...] = 0
        for cell, (positions, pixels) in windows.taps.items():
            dkernel[cell] = sum_per_channel(wide[pixels] * dy[positions]).reshape(-1, filters)

    return y, backward, gradient


def zero_pad(x: Array, *, borders: tuple[tuple[int, int], ...]) -> Output:
    """y = x inside a border of zeros: ((top, bottom), (left, right))."""
    (top, bottom), (left, right) = borders
    height, width = x.shape[1:3]
    inside = np.s_[:, top : top + height, left : left + width]
    y = filled(x, (top + height + bottom, left + width + right))
    y[inside] = x
    return y, lambda dy: dy[inside], None
