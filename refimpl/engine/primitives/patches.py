"""`patches_of(x, windows)` stands for the matrix that has every window's pixels as one row.

That matrix, often called im2col, would hold each pixel once for each cell of the window. It is
never built whole: these are the three things that convolution does with it.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from refimpl.engine.primitives.products import product
from refimpl.engine.primitives.windows import Windows, batch_first, filled, pixels_first
from refimpl.weights import Array

_MANY_CHANNELS = 128


def patches_of(x: Array, windows: Windows) -> "Strips | Cells":
    channels = x.shape[-1]
    has_short_rows = len(x) * windows.positions[1] <= 4 * channels
    if channels >= _MANY_CHANNELS and has_short_rows:
        return Cells(x, windows)
    return Strips(x, windows)


class Strips:
    """One product for each row of pixels, which is small enough for the cache."""

    def __init__(self, x: Array, windows: Windows) -> None:
        self.x = x
        self.windows = windows
        padded = windows.pad(x)
        # Each is [rows, columns × batch, window × channels]. Without dilation there is only one.
        self.parts = [(rows, _views(padded[:, rows], windows)) for rows in windows.interleaved_rows]

    def times(self, matrix: Array) -> Array:
        """patches @ matrix, as images."""
        height, width = self.windows.positions
        y = np.empty((height, width * len(self.x), matrix.shape[1]), self.x.dtype)
        for rows, part in self.parts:
            product(part, matrix, out=y[rows])
        return _to_images(y, len(self.x))

    def transposed_times(self, images: Array, out: Array) -> None:
        """patches.T @ images, where each pixel of `images` is one row."""
        out[...] = sum(
            product(part.swapaxes(1, 2), _to_rows(images)[rows]).sum(axis=0)
            for rows, part in self.parts
        )

    def fold(self, images: Array, matrix: Array) -> Array:
        """The reverse of taking patches: adds each row of images @ matrix to its pixels."""
        folded = filled(self.x, self.windows.image)
        # [i, j, the channels of `images`, the channels of x]
        cells = matrix.reshape(len(matrix), *self.windows.size, -1).transpose(1, 2, 0, 3).copy()
        for cell, (positions, pixels) in self.windows.taps.items():
            share = product(_to_rows(images[positions]), cells[cell])
            folded[pixels] += _to_images(share, len(self.x))
        return folded


class Cells:
    """The same with one product for each cell of the window, for a kernel too large for the cache.

    It is then read only once, and padding, which is much of a small image, is never multiplied.
    """

    def __init__(self, x: Array, windows: Windows) -> None:
        self.x = x
        self.windows = windows
        self.pixels = {cell: _to_matrix(x[pixels]) for cell, (_, pixels) in windows.taps.items()}

    def times(self, matrix: Array) -> Array:
        cells = matrix.reshape(*self.windows.size, -1, matrix.shape[1])
        y = filled(self.x, self.windows.positions, channels=matrix.shape[1])
        for cell, (positions, _) in self.windows.taps.items():
            _add_matrix(y[positions], product(self.pixels[cell], cells[cell]))
        return y

    def transposed_times(self, images: Array, out: Array) -> None:
        cells = out.reshape(*self.windows.size, -1, out.shape[1])
        for cell in np.ndindex(self.windows.size):
            if tap := self.windows.taps.get(cell):
                product(self.pixels[cell].T, _to_matrix(images[tap[0]]), out=cells[cell])
            else:  # it only ever lies on padding
                cells[cell] = 0

    def fold(self, images: Array, matrix: Array) -> Array:
        cells = matrix.T.reshape(*self.windows.size, -1, len(matrix))
        folded = filled(self.x, self.windows.image)
        for cell, (positions, pixels) in self.windows.taps.items():
            _add_matrix(folded[pixels], product(_to_matrix(images[positions]), cells[cell].T))
        return folded


def _to_matrix(images: Array) -> Array:
    return pixels_first(images).reshape(-1, images.shape[-1])


def _add_matrix(images: Array, matrix: Array) -> None:
    images += batch_first(matrix.reshape(pixels_first(images).shape))


def _to_rows(images: Array) -> Array:
    """One matrix for each row of pixels: [rows, columns × batch, channels]."""
    return pixels_first(images).reshape(images.shape[1], -1, images.shape[-1])


def _to_images(rows: Array, batch: int) -> Array:
    return batch_first(rows.reshape(len(rows), -1, batch, rows.shape[-1]))


def _views(x: Array, windows: Windows) -> Array:
    """Copies only vertical strips, one window wide.

    Within a strip, each window is one stretch of memory, so the overlapping patches are views
    (Cho and Brand 2017).
    """
    across = sliding_window_view(x, windows.span[1], axis=2)
    across = across[:, :, :: windows.strides[1], :, :: windows.dilation[1]]
    strips = np.ascontiguousarray(across.transpose(2, 0, 1, 4, 3))
    strips = strips.reshape(-1, *strips.shape[2:])  # [columns × batch, height, j, channels]
    down = sliding_window_view(strips, windows.size[0], axis=1)[:, :: windows.strides[0]]
    patches = down.transpose(1, 0, 4, 2, 3)  # [rows, columns × batch, i, j, channels]
    return patches.reshape(*patches.shape[:2], -1)
