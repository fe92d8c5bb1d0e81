"""The classifier that the lessons train by hand: one matrix, from 64 pixels to 10 classes."""

import numpy as np

from refimpl.data.digits import load_digits
from refimpl.data.examples import Examples
from refimpl.descriptions.layers import Dense
from refimpl.descriptions.model import Model
from refimpl.weights import Array

SOFTMAX = Model([Dense(10, "softmax", use_bias=False)], input_shape=(64,), dtype="float64")


def flat_digits() -> Examples:
    """The 1,797 digits, each as a row of 64 pixels."""
    digits = load_digits()
    return Examples(digits.x.reshape(-1, 64).astype(float), digits.y)


def gradient(w: Array, x: Array, y: Array) -> Array:
    """Of the batch's mean cross-entropy: xᵀ·(softmax(x·w) − onehot(y)) / n."""
    scores = x @ w
    exp = np.exp(scores - scores.max(axis=1, keepdims=True))  # the shift prevents an overflow
    return x.T @ (exp / exp.sum(axis=1, keepdims=True) - np.eye(10)[y]) / len(y)


def accuracy(w: Array, examples: Examples) -> float:
    return float(np.mean((examples.x @ w).argmax(axis=1) == examples.y))
