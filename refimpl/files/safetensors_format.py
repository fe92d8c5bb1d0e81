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
from refimpl.files.hdf5 import from_bfloat16
from refimpl.files.reading import COPY_AGAIN, FilePath, parse_json
from refimpl.files.stored import Stored, in_reading_order
from refimpl.weights import Array, Weights

_MODEL_KEY = "refimpl.model.v1"
_DTYPES = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{sign}{bits}": f"<{sign.lower()}{bits // 8}" for sign in "IU" for bits in (8, 16, 32, 64)},
    "BOOL": "?",
    "BF16": "<u2",
}


def read_safetensors(path: FilePath) -> Stored:
    safetensors = require("safetensors", "files")
    try:
        with safetensors.safe_open(path, "numpy") as file:  # checks the header against the size
            metadata = file.metadata() or {}
        # The library's own NumPy loader cannot read bfloat16.
        tensors = dict(safetensors.deserialize(Path(path).read_bytes()))
    except safetensors.SafetensorError as error:
        found = f"one that cannot be read ({error})"
        raise InputError(str(path), "a whole safetensors file", found, COPY_AGAIN) from error
    names = in_reading_order(list(tensors))
    arrays = {name: _array(f"{path}, {name}", tensors[name]) for name in names}
    if _MODEL_KEY in metadata:
        model = from_json(parse_json(str(path), metadata[_MODEL_KEY]), str(path))
        if isinstance(model, Model) and {p.name for p in model.parameters} == set(arrays):
            return Stored({p.name: arrays[p.name] for p in model.parameters}, "layers", model)
    return Stored(arrays, "none")


def _array(where: str, tensor: dict[str, Any]) -> Array:
    if (dtype := tensor["dtype"]) not in _DTYPES:
        raise InputError(where, "one of " + ", ".join(_DTYPES), dtype, "Save it as float32.")
    values = np.frombuffer(tensor["data"], _DTYPES[dtype])
    return (from_bfloat16(values) if dtype == "BF16" else values).reshape(tensor["shape"])


def write_safetensors(
    path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]
) -> None:
    # The library writes an array's memory as it lies, so a transposed view would come out wrong.
    arrays = dict(weights.map(np.ascontiguousarray).items())
    metadata = {_MODEL_KEY: json.dumps(to_json(model)), **metadata}
    path.write_bytes(require("safetensors.numpy", "files").save(arrays, metadata))
