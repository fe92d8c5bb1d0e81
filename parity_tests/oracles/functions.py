"""Functions of single values, and of rows."""

import statistics

import numpy as np


def f32(value):
    return float(np.float32(value))


# TensorFlow divides by √2 in float32, which widens the distribution a little.
_normal_cdf = np.vectorize(statistics.NormalDist(0, f32(2**0.5) / 2**0.5).cdf)

ACTIVATIONS = {
    None: lambda x: x,
    "linear": lambda x: x,
    "relu": lambda x: np.where(x > 0, x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "swish": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * _normal_cdf(x),
}
