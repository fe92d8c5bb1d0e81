"""A table's columns by name, with each row's place, and the readers of Parquet and DataFrames."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from refimpl.data.read_options import name_key, name_list, option
from refimpl.errors import InputError
from refimpl.files.reading import check_unpacked_size, reporting_damage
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
            raise InputError(
                self.where, expected, f"the columns {name_list(self.columns, 40)}", hint
            )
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
                raise InputError(other.where, expected, f"no {name_list(lacking)}", hint)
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


def read_parquet(path: Path) -> Sheet:
    with reporting_damage(path, "a whole Parquet file"), path.open("rb") as file:
        metadata = pyarrow.parquet.read_metadata(file)
        check_width(str(path), metadata.schema.names)
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        cells = sum(group.num_rows for group in groups) * metadata.num_columns
        check_unpacked_size(path, max(8 * cells, sum(group.total_byte_size for group in groups)))
        # Text stays a list of distinct values until it is known what repeating them would take.
        texts = [column.path for column in metadata.schema if column.physical_type == "BYTE_ARRAY"]
        table = pyarrow.parquet.ParquetFile(file, read_dictionary=texts).read(use_threads=False)
        table.validate(full=True)  # the reader takes it on trust that text is UTF-8
        check_unpacked_size(path, sum(_text_bytes(c) for column in table for c in column.chunks))
    # pandas stores the row numbers of a filtered frame as a column.
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    return _sheet(str(path), table.select(kept))


def from_frame(where: str, frame: Any) -> Sheet:
    """From a DataFrame of pandas or Polars, or an Arrow table."""
    if not hasattr(frame, "iloc"):
        try:
            return _sheet(where, pa.table(frame))
        except (pa.ArrowException, TypeError) as error:
            found = f"a {type(frame).__name__} that Arrow cannot read ({str(error)[:120]})"
            hint = "Collect a lazy frame, and drop columns of Python objects."
            raise InputError(where, "a DataFrame", found, hint) from error
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # a named index is data, such as the client
    columns = [_from_series(series) for _, series in frame.items()]
    return _sheet(where, pa.table(columns, names=[str(name) for name in frame.columns]))


def _from_series(series: Any) -> Column:
    """Arrow takes pandas's numbers as they are. Anything else, such as an interval, is text."""
    values = series.dtype.categories.dtype if series.dtype == "category" else series.dtype
    if values.kind not in "biuf":
        series = series.astype("string")
    elif hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    return pa.array(series, from_pandas=True)


def _plain(column: Column) -> Column:
    """The column in a type that Arrow's functions take. Few take the views that Polars uses."""
    if not pa.types.is_dictionary(column.type):
        return column.cast(_plain_type(column.type))
    kind = _plain_type(column.type.value_type)
    chunks = [chunk.dictionary.cast(kind).take(chunk.indices) for chunk in column.chunks]
    return pa.chunked_array(chunks, kind)


def _plain_type(kind: Any) -> Any:
    if pa.types.is_string_view(kind) or pa.types.is_large_string(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def _sheet(where: str, table: Any) -> Sheet:
    columns = name_columns(where, table.column_names, [_plain(each) for each in table.columns])
    return Sheet(where, columns, np.arange(1, len(table) + 1))


def _text_bytes(chunk: Any) -> int:
    if not pa.types.is_dictionary(chunk.type) or pa.types.is_primitive(chunk.type.value_type):
        return 0
    return pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
