"""Which kind of source the user gave, which files belong to it, and a reader for each split."""

import os
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from refimpl.data.clients import Clients
from refimpl.data.digits import load_digits
from refimpl.data.examples import Examples
from refimpl.data.formats import arrays, idx, leaf, tff_h5
from refimpl.data.formats.tff_sqlite import Database
from refimpl.data.label_types import evident_label_type, with_label_type
from refimpl.data.read_options import ReadOptions, name_list
from refimpl.data.splits import choose_split, split_of, without_split
from refimpl.descriptions.preprocessing import SEVERAL_LABELS, Preprocessing
from refimpl.errors import InputError, brief
from refimpl.files.npz import read_npz
from refimpl.files.reading import looks_like

# Given the options, and the columns and classes to follow, if any.
Reader = Callable[[ReadOptions, Preprocessing | None], Clients]
_ARRAYS = ("label", "features")  # all that can be chosen where each client has named arrays

_BY_SUFFIX = {
    **dict.fromkeys([".csv", ".tsv", ".data", ".parquet", ".pq"], "table"),
    **dict.fromkeys([".sqlite", ".sqlite3", ".db"], "sqlite"),
    **dict.fromkeys([".h5", ".hdf5"], "hdf5"),
    ".npz": "npz",
    ".json": "leaf",
}
_USUAL_CONTENT = {
    "npz": "a zip archive",
    "hdf5": "an HDF5 file",
    "idx": "a gzip file",
    "leaf": "a JSON document",
}
_FORMATS = "CSV, Parquet, .npz, IDX, LEAF's JSON, or TFF's SQLite or HDF5"
_ADVICE = {
    "a zip archive": "Unpack it; save a spreadsheet as CSV.",
    "a gzip file": "Unpack it first.",
    "a .npy array": "Save inputs and labels together: numpy.savez(path, x=x, y=y).",
    "a pickle": "Loading it could run code. If you trust it, load it and save CSV or .npz.",
}


def open_source(source: Any, client_column: Any = None) -> dict[str, Reader]:
    """`client_column` gives the client of each row, for a pair of arrays."""
    readers = _readers(source, client_column)
    return {split: partial(_with_labels, reader) for split, reader in readers.items()}


def _with_labels(reader: Reader, options: ReadOptions, like: Preprocessing | None) -> Clients:
    """Readers know of one label an example. Rows of several are given their meaning here."""
    label_type = options.label_type or (like.label_type if like else None)
    if label_type in SEVERAL_LABELS:
        return with_label_type(reader(replace(options, label_type=None), like), label_type)
    clients = reader(options, like)
    is_open = not (label_type or like or clients.label_type)
    evident = evident_label_type(clients) if is_open else None
    return with_label_type(clients, evident) if evident else clients


def _readers(source: Any, client_column: Any) -> dict[str, Reader]:
    if _is_pair(source):
        column = (
            None if client_column is None else arrays.read_client_column("client", client_column)
        )
        return {"train": partial(_pair, "the arrays", source, column)}
    if client_column is not None:
        raise InputError(
            "client", "a column's name", brief(client_column), "Ids go with a pair (x, y)."
        )
    if isinstance(source, str | os.PathLike):
        return _built_in(source) or _path(Path(source).expanduser())
    if _is_frame(source):
        return {"train": partial(_tables, "the table", {None: source})}
    if isinstance(source, list) and source and all(map(_is_path, source)):
        return {"train": partial(_files, name_list(source, 3), [Path(path) for path in source])}
    if isinstance(source, Mapping | list) and source:
        return _collection(dict(enumerate(source) if isinstance(source, list) else source))
    expected = "a path, a DataFrame, a pair (x, y), or a mapping of those by client"
    raise InputError("the source", expected, brief(source), "docs/data.md lists the sources.")


def _built_in(name: Any) -> dict[str, Reader] | None:
    if name == "digits":
        return {"train": partial(_pair, "digits", load_digits(), None)}
    if name == "emnist":
        from refimpl.data.emnist import open_emnist  # urllib is slow to import

        return _database(open_emnist())
    return None


