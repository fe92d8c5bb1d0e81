"""Faults that show in one client's examples, before any training."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import SAMPLE_WEIGHT, fields_of
from refimpl.checking.doctor import thresholds
from refimpl.checking.doctor.model_under_test import InputForm, LayeredModel, ModelUnderTest
from refimpl.checking.doctor.report import Caution
from refimpl.checking.findings import Cause
from refimpl.descriptions.losses import (
    CategoricalCrossentropy,
    Loss,
    SparseCategoricalCrossentropy,
    uncounted_labels,
)
from refimpl.errors import brief
from refimpl.weights import Array

ALL_EMPTY = Cause("empty-client", "No client has any examples.", "Check the data's filters.")
_EMPTY = Caution(
    "empty-client",
    "No examples. An unweighted mean counts such a client as a zero update.",
    "Leave it out when you sample clients.",
)


def check_client(
    model: ModelUnderTest, client: Hashable, batches: Sequence[Batch]
) -> tuple[list[Cause], bool]:
    """What is wrong with this client's examples, and whether it can train on them."""
    if not isinstance(model, LayeredModel):
        return _check_any_inputs(model, client, batches)
    if misfits := [cause for x, y in batches for cause in _check_batch(model, x, y)]:
        return misfits, False
    filled = [(x, y) for x, y in batches if len(y)]
    if not filled:
        return [_EMPTY], False
    sample = [x for x, _ in filled[: thresholds.BATCHES_FOR_SCALE]]
    causes = [
        *(cause for name in model.inputs for cause in _check_scale(model, name, sample)),
        *_check_classes(model.loss, [_label_rows(model, y) for _, y in filled]),
        *_check_padding(model, filled),
    ]
    if non_finite := _first_non_finite(batches):
        return [*causes, _non_finite_data(client, *non_finite)], False
    return causes, True


def count_rows(batch: Batch) -> int:
    x, _ = batch
    return max((len(part) for part in fields_of(x).values() if part.ndim), default=0)


def _check_any_inputs(
    model: ModelUnderTest, client: Hashable, batches: Sequence[Batch]
) -> tuple[list[Cause], bool]:
    """Only the model's own code knows what it takes, so only the rows and NaN are looked at."""
    for x, y in batches:
        for name, part in _named_inputs(x).items():
            if not part.ndim or part.shape[:1] != y.shape[:1]:
                evidence = f"{name} has shape {part.shape}, but y has shape {y.shape}."
                fix = "Batch the examples along the first axis of every array."
                return [Cause("label-form", evidence, fix)], False
    if not any(map(count_rows, batches)):
        return [_EMPTY], False
    if not (non_finite := _first_non_finite(batches)):
        return [], True
    cause = _non_finite_data(client, *non_finite)
    trial = model.train([batches[non_finite[0]]])
    if trial.error or trial.first_non_finite:
        return [cause], False
    # A missing label may be NaN on purpose, and an attention mask −Inf.
    evidence = f"{cause.evidence} That batch's gradients are finite, so the model may mask it."
    return [Caution("non-finite", evidence, "If it is not meant, fill or drop it.")], True


def _named_inputs(x: object) -> dict[str, Array]:
    return {_shown(name): part for name, part in fields_of(x).items()}


def _shown(name: Any) -> str:
    return "x" if name is None else f"x[{name!r}]"


def _inputs_of(model: LayeredModel, x: Any) -> dict[Any, Array]:
    """By the model's names for them. An only input may come under any name."""
    given = {name: part for name, part in fields_of(x).items() if name != SAMPLE_WEIGHT}
    return {None: given.popitem()[1]} if len(given) == len(model.inputs) == 1 else given


def _label_rows(model: LayeredModel, y: Array) -> Array:
    """Each step of a sequence gets a row of its own."""
    axes = len(model.output_shape)
    return y.reshape(math.prod(y.shape[:axes]), *y.shape[axes:])


def _check_batch(model: LayeredModel, x: Any, y: Array) -> Iterator[Cause]:
    """What would make TFF fail the round, or train on the wrong targets."""
    inputs = _inputs_of(model, x)
    if not inputs.keys() >= model.inputs.keys():
        wanted = "one array" if None in model.inputs else f"the inputs {list(model.inputs)}"
        found = "one array" if None in inputs else f"a mapping of {brief(list(inputs))}"
        evidence = f"The model takes {wanted}, but x is {found}."
        yield Cause("input-shape", evidence, "Give one array for each Input, by its name.")
        return
    for name, form in model.inputs.items():
        if misfit := _wrong_shape(_shown(name), inputs[name], form.shape):
            yield misfit
            return
        yield from _check_input(model, _shown(name), inputs[name], form)
    rows = [inputs[name].shape for name in model.inputs]
    yield from _check_labels(model, y, next((it for it in rows if it[:1] != y.shape[:1]), rows[0]))


