"""Just enough of Protocol Buffers to read the numbers in a `tf.train.Example`."""

from collections.abc import Iterator

import numpy as np

from refimpl.weights import Array

_VARINT, _DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_FLOATS, _INTEGERS = 2, 3  # the fields of a Feature; 1 holds bytes


def parse_example(message: bytes) -> dict[str, Array]:
    """Example → Features → entries of (1) a name and (2) a Feature → a list of values."""
    arrays = {}
    for _, features in _fields(message):
        for _, entry in _fields(features):
            parts = dict(_fields(entry))
            for kind, values in _fields(parts.get(2, b"")):
                # Values come packed in one field or in one field each; joined, both look alike.
                packed = b"".join(value for _, value in _fields(values))
                if kind == _FLOATS:
                    arrays[parts[1].decode()] = np.frombuffer(packed, "<f4")
                elif kind == _INTEGERS:
                    arrays[parts[1].decode()] = _integers(packed)
    return arrays


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field's number and its bytes."""
    end = 0
    while end < len(message):
        tag, start = _varint(message, end)
        if tag & 7 == _DELIMITED:
            size, start = _varint(message, start)
            end = start + size
        elif tag & 7 == _VARINT:
            _, end = _varint(message, start)
        else:
            end = start + _FIXED_SIZES.get(tag & 7, len(message))
        if end > len(message):
            raise ValueError("an example ends in the middle of a field")
        yield tag >> 3, message[start:end]


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """Seven bits a byte, lowest first, until a byte without its top bit. Also where it ends."""
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("an example ends in the middle of a number")


def _integers(packed: bytes) -> Array:
    values, position = [], 0
    while position < len(packed):
        value, position = _varint(packed, position)
        values.append(value % 2**64)
    return np.array(values, np.uint64).view(np.int64)
