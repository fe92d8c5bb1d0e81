"""A live Keras or TFF model under the doctor's eye. TensorFlow computes every number."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.backend import Batch
from refimpl.checking.doctor.model_under_test import Trial
from refimpl.errors import InputError
from refimpl.weights import Array, Weights
from tff_backend.inspection.introspection import (
    Anatomy,
    Forward,
    Specs,
    identify_loss,
    made_up,
    restoring,
)


def by_name(variables: Sequence[Any]) -> dict[str, Any]:
    """Eager variables may share a name, such as Variable:0; those get their position too."""
    names = [variable.name for variable in variables]
    return {
        name if names.count(name) == 1 else f"{name} [{index}]": variables[index]
        for index, name in enumerate(names)
    }


class LivePatient:
    """`variables` are the listed ones that the loss depends on, and `disconnected` the others."""

    def __init__(
        self, forward: Forward, listed: Sequence[Any], specs: Specs, optimizer: Any
    ) -> None:
        self.forward, self.specs, self.optimizer = forward, specs, optimizer
        with tf.GradientTape() as tape:
            loss, predictions = forward(made_up(specs[0]), made_up(specs[1]), False)
        if len(getattr(predictions, "shape", ())) not in (1, 2):
            hint = "The doctor knows only models that classify or score each example."
            raise InputError("the model", "one row of outputs an example", "another form", hint)
        named = by_name(listed)
        gradients = tape.gradient(loss, named)
        self.variables = {name: v for name, v in named.items() if gradients[name] is not None}
        self.disconnected = {name: v for name, v in named.items() if gradients[name] is None}
        self.used = list(tape.watched_variables())

        self.weights = Weights((name, v.numpy()) for name, v in self.variables.items())
        self.input_shape: tuple[int | None, ...] = tuple(specs[0].shape[1:])
        self.output_size = int(np.prod(predictions.shape[1:]))
        scores = predictions.dtype.is_floating  # TFF's tutorial returns class numbers instead
        self.loss = identify_loss(forward, specs, self.used, self.output_size) if scores else None
        self._anatomy = Anatomy(forward, specs)
        self.squashes, self.vocabulary = self._anatomy.squashes, self._anatomy.vocabulary
        self._step = tf.function(self._gradients, input_signature=specs)

    def first_kernel_input(self, x: Array) -> Array | None:
        reach = self._anatomy.reach_kernel
        return reach(tf.cast(x, self.specs[0].dtype)).numpy() if reach else None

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
                try:
                    outputs, gradients = self._step(*self._fitted(batch))
                except (tf.errors.InvalidArgumentError, ValueError) as error:
                    trial.error = str(error).strip().splitlines()[-2:][0].strip()[:300]
                    break
                values = [variable.value() for variable in variables]
                state, values = self.optimizer.next(state, values, gradients)
                tf.nest.map_structure(lambda v, value: v.assign(value), variables, values)
                named = dict(zip(self.variables, gradients, strict=True))
                trial.outputs.append(outputs.numpy().reshape(len(batch[0]), -1))
                trial.learning |= {name for name, gradient in named.items() if np.any(gradient)}
                if place := next(self._non_finite(outputs, named), None):
                    trial.break_down(index, place)
                    break
        return trial

    def _non_finite(self, outputs: Any, gradients: dict[str, Any]) -> Iterator[str]:
        """In the order of computing: forward, backward, and then the step."""
        places = [
            ("the model's output", outputs),
            *((f"the gradient of {name}", g) for name, g in reversed(gradients.items())),
            *((f"{name} after its step", variable) for name, variable in self.variables.items()),
        ]
        return (place for place, values in places if not np.isfinite(values).all())

    def _fitted(self, batch: Batch) -> list[Any]:
        x, y = (array.astype(s.dtype.name) for array, s in zip(batch, self.specs, strict=True))
        return [x, y.reshape(len(x), *(size or -1 for size in self.specs[1].shape[1:]))]
