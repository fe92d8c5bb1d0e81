"""Labels as class numbers, and the table of how many of each class every client has."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.data.examples import Examples
from refimpl.display import Displayed
from refimpl.errors import InputError
from refimpl.weights import Array

_MOST_CLASSES = 100_000  # larger integers are quantities
_MOST_WRITTEN_CLASSES = 1000  # the same, for numbers whose type does not say that they are whole
_SHOWN_CLIENTS = 40
_SHOWN_CLASSES = 12  # more do not fit a line as numbers, and are drawn as bars
_BARS = " ▁▂▃▄▅▆▇█"


def class_numbers(y: Array) -> Array | None:
    """One class number a row, from whole numbers or one-hot rows. None for other labels."""
    if y.dtype.kind not in "biuf" or y.ndim > 2:
        return None
    if y.ndim == 2 and y.shape[1] > 1:
        one_hot = is_zero_or_one(y) and (y.sum(axis=1) == 1).all()
        return y.argmax(axis=1) if one_hot else None
    whole = ((y >= 0) & (y < 2**31) & (np.rint(y) == y)).all()
    return y.reshape(-1).astype(np.int32) if whole else None


def is_zero_or_one(y: Array) -> bool:
    return bool(((y == 0) | (y == 1)).all())


def step_classes(y: Array) -> Array | None:
    """`class_numbers` for each step of sequences, in the shape (n, steps)."""
    if y.ndim not in (2, 3):
        return None
    numbers = class_numbers(y.reshape(-1, *y.shape[2:]))
    return None if numbers is None else numbers.reshape(y.shape[:2]).astype(np.int32, copy=False)


def tidy_labels(where: str, y: Array, label_type: str | None) -> Array:
    """Class numbers as int32, however they were stored, and quantities as floats."""
    if label_type == "quantity":
        return y.astype(np.result_type(y.dtype, np.float32))
    classes = count_classes(y)
    if label_type == "class" and len(y) and classes is None:
        found = f"{y.dtype} labels from {y.min():g} to {y.max():g}"
        raise InputError(where, "class numbers, from 0", found, "Number the classes.")
    return y.astype(np.int32) if classes and y.shape[1:] in ((), (1,)) else y


def count_classes(y: Array) -> int | None:
    if not len(y) or (numbers := class_numbers(y)) is None:
        return None
    count = max(int(numbers.max()) + 1, y[0].size)
    return (
        count
        if count <= (_MOST_WRITTEN_CLASSES if y.dtype.kind == "f" else _MOST_CLASSES)
        else None
    )


def count_all_classes(labels: Iterable[Array], label_type: str | None) -> int | None:
    """From one client's labels at a time."""
    if label_type == "quantity":
        return None
    counts = [count_classes(y) or 0 for y in labels if len(y)]
    return max(counts) if counts and all(counts) else None


def class_labels(y: Array, where: str) -> Array:
    """One class a row, as a number or a name, for code that cannot work without classes.

    A row of tags counts as its first tag, or as -1 if it has none; a sequence as its first label.
    """
    if y.ndim == 1 and y.dtype.kind in "iUSO":
        return y
    if y.ndim == 2 and y.shape[1] > 1 and is_zero_or_one(y):
        return np.where(y.any(axis=1), y.argmax(axis=1), -1)
    steps = step_classes(y)
    if (numbers := class_numbers(y) if steps is None else steps[:, 0]) is None:
        found = f"{y.dtype} labels of shape {y.shape} that are not classes"
        raise InputError(where, "a class for each example", found, "Put them into bins first.")
    return numbers


@dataclass(frozen=True, eq=False)
class LabelTable(Displayed):
    """`counts[i, j]` examples of `clients[i]` are in `classes[j]`."""

    clients: tuple[Any, ...]
    classes: tuple[Any, ...]
    counts: Array

    def __rich__(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text

        fits = len(self.classes) <= _SHOWN_CLASSES
        names = self.classes if fits else [f"classes {self.classes[0]} to {self.classes[-1]}"]
        columns = (Column(Text(str(name)), justify="right") for name in ["examples", *names])
        table = Table("client", *columns, box=None, pad_edge=False)

        def add(name: Any, counts: Array) -> None:
            cells = [str(count or "·") for count in counts] if fits else [_bars(counts)]
            table.add_row(Text(str(name)), str(counts.sum()), *cells)

        for client, counts in zip(self.clients[:_SHOWN_CLIENTS], self.counts, strict=False):
            add(client, counts)
        if (hidden := len(self.clients) - _SHOWN_CLIENTS) > 0:
            add(f"{hidden} more", self.counts[_SHOWN_CLIENTS:].sum(axis=0))
        add("all", self.counts.sum(axis=0))
        return table


def _bars(counts: Array) -> str:
    heights = np.ceil(counts / max(counts.max(), 1) * (len(_BARS) - 1)).astype(int)
    return "".join(_BARS[height] for height in heights)


def label_table(
    clients: Mapping[Any, Examples], class_names: Sequence[str] | None = None
) -> LabelTable:
    """How many examples of each class every client has. Print it, or read its `counts`."""
    tallies = [
        Counter(class_labels(examples.y, f"client {client!r}").tolist())
        for client, examples in clients.items()
    ]
    classes = sorted(set().union(*tallies))
    counts = np.array([[tally[label] for label in classes] for tally in tallies], int)
    if names := class_names or getattr(clients, "class_names", None):
        classes = [names[label] for label in classes]
    return LabelTable(tuple(clients), tuple(classes), counts.reshape(len(tallies), len(classes)))
