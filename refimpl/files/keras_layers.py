"""One layer of a Keras configuration turned into its description. No option is passed over."""

import dataclasses
from typing import Any

import numpy as np

from refimpl.descriptions import initializers, layers
from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.regularizers import L1L2
from refimpl.descriptions.sequence_layers import Bidirectional
from refimpl.errors import InputError, brief
from refimpl.files.keras_entries import Entry, class_of, name_of, with_settings
from refimpl.files.obstacles import Obstacles

_LAYERS = {kind.__name__: kind for kind in DEFAULT_NAMES if kind is not Input}
# What Keras 2 calls x + y and x * y. Keras 3 gives them the class names of the layers.
_OPERATORS = {"__operators__.add": "Add", "math.add": "Add", "math.multiply": "Multiply"}
_INITIALIZERS = {
    name: getattr(initializers, name)
    for name in (
        *("Constant", "RandomUniform", "RandomNormal", "TruncatedNormal", "VarianceScaling"),
        *("GlorotUniform", "GlorotNormal", "HeUniform", "HeNormal", "LecunUniform", "LecunNormal"),
        "Orthogonal",
    )
} | {"OrthogonalInitializer": initializers.Orthogonal}  # its name in early Keras 3
# `keras_config` checks the first five, which concern the whole model. The rest change no number.
_NOT_THE_LAYERS = (
    *("dtype", "axis", "batch_input_shape", "batch_shape", "input_length"),
    *("synchronized", "renorm_momentum", "unroll", "implementation"),
    "seed",  # of a recurrent layer's dropout
    "kernel_initializer",  # which a DepthwiseConv2D of Keras 2 has, and does not use
)
# Options that descriptions lack, with the value that switches each off. None always does.
_OFF = {
    "data_format": "channels_last",
    "groups": 1,
    **dict.fromkeys(["renorm", "rms_scaling", "sparse", "ragged", "optional", "invert"], False),
    **dict.fromkeys(["return_state", "stateful", "time_major", "zero_output_for_mask"], False),
    **dict.fromkeys(["dropout", "recurrent_dropout"], 0),
    "moving_mean_initializer": initializers.BY_NAME["zeros"],
    "moving_variance_initializer": initializers.BY_NAME["ones"],
}
_HELD_AS_FLOAT32 = ("alpha", "max_value", "negative_slope", "threshold", "l1", "l2")


def layer_from_entry(entry: Entry, obstacles: Obstacles, place: str = "") -> layers.Layer | None:
    """None if it cannot be described. Each reason for that is then among the `obstacles`."""
    place = place or f"layer {name_of(entry)}"
    if class_of(entry) == "TFOpLambda":
        function = entry["config"]["function"]
        entry = {"class_name": _OPERATORS.get(function, f"tf.{function}"), "config": {}}
    if (kind := _LAYERS.get(class_of(entry))) is None:
        hint = "docs/model-files.md lists them."
        obstacles.add(f"{place}, its class", "a supported layer", class_of(entry), hint)
        return None
    given = dict(entry["config"])
    if kind is layers.LeakyReLU and "negative_slope" in given:  # Keras 3's name
        given["alpha"] = given.pop("negative_slope")
    if kind is not layers.Activation and given.get("activation") == "linear":
        given["activation"] = "linear" if "recurrent_activation" in given else None
    if kind is Bidirectional:
        given["layer"] = _both_directions(entry, obstacles, place)
        given.pop("backward_layer", None)
        if given["layer"] is None:
            return None
    fields = {field.name for field in dataclasses.fields(kind)} - {"inputs", "shares"}
    check_off(place, {key: given[key] for key in given if key not in fields}, obstacles)
    options = {}
    for key in (key for key in given if key in fields):
        with obstacles.noted(place):
            options[key] = kind.checks[key](key, _value(key, given[key]))
    if len(options) == len(fields & given.keys()):
        with obstacles.noted(place):
            return kind(**options)
    return None


def check_off(place: str, options: dict[str, Any], obstacles: Obstacles) -> None:
    for key in (key for key in options if key not in _NOT_THE_LAYERS):
        with obstacles.noted(place):
            if (value := _value(key, options[key])) not in (None, _OFF.get(key)):
                found = class_of(value) if isinstance(value, dict) else value
                hint = "That option is not supported; rebuild the layer without it."
                raise InputError(key, brief(_OFF.get(key)), brief(found), hint)


