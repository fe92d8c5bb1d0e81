"""Each loss, for each row of a batch, and its gradient with respect to the model's output.

On probabilities, TFF clips to [ε, 1 − ε] first, and a clipped value passes no gradient back.
So a confidently wrong example teaches nothing. Plain Keras recovers the logits instead.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from refimpl.backend import Batch
from refimpl.descriptions import losses
from refimpl.descriptions.fields import implementation
from refimpl.engine.labels import read_labels
from refimpl.engine.layers.activations import sigmoid
from refimpl.engine.objective import MetricSums
from refimpl.weights import Array

EPSILON = 1e-7


def score_and_gradient(loss: losses.Loss, output: Array, batch: Batch) -> tuple[MetricSums, Array]:
    """The batch's score, and the gradient of its mean loss."""
    formula = implementation(LOSSES, loss, "NumpyBackend")
    labels = read_labels(loss, batch, output)
    rows = output.reshape(-1, output.shape[-1])  # one for each label
    each, gradient = (formula.on_logits if loss.from_logits else formula.on_outputs)(
        rows, labels.targets
    )
    if labels.weights is not None:
        each = each * labels.weights
        gradient *= labels.weights[:, None]
    gradient /= labels.divisor

    correct = formula.correct(rows, labels.given, loss.from_logits)[labels.counted]
    total = float(each.sum()) * (len(output) / labels.divisor)  # TFF weights a batch by its rows
    score = MetricSums(total, float(correct.sum()), len(output), 1, len(correct))
    return score, gradient.reshape(output.shape)


def _clip(p: Array) -> Array:
    epsilon = p.dtype.type(EPSILON)
    return np.minimum(np.maximum(p, epsilon), p.dtype.type(1) - epsilon)


def _log_softmax(z: Array) -> Array:
    z = z - z.max(axis=1, keepdims=True)
    return z - np.log(np.exp(z).sum(axis=1, keepdims=True))


def _sparse(p: Array, y: Array) -> tuple[Array, Array]:
    """−log(q[y]/Σq) with q = clip(p), so dq = 1/Σq − onehot(y)/q."""
    q = _clip(p)
    label = (np.arange(len(y)), y)
    total = q.sum(axis=1)
    chosen = q[label]
    dq = (1 / total).repeat(q.shape[1]).reshape(q.shape)
    dq[label] -= 1 / chosen
    return np.log(total / chosen), dq * (q == p)


def _sparse_logits(z: Array, y: Array) -> tuple[Array, Array]:
    """−log softmax(z)[y], so dz = softmax(z) − onehot(y)."""
    log_p = _log_softmax(z)
    label = (np.arange(len(y)), y)
    dz = np.exp(log_p)
    dz[label] -= 1
    return -log_p[label], dz


def _categorical(p: Array, y: Array) -> tuple[Array, Array]:
    """−Σ y·log q with q = clip(p/Σp)."""
    total = p.sum(axis=1, keepdims=True)
    share = p / total
    q = _clip(share)
    dshare = -y / q * (q == share)
    return -(y * np.log(q)).sum(axis=1), (
        dshare - (dshare * share).sum(axis=1, keepdims=True)
    ) / total


def _categorical_logits(z: Array, y: Array) -> tuple[Array, Array]:
    """−Σ y·log softmax(z). TensorFlow's dz = softmax(z) − y assumes that each y sums to 1."""
    log_p = _log_softmax(z)
    return -(y * log_p).sum(axis=1), np.exp(log_p) - y


def _binary(p: Array, y: Array) -> tuple[Array, Array]:
    """The mean over outputs of −y·log(q + ε) − (1 − y)·log(1 − q + ε), with q = clip(p)."""
    q = _clip(p)
    outputs = p.shape[1]
    yes, no = q + EPSILON, 1 - q + EPSILON
    total = -(y * np.log(yes) + (1 - y) * np.log(no)).sum(axis=1)
    return total / outputs, ((1 - y) / no - y / yes) * (q == p) / outputs


def _binary_logits(z: Array, y: Array) -> tuple[Array, Array]:
    """The mean over outputs of log(1 + exp(z)) − y·z, so dz = sigmoid(z) − y."""
    outputs = z.shape[1]
    return np.add(np.logaddexp(0.0, z), -y * z).sum(axis=1) / outputs, (sigmoid(z)[0] - y) / outputs


def _squared_error(z: Array, y: Array) -> tuple[Array, Array]:
    """The mean over outputs of (z − y)²."""
    error = z - y
    outputs = z.shape[1]
    return (error * error).sum(axis=1) / outputs, 2 * error / outputs


def _absolute_error(z: Array, y: Array) -> tuple[Array, Array]:
    """The mean over outputs of |z − y|."""
    error = z - y
    return abs(error).mean(axis=1), np.sign(error) / z.shape[1]


def _sparse_correct(output: Array, y: Array, from_logits: bool) -> Array:
    return output.argmax(axis=1) == y


def _categorical_correct(output: Array, y: Array, from_logits: bool) -> Array:
    return _sparse_correct(output, y.argmax(axis=1), from_logits)


def _binary_correct(output: Array, y: Array, from_logits: bool) -> Array:
    """A row with several outputs can be partly correct."""
    predicted = output > (0.0 if from_logits else 0.5)
    return (predicted == y).mean(axis=1)


def _none_correct(output: Array, y: Array, from_logits: bool) -> Array:
    return np.zeros(len(y))


class Formula(NamedTuple):
    on_outputs: Callable[[Array, Array], tuple[Array, Array]]
    on_logits: Callable[[Array, Array], tuple[Array, Array]]
    correct: Callable[[Array, Array, bool], Array]  # how far each row is


LOSSES: dict[type, Formula] = {
    losses.SparseCategoricalCrossentropy: Formula(_sparse, _sparse_logits, _sparse_correct),
    losses.CategoricalCrossentropy: Formula(
        _categorical, _categorical_logits, _categorical_correct
    ),
    losses.BinaryCrossentropy: Formula(_binary, _binary_logits, _binary_correct),
    losses.MeanSquaredError: Formula(_squared_error, _squared_error, _none_correct),
    losses.MeanAbsoluteError: Formula(_absolute_error, _absolute_error, _none_correct),
}
