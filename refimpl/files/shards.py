"""Weights split over several files, which a JSON index lists: safetensors' and Keras 3's."""

import contextlib
from pathlib import Path
from typing import Any

from refimpl.errors import InputError, brief
from refimpl.files.hdf5 import open_hdf5
from refimpl.files.keras_entries import Entry
from refimpl.files.keras_weights import read_keras_weights
from refimpl.files.reading import FilePath, looks_like, read_json_file, reporting_damage
from refimpl.files.refusals import refuse_pytorch
from refimpl.files.safetensors_format import read_safetensors
from refimpl.text import listing
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import in_reading_order
from refimpl.weights import Array

MAX_SHARDS = 1000
_ONE_SAVE = "The index and its shards must come from one save; copy or save them all again."

Shards = dict[Path, set[str]]  # what the index says that each file holds


def indexes_in(folder: FilePath) -> list[Path]:
    patterns = "*.safetensors.index.json", "*.weights.json"
    return sorted(path for pattern in patterns for path in Path(folder).glob(pattern))


def is_index(content: object) -> bool:
    return isinstance(content, dict) and "weight_map" in content


def files_listed_in(path: Path) -> list[Path]:
    """Empty unless `path` is an index that can be read."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return []
    with contextlib.suppress(InputError, OSError):  # whoever reads it says what is wrong
        if is_index(content := read_json_file(path)):
            return list(_listed_shards(path, content["weight_map"]))
    return []


def read_shards(index: FilePath, weight_map: Any, config: Entry | None) -> WeightSet:
    shards = _listed_shards(Path(index), weight_map)
    refuse_pytorch(index, list(shards))
    if looks_like(next(iter(shards))) == "an HDF5 file":
        return _read_keras(index, shards, config)
    arrays: dict[str, Array] = {}
    for shard, listed in shards.items():
        held = read_safetensors(shard).arrays
        _check_listed(shard, listed, set(held))
        arrays |= held
    return WeightSet({name: arrays[name] for name in in_reading_order(arrays)}, "none")


def _listed_shards(index: Path, weight_map: Any) -> Shards:
    contents: dict[str, set[str]] = {}
    with reporting_damage(index, "a weight_map from names to files"):
        for name, files in weight_map.items():
            for file in files if isinstance(files, list) else [files]:
                contents.setdefault(file, set()).add(name)
        if not 0 < len(contents) <= MAX_SHARDS:
            expected = f"1 to {MAX_SHARDS:,} shards"
            raise InputError(str(index), expected, f"{len(contents):,}", "Save larger ones.")
        return {_beside(index, file): names for file, names in contents.items()}


def _beside(index: Path, file: str) -> Path:
    """An index may come from anyone, so neither a name nor a link may lead out of its folder."""
    shard = index.parent / file
    # In Hugging Face's cache, the index and its shards are all links into one other folder.
    folders = index.parent.resolve(), index.resolve().parent
    if shard.name != file or shard.resolve().parent not in folders:
        hint = "Put the files themselves beside the index, and list them by their bare names."
        raise InputError(str(index), "shards in its own folder", f"{brief(file)}, elsewhere", hint)
    if not shard.is_file():
        raise InputError(str(index), f"the shard {brief(file)}", "no such file", _ONE_SAVE)
    return shard


def _check_listed(shard: Path, listed: set[str], held: set[str]) -> None:
    if odd := sorted(listed - held) or sorted(held - listed):
        found = f"{'no' if listed - held else 'also'} {listing(odd)}"
        raise InputError(str(shard), "the arrays that its index lists", found, _ONE_SAVE)


def _read_keras(index: FilePath, shards: Shards, config: Entry | None) -> WeightSet:
    """Keras lists groups and not arrays, and one layer's group may go on in the next shard."""
    nodes: dict[str, Any] = {}
    with contextlib.ExitStack() as open_files:
        for shard, listed in shards.items():
            own = open_files.enter_context(open_hdf5(shard))
            arrays = {name for name, node in own.items() if hasattr(node, "dtype")}
            _check_listed(shard, listed, {own[name].parent.name for name in arrays})
            if twice := sorted(arrays & nodes.keys()):
                found = f"{listing(twice)} again"
                raise InputError(str(shard), "each array in one shard", found, _ONE_SAVE)
            nodes = own | nodes
        with reporting_damage(index, "whole HDF5 shards"):
            weights = read_keras_weights(index, nodes, config, list(shards))
    return weights
