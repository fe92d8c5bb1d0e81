"""What lets a saved model take raw data: layers that scale it, and a record of its columns.

The layers are stock Keras, so Keras runs them. The record is JSON in a place that Keras ignores.
"""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.layers import BatchNormalization, Layer, Rescaling, Reshape
from refimpl.descriptions.model import Model
from refimpl.descriptions.preprocessing import Preprocessing, Scaling
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.archive import HEADER
from refimpl.files.descriptions import from_json, to_json
from refimpl.files.reading import (
    FilePath,
    looks_like,
    open_zip,
    read_json_member,
    reporting_damage,
)
from refimpl.weights import Weights

RECORD = "refimpl.export.v1"  # a key in a file's metadata, or a member of an .npz
_INPUTS = "refimpl_input_scaling"
_OUTPUTS = "refimpl_output_scaling"
_EPSILON = 2**-10  # a power of two, so that the variance and epsilon add up to exactly 1


@dataclass(frozen=True)
class Record:
    """`model` has the scaling layers. It is None for a checkpoint, whose model lacks them."""

    preprocessing: Preprocessing
    model: Model | None

    def metadata(self) -> dict[str, str]:
        content = {"preprocessing": self.preprocessing.to_json(), "model": to_json(self.model)}
        return {RECORD: json.dumps(content)}


def read_record(path: FilePath) -> Record | None:
    """None for a file that records nothing of its training data."""
    if not Path(path).is_file():
        return None
    with reporting_damage(path, "a whole model file"):
        if (content := _stored_json(path)) is None or content.get("preprocessing") is None:
            return None
        model = from_json(content.get("model"), str(path))
        if not isinstance(model, Model | None):
            raise ValueError("its architecture is no model")
        return Record(Preprocessing.from_json(content["preprocessing"]), model)


def _stored_json(path: FilePath) -> Any:
    metadata: Any = {}
    match looks_like(path):
        case "an HDF5 file":
            with require("h5py", "files").File(path, "r") as file:
                metadata = {RECORD: file.attrs.get(RECORD, "null")}
        case "a safetensors file":
            safetensors = require("safetensors", "files")
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    metadata = file.metadata() or {}
            except safetensors.SafetensorError as error:
                raise ValueError(error) from error
        case "a zip archive":
            with open_zip(path, "Save it again.") as archive:
                if RECORD in archive.namelist():
                    return read_json_member(archive, RECORD)
                if HEADER in archive.namelist():
                    return read_json_member(archive, HEADER)["header"]
                if "metadata.json" in archive.namelist():
                    metadata = read_json_member(archive, "metadata.json")
    return json.loads(metadata.get(RECORD, "null"))


def has_scaling_layers(model: Model) -> bool:
    return any(str(layer.name).startswith((_INPUTS, _OUTPUTS)) for layer in model.layers)


def with_scaling_layers(model: Model, scaling: Scaling) -> Model:
    """The model that takes raw inputs, and predicts a quantity in its own unit."""
    layers = list(model.layers)
    if ahead := _input_layers(model, scaling):
        if len(model.inputs) > 1:
            raise InputError("the model", "one input to scale", "several", "Scale them yourself.")
        layers = [*ahead, *(it.as_identity() if isinstance(it, Input) else it for it in layers)]
    if scaling.changes_labels:
        layers.append(Rescaling(scaling.label_spread, scaling.label_center, name=_OUTPUTS))
    return replace(model, layers=layers)


def _input_layers(model: Model, scaling: Scaling) -> list[Layer]:
    if not scaling.changes_inputs:
        return []
    if (columns := len(scaling.center)) == 1:
        scale = 1 / scaling.spread[0]
        return [Rescaling(scale, 0.0 - scaling.center[0] * scale, name=_INPUTS)]
    if columns != np.prod(model.input_shape):
        expected = f"an input for each of the {columns:,} scaled columns"
        found = f"the input shape {model.input_shape}"
        raise InputError("the model", expected, found, "Pass the model that was trained on them.")
    # Frozen, this layer is a fixed scale and shift of each column, in every version of Keras.
    layer = BatchNormalization(epsilon=_EPSILON, trainable=False, name=_INPUTS)
    if len(model.input_shape) == 1:
        return [layer]
    return [
        Reshape((columns,), name=f"{_INPUTS}_flatten"),
        layer,
        Reshape(model.input_shape, name=f"{_INPUTS}_unflatten"),
    ]


def scaling_weights(scaling: Scaling) -> Weights:
    """The arrays of the layers that `with_scaling_layers` adds, which come before all others."""
    if (columns := len(scaling.center)) == 1:
        return Weights({})
    arrays = {
        "gamma": 1 / np.array(scaling.spread),
        "beta": np.zeros(columns),
        "moving_mean": np.array(scaling.center),
        "moving_variance": np.full(columns, 1 - _EPSILON),
    }
    return Weights({f"{_INPUTS}/{name}": array for name, array in arrays.items()})


def without_scaling_layers(model: Model, scaling: Scaling) -> Model:
    """The reverse of `with_scaling_layers`: the part that is trained, on scaled data."""
    added = {_INPUTS: scaling.changes_inputs, _OUTPUTS: scaling.changes_labels}
    names = tuple(name for name, is_added in added.items() if is_added)
    return replace(model, layers=[x for x in model.layers if not str(x.name).startswith(names)])


def without_scaling_weights(where: str, weights: Weights, scaling: Scaling) -> Weights:
    recorded = scaling_weights(scaling)
    for name, values in recorded.items():
        if name in weights and not np.allclose(weights[name], values, rtol=1e-6, atol=1e-30):
            hint = "Keep that layer frozen, or save the whole model from Keras and pass that."
            raise InputError(f"{where}, {name}", "the recorded scaling", "other values", hint)
    return Weights((name, array) for name, array in weights.items() if name not in recorded)
