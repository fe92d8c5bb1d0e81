"""CSV and its relatives, as people and spreadsheets save them. Every cell is read as text."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from refimpl.data.read_options import ReadOptions
from refimpl.data.tables.header import SPACES, find_layout
from refimpl.data.tables.sheet import Sheet, check_width, name_columns
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.reading import looks_like

MAX_BYTES = 2**31
MAX_ROW_BYTES = 2**22
_NO_ROW = re.compile(r"[\s,;|\x1a]*|```\w*|# .*")  # blank, a Markdown fence or a comment


def read_delimited(path: Path, options: ReadOptions) -> Sheet:
    text = _decode(path)
    layout = find_layout(str(path), text, options)
    check_width(str(path), layout.names)
    names = [*layout.names, ""] if layout.trailing_separator else layout.names
    text = text[layout.offset :]
    if layout.separator == SPACES:
        text = "\n".join(" ".join(line.split()) for line in text.splitlines())
    body = text.encode() + b"\n\n"  # a last, empty row shows that no quote is left open
    del text
    table, rows = _parse(path, body, layout.separator, len(names), layout.lines_above)
    if table.columns[-1][-1].is_valid:
        hint = "The file may be cut short; otherwise, close or double the quote."
        raise InputError(f"{path}, row {rows[-1]}", "a closing quote", "the end of the file", hint)
    columns = name_columns(str(path), names, table.columns)
    notes = []
    if not layout.has_header:
        start = layout.lines_above + 1
        notes.append(f"There is no header: data begins in row {start}, and columns count from 1.")
    return Sheet(
        str(path),
        columns,
        rows,
        point_is_decimal=layout.separator in (",", SPACES),
        has_header=layout.has_header,
        notes=tuple(notes),
    )


def _decode(path: Path) -> str:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(str(path), f"at most {MAX_BYTES:,} bytes", f"{size:,}", "Use Parquet.")
    raw = path.read_bytes()
    encoding = require("chardet", "tables").detect(raw, max_bytes=size)["encoding"]
    try:
        return raw.decode(encoding or "utf-8").removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        found = f"{looks_like(path)}, which is not text at byte {error.start:,}"
        raise InputError(str(path), "a table as text", found, "Save it as CSV in UTF-8.") from error


def _parse(path: Path, body: bytes, separator: str, width: int, lines_above: int) -> Any:
    """The rows, with their numbers. A row of the wrong width is an error, never padded or cut."""
    odd_rows = []

    def on_other_width(row: Any) -> str:
        odd_rows.append(row)
        return "skip" if _NO_ROW.fullmatch(row.text) else "error"

    try:
        table = _read_text_cells(body, separator, width, on_other_width)
    except pa.ArrowInvalid as error:
        hint = "The file may be cut short, or a cell may hold a separator or a stray quote."
        if not odd_rows or _NO_ROW.fullmatch((row := odd_rows[-1]).text):
            expected = f"rows of at most {MAX_ROW_BYTES:,} bytes"
            raise InputError(str(path), expected, f"others ({str(error)[:120]})", hint) from error
        where = f"{path}, row {lines_above + row.number}"
        found = f"{row.actual_columns} in {row.text[:80]!r}"
        raise InputError(where, f"{width} cells, as in the first row", found, hint) from error
    numbers = np.arange(len(table) + len(odd_rows)) + lines_above + 1
    return table, np.delete(numbers, [row.number - 1 for row in odd_rows])


def _read_text_cells(body: bytes, separator: str, width: int, on_other_width: Any) -> Any:
    names = [str(position) for position in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # With threads, rows would not know their numbers.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=MAX_ROW_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_other_width,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )
