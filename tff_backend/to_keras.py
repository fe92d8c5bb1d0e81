"""Descriptions turned into live Keras objects, and weights put into them."""

import contextlib
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.descriptions.layers import BatchNormalization, Layer
from refimpl.descriptions.model import Model
from refimpl.errors import InputError
from refimpl.files.weights import check_weights, is_path, read_weights
from refimpl.weight_reading.matching import Wanted, match_arrays
from refimpl.weights import Array, WeightsLike
from tff_backend.keras_modes import back_to_eager


def keras_twin(module: Any, description: Any, **changes: Any) -> Any:
    """The Keras object of the same class name and arguments."""
    arguments = {f.name: getattr(description, f.name) for f in dataclasses.fields(description)}
    arguments.pop("training", None)  # Keras takes it in a layer's call
    return getattr(module, type(description).__name__)(**arguments | changes)


def keras_layer(model: Model, layer: Layer, seed: int) -> Any:
    changes: dict[str, Any] = {"dtype": model.dtype}
    parameters = {parameter.name: parameter for parameter in model.parameters}
    for field in dataclasses.fields(layer):
        weight, _, kind = field.name.rpartition("_")
        if kind == "initializer":
            initializer = getattr(layer, field.name)
            if parameter := parameters.get(f"{layer.name}/{weight}"):
                initializer = parameter.seeded_initializer(seed)
            changes[field.name] = keras_twin(tf.keras.initializers, initializer)
        elif kind == "regularizer" and (penalty := getattr(layer, field.name)):
            changes[field.name] = keras_twin(tf.keras.regularizers, penalty)
    if isinstance(layer, BatchNormalization):
        # The fused kernel, which Keras 2 picks only for float32 images, tracks another variance.
        changes["fused"] = False
    return keras_twin(tf.keras.layers, layer, **changes)


def to_keras(model: Model, weights: WeightsLike | None = None, *, seed: int = 0) -> tf.keras.Model:
    """A new Keras model that holds `weights`, or the initial weights for `seed`."""
    inputs = tf.keras.Input(model.input_shape, dtype=model.input_dtype.name)
    layers = [keras_layer(model, layer, seed) for layer in model.layers]
    fixed = [isinstance(each, BatchNormalization) and not each.training for each in model.layers]
    if any(fixed):  # a Sequential cannot pass training=False to one layer
        x = inputs
        for layer, is_fixed in zip(layers, fixed, strict=True):
            x = layer(x, training=False) if is_fixed else layer(x)
        keras_model = tf.keras.Model(inputs, x)
    else:
        keras_model = tf.keras.Sequential([inputs, *layers])
    if weights is not None:
        set_keras_weights(keras_model, check_weights(model, weights).to_list())
    return keras_model


def set_keras_weights(keras_model: tf.keras.Model, weights: WeightsLike) -> None:
    """Puts `weights` into a live Keras model, and reads them back to prove that they arrived."""
    if not tf.executing_eagerly():
        hint = "TFF ignores weights set inside model_fn; use process.set_model_weights."
        raise InputError("set_keras_weights", "a call outside any graph", "one inside", hint)
    back_to_eager(keras_model)
    arrays = arrays_for(keras_model, keras_model.weights, weights)
    keras_model.set_weights(arrays)
    for variable, sent in zip(keras_model.weights, arrays, strict=True):
        if not np.array_equal(sent, found := variable.numpy(), equal_nan=True):
            hint = f"The variable is {found.dtype}; cast the arrays to it, or change the model."
            raise InputError(f"weights, {variable.name}", "the same values back", "others", hint)


def arrays_for(model: Any, variables: Sequence[Any], weights: WeightsLike) -> list[Array]:
    """One array for each of a live model's `variables`, which are in the order of its layers."""
    config = None
    if is_path(weights) and getattr(model, "inputs", None):
        # A .weights.h5 file does not keep the order of layers. A subclass may have no config.
        with contextlib.suppress(NotImplementedError, TypeError, ValueError):
            config = json.loads(model.to_json())
    trainable = set(map(id, model.trainable_variables))
    wanted = [
        Wanted(variable.name.removesuffix(":0"), tuple(variable.shape), id(variable) in trainable)
        for variable in variables
    ]
    where = str(weights) if is_path(weights) else "weights"
    return match_arrays(where, read_weights(where, weights, config), wanted)
