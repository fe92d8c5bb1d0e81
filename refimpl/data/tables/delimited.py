"""CSV and its relatives, as people and spreadsheets save them. Every cell is read as text."""

import csv
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from refimpl.data.choices import name_key
from refimpl.data.tables.sheet import Sheet, check_width, name_columns
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.reading import looks_like

MAX_BYTES = 2**31
MAX_ROW_BYTES = 2**22
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30  # how far down the header may be
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n|$)")
_NO_ROW = re.compile(r"[\s,;|\x1a]*|```\w*|# .*")  # blank, a Markdown fence or a comment


def read_delimited(path: Path, label: str | None) -> Sheet:
    text = _decode(path)
    start, row, separator, names = _find_header(path, text, label)
    check_width(str(path), names)
    # Some programs end each row with a separator, but not the header.
    if _cells(next(_LINE.finditer(text, start))[0], separator)[len(names) :] == [""]:
        names.append("")
    body = text[start:].encode() + b"\n\n"  # a last, empty row shows that no quote is left open
    del text
    table, rows = _parse(path, body, separator, len(names), row)
    if table.columns[-1][-1].is_valid:
        hint = "The file may be cut short; otherwise, close or double the quote."
        raise InputError(f"{path}, row {rows[-1]}", "a closing quote", "the end of the file", hint)
    columns = name_columns(str(path), names, table.columns)
    return Sheet(str(path), columns, rows, point_is_decimal=separator == ",")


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


def _find_header(path: Path, text: str, label: str | None) -> tuple[int, int, str, list[str]]:
    """The header is the first of the widest lines that name the label; titles may come before.

    Returns where it ends, its row number, its separator and its names.
    """
    wanted, best, header = name_key(label or ""), (0, 0), (0, 0, ",", [""])
    lines = itertools.islice(_LINE.finditer(text, 0, MAX_ROW_BYTES), _TITLE_LINES)
    for (row, line), separator in itertools.product(enumerate(lines, 1), _SEPARATORS):
        if separator in line[0] and any(names := _cells(line[0], separator)):
            labelled = wanted and wanted in name_key(line[0]) and wanted in map(name_key, names)
            # Without the label, the widest line serves to tell the user which columns there are.
            score = (sum(map(bool, names)), 0) if labelled else (0, len(names))
            if score > best:
                best, header = score, (line.end(), row, separator, names)
    if not header[0]:
        expected = "a header of names between commas, semicolons, tabs or bars"
        raise InputError(str(path), expected, repr(text[:60]), "Save the table as CSV.")
    return header


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # with this separator, the whole line is one enormous cell
        return []


def _parse(path: Path, body: bytes, separator: str, width: int, header_row: int) -> Any:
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
        where = f"{path}, row {header_row + row.number}"
        found = f"{row.actual_columns} in {row.text[:80]!r}"
        raise InputError(where, f"{width} cells, as in the header", found, hint) from error
    numbers = np.arange(len(table) + len(odd_rows)) + header_row + 1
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
