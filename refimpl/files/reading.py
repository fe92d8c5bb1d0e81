"""What every reader of a binary file does first: see what it is, and bound what it may claim."""

import contextlib
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from refimpl.errors import InputError

FilePath = str | os.PathLike[str]

# A file may unpack to the larger of these. Real weights shrink by a tenth, and images 20-fold.
ALWAYS_ALLOWED_BYTES = 256 * 2**20
MAX_EXPANSION = 100
MAX_JSON_BYTES = 8 * 2**20  # a model of 1,000 layers takes 1 MiB

COPY_AGAIN = "It may be cut short or damaged; copy or save it again."
_SIGNATURES = {
    b"PK": "a zip archive",
    b"\x89HDF\r\n\x1a\n": "an HDF5 file",
    b"\x93NUMPY": "a .npy array",
    b"\x1f\x8b": "a gzip file",
    b"{": "a JSON document",
    b"version https://git-lfs": "a Git LFS pointer (run `git lfs pull`)",
    **{bytes([0x80, protocol]): "a pickle" for protocol in range(2, 6)},
}
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x3a]")  # its version, then its producer or graph
# What zipfile, NumPy, json and h5py raise on bytes that they cannot follow.
_BAD_BYTES = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError)
# What following a JSON document raises when a part is missing or of another type.
_BAD_STRUCTURE = (LookupError, TypeError, AttributeError, OverflowError)


def looks_like(path: FilePath) -> str:
    """What the file's first bytes say it is, in words for an error."""
    if not Path(path).is_file():
        found = "a folder" if Path(path).is_dir() else "no such file"
        raise InputError(str(path), "a file", found, "Check the path.")
    with Path(path).open("rb") as file:
        start = file.read(32)
    if not start:
        return "an empty file"
    if start[4:10] == b'\0\0\0\0{"':  # the length of a JSON header, then the header
        return "a safetensors file"
    if _ONNX_START.match(start):
        return "an ONNX model"
    known = (name for signature, name in _SIGNATURES.items() if start.startswith(signature))
    return next(known, f"a file that starts with {start[:16]!r}")


def check_format(path: FilePath, expected: str, hint: str) -> None:
    """`expected` is one of the answers of `looks_like`."""
    if (found := looks_like(path)) != expected:
        raise InputError(str(path), expected, found, hint)


def check_unpacked_size(path: FilePath, claimed: int, shards: Sequence[Path] = ()) -> None:
    """`shards` are the files that hold the content, if `path` only lists them."""
    size = sum(file.stat().st_size for file in shards or [Path(path)])
    if claimed > (limit := max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * size)):
        raise InputError(
            str(path),
            f"at most {limit:,} bytes of content in a file of {size:,}",
            f"a claim of {claimed:,}",
            "If the content is real, save it without compression.",
        )


@contextlib.contextmanager
def reporting_damage(where: FilePath, expected: str) -> Iterator[None]:
    """Turns a library's complaint about the bytes into an error that names the file."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    except _BAD_BYTES + _BAD_STRUCTURE as error:
        found = f"one that cannot be read ({type(error).__name__}: {str(error)[:200]})"
        raise InputError(str(where), expected, found, COPY_AGAIN) from error


@contextlib.contextmanager
def naming(place: FilePath) -> Iterator[None]:
    """Puts the file, or a place in it, in front of an error from code that does not know it."""
    try:
        yield
    except InputError as error:
        if f"{error.where}, ".startswith(f"{place}, "):
            raise
        where = f"{place}, {error.where}"
        raise InputError(where, error.expected, error.found, error.hint) from error


@contextlib.contextmanager
def open_zip(path: FilePath, hint: str) -> Iterator[zipfile.ZipFile]:
    """The archive, once its members are known to unpack to a bounded size."""
    check_format(path, "a zip archive", hint)
    with reporting_damage(path, "a whole zip archive"), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        check_unpacked_size(path, sum(member.file_size for member in members))
        # zipfile bounds its memory only for these two methods.
        if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
            raise InputError(str(path), "stored or deflated members", "another compression", hint)
        yield archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    # Without a size, zipfile would inflate all that is there, whatever the directory claims.
    with archive.open(name) as member:
        return member.read(archive.getinfo(name).file_size)


def read_json_member(archive: zipfile.ZipFile, name: str) -> Any:
    """Only compressed JSON has a limit: stored, it costs no more than the file's size suggests."""
    member = archive.getinfo(name)
    where = str(archive.filename)
    if member.file_size > member.compress_size:
        _check_json_size(where, member.file_size)
    return parse_json(where, read_member(archive, name))


def read_json_file(path: FilePath) -> Any:
    _check_json_size(str(path), Path(path).stat().st_size)
    return parse_json(str(path), Path(path).read_bytes())


def _check_json_size(where: str, size: int) -> None:
    if size > MAX_JSON_BYTES:
        expected = f"at most {MAX_JSON_BYTES:,} bytes of JSON"
        raise InputError(where, expected, f"{size:,}", "Check that it is the right file.")


def parse_json(where: str, text: str | bytes) -> Any:
    with reporting_damage(where, "a JSON document"):
        return json.loads(text)
