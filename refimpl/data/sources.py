"""Sees what kind of source the user gave, and offers a reader for each of its splits."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from refimpl.data.clients import Clients
from refimpl.data.digits import load_digits
from refimpl.data.examples import Examples
from refimpl.data.folders import by_client, file_kind, files_by_split, one_kind
from refimpl.data.formats import arrays, idx, leaf, tff_h5
from refimpl.data.formats.tff_sqlite import Database
from refimpl.data.read_options import ReadOptions, some
from refimpl.data.splits import choose_split
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.errors import InputError, brief
from refimpl.files.npz import read_npz

# Given the options, and the columns and classes to follow, if any.
Reader = Callable[[ReadOptions, Preprocessing | None], Clients]
_ARRAYS = ("label", "features")  # all that can be chosen where each client has named arrays


def open_source(source: Any, owners: Any = None) -> dict[str, Reader]:
    """`owners` gives the client of each row, for a pair of arrays."""
    if _is_pair(source):
        column = None if owners is None else arrays.owners_from("client", owners)
        return {"train": partial(_pair, "the arrays", source, column)}
    if owners is not None:
        raise InputError("client", "a column's name", brief(owners), "Ids go with a pair (x, y).")
    if isinstance(source, str | os.PathLike):
        return _named(source) or _path(Path(source).expanduser())
    if _is_frame(source):
        return {"train": partial(_tables, "the table", {None: source})}
    if isinstance(source, list) and source and all(map(_is_path, source)):
        return {"train": partial(_files, some(source, 3), [Path(path) for path in source])}
    if isinstance(source, Mapping | list) and source:
        return _collection(dict(enumerate(source) if isinstance(source, list) else source))
    expected = "a path, a DataFrame, a pair (x, y), or a mapping of those by client"
    raise InputError("the source", expected, brief(source), "docs/data.md lists the sources.")


def _named(name: Any) -> dict[str, Reader] | None:
    if name == "digits":
        return {"train": partial(_pair, "digits", load_digits(), None)}
    if name == "emnist":
        from refimpl.data.emnist import open_emnist  # urllib is slow to import

        return _database(open_emnist())
    return None


def _path(path: Path) -> dict[str, Reader]:
    if path.is_dir():
        splits = files_by_split(path).items()
        return {split: partial(_files, str(path), files) for split, files in splits}
    if (kind := file_kind(path)) == "sqlite":
        return _database(Database(path))
    if kind == "npz":
        return _named_arrays(str(path), read_npz(path))
    return {"train": partial(_files, str(path), [path])}


def _database(database: Database) -> dict[str, Reader]:
    def read(split: str, options: ReadOptions, like: Preprocessing | None) -> Clients:
        return database.clients(split, options.allow(database.where, *_ARRAYS))

    return {split: partial(read, split) for split in database.splits}


def _named_arrays(where: str, named: Mapping[str, Any]) -> dict[str, Reader]:
    splits = arrays.by_split(named).items()
    return {split: partial(arrays.from_named, where, members) for split, members in splits}


def _collection(items: dict[Any, Any]) -> dict[str, Reader]:
    where, values = "the clients", items.values()
    if all(map(_is_path, values)):
        paths = {client: Path(path) for client, path in items.items()}
        return {"train": partial(_client_files, where, paths)}
    if all(map(_is_frame, values)):
        return {"train": partial(_tables, where, items)}
    if all(_is_pair(value) or isinstance(value, Mapping) for value in values):
        return {"train": partial(_parts, where, items)}
    return _named_arrays("the arrays", {str(name): value for name, value in items.items()})


def _files(
    where: str, paths: Sequence[Path], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    """Files that hold clients of their own, or else one client each."""
    kind = one_kind(where, paths)
    if kind == "leaf":
        parts = leaf.read_shards(paths, options.allow(where, *_ARRAYS))
        return arrays.from_parts(where, parts, options, like)
    if len(paths) > 1:
        return _client_files(where, by_client(where, paths), options, like)
    if kind == "table":
        return _tables(where, {None: paths[0]}, options, like)
    if kind == "hdf5":
        return tff_h5.read_clients(paths[0], options.allow(where, *_ARRAYS))
    if kind == "idx":
        return _pair(where, idx.read_examples(paths[0]), None, options, like)
    readers = _path(paths[0])
    return readers[choose_split(where, readers, None)](options, like)


def _client_files(
    where: str, paths: Mapping[Any, Path], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    if (kind := one_kind(where, list(paths.values()))) == "table":
        return _tables(where, paths, options, like)
    if kind != "npz":
        found = some(path.name for path in paths.values())
        raise InputError(where, "a table or an .npz for each client", found, "Pass one of them.")
    return _parts(where, {client: read_npz(path) for client, path in paths.items()}, options, like)


def _pair(
    where: str, pair: Any, owners: Any, options: ReadOptions, like: Preprocessing | None
) -> Clients:
    x, y = _unpacked(pair)
    return arrays.from_arrays(where, x, y, owners, options if like else options.allow(where), like)


def _unpacked(pair: Any) -> tuple[Any, Any]:
    return (pair.x, pair.y) if isinstance(pair, Examples) else pair


def _parts(
    where: str, parts: Mapping[Any, Any], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    def examples(place: str, part: Any) -> Examples:
        if isinstance(part, Mapping):
            return arrays.examples_from(place, part, options.allow(where, *_ARRAYS))
        return arrays.paired(place, *_unpacked(part))

    clients = {id: examples(f"{where}, client {id!r}", part) for id, part in parts.items()}
    return arrays.from_parts(where, clients, options, like)


def _tables(
    where: str, tables: Mapping[Any, Any], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    from refimpl.data.tables.reading import read_tables  # needs the extra `tables`

    return read_tables(where, tables, options, like)


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_pair(value: Any) -> bool:
    return isinstance(value, Examples) or (isinstance(value, tuple) and len(value) == 2)


def _is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")
