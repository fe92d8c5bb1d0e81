"""HDF5 files read within bounds, and without following anything that points outside them."""

import contextlib
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.reading import FilePath, check_unpacked_size, reporting_damage
from refimpl.weights import Array


@contextlib.contextmanager
def open_hdf5(path: FilePath, content: bytes | None = None) -> Iterator[dict[str, Any]]:
    """Each group and dataset by its path, and the root as "". `content` is a member of `path`."""
    h5py = require("h5py", "files")
    source = path if content is None else io.BytesIO(content)
    with reporting_damage(path, "a whole HDF5 file"), h5py.File(source, "r") as file:
        nodes = {"": file}
        file.visititems(nodes.__setitem__)  # it follows no soft or external link
        yield nodes


def read_datasets(
    path: FilePath, datasets: Mapping[str, Any], shards: Sequence[Path] = ()
) -> dict[str, Array]:
    claimed = 0
    for name, dataset in datasets.items():
        where = f"{path}, {name}"
        hint = "Keras does not write this; save the model again."
        if dataset.external or dataset.is_virtual:
            raise InputError(where, "values in this file", "a reference to another file", hint)
        if dataset.dtype.kind not in "fiub" and not _is_bfloat16(dataset):
            raise InputError(where, "numbers", f"dtype {dataset.dtype}", hint)
        values = max(math.prod(dataset.shape), math.prod(dataset.chunks or ()))
        claimed += values * dataset.dtype.itemsize
    check_unpacked_size(path, claimed, shards)
    for name, dataset in datasets.items():
        if not _is_written(dataset):  # HDF5 would fill in zeros
            hint = "Saving was interrupted; save the model again."
            raise InputError(f"{path}, {name}", "values", "an array that was never written", hint)
    return {name: _values(dataset) for name, dataset in datasets.items()}


def _values(dataset: Any) -> Array:
    if _is_bfloat16(dataset):
        return dataset[...].view(require("ml_dtypes", "files").bfloat16).astype(np.float32)
    return dataset[...]


def _is_written(dataset: Any) -> bool:
    if not dataset.chunks:
        return not dataset.size or dataset.id.get_storage_size() > 0
    sizes = zip(dataset.shape, dataset.chunks, strict=True)
    return dataset.id.get_num_chunks() == math.prod(-(-size // chunk) for size, chunk in sizes)


def _is_bfloat16(dataset: Any) -> bool:
    return dataset.dtype == "V2" and dataset.attrs.get("dtype") == "bfloat16"
