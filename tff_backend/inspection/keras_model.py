"""A live Keras or TFF model as a `ModelUnderTest`. TensorFlow computes every number."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.backend import Batch
from refimpl.checking.doctor.model_under_test import InputForm, Trial
from refimpl.descriptions.losses import Loss
from refimpl.weights import Array, Weights
from tff_backend.inspection.forward_pass import WorkingPass, as_tensor, last_line, restoring
from tff_backend.inspection.introspection import InferenceGraph, identify_loss

LiveModel: TypeAlias = tf.keras.Model | tff.learning.models.VariableModel
_BATCH_ERRORS = (
    tf.errors.InvalidArgumentError,
    ValueError,
    TypeError,
)  # of a batch that does not fit


def _is_float(output: Any) -> bool:
    return tf.is_tensor(output) and bool(output.dtype.is_floating)


def by_name(variables: Sequence[tf.Variable]) -> dict[str, tf.Variable]:
    """Eager variables may share a name, such as Variable:0; those get their position too."""
    names = [variable.name for variable in variables]
    return {
        name if names.count(name) == 1 else f"{name} [{index}]": variables[index]
        for index, name in enumerate(names)
    }


def values_of(variables: Mapping[str, tf.Variable]) -> Weights:
    return Weights((name, variable.numpy()) for name, variable in variables.items())


class AnyModel:
    """Of the variables listed as trainable, the loss depends on `connected`, not `disconnected`."""

    def __init__(
        self,
        model: LiveModel,
        working: WorkingPass,
        optimizer: tff.learning.optimizers.Optimizer,
    ) -> None:
        self.working = working
        self.optimizer = optimizer
        self.with_gradient: set[str] = set()  # in any trial so far
        forward = working.forward
        with restoring(working.variables), tf.GradientTape() as tape:
            loss, self.predictions = working.run(training=False)
        self.used = list(tape.watched_variables())  # listed or not
        listed = by_name(model.trainable_variables)
        gradients = tape.gradient(loss, listed)
        self.connected = {name: v for name, v in listed.items() if gradients[name] is not None}
        self.disconnected = {name: v for name, v in listed.items() if gradients[name] is None}

        self.trainable = values_of(self.connected)
        self.non_trainable = values_of(by_name(model.non_trainable_variables))
        self._step = tf.function(self._gradients, input_signature=[forward.x_spec, forward.y_spec])

    def _gradients(self, x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        with tf.GradientTape() as tape:
            loss, predictions = self.working.forward.run(x, y, True)
        gradients = tape.gradient(loss, list(self.connected.values()), unconnected_gradients="zero")
        return predictions, [tf.convert_to_tensor(gradient) for gradient in gradients]

    def train(self, batches: Sequence[Batch]) -> Trial:
        trial = Trial()
        variables = list(self.connected.values())
        state = self.optimizer.initialize([tf.TensorSpec(v.shape, v.dtype) for v in variables])
        with restoring(self.working.variables):
            for index, batch in enumerate(batches):
                try:
                    outputs, gradients = self._step(*self._as_specified(batch))
                except _BATCH_ERRORS as error:
                    trial.error = last_line(error)
                    break
                values = [variable.value() for variable in variables]
                state, values = self.optimizer.next(state, values, gradients)
                for variable, value in zip(variables, values, strict=True):
                    variable.assign(value)
                named = dict(zip(self.connected, gradients, strict=True))
                trial.outputs.append(self._rows_of(outputs, len(batch[1])))
                trial.with_gradient |= {name for name in named if np.any(named[name])}
                if place := next(self._non_finite(outputs, named), None):
                    trial.note_non_finite(index, place)
                    break
        self.with_gradient |= trial.with_gradient
        return trial

    def _rows_of(self, outputs: Any, rows: int) -> Array:
        """Only a model with one row of outputs an example has them examined."""
        return np.empty((rows, 0))

    def _non_finite(self, outputs: tf.Tensor, gradients: dict[str, tf.Tensor]) -> Iterator[str]:
        """In the order of computing: forward, backward, and then the step."""
        places = [
            *(("the model's output", it) for it in tf.nest.flatten(outputs) if _is_float(it)),
            *((f"the gradient of {name}", g) for name, g in reversed(gradients.items())),
            *((f"{name} after its step", variable) for name, variable in self.connected.items()),
        ]
        return (place for place, values in places if not np.isfinite(values).all())

    def _as_specified(self, batch: Batch) -> tuple[Any, tf.Tensor]:
        """In the dtypes, and with the labels in the shape, that the forward pass takes."""
        x, y = batch
        forward = self.working.forward
        if not forward.y_spec.shape.is_compatible_with(y.shape):
            y = y.reshape(len(y), *(size or -1 for size in forward.y_spec.shape[1:]))
        return tf.nest.map_structure(as_tensor, x, forward.x_spec), as_tensor(y, forward.y_spec)


def has_rows_of_outputs(working: WorkingPass) -> bool:
    """Whether it takes one input and one label, both numbers, and scores each example."""
    forward = working.forward
    if forward.form or tf.string in (forward.x_spec.dtype, forward.y_spec.dtype):
        return False
    with restoring(working.variables):
        _, predictions = working.run(training=False)
    shape = tuple(getattr(predictions, "shape", ()))
    return len(shape) in (1, 2) and shape[0] == len(working.x)


class KerasModel(AnyModel):
    """One that `has_rows_of_outputs`, and so is a `LayeredModel`."""

    def __init__(
        self,
        model: LiveModel,
        working: WorkingPass,
        optimizer: tff.learning.optimizers.Optimizer,
    ) -> None:
        super().__init__(model, working, optimizer)
        forward, predictions = working.forward, self.predictions
        self.batch_size: int | None = forward.x_spec.shape[0]
        outputs = int(np.prod(predictions.shape[1:]))
        self.output_shape: tuple[int | None, ...] = (outputs,)
        self.is_masked = False
        self.loss: Loss | None = None
        if predictions.dtype.is_floating:  # TFF's tutorial returns class numbers instead
            self.loss = identify_loss(working, self.used, outputs)
        self._graph = InferenceGraph(forward)
        self.final_activations = self._graph.final_activations
        form = InputForm(tuple(forward.x_spec.shape[1:]), self._graph.vocabulary)
        self.inputs: Mapping[Any, InputForm] = {None: form}

    def predict(self, x: Array) -> Array | None:
        return self._infer(x)[0]

    def first_kernel_input(self, x: Array, name: Any) -> Array | None:
        return self._infer(x)[1]

    def _infer(self, x: Array) -> list[Array | None]:
        try:
            results = self._graph.run(tf.cast(x, self.working.forward.x_spec.dtype))
        except _BATCH_ERRORS:  # the trial reports it
            return [None, None]
        return [None if result is None else result.numpy() for result in results]

    def _rows_of(self, outputs: Any, rows: int) -> Array:
        return outputs.numpy().reshape(rows, -1)
