"""What a live model is made of, learned by running and tracing it, so that subclasses work too."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.checking.doctor import thresholds
from refimpl.descriptions import losses
from tff_backend.inspection.forward_pass import ForwardPass, WorkingPass, restoring
from tff_backend.to_keras import keras_twin

_PASS_THROUGH = {"Identity", "Reshape", "Cast", "Squeeze", "EnsureShape", "ArgMax"}


def updated_by_forward_pass(
    working: WorkingPass, variables: Sequence[tf.Variable]
) -> list[tf.Variable]:
    """Those that a forward pass in training changes, like statistics or a recurrent state."""
    variables = [variable for variable in variables if variable.dtype.is_floating]
    marker = 0.375  # exact in every dtype, and no value that a made-up batch would keep in place
    with restoring([*working.variables, *variables]):
        for variable in variables:
            variable.assign(tf.ones_like(variable) * marker)
        working.run(training=True)
        return [variable for variable in variables if np.any(variable.numpy() != marker)]


def identify_loss(
    working: WorkingPass, weights: Sequence[tf.Variable], outputs: int
) -> losses.Loss | None:
    """The loss that changes with the labels as the model's does. Any penalty cancels out."""
    forward = working.forward
    rows = len(working.x)
    # Between two one-hot labels, squared error and cross-entropy can change by the same amount.
    # Between one-hot and all zeros they cannot.
    counting = forward.labels(rows, max(outputs, 2), first=1)
    labels = [counting, tf.zeros_like(counting)]
    rng = np.random.default_rng(0)
    with restoring(working.variables):
        for variable in weights:  # at zeros, all the losses agree
            values = rng.normal(0, 0.5 / np.sqrt(np.prod(variable.shape[:-1])), variable.shape)
            variable.assign(tf.cast(values, variable.dtype))
        try:
            values, scores = zip(*(forward.run(working.x, y, False) for y in labels), strict=True)
        except tf.errors.InvalidArgumentError:  # one output has no class 1
            return losses.SparseCategoricalCrossentropy() if outputs == 1 else None

    for loss in _possible_losses(labels[0].shape[1:].num_elements(), outputs):
        first, second = map(keras_twin(tf.keras.losses, loss), labels, map(tf.identity, scores))
        # The model may take the mean over its examples, or their sum.
        changes = np.array([values[0] - values[1], (values[0] - values[1]) / rows])
        close = np.isclose(
            changes,
            first - second,
            rtol=thresholds.LOSS_RELATIVE_TOLERANCE,
            atol=thresholds.LOSS_ABSOLUTE_TOLERANCE,
        )
        if first != second and close.any():
            return loss
    return None


def _possible_losses(label_width: int, outputs: int) -> Iterator[losses.Loss]:
    for from_logits in (False, True):
        if label_width == 1 < outputs:
            yield losses.SparseCategoricalCrossentropy(from_logits)
        if label_width == outputs > 1:
            yield losses.CategoricalCrossentropy(from_logits)
        if label_width == outputs:
            yield losses.BinaryCrossentropy(from_logits)
    if label_width == outputs:
        yield losses.MeanSquaredError()
        yield losses.MeanAbsoluteError()


def final_activations(working: WorkingPass) -> tuple[str, ...]:
    """Each softmax and sigmoid that a model of any inputs ends in."""
    found: list[str] = []
    labels = working.forward.labels(len(tf.nest.flatten(working.x)[0]))

    def trace(x: Any) -> None:
        found.extend(_final_activations(working.forward.run(x, labels, False)[1].op))

    with _functions_inlined():
        tf.function(trace).get_concrete_function(working.x)
    return tuple(found)


class InferenceGraph:
    """The forward pass in inference mode as a graph, and what can be read from it.

    `run(x)` gives the predictions, and what the first kernel is given (None for an Embedding).
    """

    def __init__(self, forward: ForwardPass) -> None:
        self.final_activations: tuple[str, ...] = ()
        self.vocabulary: int | None = None

        def trace(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
            y = tf.repeat(forward.labels(1), x.shape[0] or tf.shape(x)[0], axis=0)
            _, predictions = forward.run(x, y, False)
            self.final_activations = _final_activations(predictions.op)
            return predictions, self._first_kernel_input(x)

        with _functions_inlined():
            self.run = tf.function(trace).get_concrete_function(forward.x_spec)

    def _first_kernel_input(self, x: tf.Tensor) -> tf.Tensor | None:
        for operation in x.graph.get_operations():
            if operation.type in ("Conv2D", "DepthwiseConv2dNative", "MatMul"):
                return operation.inputs[0]
            if operation.type == "ResourceGather":  # an Embedding, whose tokens have no scale
                table, tokens = operation.inputs
                if _source(tokens.op) is x.op:
                    dtype = operation.outputs[0].dtype
                    self.vocabulary = len(tf.raw_ops.ReadVariableOp(resource=table, dtype=dtype))
                break
        return None


@contextlib.contextmanager
def _functions_inlined() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter(
                "ignore"
            )  # Keras can now see a softmax before the loss, and warns
            yield
    finally:
        tf.config.run_functions_eagerly(before)


def _source(operation: tf.Operation) -> tf.Operation:
    """The operation that computed these values, before any that only passed them on."""
    while operation.type in _PASS_THROUGH:
        operation = operation.inputs[0].op
    return operation


def _final_activations(operation: tf.Operation) -> tuple[str, ...]:
    operation = _source(operation)
    if operation.type not in ("Softmax", "Sigmoid"):
        return ()
    return (*_final_activations(operation.inputs[0].op), operation.type.lower())
