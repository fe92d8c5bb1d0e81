"""What cells mean: a missing value, a number in any usual spelling, or a category."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl.data.read_options import ReadOptions, name_key, name_list, option
from refimpl.data.tables.sheet import Column, Sheet
from refimpl.errors import InputError, brief
from refimpl.weights import Array

MISSING_CELLS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n")
_PADDING = ' \t\r\n"\0\u00a0\u3000\u200b\ufeff'
_SAMPLE = 1000  # rows that are searched for the decimal mark
_AMBIGUOUS = r"^[-+−]?[1-9]\d{0,2}[.,]\d{3}$"  # 1.234 is a fraction or over a thousand

MAX_CATEGORIES = 100  # unless the user calls the column categorical
_ENOUGH_ROWS = 20  # in fewer, values may all differ, or count up, by chance
_ID_NAME = re.compile(
    r"(^|[_.-])(id|uuid|guid)$|^(index|rowid|row_?(num|number|names?)|unnamed:_\d+)$"
)
_CAMEL_ID = re.compile(r"[a-z]I[dD]$")
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_NUMBER_WITH_UNIT = r"^[-+(]?\p{Sc}?\s?[-+]?\d[\d.,\s]*([)%‰-]|\p{Sc}|\s?[\pL°]{1,4}(/\pL+)?)?$"
_DATE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"  # 2024-03-01, 1/3/24
    r"|\d{1,2}[- ]\pL{3,9},?[- ]\d{2,4}|\pL{3,9} \d{1,2}, \d{4})"  # 1 Mar 2024, March 1, 2024
)
_NO_NUMBER = r"(?i)^(none|missing|nil|\.|-+|–|—)$"  # among numbers; as categories they are real
_BOOLEAN = r"(?i)^(true|false)$"

_DIGITS = re.compile(r"([0-9]{1,30})")


def _number_pattern(decimal: str) -> str:
    """A number with this decimal mark, its thousands grouped by the other mark, or by spaces."""
    groups = "[" + ("," if decimal == "." else ".") + " '’\u00a0\u202f]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({groups}\d{{3}})+)"
    return rf"^[-+−]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?$"


def tidy(
    sheet: Sheet, client: str | None, verbatim: Collection[str], options: ReadOptions
) -> Sheet:
    """Cells without padding, null where they are missing, and numbers in their plain form.

    The client's column and `verbatim` ones are names, in which "007" is not 7.
    """
    columns = {name: _text_or_numbers(sheet, name) for name in sheet.columns}
    maybe_numbers = {
        name: cells for name, cells in columns.items() if name != client and name not in verbatim
    }
    decimal = options.decimal
    usual = decimal or _decimal_mark(maybe_numbers.values(), by_majority=options.defaults == 1)
    for name, column in columns.items():
        if name in maybe_numbers and pa.types.is_string(column.type):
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
    """`change` applied to a column, computed once for each distinct value."""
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
        where = f"{sheet.where}, column {name!r}"
        hint = f"Pass {option('ignore', name)}."
        raise InputError(where, "one number or text a cell", str(column.type), hint) from error


def _without_nan(numbers: Column) -> Column:
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def _trim(values: Any) -> Any:
    trimmed = pc.utf8_trim(values, _PADDING)
    return pc.if_else(pc.equal(trimmed, ""), None, trimmed)


def _clean(values: Any) -> Any:
    trimmed = pc.utf8_trim(values, _PADDING)
    return pc.if_else(pc.is_in(pc.ascii_lower(trimmed), pa.array(MISSING_CELLS)), None, trimmed)


def _decimal_mark(columns: Iterable[Column], by_majority: bool) -> str | None:
    """The mark of the cells that are numbers under only one of the two. None if they disagree."""
    texts = [column for column in columns if pa.types.is_string(column.type) and len(column)]
    if not texts:
        return None
    rows = pa.array(np.arange(0, len(texts[0]), max(len(texts[0]) // _SAMPLE, 1)))
    sample = pa.chunked_array([chunk for column in texts for chunk in column.take(rows).chunks])
    cells = pc.utf8_trim(sample.combine_chunks(), _PADDING)
    with_point = matches(cells, _number_pattern("."))
    with_comma = matches(cells, _number_pattern(","))
    points = (with_point & ~with_comma).sum()
    commas = (with_comma & ~with_point).sum()
    if points == commas or (points and commas and not by_majority):
        return None
    return "." if points > commas else ","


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
    # Within a column the majority is safe: the other cells stay text, and are refused.
    if (mark := chosen or _decimal_mark([column], by_majority=True) or usual) is None:
        _refuse_ambiguous(sheet, name, column)
    text = each_distinct(column, lambda values: _rewrite(_clean(values), mark or "."))
    return text if (numbers := _cast(text)) is None else numbers


def _rewrite(values: Any, mark: str) -> Any:
    """−1.234,5 becomes -1234.5, and text that is no number stays."""
    if (wide := matches(values, "[０-９]")).any():  # as typed on Japanese and Chinese keyboards
        values = pc.if_else(wide, pc.utf8_normalize(values, "NFKC"), values)
    digits = pc.replace_substring_regex(values, f"[^-+−0-9eE{mark}]", "")
    plain = pc.replace_substring(pc.replace_substring(digits, "−", "-"), ",", ".")
    return pc.if_else(matches(values, _number_pattern(mark)), plain, values)


def _cast(column: Column) -> Column | None:
    try:
        column[:100].cast(pa.float64())  # a failing cast is slow, so fail on few cells
        return _without_nan(column.cast(pa.float64()))
    except pa.ArrowInvalid:
        return None


def _refuse_ambiguous(sheet: Sheet, name: str, column: Column) -> None:
    values = pc.utf8_trim(column.unique(), _PADDING)
    unclear = matches(values, _AMBIGUOUS)
    if sheet.point_is_decimal:
        unclear &= matches(values, ",")
    if unclear.any():
        value = values[int(unclear.argmax())].as_py()
        place = sheet.place(name, pc.index(pc.utf8_trim(column, _PADDING), value).as_py())
        hint = f"Name the decimal mark: {option('decimal', '.')} or {option('decimal', ',')}."
        found = f"{value}, which may be a fraction or over a thousand"
        raise InputError(place, "a number that reads one way", found, hint)


def holds_numbers(column: Column) -> bool:
    """Most cells decide. One stray word must not turn measurements into categories."""
    if not pa.types.is_string(column.type):
        return True
    tally = column.drop_null().value_counts()
    values = tally.field("values")
    counts = np.where(matches(values, _NO_NUMBER), 0, tally.field("counts").to_numpy())
    numeric = matches(values, _NUMBER) | matches(values, _NUMBER_WITH_UNIT)
    all_booleans = matches(values, _BOOLEAN)[counts > 0].all()
    return bool(counts.any() and (all_booleans or 2 * counts[numeric].sum() >= counts.sum()))


def as_numbers(sheet: Sheet, name: str) -> Array:
    """The column as float64, with NaN for missing cells, and 1 and 0 for TRUE and FALSE."""
    column = cells = sheet.columns[name]
    if pa.types.is_string(column.type):
        column = each_distinct(column, _number_texts)
    values = column.cast(pa.float64(), safe=False).to_numpy()
    if (unusable := np.abs(values) > np.finfo(np.float32).max).any():
        index = int(unusable.argmax())
        hint = (
            f"Write a bare, finite number, or leave the cell empty ({unusable.sum():,} are like "
            f"this). If these are names, pass {option('categorical', name)}."
        )
        raise InputError(sheet.place(name, index), "a number", brief(cells[index].as_py()), hint)
    return values


def _number_texts(values: Column) -> Column:
    """Text that is no number becomes infinity, to be refused with it."""
    booleans = pc.if_else(matches(values, "(?i)^true$"), "1", "0")
    others = pc.if_else(matches(values, _BOOLEAN), booleans, "inf")
    others = pc.if_else(matches(values, _NO_NUMBER), None, others)
    return pc.if_else(matches(values, _NUMBER), values, others)


def reason_to_leave_out(name: str, column: Column) -> str | None:
    """Ids let a model memorize rows, or read the label off the order of a sorted file."""
    if column.null_count == len(column):
        return "empty"
    if _ID_NAME.search(name_key(name)) or _CAMEL_ID.search(name):
        return "an id"
    if len(column) < _ENOUGH_ROWS or column.null_count:
        return None
    if not pa.types.is_string(column.type):
        values = column.to_numpy()
        return "a row number" if values[0] in (0, 1) and (np.diff(values) == 1).all() else None
    if len(column.unique()) == len(column) and not holds_numbers(column):
        return "different in every row"
    return None


def check_categories(sheet: Sheet, name: str) -> None:
    """Refuses dates and free text, where one input for each value would be a mistake."""
    values = sheet.columns[name].drop_null().unique()
    dates = matches(values, _DATE).mean() > 0.5 if len(values) else False
    if dates or len(values) > MAX_CATEGORIES:
        found = (
            f"{'dates' if dates else f'{len(values):,} texts'} such as {brief(values[0].as_py())}"
        )
        hint = (
            f"Turn it into numbers, pass {option('ignore', name)}, or give each value an input "
            f"with {option('categorical', name)}."
        )
        expected = f"numbers, or at most {MAX_CATEGORIES} categories"
        raise InputError(f"{sheet.where}, column {name!r}", expected, found, hint)


@dataclass(frozen=True)
class Categories:
    names: tuple[str, ...]  # sorted, each in its commonest spelling
    codes: Array  # each row's position in `names`; -1 where the cell is missing
    notes: list[str]


def categorize(sheet: Sheet, name: str, verbatim: bool) -> Categories:
    """Unless `verbatim`, spellings that differ only in case or spacing are one category."""
    encoded = sheet.columns[name].cast(pa.string()).combine_chunks().dictionary_encode()
    # macOS stores an accent apart from its letter; the name that users type has them joined.
    texts = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    found = encoded.indices.fill_null(-1).to_numpy()
    counts = np.bincount(found[found >= 0], minlength=len(texts))
    spellings: dict[str, list[int]] = {}
    for index in np.argsort(-counts, kind="stable").tolist():
        spellings.setdefault(category_key(texts[index], verbatim), []).append(index)
    by_value = not verbatim and not pa.types.is_string(sheet.columns[name].type)
    keys = sorted(spellings, key=Decimal) if by_value else sorted(spellings, key=_natural_order)
    groups = [spellings[key] for key in keys]
    codes = np.full(len(texts) + 1, -1)  # the last serves the missing cells' -1
    for code, indices in enumerate(groups):
        codes[indices] = code
    written = (list(dict.fromkeys(texts[index] for index in indices)) for indices in groups)
    notes = _merge_notes(sheet, name, [merged for merged in written if len(merged) > 1])
    return Categories(tuple(texts[indices[0]] for indices in groups), codes[found], notes)


def category_key(text: str, verbatim: bool) -> str:
    if verbatim:
        return text
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return key.removesuffix(".") or key


def _natural_order(key: str) -> tuple[list[Any], str]:
    """Site 2 comes before site 10, and -1 before 1.

    This order numbers the classes of saved models. natsort's differs for accents and signs.
    """
    if key.startswith("-") and _DIGITS.fullmatch(key[1:]):
        return ["", int(key)], key
    return [int(part) if i % 2 else part for i, part in enumerate(_DIGITS.split(key))], key


def _merge_notes(sheet: Sheet, name: str, merged: list[list[str]]) -> list[str]:
    """Refuses to merge short values: AA and Aa may be different genotypes, and not a typo."""
    for texts in merged:
        key = category_key(texts[0], verbatim=False)
        if len(key) <= 2 and key != "no" and len({text.rstrip(".") for text in texts}) > 1:
            hint = f"Spell them alike, or keep them apart with {option('categorical', name)}."
            where = f"{sheet.where}, column {name!r}"
            raise InputError(where, "one spelling of each value", " and ".join(texts), hint)
    spellings = name_list(" = ".join(texts) for texts in merged)
    return [f"In {name}, these spellings were merged: {spellings}."] if merged else []
