"""The .safetensors format, with the architecture in its metadata when refimpl writes it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.descriptions.model import Model
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.descriptions import from_json, to_json
from refimpl.files.reading import COPY_AGAIN, FilePath, parse_json
from refimpl.weight_reading.holders import WeightSet, as_numbers
from refimpl.weight_reading.names import in_reading_order
from refimpl.weights import Array, Weights

_MODEL_KEY = "refimpl.model.v1"


def read_safetensors(path: FilePath) -> WeightSet:
    safetensors = require("safetensors", "files")
    require("ml_dtypes", "files")  # importing it teaches NumPy bfloat16
    try:
        with safetensors.safe_open(path, "numpy") as file:  # checks the header against the size
            metadata = file.metadata() or {}
            arrays = {name: _array(path, file, name) for name in in_reading_order(file.keys())}
    except safetensors.SafetensorError as error:
        found = f"one that cannot be read ({error})"
        raise InputError(str(path), "a whole safetensors file", found, COPY_AGAIN) from error
    if _MODEL_KEY in metadata:
        model = from_json(parse_json(str(path), metadata[_MODEL_KEY]), str(path))
        if isinstance(model, Model) and {p.name for p in model.parameters} == set(arrays):
            ordered = {parameter.name: arrays[parameter.name] for parameter in model.parameters}
            return WeightSet(ordered, "layers", architecture=model)
    return WeightSet(arrays, "none")


def _array(path: FilePath, file: Any, name: str) -> Array:
    where = f"{path}, {name}"
    try:
        return as_numbers(where, file.get_tensor(name))
    except (AttributeError, TypeError):  # NumPy lacks the type
        found = file.get_slice(name).get_dtype()
        expected = "integers, or floats of 16 bits or more"
        raise InputError(where, expected, found, "Save it as float32.") from None


def write_safetensors(
    path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]
) -> None:
    # The library writes an array's memory as it lies, so a transposed view would come out wrong.
    arrays = {name: np.asarray(array, order="C") for name, array in weights.items()}
    metadata = {_MODEL_KEY: json.dumps(to_json(model)), **metadata}
    path.write_bytes(require("safetensors.numpy", "files").save(arrays, metadata))
