"""What `doctor` needs from a model, whether NumPy or TensorFlow runs it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from refimpl.backend import Batch
from refimpl.descriptions.losses import Loss
from refimpl.weights import Array, Weights


@dataclass
class Trial:
    """What was seen while one client trained from the starting weights."""

    outputs: list[Array] = field(default_factory=list)  # of a LayeredModel, before each step
    with_gradient: set[str] = field(default_factory=set)  # arrays whose gradient was ever not zero
    first_non_finite: tuple[int, str] | None = None  # the batch and the place of NaN or Inf
    error: str = ""  # what the model raised, if it did
    error_batch: int | None = None  # where, if that is known
    error_fix: str = ""  # advice that suits this error better than the general one

    def note_non_finite(self, batch: int, place: str) -> None:
        if self.first_non_finite is None:
            self.first_non_finite = (batch, place)


class InputForm(NamedTuple):
    shape: tuple[int | None, ...]  # of one example
    vocabulary: int | None  # the number of tokens, if an Embedding is known to read it


class ModelUnderTest(Protocol):
    """The least that `doctor` needs. It assumes nothing about inputs, labels, loss or layout."""

    trainable: Weights  # those that the forward pass uses
    non_trainable: Weights  # frozen weights, and BatchNorm's statistics

    def train(self, batches: Sequence[Batch]) -> Trial:
        """Local training, which leaves the starting weights as they were. No batch is empty."""


@runtime_checkable
class LayeredModel(ModelUnderTest, Protocol):
    """One with Keras's layout and one array of outputs. It gets more checks."""

    loss: Loss | None  # None if it is not one of refimpl's
    batch_size: int | None  # if the model takes batches of only one size
    inputs: Mapping[Any, InputForm]  # an only input has the name None
    output_shape: tuple[int | None, ...]  # of one example; a sequence's steps come first
    is_masked: bool  # whether an Embedding's mask reaches the output
    final_activations: tuple[str, ...]  # each "softmax" and "sigmoid" that the model ends in

    def first_kernel_input(self, x: Any, name: Any) -> Array | None:
        """What the first kernel to read the input `name` is given, after any rescaling."""

    def predict(self, x: Any) -> Array | None:
        """The outputs in inference mode, from the starting weights. None if the model raises."""
