"""The pieces of a fully connected layer."""

import numpy as np

from refimpl.engine.layers import Output
from refimpl.engine.primitives.products import product, sum_per_channel
from refimpl.weights import Array


def dense(x: Array, kernel: Array) -> Output:
    """y = x·K, so dx = dy·Kᵀ and dK = xᵀ·dy. `product(a, b)` is `a @ b`."""
    inputs, units = kernel.shape
    rows = x.reshape(-1, inputs)  # the layer acts on the last axis

    def backward(dy: Array) -> Array:
        return product(dy.reshape(-1, units), kernel.T).reshape(x.shape)

    def gradient(dy: Array, dkernel: Array) -> None:
        product(rows.T, dy.reshape(-1, units), out=dkernel)

    return product(rows, kernel).reshape(*x.shape[:-1], units), backward, gradient


def add_bias(x: Array, bias: Array) -> Output:
    """y = x + b, so dx = dy, and db sums dy over everything that shares b."""
    return x + bias, lambda dy: dy, sum_per_channel


def reshape(x: Array, *, shape: tuple[int, ...]) -> Output:
    def backward(dy: Array) -> Array:
        dx = np.empty_like(x)  # in x's memory order, which the layers below are quickest on
        dx[...] = dy.reshape(x.shape)
        return dx

    return x.reshape(len(x), *shape), backward, None
