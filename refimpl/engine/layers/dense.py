"""The pieces of a fully connected layer."""

import numpy as np

from refimpl.engine.layers import Output
from refimpl.engine.layers.windows import sum_per_channel
from refimpl.weights import Array


def dense(x: Array, kernel: Array) -> Output:
    """y = x·K, so dx = dy·Kᵀ and dK = xᵀ·dy."""
    inputs, units = kernel.shape
    rows = x.reshape(-1, inputs)

    def backward(dy: Array) -> Array:
        return (dy.reshape(-1, units) @ kernel.T).reshape(x.shape)

    def gradient(dy: Array, dkernel: Array) -> None:
        np.matmul(rows.T, dy.reshape(-1, units), out=dkernel)

    return (rows @ kernel).reshape(*x.shape[:-1], units), backward, gradient


def add_bias(x: Array, bias: Array) -> Output:
    """y = x + b, so dx = dy, and db sums dy over everything that shares b."""
    return x + bias, lambda dy: dy, sum_per_channel


def reshape(x: Array, *, shape: tuple[int, ...]) -> Output:
    return x.reshape(len(x), *shape), lambda dy: dy.reshape(x.shape), None