def _wrong_shape(name: str, x: Array, wanted: tuple[int | None, ...]) -> Cause | None:
    if x.shape == wanted:
        evidence = f"{name} is one example, of shape {wanted}."
        return Cause("input-shape", evidence, "Batch the examples first.")
    if _fits(x.shape[1:], wanted):
        return None
    evidence = f"The model takes examples of shape {wanted}, but {name} has shape {x.shape}."
    return Cause(
        "input-shape", evidence, f"Reshape {name} to {(-1, *wanted)}, or change the model."
    )


def _fits(shape: tuple[int, ...], wanted: tuple[int | None, ...]) -> bool:
    sizes = zip(wanted, shape, strict=False)
    return len(shape) == len(wanted) and all(size in (None, found) for size, found in sizes)


def _check_input(model: LayeredModel, name: str, x: Array, form: InputForm) -> Iterator[Cause]:
    if model.batch_size not in (None, len(x)):
        evidence = f"The model takes batches of exactly {model.batch_size}, but one has {len(x)}."
        fix = f"Use batch({model.batch_size}, drop_remainder=True), or leave the size open."
        yield Cause("input-shape", evidence, fix)
    if form.vocabulary and (bad := _not_indices(x, form.vocabulary)).size:
        evidence = f"The Embedding takes 0 to {form.vocabulary - 1}, but {name} holds {bad[0]}."
        yield Cause("tokens-out-of-range", evidence, "Raise its input_dim, or renumber.")


def _check_labels(model: LayeredModel, y: Array, x_shape: tuple[int, ...]) -> Iterator[Cause]:
    *steps, width = model.output_shape
    assert width
    if y.dtype.kind not in "fiub":
        fix = (
            "Number the classes: names, y = np.unique(labels, return_inverse=True), on all clients."
        )
        yield Cause("label-form", f"The labels are not numbers ({y.dtype}).", fix)
    elif y.shape[:1] != x_shape[:1]:
        evidence = f"x has shape {x_shape}, but y has shape {y.shape}."
        yield Cause("label-form", evidence, "Give one label for each row.")
    elif not _fits(y.shape[1 : len(steps) + 1], tuple(steps)):
        evidence = f"An example's outputs have shape {model.output_shape}, but y has {y.shape}."
        fix = "Give a label for each step. For one an example, use return_sequences=False or pool."
        yield Cause("label-form", evidence, fix)
    elif isinstance(model.loss, SparseCategoricalCrossentropy):
        yield from _check_class_numbers(_label_rows(model, y), width, model.loss.ignore_class)
    elif model.loss:
        yield from _check_targets(model.loss, _label_rows(model, y), width)


def _not_indices(values: Array, count: int) -> Array:
    return values[(values < 0) | (values >= count) | (values != np.floor(values))]


def _check_class_numbers(y: Array, classes: int, ignored: int | None) -> Iterator[Cause]:
    if y.shape[1:] not in [(), (1,)]:
        evidence = f"The loss takes one class number a row, but y has shape {y.shape}."
        fix = "For one-hot rows use CategoricalCrossentropy, or pass y.argmax(axis=1)."
        yield Cause("label-form", evidence, fix)
    elif (fractions := y[y != np.floor(y)]).size:
        evidence = f"The loss takes class numbers, but a label is {fractions[0]:g}."
        fix = "Drop rows without a label; for regression, use MeanSquaredError."
        yield Cause("label-form", evidence, fix)
    elif (bad := _not_indices(y[y != ignored], classes)).size:
        evidence = f"{classes} outputs allow labels 0 to {classes - 1}, but one is {bad.max():g}."
        fix = "Give the last layer one output for each class, and number the classes from 0."
        yield Cause("labels-out-of-range", evidence, fix)


def _check_targets(loss: Loss, y: Array, width: int) -> Iterator[Cause]:
    name = type(loss).__name__
    fix = "For class numbers from 0, use SparseCategoricalCrossentropy."
    if y.shape[1:] != (width,) and not (width == 1 and y.ndim == 1):
        evidence = f"{name} takes {width} values a row, but y has shape {y.shape}."
        yield Cause("label-form", evidence, fix)
    elif not loss.has_accuracy:
        return
    elif (bad := y[(y < 0) | (y > 1)]).size:
        evidence = f"{name} takes labels from 0 to 1, but one is {bad[0]:g}."
        yield Cause("labels-out-of-range", evidence, f"Write no as 0 and yes as 1. {fix}")
    elif isinstance(loss, CategoricalCrossentropy):
        totals = y.reshape(len(y), width).sum(axis=1)
        if (bad := totals[np.abs(totals - 1) > thresholds.ONE_HOT_SUM_TOLERANCE]).size:
            evidence = f"{name} takes rows that sum to 1, but one sums to {bad[0]:g}."
            fix = (
                "tf.one_hot gives zeros past its depth. For several labels, use BinaryCrossentropy."
            )
            yield Cause("label-form", evidence, fix)


