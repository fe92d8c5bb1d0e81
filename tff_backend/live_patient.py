"""A live Keras or TFF model under the doctor's eye. TensorFlow computes every number."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl import losses
from refimpl.backend import Batch
from refimpl.checking.health.patient import Trial
from refimpl.errors import InputError
from refimpl.weights import Array, Weights
from tff_backend.to_keras import keras_twin

Forward = Callable[[Any, Any, bool], tuple[Any, Any]]  # (x, y, training) -> (loss, predictions)

_LOSSES: list[losses.Loss] = [
    *(
        kind(from_logits)
        for kind in (
            losses.SparseCategoricalCrossentropy,
            losses.CategoricalCrossentropy,
            losses.BinaryCrossentropy,
        )
        for from_logits in (False, True)
    ),
    losses.MeanSquaredError(),
]
_PASSING_ON = {"Identity", "IdentityN", "Reshape", "Cast", "Squeeze", "EnsureShape"}
_ROWS = 4  # in a made-up batch


@contextlib.contextmanager
def restoring(variables: Sequence[Any]) -> Iterator[None]:
    values = [variable.numpy() for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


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


def unique_names(variables: Sequence[Any]) -> list[str]:
    """Eager variables may share a name, such as Variable:0; those get their position too."""
    names = [variable.name for variable in variables]
    return [name if names.count(name) == 1 else f"{name} [{i}]" for i, name in enumerate(names)]


class LivePatient:
    """Learns what a model does by running it on made-up batches, so subclasses work too."""

    vocabulary: int | None = None

    def __init__(
        self, forward: Forward, trainable: Sequence[Any], specs: tuple[Any, Any], optimizer: Any
    ) -> None:
        self.forward, self.specs, self.optimizer = forward, specs, optimizer
        x, y = (_made_up(spec) for spec in specs)
        with tf.GradientTape() as tape:
            loss, predictions = forward(x, y, False)
        gradients = tape.gradient(loss, list(trainable))
        if len(getattr(predictions, "shape", ())) not in (1, 2):
            hint = "The doctor knows only models that classify or score each example."
            raise InputError("the model", "one row of outputs an example", "another form", hint)
        listed = dict(
            zip(unique_names(trainable), zip(trainable, gradients, strict=True), strict=True)
        )
        self.variables = {name: v for name, (v, gradient) in listed.items() if gradient is not None}
        self.disconnected = {name: v for name, (v, gradient) in listed.items() if gradient is None}
        self.used = list(tape.watched_variables())
        self.weights = Weights((name, v.numpy()) for name, v in self.variables.items())
        self.input_shape: tuple[int | None, ...] = tuple(specs[0].shape[1:])
        self.output_size = int(np.prod(predictions.shape[1:]))
        self.loss = self._identify_loss(x)
        self.squashes: tuple[str, ...] = ()
        with _functions_inlined():
            self._reach_kernel = tf.function(self._read_graph).get_concrete_function(specs[0])
        self._step = tf.function(self._gradients, input_signature=specs)

    def _identify_loss(self, x: Any) -> losses.Loss | None:
        """The one that changes with the labels as the model's does; any penalty cancels out."""
        spec, rng = self.specs[1], np.random.default_rng(0)
        first = _made_up(spec)
        second = tf.roll(first, 1, axis=-1) if first.shape[1:].num_elements() > 1 else 1 - first
        with restoring(self.used):
            for variable in self.used:  # at zeros, all the losses agree
                spread = np.prod(variable.shape[:-1]) ** -0.5
                variable.assign(
                    rng.normal(0, spread / 2, variable.shape).astype(variable.dtype.name)
                )
            try:
                (a, outputs), (b, _) = (self.forward(x, y, False) for y in (first, second))
            except tf.errors.InvalidArgumentError:  # one output has no class 1
                return losses.SparseCategoricalCrossentropy()
        for loss in filter(lambda loss: _takes(loss, first, self.output_size), _LOSSES):
            twin = keras_twin(tf.keras.losses, loss)
            change = twin(first, tf.identity(outputs)) - twin(second, tf.identity(outputs))
            if change != 0 and np.isclose(a - b, change, rtol=1e-3, atol=1e-6):
                return loss
        return None

    def _read_graph(self, x: Any) -> Any:
        """Notes how the model ends, and returns what its first kernel is applied to."""
        y = tf.zeros([tf.shape(x)[0], *(size or 1 for size in self.specs[1].shape[1:])])
        operation = self.forward(x, tf.cast(y, self.specs[1].dtype), False)[1].op
        self.squashes = _final_squashes(operation)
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

    def first_kernel_input(self, x: Array) -> Array | None:
        if self._reach_kernel.structured_outputs is None:
            return None
        return self._reach_kernel(tf.constant(x.astype(self.specs[0].dtype.name))).numpy()

    def _gradients(self, x: Any, y: Any) -> tuple[Any, list[Any]]:
        with tf.GradientTape() as tape:
            loss, predictions = self.forward(x, y, True)
        gradients = tape.gradient(loss, list(self.variables.values()), unconnected_gradients="zero")
        return predictions, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def train(self, batches: Sequence[Batch]) -> Trial:
        trial, variables = Trial(), list(self.variables.values())
        state = self.optimizer.initialize([tf.TensorSpec(v.shape, v.dtype) for v in variables])
        with restoring(variables):
            for index, batch in enumerate(batches):
                outputs, gradients = self._step(*self._fitted(batch))
                trial.outputs.append(outputs.numpy().reshape(len(batch[0]), -1))
                state, stepped = self.optimizer.next(
                    state, [v.value() for v in variables], gradients
                )
                places = [("the model's output", outputs)]
                for name, variable, gradient, value in zip(
                    self.variables, variables, gradients, stepped, strict=True
                ):
                    variable.assign(value)
                    trial.learning |= {name} if np.any(gradient) else set()
                    places.insert(1, (f"the gradient of {name}", gradient))
                    places.append((f"{name} after its step", value))
                if spoilt := [place for place, values in places if not np.isfinite(values).all()]:
                    trial.break_down(index, spoilt[0])
                    break
        return trial

    def _fitted(self, batch: Batch) -> list[Any]:
        x, y = (array.astype(s.dtype.name) for array, s in zip(batch, self.specs, strict=True))
        return [x, y.reshape(len(x), *(size or -1 for size in self.specs[1].shape[1:]))]


def _made_up(spec: Any) -> Any:
    """Values that suit any model: one-hot rows, or zeros where a row is one number."""
    shape = [spec.shape[0] or _ROWS, *(size or _ROWS for size in spec.shape[1:])]
    values = np.zeros(shape).reshape(shape[0], -1)
    values[:, 0] = 1 if values.shape[1] > 1 else 0
    return tf.cast(values.reshape(shape), spec.dtype)


def _takes(loss: losses.Loss, y: Any, outputs: int) -> bool:
    width = y.shape[1:].num_elements()
    if isinstance(loss, losses.SparseCategoricalCrossentropy):
        return width == 1 and outputs > 1
    return width == outputs and (
        outputs > 1 or not isinstance(loss, losses.CategoricalCrossentropy)
    )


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
