"""CSV and its relatives, as people and spreadsheets save them. Every cell is read as text."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from refimpl.data.read_options import ReadOptions, name_key
from refimpl.data.tables.cells import MISSING_CELLS
from refimpl.data.tables.sheet import Sheet, check_width, name_columns
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.reading import looks_like
from refimpl.weights import Array

MAX_BYTES = 2**31
MAX_ROW_BYTES = 2**22
_NO_ROW = re.compile(r"[\s,;|\x1a]*|```\w*|# .*")  # blank, a Markdown fence or a comment

_SPACES = " "  # as a separator, any run of spaces and tabs
_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_TITLE_LINES = 30  # how far down the table may begin
_SAMPLE_LINES = 1000  # the rows that its first line is compared with
_SAMPLE_CHARACTERS = 2**23
_SAMPLE_CELLS = 100_000
_COUNTING_HEADER = 5  # a row 0, 1, 2, ... this long, unlike those below it, is no coincidence
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
_NOT_A_WORD = {*MISSING_CELLS, "none", "-", ".", "inf", "-inf"}

Row = list[str]


def read_csv(path: Path, options: ReadOptions) -> Sheet:
    text = _decode(path)
    layout = _find_layout(str(path), text, options)
    check_width(str(path), layout.names)
    names = [*layout.names, ""] if layout.trailing_separator else layout.names
    text = text[layout.offset :]
    if layout.separator == _SPACES:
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
        point_is_decimal=layout.separator in (",", _SPACES),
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


def _parse(
    path: Path, body: bytes, separator: str, width: int, lines_above: int
) -> tuple[pa.Table, Array]:
    """The rows, with their numbers. A row of the wrong width is an error, never padded or cut."""
    misfits = []

    def on_other_width(row: Any) -> str:
        misfits.append(row)
        return "skip" if _NO_ROW.fullmatch(row.text) else "error"

    try:
        table = _read_text_cells(body, separator, width, on_other_width)
    except pa.ArrowInvalid as error:
        hint = "The file may be cut short, or a cell may hold a separator or a stray quote."
        if not misfits or _NO_ROW.fullmatch((row := misfits[-1]).text):
            expected = f"rows of at most {MAX_ROW_BYTES:,} bytes"
            raise InputError(str(path), expected, f"others ({str(error)[:120]})", hint) from error
        where = f"{path}, row {lines_above + row.number}"
        found = f"{row.actual_columns} in {row.text[:80]!r}"
        raise InputError(where, f"{width} cells, as in the first row", found, hint) from error
    numbers = np.arange(len(table) + len(misfits)) + lines_above + 1
    return table, np.delete(numbers, [row.number - 1 for row in misfits])


def _read_text_cells(
    body: bytes, separator: str, width: int, on_other_width: Callable[[Any], str]
) -> pa.Table:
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


@dataclass(frozen=True)
class _Layout:
    separator: str
    names: list[str]  # "1", "2", ... where there is no header
    has_header: bool
    lines_above: int  # the lines above the first row of data
    offset: int  # where that row begins in the text
    trailing_separator: bool  # the rows end with one, but the header does not


def _find_layout(where: str, text: str, options: ReadOptions) -> _Layout:
    matches = itertools.islice(_LINE.finditer(text, 0, _SAMPLE_CHARACTERS), _SAMPLE_LINES)
    lines = [match[0] for match in matches]
    separator = _separator(where, lines[: 2 * _TITLE_LINES], options.label)
    rows = [_cells(line, separator) for line in lines[: 2 * _TITLE_LINES]]
    naming = None if options.header is False else _row_naming(rows, options.label)
    first = _first_row(rows) if naming is None else naming
    sampled = lines[first + 1 :][: max(_TITLE_LINES, _SAMPLE_CELLS // len(rows[first]))]
    below = [_cells(line, separator) for line in sampled]
    has_header = True if options.header is None and options.defaults == 1 else options.header
    if has_header is None:
        has_header = _is_header(f"{where}, row {first + 1}", rows[first], below, options.label)
    if not has_header:
        first = _first_row(rows)

    top = rows[first]
    for number, row in enumerate(rows[:first], 1):
        # A title may hold a year or a count, but it is not as wide as the table and mostly numbers.
        if _filled(row) >= _filled(top) and 2 * sum(map(_is_number, row)) >= _filled(row):
            expected = f"only titles above the table, which begins in row {first + 1}"
            hint = "Move the header to the top, or delete that row."
            raise InputError(f"{where}, row {number}", expected, "a row of data", hint)

    lines_above = first + 1 if has_header else first
    return _Layout(
        separator,
        top if has_header else [str(position + 1) for position in range(len(top))],
        has_header,
        lines_above,
        offset=sum(map(len, lines[:lines_above])),
        trailing_separator=has_header and bool(below) and below[0][len(top) :] == [""],
    )


def _cells(line: str, separator: str) -> Row:
    line = " ".join(line.split()) if separator == _SPACES else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # with this separator, the whole line is one enormous cell
        return []
    return [cell.strip() for cell in cells]


def _separator(where: str, lines: list[str], label: str | None) -> str:
    """The one that splits the most lines into the same number of cells."""

    def score(separator: str) -> tuple[bool, int]:
        rows = [row for line in lines if len(row := _cells(line, separator)) > 1]
        names_label = _is_name(label) and any(_holds(row, label) for row in rows)
        return names_label, max(Counter(map(len, rows)).values(), default=0)

    best = max(_SEPARATORS, key=score)
    if score(best)[1]:
        return best
    # Text has spaces too, so they separate cells only where some cells are numbers.
    if score(_SPACES)[1] > 1 and any(map(_is_number, lines[-1].split() + lines[1].split())):
        return _SPACES
    expected = "cells between commas, semicolons, tabs, bars or spaces"
    raise InputError(where, expected, repr("".join(lines)[:60]), "Save the table as CSV.")


def _row_naming(rows: list[Row], label: str | None) -> int | None:
    """The first of the widest lines that hold the label's name. A title may hold it too."""
    widths = {
        number: _filled(row)
        for number, row in enumerate(rows[:_TITLE_LINES])
        if _is_name(label) and len(row) > 1 and _holds(row, label)
    }
    return max(widths, key=widths.__getitem__) if widths else None


