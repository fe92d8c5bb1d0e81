"""Keras's files, each written so that both Keras 2.14 and Keras 3 load it."""

import collections
import io
import json
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.layers import BatchNormalization, Layer, Normalization
from refimpl.descriptions.model import Model, ModelInput
from refimpl.descriptions.sequence_layers import Bidirectional
from refimpl.descriptions.wiring import THE_INPUT
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.descriptions import to_json
from refimpl.files.keras_entries import Entry, layers_of, name_of, with_settings
from refimpl.files.keras_masks import keras_3_differences
from refimpl.files.keras_order import layers_by_depth
from refimpl.files.keras_weights import KERAS_2_LAYERS, Place, layer_places
from refimpl.weights import Array, Weights

_KERAS_VERSION = "2.14.0"  # the dialect of the configuration, which Keras 3 also reads


def config_of(model: Model) -> Entry:
    """Layers carry no "module" key, which sends both versions down their common, older path."""
    unused = "input_" + max((str(layer.name) for layer in model.layers), key=len)
    inputs = {each.name: _input_entry(each, each.name or unused) for each in model.inputs}
    if any(layer.inputs or layer.shares for layer in model.layers):
        # Both versions make a Functional of it, but they keep that class in different modules.
        kind, config = "Model", _functional(model, inputs)
    else:
        layers = [_layer_entry(node.layer, model.dtype) for node in model.nodes if node.sources]
        kind, config = "Sequential", {"name": "sequential", "layers": [*inputs.values(), *layers]}
    return {"module": "keras", "class_name": kind, "config": config}


def _functional(model: Model, inputs: Mapping[str, Entry]) -> dict[str, Any]:
    """Keras sorts the layers as it loads them, and reads their weights in that order."""
    entries = dict(inputs)
    tensors = {name: [name_of(entry), 0, 0] for name, entry in inputs.items()}
    calls: dict[str, list[Any]] = collections.defaultdict(list)
    for node in (node for node in model.nodes if node.sources):
        if not node.layer.shares:
            entries[node.name] = _layer_entry(node.layer, model.dtype)
        tensors[node.name] = [node.owner, len(calls[node.owner]), 0]
        calls[node.owner].append([[*tensors[source], {}] for source in node.sources])
    order = layers_by_depth(model)
    layers = [
        entries[name] | {"name": name_of(entries[name]), "inbound_nodes": calls[name]}
        for name in ([THE_INPUT, *order] if THE_INPUT in inputs else order)
    ]
    return {
        "name": "model",
        "trainable": True,
        "layers": layers,
        "input_layers": [tensors[name] for name in inputs],
        "output_layers": [tensors[model.nodes[-1].name]],
    }


def _input_entry(input: ModelInput, name: str) -> Entry:
    config = {"name": name, "batch_input_shape": [None, *input.shape], "dtype": input.dtype.name}
    return {"class_name": "InputLayer", "config": config}


def _layer_entry(layer: Layer, dtype: str) -> Entry:
    entry = _entry(to_json(layer) | {"dtype": dtype})
    if isinstance(layer, Bidirectional):
        inner = replace(
            layer.layer, name=DEFAULT_NAMES[type(layer.layer)], trainable=layer.trainable
        )
        # Keras 3 has no older path for this one.
        return with_settings(entry, layer={"module": "keras.layers"} | _layer_entry(inner, dtype))
    if isinstance(layer, Normalization) and layer.mean:  # Keras 3 wants both of one shape
        mean, variance = np.broadcast_arrays(layer.mean, layer.variance)
        return with_settings(
            entry, mean=mean.squeeze().tolist(), variance=variance.squeeze().tolist()
        )
    return entry


def _entry(description: dict[str, Any]) -> Entry:
    """An initializer that is unknown is left out, and so becomes Keras's default."""
    config = {
        key: _entry(value) if isinstance(value, dict) else value
        for key, value in description.items()
        if key not in ("class", "training", "inputs", "shares")
        and not (isinstance(value, dict) and value["class"] == "Unknown")
    }
    return {"class_name": description["class"], "config": config}


def check_layers(model: Model) -> None:
    """Refuses what the file could not hold."""
    for layer in model.layers:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", str(layer.name)):
            expected = "a name of letters, digits, '_', '.' and '-'"
            raise InputError("a layer", expected, repr(layer.name), "Keras takes no other.")
        if isinstance(layer, BatchNormalization) and layer.trainable and not layer.training:
            hint = (
                "Versions of Keras disagree on what that means in a file. Save a .safetensors "
                "file, or the same model with training=True, which predicts the same."
            )
            raise InputError(f"layer {layer.name}", "training=True", "training=False", hint)
        if layer.shares and getattr(layer, "seed", None) is not None:
            hint = "Its seed's masks depend on the order of the calls. Make one for each use."
            raise InputError(f"layer {layer.shares}", "one use", "a layer that is shared", hint)
    for error in keras_3_differences(model, (3, 0)):
        hint = (
            f"{error.hint} Save a .safetensors file, or save tff_backend.to_keras(...) in Keras 2."
        )
        raise InputError(error.where, error.expected, error.found, hint)
    # Stacked recurrent layers are too common to refuse, and earlier versions run them rightly.
    if late := next(keras_3_differences(model), None):
        message = f"{late.where}: {late.hint} There it will predict otherwise on padded input."
        warnings.warn(message, stacklevel=1)


def _by_layer(config: Entry, weights: Weights) -> dict[str, dict[str, Array]]:
    """In Keras's order. It counts a Normalization's examples in whole numbers."""
    layers: dict[str, dict[str, Array]] = {name_of(entry): {} for entry in layers_of(config)}
    for name, array in weights.items():
        layer, _, term = name.rpartition("/")
        layers[layer][name] = array.astype("int64") if term == "count" else array
    return layers


def write_json(path: Path, model: Model, weights: None, metadata: Mapping[str, str]) -> None:
    path.write_text(json.dumps(config_of(model), indent=1))


def write_h5(path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]) -> None:
    """The legacy whole-model file."""
    with require("h5py", "files").File(path, "w") as file:
        file.attrs.update(metadata)
        file.attrs["model_config"] = json.dumps(config := config_of(model))
        root = file.create_group("model_weights")
        layers = _by_layer(config, weights)
        for node in (file, root):
            node.attrs.update(keras_version=_KERAS_VERSION, backend="tensorflow")
        root.attrs["layer_names"] = list(layers)
        for layer, arrays in layers.items():
            group = root.create_group(layer)
            group.attrs["weight_names"] = [f"{name}:0" for name in arrays]
            group.update({f"{name}:0": array for name, array in arrays.items()})


def write_weights_h5(
    target: Path | io.BytesIO, model: Model, weights: Weights, metadata: Mapping[str, str]
) -> None:
    config = config_of(model)
    layers = _by_layer(config, weights)
    with require("h5py", "files").File(target, "w") as file:
        file.attrs.update(metadata)
        file.create_group("vars")
        for place in layer_places(config):
            file.create_group(f"{place.group}/vars").attrs["name"] = place.name
            for name, array in layers[place.name].items():
                group = file.require_group(f"{place.group}/{_holder(place, name)}vars")
                group[str(len(group))] = array
        file[KERAS_2_LAYERS] = file["layers"]  # a second name for the same group, not a copy


def _holder(place: Place, array: str) -> str:
    """The part of a layer that has this array. A recurrent layer's are in its cell."""
    if "merge_mode" in place.settings:
        direction = array.rpartition("/")[2].partition("_")[0]
        return f"{direction}_layer/cell/"
    return "cell/" if "recurrent_activation" in place.settings else ""


def write_keras(path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]) -> None:
    content = io.BytesIO()
    write_weights_h5(content, model, weights, {})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": _KERAS_VERSION, **metadata}))
        archive.writestr("config.json", json.dumps(config_of(model)))
        archive.writestr("model.weights.h5", content.getbuffer())
