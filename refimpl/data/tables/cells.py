"""Cells in one spelling: no padding, null for every way to say "missing", and plain numbers."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl.data.read_options import option
from refimpl.data.tables.sheet import Column, Sheet
from refimpl.errors import InputError
from refimpl.weights import Array

MISSING_CELLS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")
_PADDING = ' \t\r\n"\0\u00a0\u3000\u200b\ufeff'
_SAMPLE = 1000  # rows that vote on the decimal mark
_EITHER = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 is a fraction or over a thousand


def _number(decimal: str) -> str:
    """A number with this decimal mark, its thousands grouped by the other mark, or by spaces."""
    groups = "[" + ("," if decimal == "." else ".") + " '’\u00a0\u202f]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({groups}\d{{3}})+)"
    return rf"^[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


def tidy(sheet: Sheet, client: str | None, verbatim: Collection[str], decimal: str | None) -> Sheet:
    """The client's column and `verbatim` ones are names, in which "007" is not 7."""
    columns = {name: _text_or_numbers(sheet, name) for name in sheet.columns}
    counted = [name for name in columns if name != client and name not in verbatim]
    usual = decimal or _vote([columns[name] for name in counted])
    for name, column in columns.items():
        if name in counted and pa.types.is_string(column.type):
            columns[name] = _plain_numbers(sheet, name, column, decimal, usual)
        elif pa.types.is_string(column.type):
            # A client may well be called NA.
            columns[name] = each_distinct(column, _trim if name == client else _clean)
    return replace(sheet, columns=columns)


def without_blank_rows(sheet: Sheet) -> Sheet:
    blank = np.ones(len(sheet), bool)
    for column in sheet.columns.values():
        if not blank.any():
            break
        if pa.types.is_string(column.type):
            blank[blank] = _trim(column.filter(blank)).is_null().to_numpy()
        else:
            blank &= column.is_null().to_numpy()
    return sheet.keep(~blank)


def each_distinct(column: Column, change: Callable[[Any], Any]) -> Column:
    """`change` applied to a column, at the price of its distinct values."""
    encoded = column.combine_chunks().dictionary_encode()
    return pa.chunked_array([change(encoded.dictionary).take(encoded.indices)])


def matches(values: Column, pattern: str) -> Array:
    return pc.match_substring_regex(values, pattern).fill_null(False).to_numpy(False)


def _text_or_numbers(sheet: Sheet, name: str) -> Column:
    column = sheet.columns[name]
    try:
        if pa.types.is_integer(column.type):
            return column
        if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
            return _without_nan(column.cast(pa.float64()))
        return column.cast(pa.string())
    except pa.ArrowException as error:
        where, hint = f"{sheet.where}, column {name!r}", f"Pass {option('ignore', name)}."
        raise InputError(where, "one number or text a cell", str(column.type), hint) from error


def _without_nan(numbers: Column) -> Column:
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def _trim(values: Any) -> Any:
    trimmed = pc.utf8_trim(values, _PADDING)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _clean(values: Any) -> Any:
    trimmed = pc.utf8_trim(values, _PADDING)
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING_CELLS)), None, trimmed)


def _vote(columns: list[Column]) -> str | None:
    """The decimal mark, from the cells that are numbers with only one of the two."""
    texts = [column for column in columns if pa.types.is_string(column.type) and len(column)]
    if not texts:
        return None
    rows = pa.array(np.arange(0, len(texts[0]), max(len(texts[0]) // _SAMPLE, 1)))
    sample = pa.chunked_array([chunk for column in texts for chunk in column.take(rows).chunks])
    cells = pc.utf8_trim(sample.combine_chunks(), _PADDING)
    lead = matches(cells, _number(".")).sum() - matches(cells, _number(",")).sum()
    return None if lead == 0 else "." if lead > 0 else ","


def _plain_numbers(
    sheet: Sheet, name: str, column: Column, chosen: str | None, usual: str | None
) -> Column:
    """A column of numbers if every cell is one. Otherwise text, its numbers written plainly.

    The decimal mark is the `chosen` one, or the column's own, or the one `usual` in its table.
    """
    if usual == "," and not pc.any(pc.match_substring(column, ".")).as_py():
        numbers = _cast(pc.replace_substring(column, ",", "."))
    else:
        numbers = _cast(column) if usual == "." or (not usual and sheet.point_is_decimal) else None
    if numbers is not None:  # the common cases, several times as fast as the general one below
        return numbers
    if (mark := chosen or _vote([column]) or usual) is None:
        _refuse_ambiguous(sheet, name, column)
    text = each_distinct(column, lambda values: _rewrite(_clean(values), mark or "."))
    return text if (numbers := _cast(text)) is None else numbers


def _rewrite(values: Any, mark: str) -> Any:
    """−1.234,5 becomes -1234.5, and text that is no number stays."""
    if (wide := matches(values, "[０-９]")).any():  # as typed on Japanese and Chinese keyboards
        values = pc.if_else(wide, pc.utf8_normalize(values, "NFKC"), values)
    digits = pc.replace_substring_regex(values, f"[^-+−0-9eE{mark}]", "")
    plain = pc.replace_substring(pc.replace_substring(digits, "−", "-"), ",", ".")
    return pc.if_else(matches(values, _number(mark)), plain, values)


def _cast(column: Column) -> Column | None:
    try:
        column[:100].cast(pa.float64())  # a failing cast is slow, so fail on few cells
        return _without_nan(column.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _refuse_ambiguous(sheet: Sheet, name: str, column: Column) -> None:
    values = pc.utf8_trim(column.unique(), _PADDING)
    unclear = matches(values, _EITHER)
    if sheet.point_is_decimal:
        unclear &= matches(values, ",")
    if unclear.any():
        value = values[int(unclear.argmax())].as_py()
        place = sheet.place(name, pc.index(pc.utf8_trim(column, _PADDING), value).as_py())
        hint = f"Name the decimal mark: {option('decimal', '.')} or {option('decimal', ',')}."
        found = f"{value}, which may be a fraction or over a thousand"
        raise InputError(place, "a number that reads one way", found, hint)