def _first_row(rows: list[Row]) -> int:
    """The first line below the titles. A broken row is no title: it is refused, not skipped."""
    width = Counter(len(row) for row in rows if len(row) > 1).most_common(1)[0][0]
    for number, row in enumerate(rows[:_TITLE_LINES]):
        is_short = _filled(row) <= 1 or 2 * len(row) <= width
        if len(row) > 1 and (not is_short or any(map(_is_number, row[:1]))):
            return number
    return next(number for number, row in enumerate(rows) if len(row) > 1)


def _is_header(where: str, top: Row, below: list[Row], label: str | None) -> bool:
    """A header has words above columns of numbers, and does not repeat the values below it."""
    rows = [row for row in below if len(row) >= len(top) and row != top]
    words = numbers = repeats = 0
    for position, cell in enumerate(top):
        values = [row[position] for row in rows if row[position].lower() not in _NOT_A_WORD]
        if cell.lower() in _NOT_A_WORD:
            continue
        if _is_number(cell):
            numbers += 1
        elif values and all(map(_is_number, values[:_TITLE_LINES])):
            words += 1
        elif cell in values:
            repeats += 1

    by_position = label is not None and label.isdecimal() and 1 <= int(label) <= len(top)
    present = sum(cell.lower() not in _NOT_A_WORD for cell in top)
    like_data = bool(numbers and repeats) or 2 * repeats >= present
    if _counts_up(top):  # as pandas names columns that had no names
        fits_below = all(any(row[i] == cell for row in rows) for i, cell in enumerate(top))
        if len(top) >= _COUNTING_HEADER and top[0] != "1" and not fits_below:
            return True
    elif words:
        if not (numbers and by_position):
            return True
    elif _is_name(label) and _holds(top, label) and not like_data:
        return True  # all its columns are text, or named by numbers such as years
    elif numbers or like_data:
        return False
    elif not by_position:
        return True
    found = f"{', '.join(top)[:80]!r}, which may be either"
    hint = "Pass --header or --no-header (in Python, header=True or header=False)."
    raise InputError(where, "a header or a row of data", found, hint)


def _counts_up(row: Row) -> bool:
    cells = row if row[0] else row[1:]  # pandas leaves its index unnamed
    return any(cells == [str(n) for n in range(start, start + len(cells))] for start in (0, 1))


def _is_name(label: str | None) -> bool:
    return label is not None and not _is_number(label)


def _holds(row: Row, name: str | None) -> bool:
    return name_key(name or "") in map(name_key, row)


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(unicodedata.normalize("NFKC", cell)))


def _filled(row: Row) -> int:
    return sum(map(bool, row))
