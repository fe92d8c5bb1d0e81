"""One layer of a Keras configuration turned into its description. No option is passed over."""

import dataclasses
from typing import Any

import numpy as np

from refimpl.descriptions import initializers, layers
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.regularizers import L1L2
from refimpl.errors import InputError, brief
from refimpl.files.keras_chain import Entry, class_of

_LAYERS = {kind.__name__: kind for kind in DEFAULT_NAMES}
_INITIALIZERS = {
    name: getattr(initializers, name)
    for name in (
        *("Constant", "RandomUniform", "RandomNormal", "TruncatedNormal", "VarianceScaling"),
        *("GlorotUniform", "GlorotNormal", "HeUniform", "HeNormal", "LecunUniform", "LecunNormal"),
    )
}
# `keras_config` checks the first five, which concern the whole model. The rest change no number.
_NOT_THE_LAYERS = (
    *("dtype", "axis", "batch_input_shape", "batch_shape", "input_length"),
    *("synchronized", "renorm_momentum"),
)
# Options that descriptions lack, with the value that switches each off. None always does.
_OFF = {
    "data_format": "channels_last",
    "groups": 1,
    **dict.fromkeys(["keepdims", "mask_zero", "renorm", "rms_scaling", "sparse", "ragged"], False),
    "optional": False,
    "moving_mean_initializer": initializers.BY_NAME["zeros"],
    "moving_variance_initializer": initializers.BY_NAME["ones"],
}
_HELD_AS_FLOAT32 = ("alpha", "max_value", "negative_slope", "threshold", "l1", "l2")


def layer_from_entry(entry: Entry) -> layers.Layer:
    if (kind := _LAYERS.get(class_of(entry))) is None:
        expected = "one of " + ", ".join(_LAYERS)
        raise InputError("its class", expected, class_of(entry), "No other layer is supported.")
    options = {key: _value(key, value) for key, value in entry["config"].items()}
    if kind is layers.LeakyReLU and "negative_slope" in options:  # Keras 3's name
        options["alpha"] = options.pop("negative_slope")
    if kind is not layers.Activation and options.get("activation") == "linear":
        options["activation"] = None
    fields = {field.name for field in dataclasses.fields(kind)}
    check_off({key: value for key, value in options.items() if key not in fields})
    return kind(**{key: value for key, value in options.items() if key in fields})


def check_off(options: dict[str, Any]) -> None:
    for key, value in options.items():
        if key not in _NOT_THE_LAYERS and value not in (None, _OFF.get(key)):
            found = class_of(value) if isinstance(value, dict) else value
            hint = "That option is not supported; rebuild the layer without it."
            raise InputError(key, brief(_OFF.get(key)), brief(found), hint)


def _value(key: str, value: Any) -> Any:
    if isinstance(value, dict) and value.get("class_name", "__lambda__") == "__lambda__":
        hint = "Code in a file is never run; rebuild the layer without it."
        raise InputError(key, "one of Keras's own settings", "a Python function or dict", hint)
    if key.endswith("_initializer") and isinstance(value, dict):
        return _initializer(key, value)
    if key.endswith("_initializer") and key.startswith("moving_"):
        return initializers.check_initializer(key, value)
    if key.endswith("_regularizer") and key != "activity_regularizer" and isinstance(value, dict):
        return _regularizer(key, value)
    if key == "activation":
        return _activation(value)
    if isinstance(value, dict) and value.get("class_name") in ("__tuple__", "__numpy__"):
        inner = value["config"]
        return _value(key, inner["value"] if isinstance(inner, dict) else inner)
    return _as_typed(value) if key in _HELD_AS_FLOAT32 else value


def _as_typed(value: Any) -> Any:
    """Keras 2 rounds some options to float32, and so saves 0.3 as 0.30000001192092896."""
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def _activation(value: Any) -> Any:
    if isinstance(value, dict):  # a layer, or a function that is not one of Keras's
        name = value["config"] if value["class_name"] == "function" else class_of(value)
        hint = "Name a supported activation, or add ReLU or LeakyReLU as a layer of its own."
        raise InputError("activation", "one of " + ", ".join(layers.ACTIVATIONS), str(name), hint)
    return "softmax" if value == "softmax_v2" else value  # the name of tf.nn.softmax


def _initializer(key: str, entry: Entry) -> initializers.Initializer:
    name = class_of(entry)
    if name in ("Zeros", "Ones"):
        return initializers.BY_NAME[name.lower()]
    if name not in _INITIALIZERS:
        expected = "one of Zeros, Ones, " + ", ".join(_INITIALIZERS)
        raise InputError(key, expected, name, "Rebuild the layer with one, and set its weights.")
    options = {k: v for k, v in entry["config"].items() if k != "dtype"}
    check_off({k: options.pop(k, None) for k in ("input_axes", "output_axes")})
    if options.get("distribution") == "normal":  # Keras's old name
        options["distribution"] = "truncated_normal"
    return _INITIALIZERS[name](**options)


def _regularizer(key: str, entry: Entry) -> L1L2:
    if class_of(entry) not in ("L1", "L2", "L1L2"):
        raise InputError(key, "L1, L2 or L1L2", class_of(entry), "No other is supported.")
    return L1L2(**{name: _value(name, value) for name, value in entry["config"].items()})
