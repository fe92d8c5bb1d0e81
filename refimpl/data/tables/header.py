"""Where the table in a text file begins, what separates its cells, and whether it has a header."""

import csv
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from refimpl.data.read_options import ReadOptions, name_key
from refimpl.data.tables.cells import MISSING_CELLS
from refimpl.errors import InputError

SPACES = " "  # as a separator, any run of spaces and tabs
_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it may be a decimal mark
_TITLE_LINES = 30  # how far down the table may begin
_SAMPLE_LINES = 1000  # the rows that its first line is compared with
_SAMPLE_CHARACTERS = 2**23
_SAMPLE_CELLS = 100_000
_COUNTING_HEADER = 5  # a row 0, 1, 2, ... of this length is no coincidence
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?")
_NOT_A_WORD = {*MISSING_CELLS, "none", "-", ".", "inf", "-inf"}

Row = list[str]


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]  # "1", "2", ... where there is no header
    has_header: bool
    lines_above: int  # the lines above the first row of data
    offset: int  # where that row begins in the text
    trailing_separator: bool  # the rows end with one, but the header does not


def find_layout(where: str, text: str, options: ReadOptions) -> Layout:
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
    return Layout(
        separator,
        top if has_header else [str(position + 1) for position in range(len(top))],
        has_header,
        lines_above,
        offset=sum(map(len, lines[:lines_above])),
        trailing_separator=has_header and bool(below) and below[0][len(top) :] == [""],
    )


def _cells(line: str, separator: str) -> Row:
    line = " ".join(line.split()) if separator == SPACES else line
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
    if score(SPACES)[1] > 1 and any(map(_is_number, lines[-1].split() + lines[1].split())):
        return SPACES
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
    filled = sorted(_filled(row) for row in rows if len(row) > 1)
    usual = filled[len(filled) // 2]
    for number, row in enumerate(rows[:_TITLE_LINES]):
        is_title = 2 * _filled(row) <= usual and not (row and _is_number(row[0]))
        if len(row) > 1 and not is_title:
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
    like_data = bool(numbers and repeats) or 2 * repeats >= len(top)
    if _counts_up(top):  # as pandas names columns that had no names
        if len(top) >= _COUNTING_HEADER:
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
    return bool(_NUMBER.fullmatch(cell))


def _filled(row: Row) -> int:
    return sum(map(bool, row))
