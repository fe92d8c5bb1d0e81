"""What the doctor asks of a model, whoever does its arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from refimpl.backend import Batch
from refimpl.descriptions.losses import Loss
from refimpl.weights import Array, Weights


@dataclass
class Trial:
    """What was seen while one client trained from the starting weights."""

    outputs: list[Array] = field(default_factory=list)  # of each batch, before its step
    learning: set[str] = field(default_factory=set)  # arrays to which the loss gave a gradient
    breakdown: tuple[int, str] | None = None  # the first batch and place with NaN or Inf
    error: str = ""  # what the model raised, if it did

    def break_down(self, batch: int, place: str) -> None:
        self.breakdown = self.breakdown or (batch, place)


class Patient(Protocol):
    weights: Weights  # the trainable ones that the forward pass uses
    loss: Loss | None  # None if it is not one of refimpl's
    input_shape: tuple[int | None, ...]
    output_size: int
    vocabulary: int | None  # the number of tokens, if the first layer is known to be an Embedding
    squashes: tuple[str, ...]  # each "softmax" and "sigmoid" that the model ends in

    def first_kernel_input(self, x: Array) -> Array | None:
        """`x` as the first dense or convolutional layer sees it, after any rescaling."""

    def train(self, batches: Sequence[Batch]) -> Trial:
        """Local training, which leaves the starting weights as they were."""
