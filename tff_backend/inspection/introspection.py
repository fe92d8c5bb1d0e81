"""What a live model is made of, learned by running and tracing it, so that subclasses work too."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.descriptions import losses
from tff_backend.to_keras import keras_twin

Forward = Callable[[Any, Any, bool], tuple[Any, Any]]  # (x, y, training) -> (loss, predictions)
Specs = tuple[Any, Any]  # of x and y

_PASSING_ON = {"Identity", "Reshape", "Cast", "Squeeze", "EnsureShape", "ArgMax"}
_ROWS = 16  # in a made-up batch


@contextlib.contextmanager
def restoring(variables: Sequence[Any]) -> Iterator[None]:
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def made_up(spec: Any, classes: int = 1, shift: int = 0) -> Any:
    """A batch that counts through `classes`: as numbers or, if rows are wider, one-hot."""
    shape = [_ROWS, *(size or _ROWS for size in spec.shape[1:])]
    numbers, width = (np.arange(_ROWS) // 2 + shift) % classes, np.prod(shape[1:], dtype=int)
    values = numbers if width == 1 else numbers[:, None] == np.arange(width)
    return tf.cast(values.reshape(shape), spec.dtype)


def identify_loss(
    forward: Forward, specs: Specs, used: list[Any], outputs: int
) -> losses.Loss | None:
    """The loss that changes with the labels as the model's does; any penalty cancels out."""
    x, rng = made_up(specs[0]), np.random.default_rng(0)
    labels = made_up(specs[1], max(outputs, 2), shift=1), made_up(specs[1])
    with restoring(used):
        for variable in used:  # at zeros, all the losses agree
            values = rng.normal(0, 0.5 / np.sqrt(np.prod(variable.shape[:-1])), variable.shape)
            variable.assign(tf.cast(values, variable.dtype))
        try:
            (first, scores), (second, _) = (forward(x, y, False) for y in labels)
        except tf.errors.InvalidArgumentError:  # one output has no class 1
            return losses.SparseCategoricalCrossentropy() if outputs == 1 else None
    for loss in _possible_losses(labels[0].shape[1:].num_elements(), outputs):
        a, b = (keras_twin(tf.keras.losses, loss)(y, tf.identity(scores)) for y in labels)
        if a != b and np.allclose(first - second, a - b, rtol=1e-3, atol=1e-6):
            return loss
    return None


def _possible_losses(width: int, outputs: int) -> Iterator[losses.Loss]:
    for from_logits in (False, True):
        if width == 1 < outputs:
            yield losses.SparseCategoricalCrossentropy(from_logits)
        if width == outputs > 1:
            yield losses.CategoricalCrossentropy(from_logits)
        if width == outputs:
            yield losses.BinaryCrossentropy(from_logits)
    if width == outputs:
        yield losses.MeanSquaredError()


class Anatomy:
    """Read from the forward pass's graph. `reach_kernel(x)` is what the first kernel is given."""

    def __init__(self, forward: Forward, specs: Specs) -> None:
        self.squashes: tuple[str, ...] = ()
        self.vocabulary: int | None = None

        def trace(x: Any) -> Any:
            y = tf.gather(made_up(specs[1]), tf.zeros(tf.shape(x)[:1], tf.int32))
            self.squashes = _final_squashes(forward(x, y, False)[1].op)
            return self._first_kernel_input(x)

        with _functions_inlined():
            traced = tf.function(trace).get_concrete_function(specs[0])
        self.reach_kernel = None if traced.structured_outputs is None else traced

    def _first_kernel_input(self, x: Any) -> Any:
        for operation in x.graph.get_operations():
            if operation.type in ("Conv2D", "DepthwiseConv2dNative", "MatMul"):
                return operation.inputs[0]
            if operation.type == "ResourceGather":  # an Embedding, whose tokens have no scale
                (table, tokens), dtype = operation.inputs, operation.outputs[0].dtype
                if _source(tokens.op) is x.op:
                    self.vocabulary = len(tf.raw_ops.ReadVariableOp(resource=table, dtype=dtype))
                break
        return None


@contextlib.contextmanager
def _functions_inlined() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Keras sees through inlined calls, and comments
            yield
    finally:
        tf.config.run_functions_eagerly(before)


def _source(operation: Any) -> Any:
    """The operation that computed these values, before any that only passed them on."""
    while operation.type in _PASSING_ON:
        operation = operation.inputs[0].op
    return operation


def _final_squashes(operation: Any) -> tuple[str, ...]:
    operation = _source(operation)
    if operation.type not in ("Softmax", "Sigmoid"):
        return ()
    return (*_final_squashes(operation.inputs[0].op), operation.type.lower())
