"""A batch's labels in one list, and how much each counts. Plainly, all count alike."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import SAMPLE_WEIGHT
from refimpl.descriptions.losses import (
    BinaryCrossentropy,
    Loss,
    SparseCategoricalCrossentropy,
    uncounted_labels,
)
from refimpl.weights import Array


class Labels(NamedTuple):
    given: Array
    targets: Array  # what the loss is taken against
    weights: Array | None
    divisor: int
    counted: Array | slice  # by the accuracy


def read_labels(loss: Loss, batch: Batch, output: Array) -> Labels:
    """As in Keras, weights leave the mean's divisor as it is, and ignored labels do not."""
    x, y = batch
    given = targets = y.reshape(-1, *y.shape[output.ndim - 1 :])
    divisor = len(given)
    factors = []
    if isinstance(x, Mapping) and SAMPLE_WEIGHT in x:
        factors.append(x[SAMPLE_WEIGHT].ravel())
    if (ignored := getattr(loss, "ignore_class", None)) is not None:
        factors.append(kept := given != ignored)
        targets = given * kept
        divisor = max(int(kept.sum()), 1)
    if by_class := getattr(loss, "class_weight", None):
        table = np.ones(max(output.shape[-1], 2))
        table[: len(by_class)] = by_class
        factors.append(table[_classes(loss, targets)])
    if smoothing := getattr(loss, "label_smoothing", 0.0):
        classes = 2 if isinstance(loss, BinaryCrossentropy) else output.shape[-1]
        targets = given * (1 - smoothing) + smoothing / classes

    uncounted = uncounted_labels(loss)
    return Labels(
        given,
        targets,
        np.prod(factors, axis=0, dtype=output.dtype) if factors else None,
        1 if loss.reduction == "sum" else divisor,
        ~np.isin(given, uncounted) if uncounted else slice(None),
    )


def _classes(loss: Loss, labels: Array) -> Array:
    if isinstance(loss, SparseCategoricalCrossentropy):
        return labels
    return (labels[:, 0] > 0.5).astype(int) if labels.shape[1] == 1 else labels.argmax(axis=1)
