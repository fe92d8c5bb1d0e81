"""Looks inside a user's live Keras or TFF model: each layer's output, and each gradient."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.errors import InputError, brief
from refimpl.weight_reading.holders import keras_model_branches
from refimpl.weights import Array, Weights
from tff_backend.datasets import pack_batch, split_spec
from tff_backend.inspection.forward_pass import KerasLoss, keras_loss, restoring
from tff_backend.inspection.keras_model import LiveModel
from tff_backend.to_keras import arrays_for

Measurements = tuple[dict[str, Array], list[Array] | None]  # layers' outputs, and gradients


def probe(
    model: LiveModel, loss: KerasLoss | None = None
) -> Callable[[Weights, Array, Array, bool], Measurements]:
    """For `refimpl.check(..., probe=)`. The model's own weights are put back after each call.

    `model` is a Keras model or a TFF `VariableModel`. Gradients are compared too if it has a loss:
    a TFF model does, and a Keras model if it is compiled or `loss` is given. A functional
    model's outputs are keyed by its layers' names.
    """
    is_tff = isinstance(model, tff.learning.models.VariableModel)
    if not (is_tff or (isinstance(model, tf.keras.Model) and model.built)):
        hint = "For a model_fn, pass model_fn()."
        raise InputError("probe", "a built Keras model or a TFF VariableModel", brief(model), hint)
    keras_model = _keras_inside(model) if is_tff else model
    loss_function = None if is_tff else keras_loss(loss or getattr(model, "loss", None))

    def measure(weights: Weights, x: Array, y: Array, training: bool) -> Measurements:
        pairs = _paired(model, keras_model, weights)
        places = {id(variable): place for place, (variable, _) in enumerate(pairs)}
        trainable = sorted(model.trainable_variables, key=lambda variable: places[id(variable)])
        with (
            _with_weights(model, keras_model, pairs),
            _recording_outputs(keras_model) as outputs,
            tf.GradientTape() as tape,
        ):
            if is_tff:
                result = model.forward_pass(_as_specified(model.input_spec, x, y), training)
                output = result.predictions
                value = result.loss
            else:
                # The copy drops the logits that Keras attaches, and that TFF never uses.
                output = tf.identity(model(_as_inputs(model, x), training=training))
                value = None
                if loss_function is not None:
                    value = tf.reduce_mean(loss_function(y, output)) + sum(model.losses)
            with tape.stop_recording():
                gradients = None if value is None else _gradients(tape, value, trainable)
        return _keyed(keras_model, outputs) or {"output": np.asarray(output)}, gradients

    return measure


def _as_inputs(keras_model: tf.keras.Model, x: Any) -> Any:
    """A mapping is by the names of the inputs, which need not be the keys of the model's dict."""
    names = getattr(keras_model, "input_names", None) or ()
    if isinstance(x, Mapping) and x.keys() == set(names):
        x = [x[name] for name in names]
    return tf.nest.map_structure(tf.constant, x)


def _keyed(keras_model: Any, outputs: list[tuple[str, Array]]) -> dict[str, Array]:
    """A name that stands for several calls is numbered, and so are those of a mere sequence."""
    is_functional = getattr(keras_model, "inputs", None) and not isinstance(
        keras_model, tf.keras.Sequential
    )
    calls = collections.Counter(name for name, _ in outputs)
    return {
        name if is_functional and calls[name] == 1 else f"{position}: {name}": output
        for position, (name, output) in enumerate(outputs)
    }


def _gradients(
    tape: tf.GradientTape, value: tf.Tensor, variables: list[tf.Variable]
) -> list[Array]:
    gradients = tape.gradient(value, variables, unconnected_gradients="zero")
    return [tf.convert_to_tensor(gradient).numpy() for gradient in gradients]


