"""Writing a file so that it is either whole or as it was."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from refimpl.errors import InputError


def check_writable(path: str | os.PathLike[str]) -> Path:
    target = Path(path).resolve()
    if not target.parent.is_dir() or target.is_dir():
        found = "a folder" if target.is_dir() else f"no folder {target.parent}"
        raise InputError(str(path), "a file in an existing folder", found, "Choose another path.")
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which becomes `path` if the block succeeds."""
    target = check_writable(path)
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)
