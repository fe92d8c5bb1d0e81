"""Descriptions turned into live Keras objects, and weights put into them."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.initializers import Constant, Unknown
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.layers import BatchNormalization, Layer, Normalization
from refimpl.descriptions.model import Model, setting_stem
from refimpl.descriptions.sequence_layers import Bidirectional
from refimpl.errors import InputError
from refimpl.files.weights import check_weights, is_path, read_weights
from refimpl.weight_reading.holders import keras_model_branches
from refimpl.weight_reading.matching import Wanted, match_arrays
from refimpl.weights import Array, WeightsLike
from tff_backend.keras_modes import back_to_eager

# Keras has these in a layer's call, in `fit` or in a metric, and not among an object's arguments.
_ELSEWHERE = ("training", "inputs", "shares", "class_weight", "masked_tokens")


def keras_twin(module: Any, description: Any, **changes: Any) -> Any:
    """The Keras object of the same class name and arguments."""
    fields = (f.name for f in dataclasses.fields(description) if f.name not in _ELSEWHERE)
    arguments = {name: getattr(description, name) for name in fields}
    return getattr(module, type(description).__name__)(**arguments | changes)


def keras_layer(model: Model, layer: Layer, seed: int, prefix: str = "") -> Any:
    """`prefix` comes before the names of its arrays, if that is not its own name."""
    prefix = prefix or f"{layer.name}/"
    changes: dict[str, Any] = {"dtype": model.dtype}
    own = {
        setting_stem(p.name.removeprefix(prefix)): p
        for p in model.parameters
        if p.name.startswith(prefix)
    }
    for field in dataclasses.fields(layer):
        stem, _, kind = field.name.rpartition("_")
        if kind == "initializer":
            initializer = (
                own[stem].seeded_initializer(seed) if stem in own else getattr(layer, field.name)
            )
            initializer = Constant() if isinstance(initializer, Unknown) else initializer
            changes[field.name] = keras_twin(tf.keras.initializers, initializer)
        elif kind == "regularizer" and (penalty := getattr(layer, field.name)):
            changes[field.name] = keras_twin(tf.keras.regularizers, penalty)
    if isinstance(layer, BatchNormalization):
        # The fused kernel, which Keras 2 picks only for float32 images, tracks another variance.
        changes["fused"] = False
    if isinstance(layer, Normalization) and layer.mean:
        changes |= {name: np.array(getattr(layer, name)) for name in ("mean", "variance")}
    if isinstance(layer, Bidirectional):
        ahead = dataclasses.replace(
            layer.layer, name=DEFAULT_NAMES[type(layer.layer)], trainable=layer.trainable
        )
        back = dataclasses.replace(ahead, go_backwards=not ahead.go_backwards)
        changes["layer"] = keras_layer(model, ahead, seed, f"{prefix}forward_")
        changes["backward_layer"] = keras_layer(model, back, seed, f"{prefix}backward_")
    return keras_twin(tf.keras.layers, layer, **changes)


class KerasGraph:
    """A model's layers as Keras's, called on Keras's inputs. `call` may do that in its own way."""

    def __init__(
        self, model: Model, seed: int, call: Callable[[int, Layer, Any, Any], Any] | None = None
    ) -> None:
        self.model = model
        inputs = {
            it.name: tf.keras.Input(it.shape, name=it.name or None, dtype=it.dtype.name)
            for it in model.inputs
        }
        self.inputs = inputs if len(inputs) > 1 else next(iter(inputs.values()))
        self.layers: dict[str, Any] = {}
        values = dict(inputs)
        for position, node in enumerate(model.nodes):
            if node.name in inputs:
                continue
            if node.owner not in self.layers:
                self.layers[node.owner] = keras_layer(model, node.layer, seed)
            read = [values[source] for source in node.sources]
            arguments = node.layer, self.layers[node.owner], read if len(read) > 1 else read[0]
            values[node.name] = call(position, *arguments) if call else call_layer(*arguments)
        self.output = values[model.nodes[-1].name]

    @property
    def variables(self) -> dict[str, Any]:
        """By the names of the model's parameters, and in their order."""
        own = {name: iter(layer.weights) for name, layer in self.layers.items()}
        return {parameter.name: next(own[parameter.layer]) for parameter in self.model.parameters}


def call_layer(layer: Layer, twin: Any, x: Any) -> Any:
    is_fixed = isinstance(layer, BatchNormalization) and not layer.training
    return twin(x, training=False) if is_fixed else twin(x)


def to_keras(model: Model, weights: WeightsLike | None = None, *, seed: int = 0) -> tf.keras.Model:
    """A new Keras model that holds `weights`, or the initial weights for `seed`.

    Keras sorts a branching model's layers by depth, so its `get_weights` may be in another order.
    """
    return _built(model, weights, seed)[0]


def initial_weights(model: Model, seed: int) -> list[Array]:
    """As Keras draws them, in the model's order."""
    return [variable.numpy() for variable in _built(model, None, seed)[1].values()]


def _built(model: Model, weights: WeightsLike | None, seed: int) -> tuple[Any, dict[str, Any]]:
    for parameter in model.parameters if weights is None else ():
        parameter.known_initializer(seed)
    is_plain = (not (it.inputs or it.shares or isinstance(it, Input)) for it in model.layers)
    if all(is_plain) and all(getattr(layer, "training", True) for layer in model.layers):
        inputs = tf.keras.Input(model.input_shape, dtype=model.input_dtype.name)
        layers = [keras_layer(model, layer, seed) for layer in model.layers]
        keras_model = tf.keras.Sequential([inputs, *layers])
        variables = dict(zip((p.name for p in model.parameters), keras_model.weights, strict=True))
    else:
        graph = KerasGraph(model, seed)
        keras_model, variables = tf.keras.Model(graph.inputs, graph.output), graph.variables
    if weights is not None:
        arrays = {
            id(variables[name]): array for name, array in check_weights(model, weights).items()
        }
        set_keras_weights(keras_model, [arrays[id(variable)] for variable in keras_model.weights])
    return keras_model, variables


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
    given = read_weights(where, weights, config)
    branches = given.branches or keras_model_branches(model)
    return match_arrays(where, dataclasses.replace(given, branches=branches), wanted)
