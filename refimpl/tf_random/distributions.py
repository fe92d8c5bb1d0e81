"""Random words turned into uniform and normal numbers, in TensorFlow's way."""

import numpy as np

from refimpl.tf_random.philox import Stream
from refimpl.weights import Array


def uniform(stream: Stream, count: int, dtype: str) -> Array:
    return _unit_interval(stream.words(count * np.dtype(dtype).itemsize // 4), dtype)


def normal(stream: Stream, count: int, dtype: str) -> Array:
    return _box_muller(uniform(stream, count + count % 2, dtype))[:count]


def truncated_normal(stream: Stream, count: int, dtype: str) -> Array:
    """Normal numbers within ±2. Each small group has its own stretch of the stream to draw from."""
    size = 16 // np.dtype(dtype).itemsize  # one block's worth
    groups = np.empty((-(-count // size), size), dtype)
    filled = np.zeros(len(groups), int)
    waiting = np.arange(len(groups))
    attempt = 0
    while len(waiting):
        words = stream.blocks(waiting * 64 * size + attempt).ravel()
        for candidates in _box_muller(_unit_interval(words, dtype)).reshape(-1, size).T:
            wanted = (abs(candidates) < 2) & (filled[waiting] < size)
            takers = waiting[wanted]
            groups[takers, filled[takers]] = candidates[wanted]
            filled[takers] += 1
        waiting = waiting[filled[waiting] < size]
        attempt = attempt + 1
    return groups.ravel()[:count]


def _unit_interval(words: Array, dtype: str) -> Array:
    """The low bits become the fraction: 23 of one word, or 52 of two."""
    if dtype == "float32":
        return (words & np.uint32(2**23 - 1)).astype(dtype) / np.float32(2**23)
    return ((words[::2] % 2**20) * 2.0**32 + words[1::2]) / 2.0**52


def _box_muller(uniforms: Array) -> Array:
    dtype = uniforms.dtype

    def rounded(function: np.ufunc, x: Array) -> Array:
        # NumPy's float32 functions vary with the processor; its float64 ones, rounded, do not.
        return function(x, dtype=np.float64).astype(dtype)

    radius = np.sqrt(-2 * rounded(np.log, np.maximum(uniforms[::2], 1e-7)))
    angle = (2 * np.pi * uniforms[1::2].astype(np.float64)).astype(dtype)
    return np.stack([radius * rounded(np.sin, angle), radius * rounded(np.cos, angle)], 1).ravel()
