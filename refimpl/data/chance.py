"""The scores of the best guess that ignores the inputs, which a model that learns must beat."""

from typing import NamedTuple

import numpy as np

from refimpl.descriptions import losses
from refimpl.weights import Array


class Chance(NamedTuple):
    loss: float  # the mean over the labels, whatever the loss's reduction
    accuracy: float | None  # None for regression


def chance(loss: losses.Loss, y: Array) -> Chance:
    """A classifier's best guess is each label's frequency, and its loss is then their entropy."""
    if isinstance(loss, losses.Regression):
        return Chance(float(y.var(axis=0, dtype=np.float64).mean()), None)
    if isinstance(loss, losses.BinaryCrossentropy):
        ones = y.reshape(len(y), -1).mean(axis=0, dtype=np.float64)
        shares = np.stack([ones, 1 - ones])  # [2, outputs]
        return Chance(float(_entropy(shares).mean()), float(shares.max(axis=0).mean()))
    labels = y.argmax(axis=-1) if isinstance(loss, losses.CategoricalCrossentropy) else y
    counted = labels[~np.isin(labels, losses.uncounted_labels(loss))]
    return Chance(float(_entropy(_shares(labels))), float(_shares(counted).max(initial=0)))


def _shares(labels: Array) -> Array:
    return np.unique(labels, return_counts=True)[1] / labels.size


def _entropy(shares: Array) -> Array:
    return -(shares * np.log(np.where(shares > 0, shares, 1))).sum(axis=0)
