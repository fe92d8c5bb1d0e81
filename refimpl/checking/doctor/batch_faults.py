"""Faults that show in one client's examples, before any training."""

import math
from collections.abc import Iterator

import numpy as np

from refimpl.checking.doctor.model_under_test import Patient
from refimpl.checking.doctor.report import Caution
from refimpl.checking.findings import Cause
from refimpl.descriptions.losses import (
    CategoricalCrossentropy,
    MeanSquaredError,
    SparseCategoricalCrossentropy,
)
from refimpl.weights import Array

_SMALLEST_IMAGE = 8  # pixels a side
_BACKGROUND = 0.4  # the least share of an image that its background takes
_LARGE_PIXEL = 4.0
_LARGE_FEATURE = 50.0


def unusable(patient: Patient, x: Array, y: Array) -> Iterator[Cause]:
    """What would make TFF fail the round, or train on the wrong targets."""
    wanted = patient.input_shape
    sizes = zip(wanted, x.shape[1:], strict=False)
    if x.ndim != len(wanted) + 1 or any(size not in (None, found) for size, found in sizes):
        evidence = f"The model takes examples of shape {wanted}, but x has shape {x.shape}."
        fix = f"Reshape x to {(-1, *wanted)}, or change the model."
        if x.shape == wanted:
            evidence, fix = f"x is one example, of shape {wanted}.", "Batch the examples first."
        yield Cause("input-shape", evidence, fix)
        return
    if patient.vocabulary and (bad := _not_indices(x, patient.vocabulary)).size:
        evidence = f"The Embedding takes 0 to {patient.vocabulary - 1}, but x holds {bad[0]}."
        yield Cause("tokens-out-of-range", evidence, "Raise its input_dim, or renumber.")
    if y.dtype.kind not in "fiub":
        fix = (
            "Number the classes: names, y = np.unique(labels, return_inverse=True), on all clients."
        )
        yield Cause("label-form", f"The labels are not numbers ({y.dtype}).", fix)
    elif y.shape[:1] != x.shape[:1]:
        evidence = f"x has shape {x.shape}, but y has shape {y.shape}."
        yield Cause("label-form", evidence, "Give one label for each row.")
    elif isinstance(patient.loss, SparseCategoricalCrossentropy):
        yield from _class_numbers(y, patient.output_size)
    elif patient.loss:
        yield from _targets(patient, y)


def _not_indices(values: Array, count: int) -> Array:
    return values[(values < 0) | (values >= count) | (values != np.floor(values))]


def _class_numbers(y: Array, classes: int) -> Iterator[Cause]:
    if y.shape[1:] not in [(), (1,)]:
        evidence = f"The loss takes one class number a row, but y has shape {y.shape}."
        fix = "For one-hot rows use CategoricalCrossentropy, or pass y.argmax(axis=1)."
        yield Cause("label-form", evidence, fix)
    elif (fractions := y[y != np.floor(y)]).size:
        evidence = f"The loss takes class numbers, but a label is {fractions[0]:g}."
        fix = "Drop rows without a label; for quantities, use MeanSquaredError."
        yield Cause("label-form", evidence, fix)
    elif (bad := _not_indices(y, classes)).size:
        evidence = f"{classes} outputs allow labels 0 to {classes - 1}, but one is {bad.max():g}."
        fix = "Give the last layer one output for each class, and number the classes from 0."
        yield Cause("labels-out-of-range", evidence, fix)


def _targets(patient: Patient, y: Array) -> Iterator[Cause]:
    name, width = type(patient.loss).__name__, patient.output_size
    fix = "For class numbers from 0, use SparseCategoricalCrossentropy."
    if y.shape[1:] != (width,) and not (width == 1 and y.ndim == 1):
        evidence = f"{name} takes {width} values a row, but y has shape {y.shape}."
        yield Cause("label-form", evidence, fix)
    elif isinstance(patient.loss, MeanSquaredError):
        return
    elif (bad := y[(y < 0) | (y > 1)]).size:
        evidence = f"{name} takes labels from 0 to 1, but one is {bad[0]:g}."
        yield Cause("labels-out-of-range", evidence, f"Write no as 0 and yes as 1. {fix}")
    elif isinstance(patient.loss, CategoricalCrossentropy):
        totals = y.reshape(len(y), width).sum(axis=1)
        if (bad := totals[np.abs(totals - 1) > 0.01]).size:
            evidence = f"{name} takes rows that sum to 1, but one sums to {bad[0]:g}."
            fix = (
                "tf.one_hot gives zeros past its depth. For several labels, use BinaryCrossentropy."
            )
            yield Cause("label-form", evidence, fix)


def classes_of(patient: Patient, y: Array) -> set[float] | None:
    """The classes that occur, where labels are classes."""
    if patient.loss is None or isinstance(patient.loss, MeanSquaredError):
        return None
    y = y.reshape(len(y), -1)
    if isinstance(patient.loss, CategoricalCrossentropy):
        return set(y.argmax(axis=1).tolist())
    return set(np.unique(np.rint(y)).tolist()) if y.shape[1] == 1 else None


def badly_scaled(patient: Patient, x: Array) -> Iterator[Cause]:
    """Judged where the first kernel meets the input, so that a Rescaling layer counts."""
    seen = patient.first_kernel_input(x)
    if seen is None or not np.isfinite(seen).all():
        return
    low, high = float(seen.min()), float(seen.max())
    pixels = _is_image(x) and x.min() >= 0 and x.max() <= 255
    if pixels and low >= 0 and high > _LARGE_PIXEL:
        evidence = f"The first kernel sees pixels of up to {high:.3g}, so steps are far too large."
        yield Cause("unscaled-pixels", evidence, "Scale them to between 0 and 1, as in x / 255.")
    elif pixels and low >= 0 and 0 < high <= 1.001 / 255:
        evidence = f"The first kernel sees pixels of at most {high:.2g}: they were scaled twice."
        yield Cause("unscaled-pixels", evidence, "Divide by 255 once; EMNIST's already are.")
    elif (peak := max(-low, high)) > _LARGE_FEATURE:
        evidence = (
            f"The first kernel sees values of size {peak:.3g}, so steps may be far too large."
        )
        fix = "Standardize each feature, with the same mean and deviation on every client."
        yield Caution("unscaled-features", evidence, fix)
    bright, dark = np.mean(seen >= 0.95 * high), np.mean(seen <= 0.05 * high)
    if pixels and 0 <= low < high and bright > max(_BACKGROUND, 2 * dark):
        evidence = (
            f"{bright:.0%} of the pixels are at the brightest value, as in EMNIST, whose "
            "background is 1. Training can be slower, and weights trained on MNIST will fail."
        )
        yield Caution("inverted-pixels", evidence, "Use 1 - x, once x is between 0 and 1.")


def _is_image(x: Array) -> bool:
    """Height and width, with few channels; or a flat square of fractions or whole numbers."""
    if x.ndim == 2:
        side, top = math.isqrt(x.shape[1]), x.max()
        graded = top <= 1 or bool((x == np.floor(x)).all())
        return side * side == x.shape[1] and side >= _SMALLEST_IMAGE and graded
    return x.ndim > 2 and min(x.shape[1:3]) >= _SMALLEST_IMAGE and math.prod(x.shape[3:]) <= 4
