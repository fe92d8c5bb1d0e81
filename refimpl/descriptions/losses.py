"""Descriptions of losses, with Keras's names. Each is a mean over the batch."""

from dataclasses import dataclass
from typing import ClassVar

from refimpl.descriptions.fields import Description, flag


@dataclass(frozen=True)
class _Crossentropy(Description):
    from_logits: bool = False

    has_accuracy: ClassVar[bool] = True
    checks = {"from_logits": flag}


@dataclass(frozen=True)
class SparseCategoricalCrossentropy(_Crossentropy):
    """Labels are class numbers, shaped (n,) or (n, 1)."""


@dataclass(frozen=True)
class CategoricalCrossentropy(_Crossentropy):
    """Labels are one-hot rows, or rows of probabilities."""


@dataclass(frozen=True)
class BinaryCrossentropy(_Crossentropy):
    """Labels lie between 0 and 1, one for each output."""


@dataclass(frozen=True)
class MeanSquaredError(Description):
    """Labels are targets, one for each output."""

    from_logits: ClassVar[bool] = False
    has_accuracy: ClassVar[bool] = False


Loss = (
    SparseCategoricalCrossentropy | CategoricalCrossentropy | BinaryCrossentropy | MeanSquaredError
)
