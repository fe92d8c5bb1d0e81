"""Faults that show in a model alone: its last layers against its loss, and its starting values."""

from collections.abc import Collection, Iterator

import numpy as np

from refimpl.checking.doctor.model_under_test import Patient
from refimpl.checking.doctor.report import Caution
from refimpl.checking.findings import Cause
from refimpl.descriptions.losses import BinaryCrossentropy, MeanSquaredError

STATISTICS_LEFT_BEHIND = Caution(
    "statistics-left-behind",
    "BatchNorm's mean and variance never return from the clients, so training metrics will look "
    "good while evaluation and the exported model use the starting statistics.",
    "Use GroupNormalization, or refimpl's backends with statistics='averaged'.",
)


def check_ending(patient: Patient) -> Iterator[Cause]:
    loss, squashes = patient.loss, patient.squashes
    if len(squashes) > 1:
        evidence = (
            f"The model ends in {' and then '.join(squashes)}, so no output can exceed e times "
            "another. The loss stays high and the gradients are small."
        )
        yield Cause("softmax-twice", evidence, "Keep only the last of them.")
    if loss is None or isinstance(loss, MeanSquaredError):
        return
    name = type(loss).__name__
    wanted = "sigmoid" if isinstance(loss, BinaryCrossentropy) else "softmax"
    if loss.from_logits and squashes:
        evidence = f"The model ends in {squashes[-1]}, and the loss applies {wanted} again."
        yield Cause("from-logits-on-probabilities", evidence, f"Use {name}(from_logits=False).")
    if not loss.from_logits and not squashes:
        evidence = (
            f"The loss takes probabilities, but the model ends without {wanted}. Outputs below 0 "
            "or above 1 are clipped, and give no gradient."
        )
        yield Cause("logits-as-probabilities", evidence, f"Use {name}(from_logits=True).")
    if patient.output_size == 1 and "softmax" in (wanted, *squashes):
        evidence = "One output is normalized against itself, so the prediction is always 1."
        fix = "Give each class an output, or use one sigmoid output with BinaryCrossentropy."
        yield Cause("one-output-softmax", evidence, fix)


def non_finite_weights(patient: Patient) -> Iterator[Cause]:
    if names := [name for name, array in patient.weights.items() if not np.isfinite(array).all()]:
        evidence = "The starting weights already hold NaN or Inf."
        yield Cause("non-finite", evidence, "Start from earlier weights.", tuple(names))


def zero_kernels(
    kernels: Collection[tuple[str, np.ndarray]], learning: Collection[str] = ()
) -> Iterator[Cause]:
    """The last kernel may start at zero: the labels tell its units apart."""
    hidden = [(name, array) for name, array in kernels if array.ndim > 1][:-1]
    if names := [name for name, array in hidden if not array.any() and "embedding" not in name]:
        evidence = "These hidden kernels are all zeros: their layers ignore the input at the start."
        fix = "Use a random initializer, such as Keras's default, glorot_uniform."
        severity = Caution if set(names) <= set(learning) else Cause
        yield severity("zero-kernel", evidence, fix, tuple(names))


def stuck_arrays(patient: Patient, learning: Collection[str]) -> list[str]:
    """Those without a gradient. A bias alone is no fault: before a BatchNorm it has none."""
    stuck = [name for name in patient.weights.names if name not in learning]
    return stuck if any(patient.weights[name].ndim > 1 for name in stuck) else []


def no_gradient(stuck: list[str]) -> Cause:
    evidence = "In every step tried, the loss gave these a gradient of exactly zero."
    fix = (
        "Fix any other fault first. Then look, from the last of them on, for ReLUs that are never "
        "positive, saturated outputs, or a normalization over a single value."
    )
    return Cause("no-gradient", evidence, fix, tuple(stuck))
