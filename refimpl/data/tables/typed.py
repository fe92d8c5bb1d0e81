"""Tables whose columns have types: Parquet files and DataFrames."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from refimpl.data.tables.sheet import Column, Sheet, check_width, name_columns
from refimpl.errors import InputError
from refimpl.files.reading import check_unpacked_size, reporting_damage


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
