"""Which files hold data, in what format, for which split and for which client."""

import zipfile
from collections.abc import Sequence
from pathlib import Path

from refimpl.data.formats import idx
from refimpl.data.read_options import some
from refimpl.data.splits import split_of, without_split
from refimpl.errors import InputError
from refimpl.files.reading import looks_like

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


def file_kind(path: Path) -> str:
    """By its name. A file with an unknown name is tried as a table in text."""
    content = looks_like(path)
    kind = _kind_by_name(path) or "table"
    # A header may begin with the letters PK, as a zip archive does.
    disguised = content == "a zip archive" and not zipfile.is_zipfile(path)
    if content != _USUAL_CONTENT.get(kind) and "starts with" not in content and not disguised:
        hint = _ADVICE.get(content, "Check that it is the right file, with the right suffix.")
        raise InputError(str(path), _FORMATS, content, hint)
    return kind


def one_kind(where: str, paths: Sequence[Path]) -> str:
    kinds = {file_kind(path): path.name for path in paths}
    if len(kinds) > 1:
        hint = "Pass one file, or a folder with nothing but the clients' files."
        raise InputError(where, "files of one format", some(kinds.values()), hint)
    return next(iter(kinds))


def files_by_split(folder: Path) -> dict[str, list[Path]]:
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
            raise InputError(str(folder), expected, some(others), "Move those, or pass one file.")
    else:
        splits["train"] = files
    if not splits or not all(splits.values()):
        raise InputError(str(folder), f"files of {_FORMATS}", "none", "Check the path.")
    return splits


def could_be_read(source: Path, path: Path) -> bool:
    """Whether `path`, if it existed, could be taken for a part of the file or folder `source`."""
    if not source.is_dir():  # IDX images are read with the labels beside them
        both_idx = _kind_by_name(source) == _kind_by_name(path) == "idx"
        return both_idx and path.parent == source.parent
    if path.name.startswith("."):
        return False
    if path.parent == source:
        return bool(_kind_by_name(path) or (path.is_dir() and split_of(path.name)))
    in_split = path.parent.parent == source and split_of(path.parent.name)
    return bool(in_split and _kind_by_name(path))


def by_client(where: str, paths: Sequence[Path]) -> dict[str, Path]:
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


def _kind_by_name(path: Path) -> str | None:
    return "idx" if idx.NAME.search(path.name) else _BY_SUFFIX.get(path.suffix.lower())


def _data_files(folder: Path) -> list[Path]:
    """An IDX file of labels is read along with its images, and so is not listed."""
    kinds = {path: _kind_by_name(path) for path in _visible(folder) if path.is_file()}
    files = [p for p, kind in kinds.items() if kind and not (kind == "idx" and "labels" in p.name)]
    # Beside files of another format, .data files are the raw form that those were made from.
    return [file for file in files if file.suffix.lower() != ".data"] or files


def _visible(folder: Path) -> list[Path]:
    """Without what macOS and an open spreadsheet leave beside the data."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~$")))
