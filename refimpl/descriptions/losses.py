"""Descriptions of losses, with Keras's names. They act on the last axis of a model's output.

So a sequence has one label at each step. A loss is the mean over a batch's labels, or their sum.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

from refimpl.descriptions.fields import Description, flag, one_of, optional
from refimpl.errors import InputError, brief, check_count, check_number

MEAN = "sum_over_batch_size"
_MOST_CLASSES = 10**7


def _reduction(where: str, value: Any) -> str:
    return one_of(MEAN, "sum")(where, MEAN if value == "auto" else value)


def _class_weights(where: str, value: Any) -> tuple[float, ...]:
    """As in Keras, a class that a mapping leaves out has the weight 1."""
    if isinstance(value, Mapping):
        last = max((check_count(where, label, 0) for label in value), default=0)
        value = [
            value.get(n, 1.0) for n in range(int(check_number(where, last, high=_MOST_CLASSES)) + 1)
        ]
    if isinstance(value, str) or not hasattr(value, "__len__") or not len(value):
        raise InputError(where, "a weight for each class", brief(value), "As in {0: 1, 1: 5}.")
    return tuple(check_number(where, weight) for weight in value)


def _tokens(where: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        raise InputError(where, "a list of labels", brief(value), "As in [0].")
    return tuple(check_count(where, token, 0) for token in value)


@dataclass(frozen=True, kw_only=True)
class _Loss(Description):
    reduction: str = MEAN

    has_accuracy: ClassVar[bool] = False
    checks = {
        "from_logits": flag,
        "reduction": _reduction,
        "label_smoothing": partial(check_number, high=1.0),
        "ignore_class": optional(partial(check_count, low=-(2**31))),
        "class_weight": optional(_class_weights),
        "masked_tokens": _tokens,
    }


@dataclass(frozen=True)
class _Crossentropy(_Loss):
    """`class_weight` multiplies each label's loss, as it does in Keras's `fit`."""

    from_logits: bool = False
    _: KW_ONLY
    class_weight: Sequence[float] | Mapping[int, float] | None = None

    has_accuracy = True


@dataclass(frozen=True)
class SparseCategoricalCrossentropy(_Crossentropy):
    """Labels are class numbers, shaped (n,) or (n, 1); for sequences, (n, steps).

    Those that equal `ignore_class` are left out of the loss and the accuracy. `masked_tokens` are
    left out of the accuracy alone, as in TFF's baseline tasks.
    """

    ignore_class: int | None = None
    _: KW_ONLY
    masked_tokens: Sequence[int] = ()


@dataclass(frozen=True)
class CategoricalCrossentropy(_Crossentropy):
    """Labels are one-hot rows, or rows of probabilities."""

    label_smoothing: float = 0.0


@dataclass(frozen=True)
class BinaryCrossentropy(_Crossentropy):
    """Labels lie between 0 and 1, one for each output."""

    label_smoothing: float = 0.0


class Regression(_Loss):
    """Labels are targets, one for each output."""

    from_logits: ClassVar[bool] = False


@dataclass(frozen=True)
class MeanSquaredError(Regression):
    """The mean of (output − target)², for regression."""


@dataclass(frozen=True)
class MeanAbsoluteError(Regression):
    """The mean absolute difference between output and target, for regression."""


Loss = (
    SparseCategoricalCrossentropy
    | CategoricalCrossentropy
    | BinaryCrossentropy
    | MeanSquaredError
    | MeanAbsoluteError
)


def uncounted_labels(loss: Loss) -> tuple[int, ...]:
    """Those that the accuracy leaves out."""
    if not isinstance(loss, SparseCategoricalCrossentropy):
        return ()
    return (*loss.masked_tokens, *([] if loss.ignore_class is None else [loss.ignore_class]))
