"""Objects on their way between the caller and a worker, in files that have no name.

Such a file goes when its last process does, however that ends, and no other program can open it.
On Linux it lies in memory, but not in /dev/shm, which containers keep small.
"""

import os
import pickle
import tempfile
from typing import IO, Any

import numpy as np

_PACKAGES = {"refimpl", "numpy", "builtins", "functools", "copyreg"}
_KEPT_BYTES = 2**26  # a file's pages are used again, unless it has grown beyond this


def new_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("refimpl"), "r+b", buffering=0)
    return tempfile.TemporaryFile(buffering=0)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A user's own code stays with the caller: it may keep a state, or be slow to import."""
        if type(value) is np.ndarray and value.flags.carray and value.dtype.kind in "fiub":
            # The same as NumPy's own way, in half the time.
            return np.ndarray, (value.shape, value.dtype, pickle.PickleBuffer(value.data))
        module = getattr(value, "__module__", None) or type(value).__module__
        if module.partition(".")[0] not in _PACKAGES:
            raise pickle.PicklingError(f"{module} is not loaded in workers")
        return NotImplemented


def write(file: IO[bytes], value: object) -> bool:
    """False if it cannot be sent, or there is no room for it."""
    try:
        _Pickler(_Cursor(file), protocol=5).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, OSError):
        return False
    return True


def read(file: IO[bytes]) -> Any:
    """Nothing is ever read that one of our own processes did not just write."""
    return pickle.load(_Cursor(file))


def shrink(file: IO[bytes]) -> None:
    if os.fstat(file.fileno()).st_size > _KEPT_BYTES:
        file.truncate(0)


class _Cursor:
    """A place in a file. The file's own is shared by all processes, which may read at once."""

    def __init__(self, file: IO[bytes]) -> None:
        self.descriptor = file.fileno()
        self.offset = 0

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        if os.pwrite(self.descriptor, view, self.offset) < len(view):
            raise OSError("the file is full")
        self.offset += len(view)

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self.descriptor, [buffer], self.offset)
        self.offset += count
        return count

    def read(self, size: int) -> bytes:
        data = os.pread(self.descriptor, size, self.offset)
        self.offset += len(data)
        return data

    def readline(self) -> bytes:
        raise NotImplementedError("pickle asks for this method, but protocol 5 has no lines")
