"""Keras's files, each written so that both Keras 2.14 and Keras 3 load it."""

import io
import json
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from refimpl.descriptions.layers import BatchNormalization
from refimpl.descriptions.model import Model
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.descriptions import to_json
from refimpl.files.keras_chain import Entry
from refimpl.files.keras_weights import KERAS_2_LAYERS, layer_places
from refimpl.weights import Array, Weights

_KERAS_VERSION = "2.14.0"  # the dialect of the configuration, which Keras 3 also reads


def config_of(model: Model) -> Entry:
    """Layers carry no "module" key, which sends both versions down their common, older path."""
    layers = [_entry(to_json(layer) | {"dtype": model.dtype}) for layer in model.layers]
    name = "input_" + max((str(layer.name) for layer in model.layers), key=len)  # surely unused
    shape = [None, *model.input_shape]
    inputs = {"name": name, "batch_input_shape": shape, "dtype": model.input_dtype.name}
    config = {"name": "sequential", "layers": [_entry({"class": "InputLayer"} | inputs), *layers]}
    return {"module": "keras", "class_name": "Sequential", "config": config}


def _entry(description: dict[str, Any]) -> Entry:
    config = {
        key: _entry(value) if isinstance(value, dict) else value
        for key, value in description.items()
        if key not in ("class", "training", "inputs", "shares")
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


def _by_layer(model: Model, weights: Weights) -> dict[str, dict[str, Array]]:
    layers: dict[str, dict[str, Array]] = {str(layer.name): {} for layer in model.layers}
    for name, array in weights.items():
        layers[name.rpartition("/")[0]][name] = array
    return layers


def write_json(path: Path, model: Model, weights: None, metadata: Mapping[str, str]) -> None:
    path.write_text(json.dumps(config_of(model), indent=1))


def write_h5(path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]) -> None:
    """The legacy whole-model file."""
    with require("h5py", "files").File(path, "w") as file:
        file.attrs.update(metadata)
        file.attrs["model_config"] = json.dumps(config_of(model))
        root = file.create_group("model_weights")
        layers = _by_layer(model, weights)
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
    layers = _by_layer(model, weights)
    with require("h5py", "files").File(target, "w") as file:
        file.attrs.update(metadata)
        file.create_group("vars")
        for place, layer in layer_places(config_of(model)):
            if layer in layers:
                group = file.create_group(f"{place}/vars")
                group.attrs["name"] = layer
                group.update({str(n): array for n, array in enumerate(layers[layer].values())})
        file[KERAS_2_LAYERS] = file["layers"]  # a second name for the same group, not a copy


def write_keras(path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]) -> None:
    content = io.BytesIO()
    write_weights_h5(content, model, weights, {})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps({"keras_version": _KERAS_VERSION, **metadata}))
        archive.writestr("config.json", json.dumps(config_of(model)))
        archive.writestr("model.weights.h5", content.getbuffer())