def _path(path: Path) -> dict[str, Reader]:
    if path.is_dir():
        splits = _files_by_split(path).items()
        return {split: partial(_files, str(path), files) for split, files in splits}
    if (kind := _file_format(path)) == "sqlite":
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
    where = "the clients"
    values = items.values()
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
    kind = _common_format(where, paths)
    if kind == "leaf":
        return leaf.read_clients(where, paths, options.allow(where, *_ARRAYS), like)
    if len(paths) > 1:
        return _client_files(where, _files_by_client(where, paths), options, like)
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
    if (kind := _common_format(where, list(paths.values()))) == "table":
        return _tables(where, paths, options, like)
    if kind != "npz":
        found = name_list(path.name for path in paths.values())
        raise InputError(where, "a table or an .npz for each client", found, "Pass one of them.")
    return _parts(where, {client: read_npz(path) for client, path in paths.items()}, options, like)


def _pair(
    where: str, pair: Any, client_column: Any, options: ReadOptions, like: Preprocessing | None
) -> Clients:
    x, y = _unpacked(pair)
    return arrays.from_arrays(
        where, x, y, client_column, options if like else options.allow(where), like
    )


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


def _file_format(path: Path) -> str:
    """By its name. A file with an unknown name is tried as a table in text."""
    content = looks_like(path)
    kind = _format_by_name(path) or "table"
    # A header may begin with the letters PK, as a zip archive does.
    only_begins_like_zip = content == "a zip archive" and not zipfile.is_zipfile(path)
    if (
        content != _USUAL_CONTENT.get(kind)
        and "starts with" not in content
        and not only_begins_like_zip
    ):
        hint = _ADVICE.get(content, "Check that it is the right file, with the right suffix.")
        raise InputError(str(path), _FORMATS, content, hint)
    return kind


def _common_format(where: str, paths: Sequence[Path]) -> str:
    kinds = {_file_format(path): path.name for path in paths}
    if len(kinds) > 1:
        hint = "Pass one file, or a folder with nothing but the clients' files."
        raise InputError(where, "files of one format", name_list(kinds.values()), hint)
    return next(iter(kinds))


def _files_by_split(folder: Path) -> dict[str, list[Path]]:
    """Subfolders or files whose names all say "train" or "test" make two splits."""
    folders = [path for path in _visible(folder) if path.is_dir() and split_of(path.name)]
    files = _data_files(folder)
    splits: dict[str, list[Path]] = {}
    if not files:
        for inner in folders:
            splits.setdefault(split_of(inner.name), []).extend(_data_files(inner))
    elif {"train", "test"} <= {split_of(file.name) for file in files}:
        for file in files:
            splits.setdefault(split_of(file.name), []).append(file)
        if others := splits.pop("", None):
            expected = 'files that all say "train" or "test", or none that do'
            raise InputError(
                str(folder), expected, name_list(others), "Move those, or pass one file."
            )
    else:
        splits["train"] = files
    if not splits or not all(splits.values()):
        raise InputError(str(folder), f"files of {_FORMATS}", "none", "Check the path.")
    return splits


def could_be_read(source: Path, path: Path) -> bool:
    """Whether `path`, if it existed, could be taken for a part of the file or folder `source`."""
    if not source.is_dir():  # IDX images are read with the labels beside them
        both_idx = _format_by_name(source) == _format_by_name(path) == "idx"
        return both_idx and path.parent == source.parent
    if path.name.startswith("."):
        return False
    if path.parent == source:
        return bool(_format_by_name(path) or (path.is_dir() and split_of(path.name)))
    in_split = path.parent.parent == source and split_of(path.parent.name)
    return bool(in_split and _format_by_name(path))


def _files_by_client(where: str, paths: Sequence[Path]) -> dict[str, Path]:
    """A file's name is its client's id, less a "train" or "test" that all of them carry."""
    marked = all(split_of(path.stem) for path in paths)
    clients: dict[str, Path] = {}
    for path in paths:
        client = without_split(path.stem) if marked else path.stem
        if client in clients:
            hint = "Remove one. In Python, a mapping from ids to paths may name them apart."
            raise InputError(where, "one file a client", f"{clients[client]} and {path}", hint)
        clients[client] = path
    return clients


def _format_by_name(path: Path) -> str | None:
    return "idx" if idx.NAME.search(path.name) else _BY_SUFFIX.get(path.suffix.lower())


def _data_files(folder: Path) -> list[Path]:
    """An IDX file of labels is read along with its images, and so is not listed."""
    kinds = {path: _format_by_name(path) for path in _visible(folder) if path.is_file()}
    files = [p for p, kind in kinds.items() if kind and not (kind == "idx" and "labels" in p.name)]
    # Beside files of another format, .data files are the raw form that those were made from.
    return [file for file in files if file.suffix.lower() != ".data"] or files


def _visible(folder: Path) -> list[Path]:
    """Without what macOS and an open spreadsheet leave beside the data."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
