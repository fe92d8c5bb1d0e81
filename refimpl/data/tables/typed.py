"""Tables whose columns have types: Parquet files and DataFrames."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from refimpl.data.tables.sheet import Sheet, check_width, name_columns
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
        return _sheet(where, pa.table(frame))
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()  # a named index is data, such as the client
    columns = [
        pa.array(series.astype("string") if series.dtype == object else series, from_pandas=True)
        for _, series in frame.items()
    ]
    return _sheet(where, pa.table(columns, names=[str(name) for name in frame.columns]))


def _sheet(where: str, table: Any) -> Sheet:
    columns = name_columns(where, table.column_names, table.columns)
    return Sheet(where, columns, np.arange(1, len(table) + 1))


def _text_bytes(chunk: Any) -> int:
    if not pa.types.is_dictionary(chunk.type) or pa.types.is_primitive(chunk.type.value_type):
        return 0
    return pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
