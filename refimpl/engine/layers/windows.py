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
    """Every field is a pair: (down, across)."""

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
    def inside(self) -> Index:
        """The image within its padding. As in TensorFlow, an odd cell of padding goes last."""
        top, left = ((self.padded[axis] - self.image[axis]) // 2 for axis in (0, 1))
        return np.s_[:, top : top + self.image[0], left : left + self.image[1]]

    @cached_property
    def taps(self) -> list[Index]:
        """For each cell of the window, row by row: the padded pixels that it visits."""

        def visits(axis: int, cell: int) -> slice:
            first, stride = cell * self.dilation[axis], self.strides[axis]
            return slice(first, first + (self.positions[axis] - 1) * stride + 1, stride)

        return [(slice(None), visits(0, i), visits(1, j)) for i, j in np.ndindex(self.size)]

    def pad(self, x: Array, fill: float = 0.0) -> Array:
        if self.padded == self.image:
            return x
        padded = np.full_like(x, fill, shape=(len(x), *self.padded, x.shape[-1]))
        padded[self.inside] = x
        return padded

    def zeros(self, x: Array) -> Array:
        """Zeros in the shape of `pad(x)`."""
        return batch_first(np.zeros((*self.padded, len(x), x.shape[-1]), x.dtype))


def batch_first(x: Array) -> Array:
    return x.transpose(2, 0, 1, 3)


def pixels_first(x: Array) -> Array:
    return x.transpose(1, 2, 0, 3)


def sum_per_channel(x: Array, out: Array | None = None) -> Array:
    """The sum over all axes but the last, as a product with ones: several times as fast."""
    rows = (pixels_first(x) if x.ndim == 4 else x).reshape(-1, x.shape[-1])
    return np.matmul(np.ones(len(rows), x.dtype), rows, out=out)