def _check_classes(loss: Loss | None, labels: Sequence[Array]) -> Iterator[Cause]:
    if loss is None or not loss.has_accuracy:
        return
    y = np.concatenate([batch.reshape(len(batch), -1) for batch in labels])
    if isinstance(loss, CategoricalCrossentropy):
        classes = y.argmax(axis=1)
    elif y.shape[1] == 1:
        classes = np.rint(y[~np.isin(y, uncounted_labels(loss))])
    else:
        return  # each example has several labels
    if len(np.unique(classes)) == 1:
        evidence = "All its examples have one label, so its update pulls every prediction there."
        fix = "If that is how the data is, use more clients a round, fewer steps, or FedProx."
        yield Caution("one-class-client", evidence, fix)


def _check_padding(model: LayeredModel, batches: Sequence[Batch]) -> Iterator[Cause]:
    """A loss that names its padding, in either way, was written knowing this."""
    if not model.is_masked or not model.loss or uncounted_labels(model.loss):
        return
    if SAMPLE_WEIGHT in fields_of(batches[0][0]):
        return
    names = [name for name, form in model.inputs.items() if form.vocabulary]
    tokens = [_inputs_of(model, x)[names[0]] for x, _ in batches]
    if share := np.mean(np.concatenate(tokens, axis=None) == 0):
        evidence = (
            f"{share:.0%} of the steps are padding. In TFF an Embedding's mask never reaches the "
            "loss, so the model is trained and scored on them; Keras's fit would leave them out."
        )
        fix = "Give the loss ignore_class=0, or give those steps a sample weight of 0."
        yield Caution("padding-in-loss", evidence, fix)


def _first_non_finite(batches: Sequence[Batch]) -> tuple[int, str] | None:
    """The batch, and the place in it."""
    for index, (x, y) in enumerate(batches):
        for name, values in (_named_inputs(x) | {"y": y}).items():
            if values.dtype.kind in "fc" and not (finite := np.isfinite(values)).all():
                return index, f"row {np.argwhere(~finite)[0][0]} of {name}"
    return None


def _non_finite_data(client: Hashable, batch: int, place: str) -> Cause:
    evidence = f"First at client {client!r}, batch {batch}, in {place}."
    fix = "Fill or drop the missing values. TFF silently drops such a client."
    return Cause("non-finite", evidence, fix)


def _check_scale(model: LayeredModel, name: Any, inputs: Sequence[Any]) -> Iterator[Cause]:
    """The scale is measured at the first kernel, so that a Rescaling layer counts."""
    at_kernel = [it for x in inputs if (it := model.first_kernel_input(x, name)) is not None]
    if not at_kernel:
        return
    seen = np.concatenate(at_kernel, axis=None)
    if not np.isfinite(seen).all():
        return
    low, high = float(seen.min()), float(seen.max())
    are_pixels = low >= 0 and all(_are_images(_inputs_of(model, x)[name]) for x in inputs)
    if are_pixels and high > thresholds.MAX_SCALED_PIXEL:
        evidence = f"The first kernel sees pixels of up to {high:.3g}, so steps are far too large."
        yield Cause("unscaled-pixels", evidence, "Scale them to between 0 and 1, as in x / 255.")
    elif are_pixels and 0 < high <= thresholds.MAX_TWICE_SCALED_PIXEL:
        evidence = f"The first kernel sees pixels of at most {high:.2g}: they were scaled twice."
        yield Cause("unscaled-pixels", evidence, "Divide by 255 once; EMNIST's already are.")
    elif (peak := max(-low, high)) > thresholds.MAX_FEATURE:
        evidence = (
            f"The first kernel sees values of size {peak:.3g}, so steps may be far too large."
        )
        fix = "Standardize each feature, with the same mean and deviation on every client."
        yield Caution("unscaled-features", evidence, fix)
    if are_pixels and low < high:
        yield from _check_background(seen)


def _check_background(pixels: Array) -> Iterator[Cause]:
    bright = np.mean(pixels >= thresholds.BRIGHT * pixels.max())
    dark = np.mean(pixels <= thresholds.DARK * pixels.max())
    if bright > thresholds.MIN_BACKGROUND_SHARE and bright > thresholds.MIN_BRIGHT_TO_DARK * dark:
        evidence = (
            f"{bright:.0%} of the pixels are at the brightest value, as in EMNIST, whose "
            "background is 1. Training can be slower, and weights trained on MNIST will fail."
        )
        yield Caution("inverted-pixels", evidence, "Use 1 - x, once x is between 0 and 1.")


def _are_images(x: Array) -> bool:
    """Whether each example is a picture with few channels, or a square one that was flattened."""
    if x.ndim < 2 or x.min() < 0 or x.max() > thresholds.MAX_BYTE:
        return False
    if x.ndim > 2:
        is_large = min(x.shape[1:3]) >= thresholds.MIN_IMAGE_SIDE
        return is_large and math.prod(x.shape[3:]) <= thresholds.MAX_IMAGE_CHANNELS
    side = math.isqrt(x.shape[1])
    fractions_or_bytes = bool(x.max() <= 1 or (x == np.floor(x)).all())
    return side * side == x.shape[1] and side >= thresholds.MIN_IMAGE_SIDE and fractions_or_bytes
