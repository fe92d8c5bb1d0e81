"""Convolution, as a dense layer applied to every patch of the image."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refimpl.engine.layers import Output
from refimpl.engine.layers.windows import Windows, batch_first, pixels_first
from refimpl.weights import Array


def convolve(x: Array, kernel: Array, *, windows: Windows) -> Output:
    """y[r, c] = Σᵢⱼ x[r + i, c + j]·K[i, j], with no flip of the kernel, as in Keras."""
    channels, filters = kernel.shape[2:]
    patches = _patches(windows.pad(x), windows)  # [rows, columns × batch, window × channels]

    def to_image(matrices: Array) -> Array:
        return batch_first(matrices.reshape(*windows.positions, len(x), -1))

    def to_matrices(image: Array) -> Array:
        return pixels_first(image).reshape(len(patches), -1, filters)

    def backward(dy: Array) -> Array:
        """Each cell of the kernel hands dy·K[i, j]ᵀ back to the pixels that it touched."""
        dy, dx = to_matrices(dy), windows.zeros(x)
        cells = kernel.reshape(-1, channels, filters).transpose(0, 2, 1).copy()
        for tap, cell in zip(windows.taps, cells, strict=True):
            dx[tap] += to_image(dy @ cell)
        return dx[windows.inside]

    def gradient(dy: Array, dkernel: Array) -> None:
        """dK = patchesᵀ·dy, as for a dense layer."""
        per_row = patches.transpose(0, 2, 1) @ to_matrices(dy)
        per_row.sum(axis=0, out=dkernel.reshape(-1, filters))

    return to_image(patches @ kernel.reshape(-1, filters)), backward, gradient


def _patches(x: Array, windows: Windows) -> Array:
    """Every window's pixels as one row of a matrix.

    Only vertical strips, one window wide, are copied. Within a strip, each window is then one
    stretch of memory, so the overlapping patches are views (Cho and Brand 2017).
    """

    def slide(array: Array, axis: int, along: int) -> Array:
        view = sliding_window_view(array, windows.span[along], axis=axis)
        return view.swapaxes(0, axis)[:: windows.strides[along], ..., :: windows.dilation[along]]

    # [columns, height, batch, channels, j] -> [batch and columns, height, j, channels]
    strips = np.ascontiguousarray(slide(x, axis=2, along=1).transpose(0, 2, 1, 4, 3))
    strips = strips.reshape(-1, *strips.shape[2:])
    # [rows, columns × batch, j, channels, i] -> [rows, columns × batch, i × j × channels]
    patches = slide(strips, axis=1, along=0).transpose(0, 1, 4, 2, 3)
    return patches.reshape(*patches.shape[:2], -1)
