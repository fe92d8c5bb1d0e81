"""Any file of weights or architecture, told apart by its content: suffixes often mislead."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief
from refimpl.files.archive import HEADER
from refimpl.files.checkpoints import load_checkpoint
from refimpl.files.hdf5 import open_hdf5
from refimpl.files.keras_entries import MARKS_SHARING, Entry
from refimpl.files.keras_weights import read_keras_weights
from refimpl.files.npz import read_npy, read_npz
from refimpl.files.reading import (
    FilePath,
    looks_like,
    open_zip,
    parse_json,
    read_json_file,
    read_json_member,
    read_member,
)
from refimpl.files.refusals import FORMATS, refuse_foreign
from refimpl.files.safetensors_format import read_safetensors
from refimpl.files.shards import indexes_in, is_index, read_shards
from refimpl.weight_reading.holders import WeightSet, with_positions_read


def read_model_file(path: FilePath, config: Entry | None = None) -> WeightSet:
    """`config` is the architecture to assume for a Keras file that has none of its own."""
    weights = _read_by_content(path, config)
    for name, array in weights.arrays.items():
        if array.dtype.kind not in "fiub":
            hint = "Check that it is a file of weights."
            raise InputError(f"{path}, {name}", "numbers", f"dtype {array.dtype}", hint)
    if isinstance(model := weights.architecture, Model):
        weights = replace(weights, branches=any(len(node.sources) > 1 for node in model.nodes))
    return with_positions_read(weights)


def _read_by_content(path: FilePath, config: Entry | None) -> WeightSet:
    if len(indexes := indexes_in(path)) == 1:
        path = indexes[0]
    refuse_foreign(path)
    if Path(path).is_dir():
        hint = "Pass one of its files. A folder is read only if it has one index of shards."
        raise InputError(str(path), FORMATS, "a folder", hint)
    match found := looks_like(path):
        case "an HDF5 file":
            return _read_hdf5(path, config)
        case "a zip archive":
            return _read_zip(path)
        case "a safetensors file":
            return read_safetensors(path)
        case "a .npy array":
            return WeightSet({Path(path).stem: read_npy(path)}, "saved")
    if found == "a JSON document" or (
        Path(path).suffix.lower() == ".json" and "empty" not in found
    ):
        content = read_json_file(path)
        if is_index(content):
            return read_shards(path, content["weight_map"], config)
        return WeightSet({}, "none", architecture=_config(path, content))
    raise InputError(str(path), FORMATS, found, "Check that it is the right file, and whole.")


def _read_hdf5(path: FilePath, config: Entry | None) -> WeightSet:
    with open_hdf5(path) as nodes:
        text = nodes[""].attrs.get("model_config")
        own = None
        if text is not None:
            own = _config(path, parse_json(str(path), text), nodes[""].attrs.get("keras_version"))
        return replace(read_keras_weights(path, nodes, own or config), architecture=own)


def _read_zip(path: FilePath) -> WeightSet:
    with open_zip(path, "Save it again.") as archive:
        members = archive.namelist()
        if "config.json" in members:
            version = None
            if "metadata.json" in members:
                version = read_json_member(archive, "metadata.json").get("keras_version")
            config = _config(path, read_json_member(archive, "config.json"), version)
            config[MARKS_SHARING] = True
            with open_hdf5(path, read_member(archive, "model.weights.h5")) as nodes:
                return replace(read_keras_weights(path, nodes, config), architecture=config)
    if HEADER in members:
        saved = load_checkpoint(path)
        model = saved.recipe.model if isinstance(saved.recipe.model, Model) else None
        return WeightSet(dict(saved.state.weights.items()), "layers", architecture=model)
    return WeightSet(read_npz(path), "saved")


def _config(path: FilePath, config: Any, version: str | None = None) -> Entry:
    """The architecture, with the `keras_version` that wrote it where the file records one."""
    if isinstance(config, str):  # json.dump(model.to_json(), file) encodes it twice
        config = parse_json(str(path), config)
    match config:
        case {"class_name": str(), "config": dict() | list()}:
            return {"keras_version": version} | config
        case {"layers": list()}:  # from get_config, which leaves out the class
            kind = "Functional" if "output_layers" in config else "Sequential"
            return {"class_name": kind, "config": config, "keras_version": version}
    found = f"JSON with the keys {list(config)[:5]}" if isinstance(config, dict) else brief(config)
    raise InputError(str(path), "a Keras architecture", found, "Write it with model.to_json().")
