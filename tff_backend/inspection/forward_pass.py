"""A Keras or TFF model with its loss, as one function of (x, y), and a batch on which it runs."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.descriptions.fields import Description
from refimpl.descriptions.losses import Loss
from refimpl.errors import InputError, brief
from refimpl.weights import Array
from tff_backend.datasets import pack_batch, split_spec
from tff_backend.to_keras import keras_twin

KerasLoss = Loss | str | Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_OPEN_SIZE = 16  # what a made-up batch has where its spec leaves a size open


@dataclass(frozen=True)
class ForwardPass:
    run: Callable[[tf.Tensor, tf.Tensor, bool], tuple[tf.Tensor, tf.Tensor]]  # loss, predictions
    predict: Callable[[tf.Tensor], tf.Tensor]  # needs no labels
    x_spec: tf.TensorSpec
    y_spec: tf.TensorSpec

    def labels(self, rows: int, classes: int = 1, first: int = 0) -> tf.Tensor:
        """Made-up labels that count through `classes`: as numbers or, in wider rows, one-hot."""
        shape = _filled_in(self.y_spec.shape[1:])
        width = int(np.prod(shape))
        numbers = (np.arange(rows) // 2 + first) % classes
        values = numbers if width == 1 else numbers[:, None] == np.arange(width)
        return tf.cast(values.reshape(rows, *shape), self.y_spec.dtype)


@dataclass(frozen=True)
class WorkingPass:
    """A forward pass, an input on which it has run, and every variable that it touches."""

    forward: ForwardPass
    x: tf.Tensor
    variables: list[tf.Variable]

    def run(self, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        return self.forward.run(self.x, self.forward.labels(len(self.x)), training)


class ForwardPassError(Exception):
    """The model ran on none of the batches tried."""


def from_tff_model(model: tff.learning.models.VariableModel) -> ForwardPass:
    spec = model.input_spec

    def run(x: tf.Tensor, y: tf.Tensor, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        output = model.forward_pass(pack_batch(spec, x, y), training)
        # Under reduction="none" there is a loss for each example, and TFF descends their sum.
        return tf.reduce_sum(output.loss), output.predictions

    return ForwardPass(run, lambda x: model.predict_on_batch(x, False), *split_spec(spec))


def from_keras_model(model: tf.keras.Model, loss: KerasLoss) -> ForwardPass:
    if len(getattr(model, "inputs", None) or ()) != 1 or len(model.outputs) != 1:
        hint = "Give it an input_shape, or pass a model_fn that calls from_keras_model."
        raise InputError("doctor(model)", "a Keras model of one known input", brief(model), hint)
    function = keras_loss(loss)

    def run(x: tf.Tensor, y: tf.Tensor, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        # As in TFF, the loss must not find the logits that Keras attaches to a softmax's output.
        predictions = tf.identity(model(x, training=training))
        return tf.reduce_mean(function(y, predictions)), predictions

    (x,) = model.inputs
    (output,) = model.outputs
    y_spec = tf.TensorSpec([x.shape[0], *output.shape[1:]], output.dtype)
    if "sparse" in getattr(function, "__name__", type(function).__name__).lower():
        y_spec = tf.TensorSpec([x.shape[0], 1], tf.int32)
    return ForwardPass(run, model, tf.TensorSpec(x.shape, x.dtype), y_spec)


def keras_loss(loss: KerasLoss | None) -> Any:
    """Keras's loss for one of refimpl's, or for anything that `compile` takes."""
    if isinstance(loss, Description):
        return keras_twin(tf.keras.losses, loss)
    return tf.keras.losses.get(loss)


def find_working_pass(forward: ForwardPass, real_x: Array | None) -> WorkingPass:
    """Tries a made-up input and then a real one; if both fail, tries other forms of label.

    The result's `y_spec` is the form of label that worked.
    """
    if not (forward.x_spec.shape.rank and forward.y_spec.shape.rank):
        hint = "Take it from a batched dataset's element_spec."
        found = f"the shapes {forward.x_spec.shape} and {forward.y_spec.shape}"
        raise InputError("input_spec", "shapes that start with the batch size", found, hint)
    if forward.x_spec.dtype == tf.string or forward.y_spec.dtype == tf.string:
        hint = "doctor takes only models whose inputs and labels are numbers."
        raise InputError("the model's input", "numbers", "strings", hint)
    inputs = [tf.zeros(_filled_in(forward.x_spec.shape), forward.x_spec.dtype)]
    if real_x is not None and forward.x_spec.shape.is_compatible_with(real_x.shape):
        inputs.append(tf.cast(real_x, forward.x_spec.dtype))

    errors = []
    for y_spec in itertools.chain([forward.y_spec], _label_forms(forward, inputs)):
        for x in inputs:
            try:
                return _run_once(replace(forward, y_spec=y_spec), x)
            except Exception as error:  # whatever the user's model raises
                errors.append(error)
    raise ForwardPassError(last_line(errors[len(inputs) - 1]))


def _label_forms(forward: ForwardPass, inputs: Sequence[tf.Tensor]) -> Iterator[tf.TensorSpec]:
    """One value for each output, and then class numbers."""
    rows = forward.x_spec.shape[0]
    try:
        # Tracing gives the outputs' shape and changes no variable.
        outputs = tf.function(forward.predict).get_concrete_function(inputs[-1]).outputs[0]
    except Exception:  # the fault is not in the labels
        return
    yield tf.TensorSpec([rows, *outputs.shape[1:]], outputs.dtype)
    yield tf.TensorSpec([rows, 1], tf.int32)


def _run_once(forward: ForwardPass, x: tf.Tensor) -> WorkingPass:
    y = forward.labels(len(x))

    def both_modes() -> Any:
        return forward.run(x, y, False), forward.run(x, y, True)

    traced = tf.function(both_modes).get_concrete_function()
    with restoring(traced.variables):
        traced()
    return WorkingPass(forward, x, list(traced.variables))


def _filled_in(shape: tf.TensorShape) -> list[int]:
    return [size or _OPEN_SIZE for size in shape]


def last_line(error: Exception) -> str:
    """What went wrong, without the traceback, arguments and node that TensorFlow adds."""
    message = str(error).partition("Call arguments received")[0]
    lines = [line.strip() for line in message.splitlines()]
    lines = [line for line in lines if line and not line.startswith("[[")]
    return lines[-1][:300] if lines else type(error).__name__


@contextlib.contextmanager
def restoring(variables: Sequence[tf.Variable]) -> Iterator[None]:
    """Puts the variables' values back at the end of the block."""
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
