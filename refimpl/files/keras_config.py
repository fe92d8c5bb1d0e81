"""A Keras architecture, as `to_json` writes it, turned into a `Model`."""

import dataclasses
from typing import Any

from refimpl import initializers
from refimpl.errors import InputError
from refimpl.layers import DEFAULT_NAMES, Layer
from refimpl.model import Model
from refimpl.regularizers import L1L2

_LAYERS = {kind.__name__: kind for kind in DEFAULT_NAMES}
# Settings without effect on the numbers, and the only values accepted of those that have one.
_IGNORED = {"dtype", "batch_input_shape", "input_length"}
_REQUIRED: dict[str, list[Any]] = {
    "data_format": ["channels_last"],
    "groups": [1],
    "axis": [-1, [-1]],
    "keepdims": [False],
    "mask_zero": [False],
}


def model_from_config(config: dict[str, Any]) -> Model:
    entries = config["config"]["layers"]
    first = entries[0]["config"]
    entries = [entry for entry in entries if entry["class_name"] != "InputLayer"]
    layers = [_layer(entry) for entry in entries]
    return Model(layers, first["batch_input_shape"][1:], entries[0]["config"]["dtype"])


def _layer(entry: dict[str, Any]) -> Layer:
    config = entry["config"]
    if (kind := _LAYERS.get(entry["class_name"])) is None:
        expected = "one of " + ", ".join(_LAYERS)
        raise InputError(config["name"], expected, entry["class_name"], "No other is supported.")
    fields, arguments = {field.name for field in dataclasses.fields(kind)}, {}
    for key, value in config.items():
        if key in fields:
            arguments[key] = _setting(key, value)
        elif key == "axis" or key.startswith("moving_"):
            continue
        elif key not in _IGNORED and value not in [None, *_REQUIRED.get(key, [])]:
            raise InputError(config["name"], f"no {key}", f"{key}={value}", "It is not supported.")
    return kind(**arguments)


def _setting(key: str, value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if key.endswith("_regularizer"):
        return L1L2(**value["config"])
    if value["class_name"] in ("Zeros", "Ones"):
        return value["class_name"].lower()
    return getattr(initializers, value["class_name"])(**value["config"])
