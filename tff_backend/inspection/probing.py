"""Looks inside a user's live Keras or TFF model: each layer's output, and each gradient."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.errors import InputError, brief
from refimpl.weights import Array, Weights

Seen = tuple[dict[str, Array], list[Array] | None]


def probe(model: Any, loss: Any = None) -> Callable[[Weights, Array, Array, bool], Seen]:
    """For `refimpl.check(..., probe=)`. The model's own weights are put back after each look.

    `model` is a Keras model or a TFF `VariableModel`. Gradients are compared too if it has a loss:
    a TFF model does, and a Keras model if it is compiled or `loss` is given.
    """
    is_tff = isinstance(model, tff.learning.models.VariableModel)
    if not (is_tff or (isinstance(model, tf.keras.Model) and model.built)):
        hint = "For a model_fn, pass model_fn()."
        raise InputError("probe", "a built Keras model or a TFF VariableModel", brief(model), hint)
    keras_model = _keras_inside(model) if is_tff else model
    loss = None if is_tff else tf.keras.losses.get(loss or getattr(model, "loss", None))

    def look(weights: Weights, x: Array, y: Array, training: bool) -> Seen:
        trainable = list(model.trainable_variables)
        with (
            _holding(model, weights),
            _listening(keras_model) as outputs,
            tf.GradientTape() as tape,
        ):
            if is_tff:
                result = model.forward_pass(_batch(model.input_spec, x, y), training=training)
                output, value = result.predictions, result.loss
            else:
                # The copy drops the logits that Keras attaches, and that TFF never uses.
                output = tf.identity(model(tf.constant(x), training=training))
                value = loss and tf.reduce_mean(loss(y, output)) + sum(model.losses)
            with tape.stop_recording():
                gradients = None if value is None else _gradients(tape, value, trainable)
        return outputs or {"output": np.asarray(output)}, gradients

    return look


def _gradients(tape: Any, value: Any, variables: list[Any]) -> list[Array]:
    gradients = tape.gradient(value, variables, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient).numpy() for gradient in gradients]


def _keras_inside(model: Any, depth: int = 2) -> Any:
    parts = list(getattr(model, "__dict__", {}).values())
    wrapped = [part for part in parts if isinstance(part, tff.learning.models.VariableModel)]
    found = [part for part in parts if isinstance(part, tf.keras.Model)]
    found += filter(None, (_keras_inside(part, depth - 1) for part in wrapped if depth))
    return found[0] if found else None


def _batch(spec: Any, x: Array, y: Array) -> Any:
    arrays = {"x": x, "y": y} if isinstance(spec, dict) and set(spec) == {"x", "y"} else None
    ordered = tf.nest.flatten(arrays) if arrays else [x, y]
    tensors = [
        tf.reshape(tf.cast(array, part.dtype), [-1, *part.shape[1:]])
        for array, part in zip(ordered, tf.nest.flatten(spec), strict=True)
    ]
    return tf.nest.pack_sequence_as(spec, tensors)


def in_keras_order(model: Any) -> Sequence[Any]:
    if isinstance(model, tf.keras.Model):
        return list(model.weights)
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    inside = getattr(_keras_inside(model), "weights", [])
    return inside if {id(v) for v in inside} == {id(v) for v in variables} else variables


@contextlib.contextmanager
def _holding(model: Any, weights: Weights) -> Iterator[None]:
    variables = in_keras_order(model)
    shapes, wanted = [tuple(v.shape) for v in variables], [array.shape for array in weights]
    if shapes != wanted:
        hint = "Probe the model that the recorded run trained."
        raise InputError("probe", f"weights of shapes {wanted}", str(shapes), hint)
    touched = [*variables, *getattr(model, "local_variables", ())]
    saved = [variable.numpy() for variable in touched]
    try:
        for variable, array in zip(variables, weights, strict=True):
            variable.assign(tf.cast(array, variable.dtype))
        yield
    finally:
        for variable, array in zip(touched, saved, strict=True):
            variable.assign(array)


@contextlib.contextmanager
def _listening(keras_model: Any) -> Iterator[dict[str, Array]]:
    """Each innermost layer's output, in the order of their calls. Subclassed models work too."""
    outputs: dict[str, Array] = {}

    def listen(layer: Any, call: Any) -> Any:
        def heard(*arguments: Any, **settings: Any) -> Any:
            output = call(*arguments, **settings)
            if tf.is_tensor(output):
                outputs[f"{len(outputs)}: {layer.name}"] = output.numpy()
            return output

        return tf.autograph.experimental.do_not_convert(heard)

    def undo(layer: Any, own: Any) -> None:
        vars(layer).update(call=own) if own else vars(layer).pop("call")

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)  # TFF's forward pass is a tf.function
        for layer in _innermost(keras_model):
            cleanup.callback(undo, layer, vars(layer).get("call"))
            vars(layer)["call"] = listen(layer, layer.call)
        yield outputs


def _innermost(model: Any) -> Iterator[Any]:
    for layer in getattr(model, "layers", ()):
        yield from _innermost(layer) if hasattr(layer, "layers") else [layer]
