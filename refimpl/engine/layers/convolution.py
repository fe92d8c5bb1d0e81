"""Convolution, as a dense layer applied to every patch of the image."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refimpl.engine.layers import Output
from refimpl.engine.layers.products import product
from refimpl.engine.layers.windows import Windows, batch_first, filled, pixels_first
from refimpl.weights import Array


def convolve(x: Array, kernel: Array, *, windows: Windows) -> Output:
    """y[r, c] = Σᵢⱼ x[r + i, c + j]·K[i, j], with no flip of the kernel, as in Keras."""
    matrix = kernel.reshape(-1, kernel.shape[-1])
    patches = _patches(windows.pad(x), windows)  # [rows, columns × batch, window × channels]

    def backward(dy: Array) -> Array:
        """Each cell of the kernel hands dy·K[i, j]ᵀ back to the pixels that it touched."""
        dx, transposed = filled(x, windows.image), kernel.swapaxes(2, 3).copy()
        for cell, (positions, pixels) in windows.taps.items():
            share = product(_to_rows(dy[positions]), transposed[cell])
            dx[pixels] += _to_images(share, len(x))
        return dx

    def gradient(dy: Array, dkernel: Array) -> None:
        """dK = patchesᵀ·dy, as for a dense layer."""
        per_row = product(patches.transpose(0, 2, 1), _to_rows(dy))
        per_row.sum(axis=0, out=dkernel.reshape(matrix.shape))

    return _to_images(product(patches, matrix), len(x)), backward, gradient


def _to_rows(images: Array) -> Array:
    """One matrix for each row of pixels: [rows, columns × batch, channels]."""
    return pixels_first(images).reshape(images.shape[1], -1, images.shape[-1])


def _to_images(rows: Array, batch: int) -> Array:
    return batch_first(rows.reshape(len(rows), -1, batch, rows.shape[-1]))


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