def _keras_inside(model: LiveModel, depth: int = 2) -> tf.keras.Model | None:
    """The Keras model among a TFF model's attributes. from_keras_model wraps it twice."""
    parts = list(getattr(model, "__dict__", {}).values())
    wrapped = [part for part in parts if isinstance(part, tff.learning.models.VariableModel)]
    found = [part for part in parts if isinstance(part, tf.keras.Model)]
    found += filter(None, (_keras_inside(part, depth - 1) for part in wrapped if depth))
    return found[0] if found else None


def _as_specified(spec: Any, x: Array, y: Array) -> Any:
    """The batch in the structure, dtypes and shapes of a TFF model's `input_spec`."""

    def fitted(array: Any, part: Any) -> Any:
        if isinstance(part, Mapping):
            return collections.OrderedDict((key, fitted(array[key], part[key])) for key in part)
        return tf.reshape(
            tf.cast(array, part.dtype), [len(array), *(it or -1 for it in part.shape[1:])]
        )

    return pack_batch(spec, *map(fitted, (x, y), split_spec(spec)))


def in_keras_order(model: LiveModel) -> Sequence[tf.Variable]:
    if isinstance(model, tf.keras.Model):
        return list(model.weights)
    variables = [*model.trainable_variables, *model.non_trainable_variables]
    inside = getattr(_keras_inside(model), "weights", [])
    return inside if {id(v) for v in inside} == {id(v) for v in variables} else variables


def _paired(model: LiveModel, keras_model: Any, weights: Weights) -> list[tuple[Any, Array]]:
    """Each of the `weights` with its variable. Keras lists branches in an order of its own."""
    variables = in_keras_order(model)
    if keras_model_branches(keras_model):
        places = {id(array): place for place, array in enumerate(weights)}
        arrays = arrays_for(model, variables, weights)
        ordered = sorted(zip(variables, arrays, strict=True), key=lambda it: places[id(it[1])])
        variables = [variable for variable, _ in ordered]
    shapes = [tuple(variable.shape) for variable in variables]
    wanted = [array.shape for array in weights]
    if shapes != wanted:
        hint = "Probe the model that the recorded run trained."
        raise InputError("probe", f"weights of shapes {wanted}", str(shapes), hint)
    return list(zip(variables, weights, strict=True))


@contextlib.contextmanager
def _with_weights(
    model: LiveModel, keras_model: Any, pairs: list[tuple[Any, Array]]
) -> Iterator[None]:
    def refresh() -> None:  # a Normalization computes with copies of its variables
        for layer in _innermost(keras_model):
            layer.finalize_state()

    variables = [*(variable for variable, _ in pairs), *getattr(model, "local_variables", ())]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(refresh)
        cleanup.enter_context(restoring(variables))
        for variable, array in pairs:
            variable.assign(tf.cast(array, variable.dtype))
        refresh()
        yield


@contextlib.contextmanager
def _recording_outputs(keras_model: tf.keras.Model | None) -> Iterator[list[tuple[str, Array]]]:
    """Each innermost layer's output, in the order of their calls. Subclassed models work too."""
    outputs: list[tuple[str, Array]] = []

    def with_recording(layer: Any, call: Any) -> Any:
        def recorded_call(*arguments: Any, **settings: Any) -> Any:
            output = call(*arguments, **settings)
            if tf.is_tensor(output):
                outputs.append((layer.name, output.numpy()))
            return output

        return tf.autograph.experimental.do_not_convert(recorded_call)

    def undo(layer: Any, own_call: Any) -> None:
        if own_call:
            vars(layer)["call"] = own_call
        else:
            del vars(layer)["call"]  # the class's method shows again

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)  # TFF's forward pass is a tf.function
        for layer in dict.fromkeys(_innermost(keras_model)):  # inner models may share one
            cleanup.callback(undo, layer, vars(layer).get("call"))
            vars(layer)["call"] = with_recording(layer, layer.call)
        yield outputs


def _innermost(model: tf.keras.Model | None) -> Iterator[tf.keras.layers.Layer]:
    for layer in getattr(model, "layers", ()):
        yield from _innermost(layer) if hasattr(layer, "layers") else [layer]
