"""A table's cells under its column names, with the place that each row came from."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from refimpl.data.read_options import name_key, option, some
from refimpl.errors import InputError
from refimpl.weights import Array

MAX_COLUMNS = 50_000
Column = Any  # a pyarrow array of numbers or of text; null is a missing cell


@dataclass(frozen=True)
class Sheet:
    where: str
    columns: Mapping[str, Column]
    rows: Array  # each row's number in its file, as a spreadsheet shows it
    files: Sequence[tuple[str, int]] = ()  # of a sheet made of several: each one's name and size
    point_is_decimal: bool = True  # unless the cells themselves say otherwise
    has_header: bool = True  # if not, the columns are named "1", "2", ...
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, name: str, index: int) -> str:
        """Where a cell is, for an error."""
        files = self.files or [(self.where, len(self))]
        file = np.searchsorted(np.cumsum([size for _, size in files]), index, side="right")
        return f"{files[int(file)][0]}, row {self.rows[index]}, column {name!r}"

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {name_key(name): name for name in self.columns}

    def find(self, name: str) -> str | None:
        """The column's own spelling of `name`."""
        return name if name in self.columns else self._by_key.get(name_key(name))

    def require(self, name: str | None, role: str) -> str:
        if name is None or (found := self.find(name)) is None:
            expected = f"the name of the {role} column" if name is None else f"a column {name!r}"
            if not self.has_header:
                hint = (
                    f"Choose a column by position, from 1: {option(role, list(self.columns)[-1])}. "
                    "If the first row is a header, pass --header (in Python, header=True)."
                )
                found = f"a file with no header and {len(self.columns):,} columns"
                raise InputError(self.where, expected, found, hint)
            hint = f"The first row is a header. Choose from it with {option(role, 'NAME')}."
            raise InputError(self.where, expected, f"the columns {some(self.columns, 40)}", hint)
        return found

    def keep(self, rows: Array) -> "Sheet":
        if rows.all():
            return self
        columns = {name: column.filter(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[rows])


def name_columns(where: str, names: Sequence[str], columns: Sequence[Column]) -> dict[str, Column]:
    """A column without a name is called as pandas calls it, and dropped if it is also empty."""
    named: dict[str, Column] = {}
    for position, (name, column) in enumerate(zip(names, columns, strict=True)):
        if not (name := " ".join(name.replace('"', " ").split())):
            if column.null_count == len(column):
                continue
            name = f"Unnamed: {position}"
        if name in named:
            raise InputError(where, "one column of each name", f"{name!r} twice", "Rename one.")
        named[name] = column
    return named


def check_width(where: str, names: Collection[str]) -> None:
    if len(names) > MAX_COLUMNS:
        expected = f"at most {MAX_COLUMNS:,} columns"
        raise InputError(where, expected, f"{len(names):,}", "Save such wide data as .npz.")


def stack(where: str, sheets: Sequence[Sheet]) -> Sheet:
    """Several files' rows in one sheet. Columns are matched by name."""
    first = sheets[0]
    if len(sheets) == 1:
        return first
    for sheet in sheets:
        for one, other in ((first, sheet), (sheet, first)):
            if lacking := [name for name in one.columns if other.find(name) is None]:
                expected = f"the columns of {one.where}"
                hint = f"Add them, or pass {option('ignore', lacking[0])}."
                raise InputError(other.where, expected, f"no {some(lacking)}", hint)
    columns = {
        name: _joined([sheet.columns[sheet.require(name, "features")] for sheet in sheets])
        for name in first.columns
    }
    rows = np.concatenate([sheet.rows for sheet in sheets])
    notes = tuple(dict.fromkeys(note for sheet in sheets for note in sheet.notes))
    return Sheet(where, columns, rows, [(sheet.where, len(sheet)) for sheet in sheets], notes=notes)


def _joined(parts: list[Column]) -> Column:
    kind = parts[0].type if len({part.type for part in parts}) == 1 else pa.string()
    return pa.chunked_array([chunk for part in parts for chunk in part.cast(kind).chunks], kind)
