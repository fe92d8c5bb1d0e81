"""Writing a file so that it is either whole or as it was."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from refimpl.errors import InputError

_ANOTHER = "Choose another path."


def real_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with links followed. `Path.resolve` raises on a loop of links before 3.13."""
    return Path(os.path.realpath(path))


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The real path, once a trial has shown that a file can be written there."""
    target = real_path(path)
    expected = "a file that can be written"
    try:
        if not target.parent.is_dir() or target.is_dir():
            found = "a folder" if target.is_dir() else f"no folder {target.parent}"
            raise InputError(str(path), "a file in an existing folder", found, _ANOTHER)
        if os.path.lexists(target) and not target.is_file():
            raise InputError(str(path), expected, "a device, pipe or loop of links", _ANOTHER)
        if target.exists() and not os.access(target, os.W_OK):
            raise InputError(str(path), expected, "a read-only file", _ANOTHER)
        _new_scratch(target).unlink()
    except OSError as error:
        raise InputError(str(path), expected, f"the error {error.strerror!r}", _ANOTHER) from error
    return target


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a scratch path with the same suffix, which becomes `path` if the block succeeds.

    A file that is replaced keeps its permissions.
    """
    target = check_writable(path)
    scratch = _new_scratch(target)
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: str | os.PathLike[str]) -> Iterator[None]:
    """Keeps other runs from `path`. The system releases the lock if this process is killed."""
    import filelock  # slow to import, and most programs lock nothing

    target = real_path(path)
    try:
        lock = filelock.FileLock(target.with_name(f".{target.name}.lock")).acquire(timeout=0)
    except filelock.Timeout:
        hint = "Wait for that run to end, or stop it."
        raise InputError(
            str(path), "a file of its own", "one that another run is using", hint
        ) from None
    with lock:
        yield


def _new_scratch(target: Path) -> Path:
    """An empty file beside `target`, which is no more open to others than `target` is."""
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    scratch.touch(target.stat().st_mode | 0o600 if target.exists() else 0o666, exist_ok=False)
    return scratch
