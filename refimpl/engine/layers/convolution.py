"""Convolution, as a dense layer applied to every patch of the image."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refimpl.engine.layers import Output
from refimpl.engine.layers.products import product
from refimpl.engine.layers.windows import Windows, batch_first, filled, pixels_first
from refimpl.weights import Array


def convolve(x: Array, kernel: Array, *, windows: Windows) -> Output:
    """y[r, c] = Σᵢⱼ x[r + i, c + j]·K[i, j], with no flip of the kernel, as in Keras."""
    matrix, padded = kernel.reshape(-1, kernel.shape[-1]), windows.pad(x)
    # Each is [rows, columns × batch, window × channels]. Without dilation there is only one.
    patches = [(rows, _patches(padded[:, rows], windows)) for rows in windows.interleaved_rows]
    y = np.empty((windows.positions[0], windows.positions[1] * len(x), matrix.shape[1]), x.dtype)
    for rows, their_patches in patches:
        product(their_patches, matrix, out=y[rows])

    def backward(dy: Array) -> Array:
        """Each cell of the kernel hands dy·K[i, j]ᵀ back to the pixels that it touched."""
        dx, transposed = filled(x, windows.image), kernel.swapaxes(2, 3).copy()
        for cell, (positions, pixels) in windows.taps.items():
            share = product(_to_rows(dy[positions]), transposed[cell])
            dx[pixels] += _to_images(share, len(x))
        return dx

    def gradient(dy: Array, dkernel: Array) -> None:
        """dK = patchesᵀ·dy, as for a dense layer."""
        shares = (product(each.swapaxes(1, 2), _to_rows(dy)[rows]) for rows, each in patches)
        dkernel[...] = np.reshape(sum(share.sum(axis=0) for share in shares), kernel.shape)

    return _to_images(y, len(x)), backward, gradient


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
    across = sliding_window_view(x, windows.span[1], axis=2)
    across = across[:, :, :: windows.strides[1], :, :: windows.dilation[1]]
    strips = np.ascontiguousarray(across.transpose(2, 0, 1, 4, 3))
    strips = strips.reshape(-1, *strips.shape[2:])  # [columns × batch, height, j, channels]
    down = sliding_window_view(strips, windows.size[0], axis=1)[:, :: windows.strides[0]]
    patches = down.transpose(1, 0, 4, 2, 3)  # [rows, columns × batch, i, j, channels]
    return patches.reshape(*patches.shape[:2], -1)