def _both_directions(entry: Entry, obstacles: Obstacles, place: str) -> Any:
    """The one description of a Bidirectional's two layers."""

    def described(inner: Entry) -> Any:
        if entry["config"].get("trainable", True) and not inner["config"].get("trainable", True):
            hint = "Freeze the Bidirectional itself."
            obstacles.add(f"{place}, trainable", "one flag", "a frozen direction", hint)
        # Whatever the layer says, a Bidirectional makes it give zeros at masked steps.
        inner = with_settings(inner, name=None, trainable=True, zero_output_for_mask=None)
        return layer_from_entry(inner, obstacles, place)

    forward = described(entry["config"]["layer"])
    if not entry["config"].get("backward_layer"):
        return forward
    backward = described(entry["config"]["backward_layer"])
    if not (forward and backward):
        return None
    ahead, back = vars(forward), vars(backward)
    unlike = {key for key in ahead | back if ahead.get(key) != back.get(key)} ^ {"go_backwards"}
    starts = {key for key in unlike if key.endswith("_initializer")}
    if unlike - starts:
        found = "another " + " and ".join(sorted(unlike - starts))
        hint = "Leave it out, and Keras mirrors the forward layer."
        obstacles.add(f"{place}, backward_layer", "the forward layer's settings", found, hint)
    unknown = initializers.Unknown("one for each direction")
    return dataclasses.replace(forward, **dict.fromkeys(starts, unknown))


def _value(key: str, value: Any) -> Any:
    if key.endswith("_initializer") and value is not None:
        return _initializer(value)
    if isinstance(value, dict) and value.get("class_name", "__lambda__") == "__lambda__":
        hint = "Code in a file is never run; rebuild the layer without it."
        raise InputError(key, "one of Keras's own settings", "a Python function or dict", hint)
    if key.endswith("_regularizer") and key != "activity_regularizer" and isinstance(value, dict):
        return _regularizer(key, value)
    if key in ("activation", "recurrent_activation"):
        return _activation(key, value)
    if isinstance(value, dict) and value.get("class_name") in (
        "__tuple__",
        "__numpy__",
        "__tensor__",
    ):
        inner = value["config"] if "config" in value else value["items"]
        return _value(key, inner["value"] if isinstance(inner, dict) else inner)
    return _as_typed(value) if key in _HELD_AS_FLOAT32 else value


def _as_typed(value: Any) -> Any:
    """Keras 2 rounds some options to float32, and so saves 0.3 as 0.30000001192092896."""
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def _activation(key: str, value: Any) -> Any:
    if isinstance(value, dict):  # a layer, or a function that is not one of Keras's
        name = value["config"] if value["class_name"] == "function" else class_of(value)
        hint = "Name a supported activation, or add ReLU or LeakyReLU as a layer of its own."
        raise InputError(key, "one of " + ", ".join(layers.ACTIVATIONS), str(name), hint)
    # The names of tf.nn.softmax, and of swish in Keras 3.
    return {"softmax_v2": "softmax", "silu": "swish"}.get(str(value), value)


def _initializer(entry: Entry | str) -> initializers.Initializer:
    """One that cannot be drawn here is no obstacle, since the weights are usually given."""
    if isinstance(entry, str):
        return initializers.BY_NAME.get(entry, initializers.Unknown(entry))
    name = class_of(entry)
    if name in ("Zeros", "Ones"):
        return initializers.BY_NAME[name.lower()]
    if name not in _INITIALIZERS:
        return initializers.Unknown(name)
    options = {k: v for k, v in entry["config"].items() if k != "dtype" and v is not None}
    if options.get("distribution") == "normal":  # Keras's old name
        options["distribution"] = "truncated_normal"
    try:
        return _INITIALIZERS[name](**options)
    except (InputError, TypeError):  # such as a Constant that holds a whole array
        return initializers.Unknown(f"{name} with these settings")


def _regularizer(key: str, entry: Entry) -> L1L2:
    if class_of(entry) not in ("L1", "L2", "L1L2"):
        raise InputError(key, "L1, L2 or L1L2", class_of(entry), "No other is supported.")
    return L1L2(**{name: _value(name, value) for name, value in entry["config"].items()})
