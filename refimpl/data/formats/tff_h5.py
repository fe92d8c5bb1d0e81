"""TFF's older HDF5 files, with `examples/CLIENT/pixels` and `label`, read one client at a time."""

import functools
from pathlib import Path
from typing import Any

from refimpl.data.clients import Clients, SourceInfo
from refimpl.data.examples import Examples
from refimpl.data.formats.arrays import examples_from, pick
from refimpl.data.labels import count_all_classes, tidy_labels
from refimpl.data.read_options import ReadOptions, name_list
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.reading import check_unpacked_size, reporting_damage


def read_clients(path: Path, options: ReadOptions) -> Clients:
    h5py = require("h5py", "files")
    where = str(path)
    path = path.resolve()
    with reporting_damage(where, "a whole HDF5 file"), h5py.File(path, "r") as file:
        if "examples" not in file or not (ids := sorted(_member(where, file, "examples"))):
            hint = "TFF's layout is examples/CLIENT/pixels and examples/CLIENT/label."
            raise InputError(
                where, "clients in the group `examples`", name_list(file) or "nothing", hint
            )

    def read(client: str, labels_only: bool = False) -> Any:
        place = f"{where}, client {client!r}"
        with reporting_damage(place, "whole arrays"), h5py.File(path, "r") as file:
            group = _member(place, _member(place, file, "examples"), client)
            names = [pick(place, "label", options.label, group)] if labels_only else list(group)
            datasets = {name: _member(place, group, name) for name in names}
            check_unpacked_size(path, sum(getattr(each, "nbytes", 0) for each in datasets.values()))
            if labels_only:
                return datasets[names[0]][()]
            examples = examples_from(place, datasets, options)
        if examples.y.dtype.kind == "U":
            raise InputError(place, "labels that are numbers", "text", "Number the classes.")
        return Examples(examples.x, tidy_labels(place, examples.y, options.label_type))

    def classes() -> int | None:
        return count_all_classes(
            (read(client, labels_only=True) for client in ids), options.label_type
        )

    return Clients(ids, read, SourceInfo(where, options, functools.cache(classes), in_memory=False))


def _member(where: str, group: Any, name: str) -> Any:
    """Refuses links and external storage, through which HDF5 would read other files."""
    if isinstance(group.get(name, getlink=True), require("h5py", "files").HardLink):
        member = group[name]
        if not (getattr(member, "external", None) or getattr(member, "is_virtual", False)):
            return member
    raise InputError(where, f"{name} stored in the file", "a link", "Save a self-contained copy.")
