"""Small files in each format, written without the code that reads them."""

import contextlib
import sqlite3
import struct

import numpy as np


def plain(clients):
    return {client: (each.x.tolist(), each.y.tolist()) for client, each in clients.items()}


def idx_bytes(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def example(pixels, label):
    floats = field(2, field(1, np.asarray(pixels, "<f4").tobytes()))
    entries = {b"pixels": floats, b"label": field(3, field(1, varint(label)))}
    return field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in entries.items()))


def snippet(text):
    return field(1, field(1, field(1, b"snippets") + field(2, field(1, field(1, text)))))


def write_database(path, rows):
    """`rows` are (split, client, message), and are stored in that order."""
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name, client_id, serialized_example_proto)")
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", rows)
        database.execute(
            "CREATE TABLE client_metadata AS SELECT client_id, split_name, COUNT(*) AS num_examples"
            " FROM examples GROUP BY 1, 2 ORDER BY MIN(rowid)"
        )
    return path


def change_database(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute(statement)
