"""TFF's SQLite databases, such as federated EMNIST, read one client at a time."""

import contextlib
import functools
import math
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.data.characters import as_text, from_snippets
from refimpl.data.clients import Clients, SourceInfo
from refimpl.data.examples import Examples
from refimpl.data.formats.arrays import examples_from, pick
from refimpl.data.formats.tf_example import feature_values, parse_features, parse_texts
from refimpl.data.labels import count_all_classes, tidy_labels
from refimpl.data.read_options import ReadOptions
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.files.reading import COPY_AGAIN, reporting_damage
from refimpl.weights import Array

# In this order, so that the default is that of TFF's `emnist.load_data`.
_EMNIST_CLASSES = {"digits_only_train": 10, "digits_only_test": 10, "all_train": 62, "all_test": 62}
_TEXT = "snippets"
_IN_RANGE = (
    "SELECT serialized_example_proto FROM examples NOT INDEXED"
    " WHERE rowid BETWEEN ? AND ? AND split_name = ? AND client_id = ? ORDER BY rowid"
)


@dataclass(frozen=True)
class _Dataset:
    """One of TFF's data sets. The format keeps no shapes, so these are from TFF's own parsers."""

    marker: str  # a feature that tells it from others
    image: str
    shape: Shape
    are_bytes: bool  # stored as int64
    classes: Mapping[str, int]  # by the label's name


_DATASETS = (
    _Dataset("pixels", "pixels", (28, 28), False, {}),
    _Dataset("coarse_label", "image", (32, 32, 3), True, {"label": 100, "coarse_label": 20}),
    _Dataset("smiling", "image", (84, 84, 3), True, {}),  # CelebA
)


class Database:
    def __init__(self, path: Path, where: str | None = None) -> None:
        self.path = path.resolve()
        self.where = where or str(path)
        # By split and client: the first row, if rows lie in the order of this list, and how many.
        self.listed: dict[str, dict[str, tuple[int, int]]] = {}
        with self.connect() as connection:
            tables = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if lacking := {"examples", "client_metadata"} - {name for (name,) in tables}:
                found = f"no table {min(lacking)}"
                hint = "For other tables, export CSV or Parquet."
                raise InputError(self.where, "a database of TFF's clients", found, hint)
            query = "SELECT split_name, client_id, num_examples FROM client_metadata ORDER BY rowid"
            first = 1
            for split, client, size in connection.execute(query):
                self.listed.setdefault(str(split), {})[str(client)] = first, int(size)
                first += int(size)
        self._located: dict[str, dict[str, list[int]]] = {}

    @property
    def splits(self) -> list[str]:
        known = [split for split in _EMNIST_CLASSES if split in self.listed]
        return known + sorted(set(self.listed) - set(known))

    @contextlib.contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Read-only, and anew for each use, so that any thread may read a client."""
        expected = "a whole database of TFF's clients"
        with reporting_damage(self.where, expected):
            try:
                address = f"{self.path.as_uri()}?mode=ro"
                with contextlib.closing(sqlite3.connect(address, uri=True)) as connection:
                    yield connection
            except sqlite3.Error as error:
                raise ValueError(error) from error

    def clients(self, split: str, options: ReadOptions) -> Clients:
        listed = self.listed[split]
        if not (filled := [client for client, (_, size) in listed.items() if size]):
            raise InputError(self.where, f"examples in {split}", "none", "Choose another split.")

        with reporting_damage(f"{self.where}, client {filled[0]!r}", "whole examples"):
            message = self._messages(split, filled[0])[0]
            first = parse_features(message)
        if not first and _TEXT in parse_texts(message):
            return self._speakers(split, options.allow(self.where))
        label = pick(self.where, "label", options.label, first)
        inputs = [pick(self.where, "features", name, first) for name in options.features or [None]]
        dataset = _recognize(first, options)

        def arrays(client: str, names: list[str]) -> dict[str, Array]:
            with reporting_damage(f"{self.where}, client {client!r}", "examples of one shape"):
                examples = [parse_features(message) for message in self._messages(split, client)]
                return {name: _stack(examples, name, dataset) for name in names}

        def read(client: str) -> Examples:
            if not listed[client][1]:
                return read(filled[0])[:0]
            where = f"{self.where}, client {client!r}"
            examples = examples_from(where, arrays(client, [label, *inputs]), options)
            return Examples(examples.x, tidy_labels(where, examples.y, options.label_type))

        def classes() -> int | None:
            if dataset and options.label_type != "quantity":
                if dataset.image == "pixels" and split in _EMNIST_CLASSES:
                    return _EMNIST_CLASSES[split]
                if label in dataset.classes:
                    return dataset.classes[label]
            labels = (arrays(client, [label])[label] for client in filled)
            return count_all_classes(labels, options.label_type)

        info = SourceInfo(self.where, options, functools.cache(classes), in_memory=False)
        return Clients(sorted(listed), read, info)

    def _speakers(self, split: str, options: ReadOptions) -> Clients:
        """Shakespeare's clients, each of whose examples is a snippet of text."""

        def read(client: str) -> Examples:
            with reporting_damage(f"{self.where}, client {client!r}", f"examples with {_TEXT}"):
                messages = self._messages(split, client)
                return from_snippets(parse_texts(message)[_TEXT] for message in messages)

        info = SourceInfo(self.where, options, lambda: None, in_memory=False)
        return as_text(Clients(sorted(self.listed[split]), read, info))

    def _messages(self, split: str, client: str) -> list[bytes]:
        """TFF's writer makes no index, so asking by client alone would read the whole file.

        It does write rows in the order of its list, which says where to look first.
        """
        first, size = self.listed[split][client]
        with self.connect() as connection:
            rows = connection.execute(
                _IN_RANGE, (first, first + size - 1, split, client)
            ).fetchall()
            if len(rows) != size:
                query = "SELECT serialized_example_proto FROM examples WHERE rowid = ?"
                rowids = self._locate(connection, split).get(client, [])
                rows = [connection.execute(query, (rowid,)).fetchone() for rowid in sorted(rowids)]
        if len(rows) != size:
            where = f"{self.where}, client {client!r}"
            expected = f"the {size} listed examples"
            raise InputError(where, expected, str(len(rows)), COPY_AGAIN)
        return [message for (message,) in rows]

    def _locate(self, connection: sqlite3.Connection, split: str) -> dict[str, list[int]]:
        """Every client's rows, from one pass over the table, or over its index if it has one."""
        if split not in self._located:
            located: dict[str, list[int]] = {}
            query = "SELECT client_id, rowid FROM examples WHERE split_name = ?"
            for client, rowid in connection.execute(query, (split,)):
                located.setdefault(str(client), []).append(rowid)
            self._located[split] = located
        return self._located[split]


def _recognize(example: Mapping[str, Any], options: ReadOptions) -> _Dataset | None:
    for dataset in _DATASETS[:1] if options.defaults == 1 else _DATASETS:
        if dataset.marker in example and dataset.image in example:
            image = feature_values(example[dataset.image])
            if image.size == math.prod(dataset.shape):
                return dataset
    return None


def _stack(examples: list[Mapping[str, Any]], name: str, dataset: _Dataset | None) -> Array:
    array = np.stack([feature_values(example[name]) for example in examples])
    if dataset and name == dataset.image:
        images = array.reshape(-1, *dataset.shape)
        if dataset.are_bytes and not np.array_equal(images, images.astype(np.uint8)):
            raise ValueError("a pixel is not a whole number from 0 to 255")
        return images.astype(np.uint8) if dataset.are_bytes else images
    return array[:, 0] if array.shape[1] == 1 else array
