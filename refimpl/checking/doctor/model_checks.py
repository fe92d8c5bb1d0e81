"""Faults that show in a model alone: its last layers against its loss, and its starting weights."""

import re
from collections.abc import Collection, Iterator

import numpy as np

from refimpl.checking.doctor.model_under_test import LayeredModel, ModelUnderTest
from refimpl.checking.doctor.report import Caution
from refimpl.checking.findings import Cause
from refimpl.descriptions.losses import BinaryCrossentropy
from refimpl.weights import Array, Weights

STATISTICS_LEFT_BEHIND = Caution(
    "statistics-left-behind",
    "BatchNorm's mean and variance never return from the clients, so training metrics will look "
    "good while evaluation and the exported model use the starting statistics.",
    "Use GroupNormalization, or refimpl's backends with statistics='averaged'.",
)
# Keras's and PyTorch's names in BatchNorm, and Keras's in Normalization, which a trained array
# could have too. A live variable's name ends in ":0".
_MOVING_VARIANCE = re.compile(r"(^|[/.])(moving_variance|running_var)(:|$)")
_VARIANCE = re.compile(r"(^|/)variance(:|$)")


def check_last_layers(model: LayeredModel) -> Iterator[Cause]:
    loss = model.loss
    activations = model.final_activations
    if len(activations) > 1:
        evidence = (
            f"The model ends in {' and then '.join(activations)}, so no output can exceed e times "
            "another. The loss stays high and the gradients are small."
        )
        yield Cause("softmax-twice", evidence, "Keep only the last of them.")
    if loss is None or not loss.has_accuracy:
        return
    name = type(loss).__name__
    wanted = "sigmoid" if isinstance(loss, BinaryCrossentropy) else "softmax"
    if loss.from_logits and activations:
        evidence = f"The model ends in {activations[-1]}, and the loss applies {wanted} again."
        yield Cause("from-logits-on-probabilities", evidence, f"Use {name}(from_logits=False).")
    if not loss.from_logits and not activations:
        evidence = (
            f"The loss takes probabilities, but the model ends without {wanted}. Outputs below 0 "
            "or above 1 are clipped, and give no gradient."
        )
        yield Cause("logits-as-probabilities", evidence, f"Use {name}(from_logits=True).")
    if model.output_shape[-1] == 1 and "softmax" in (wanted, *activations):
        evidence = "One output is normalized against itself, so the prediction is always 1."
        fix = "Give each class an output, or use one sigmoid output with BinaryCrossentropy."
        yield Cause("one-output-softmax", evidence, fix)


def check_values(model: ModelUnderTest) -> Iterator[Cause]:
    """Starting values that no sound run could have produced."""
    arrays = [*model.trainable.items(), *model.non_trainable.items()]
    if names := [name for name, array in arrays if not np.isfinite(array).all()]:
        evidence = "The starting weights already hold NaN or Inf."
        yield Cause("non-finite", evidence, "Start from earlier weights.", tuple(names))

    negative = {
        name: array[array < 0].min()
        for name, array in arrays
        if _MOVING_VARIANCE.search(name) or (name in model.non_trainable and _VARIANCE.search(name))
        if (array < 0).any()
    }
    if negative:
        evidence = (
            f"A variance is {min(negative.values()):.3g}. Evaluation and the exported model take "
            "its square root, so they can give NaN even while training looks fine."
        )
        fix = (
            "Check the arrays' order with refimpl.diff. Average the clients' statistics plainly: "
            "server momentum, Adam or a server rate above 1 can push a variance below 0."
        )
        yield Cause("negative-variance", evidence, fix, tuple(negative))


def is_kernel(name: str, array: Array) -> bool:
    """Rank alone does not tell: the bias of a GRU or of attention has several axes."""
    return array.ndim > 1 and not re.search("bias|beta|gamma", name.rpartition("/")[2])


def check_zero_kernels(weights: Weights, with_gradient: Collection[str] = ()) -> Iterator[Cause]:
    """The last kernel may start at zero, since the labels give its units different gradients."""
    hidden = [(name, array) for name, array in weights.items() if is_kernel(name, array)][:-1]
    if names := [name for name, array in hidden if not array.any() and "embedding" not in name]:
        evidence = "These hidden kernels are all zeros: their layers ignore the input at the start."
        fix = "Use a random initializer, such as Keras's default, glorot_uniform."
        severity = Caution if set(names) <= set(with_gradient) else Cause
        yield severity("zero-kernel", evidence, fix, tuple(names))
