"""IDX files, the format of MNIST and Fashion-MNIST, plain or gzipped."""

import gzip
import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.data.examples import Examples
from refimpl.data.formats.arrays import paired
from refimpl.errors import InputError
from refimpl.files.reading import COPY_AGAIN, check_unpacked_size, looks_like, reporting_damage
from refimpl.weights import Array

NAME = re.compile(r"[-.]idx\d*(-\w+)?(\.gz)?$|-ubyte(\.gz)?$", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_examples(images: Path) -> Examples:
    """The images, with the labels from the file that is named after them."""
    labels = images.with_name(images.name.replace("images", "labels").replace("idx3", "idx1"))
    x = read_idx(images)
    if labels == images or not labels.is_file():
        expected = "a pair such as train-images-idx3-ubyte and train-labels-idx1-ubyte"
        hint = "Pass the file of images, or the folder that holds both."
        raise InputError(str(images), expected, "one without the other", hint)
    return paired(f"{images} and {labels.name}", x, read_idx(labels))


def read_idx(path: Path) -> Array:
    """Two zero bytes, a type, a rank, that many big-endian sizes, and then the values."""
    kind = looks_like(path)
    opener: Any = gzip.open if kind == "a gzip file" else open
    with reporting_damage(path, "a whole IDX file"), opener(path, "rb") as file:
        start = file.read(4)
        if len(start) < 4 or start[:2] != b"\0\0" or start[2] not in _TYPES:
            raise InputError(str(path), "an IDX file", kind, "Check that it is the right file.")
        if len(sizes := file.read(4 * start[3])) < 4 * start[3]:
            raise EOFError("it ends in its header")
        shape = struct.unpack(f">{start[3]}I", sizes)
        dtype = np.dtype(_TYPES[start[2]])
        needed = math.prod(shape) * dtype.itemsize
        check_unpacked_size(path, needed)
        if len(values := file.read(needed + 1)) != needed:
            found = "more" if len(values) > needed else f"{len(values):,}"
            raise InputError(str(path), f"{needed:,} bytes for shape {shape}", found, COPY_AGAIN)
        return (
            np.frombuffer(values, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
        )
