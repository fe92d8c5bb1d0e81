"""Functions without weights that act on each value, or on each row."""

import math

import numpy as np

from refimpl.engine.layers import Output
from refimpl.weights import Array


def relu(x: Array) -> Output:
    """y = max(x, 0). The slope at 0 is 0, as in TensorFlow."""
    return np.maximum(x, 0.0), lambda dy: dy * (x > 0), None


def softmax(x: Array) -> Output:
    """y = exp(x) / Σ exp(x), so dx = y·(dy − Σ dy·y)."""
    y = np.exp(x - x.max(axis=-1, keepdims=True))  # the shift cancels, and prevents overflow
    y /= y.sum(axis=-1, keepdims=True)
    return y, lambda dy: y * (dy - (dy * y).sum(axis=-1, keepdims=True)), None


def tanh(x: Array) -> Output:
    y = np.tanh(x)
    return y, lambda dy: dy * (1 - y * y), None


def sigmoid(x: Array) -> Output:
    y = 1 / (1 + np.exp(-x))
    return y, lambda dy: dy * y * (1 - y), None


def linear(x: Array) -> Output:
    return x, lambda dy: dy, None


def elu(x: Array) -> Output:
    """y = x above 0, and exp(x) − 1 below."""
    below = np.expm1(np.minimum(x, 0.0))
    return np.maximum(x, 0.0) + below, lambda dy: dy * (below + 1), None


def swish(x: Array) -> Output:
    """y = x·s with s = sigmoid(x), so dx = dy·(s + y·(1 − s))."""
    s = sigmoid(x)[0]
    y = x * s
    return y, lambda dy: dy * (s + y * (1 - s)), None


def gelu(x: Array) -> Output:
    """y = x·Φ(x) for the normal distribution Φ, so dx = dy·(Φ(x) + x·Φ′(x))."""
    root_two = float(np.float32(math.sqrt(2)))  # as TensorFlow rounds it, even in float64
    z = x / root_two
    below = (1 + _erf(z).astype(x.dtype)) / 2
    return x * below, lambda dy: dy * (below + z * np.exp(-z * z) / math.sqrt(math.pi)), None


_erf = np.frompyfunc(math.erf, 1, 1)


def general_relu(x: Array, *, slope: float, threshold: float, ceiling: float) -> Output:
    """y = min(x, ceiling) above the threshold, and slope·(x − threshold) elsewhere."""
    above = x > threshold
    y = np.minimum(x, ceiling) * above + slope * np.minimum(x - threshold, 0.0)

    def backward(dy: Array) -> Array:
        return dy * (above & (x < ceiling)) + slope * dy * ~above

    return y, backward, None


def rescale(x: Array, *, scale: float, offset: float) -> Output:
    return x * scale + offset, lambda dy: dy * scale, None
