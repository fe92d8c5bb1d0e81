"""Where a window lies on an image: the geometry that convolution and pooling share.

Images have Keras's shape, [batch, height, width, channels], but lie in memory as
[height, width, batch, channels]. NumPy hides the difference, and taking every other pixel then
moves runs of batch × channels numbers instead of short ones.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from refimpl.weights import Array

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Windows:
    """Sizes and steps come as pairs: (down, across)."""

    image: tuple[int, ...]
    positions: tuple[int, ...]
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...] = (1, 1)

    @cached_property
    def span(self) -> tuple[int, ...]:
        return tuple((self.size[axis] - 1) * self.dilation[axis] + 1 for axis in (0, 1))

    @cached_property
    def padded(self) -> tuple[int, ...]:
        """The image's size once it has grown to hold the last window."""
        reach = [(self.positions[a] - 1) * self.strides[a] + self.span[a] for a in (0, 1)]
        return tuple(map(max, reach, self.image))

    @cached_property
    def before(self) -> tuple[int, ...]:
        """The padding above and to the left. As in TensorFlow, an odd cell goes after."""
        return tuple((self.padded[axis] - self.image[axis]) // 2 for axis in (0, 1))

    @cached_property
    def overlap(self) -> bool:
        return any(span > stride for span, stride in zip(self.span, self.strides, strict=True))

    @cached_property
    def interleaved_rows(self) -> list[slice]:
        """With dilation d, the window's rows are adjacent in an image of every d-th row."""
        every = self.dilation[0]
        return [slice(first, None, every) for first in range(min(every, self.positions[0]))]

    @cached_property
    def taps(self) -> dict[tuple[int, ...], tuple[Index, Index]]:
        """For each cell of the window, row by row: (positions, pixels).

        At those positions of the window, the cell lies on those pixels, and not on padding.
        """
        taps: dict[tuple[int, ...], tuple[Index, Index]] = {}
        for i, j in np.ndindex(self.size):
            if (down := self._visits(0, i)) and (across := self._visits(1, j)):
                taps[i, j] = np.s_[:, down[0], across[0]], np.s_[:, down[1], across[1]]
        return taps

    def _visits(self, axis: int, cell: int) -> tuple[slice, slice] | None:
        stride = self.strides[axis]
        offset = cell * self.dilation[axis] - self.before[axis]
        real = [
            p for p in range(self.positions[axis]) if 0 <= p * stride + offset < self.image[axis]
        ]
        if not real:
            return None
        first, last = real[0], real[-1]
        return slice(first, last + 1), slice(
            first * stride + offset, last * stride + offset + 1, stride
        )

    def pad(self, x: Array) -> Array:
        if self.padded == self.image:
            return x
        top, left = self.before
        height, width = self.image
        padded = np.zeros_like(x, shape=(len(x), *self.padded, x.shape[-1]))
        padded[:, top : top + height, left : left + width] = x
        return padded


def filled(like: Array, size: tuple[int, ...], value: float = 0.0, channels: int = 0) -> Array:
    """New images of `size`, with the batch, dtype and, by default, channels of `like`."""
    return batch_first(np.full((*size, len(like), channels or like.shape[-1]), value, like.dtype))


def batch_first(x: Array) -> Array:
    return x.transpose(2, 0, 1, 3)


def pixels_first(x: Array) -> Array:
    return x.transpose(1, 2, 0, 3)
