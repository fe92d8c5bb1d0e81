"""The pieces of a fully connected layer."""

import numpy as np

from refimpl.engine.layers import Output
from refimpl.engine.layers.products import product
from refimpl.engine.layers.windows import sum_per_channel
from refimpl.weights import Array


def dense(x: Array, kernel: Array) -> Output:
    """y = x·K, so dx = dy·Kᵀ and dK = xᵀ·dy."""
    inputs, units = kernel.shape
    rows = x.reshape(-1, inputs)

    def backward(dy: Array) -> Array:
        # (K·dyᵀ)ᵀ is dy·Kᵀ, up to twice as fast for a large kernel.
        return product(kernel, dy.reshape(-1, units).T.copy()).T.copy().reshape(x.shape)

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
