"""What a column holds: numbers, categories, or something that a model must not learn from."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from refimpl.data.read_options import name_key, option
from refimpl.data.tables.cells import each_distinct, matches
from refimpl.data.tables.sheet import Column, Sheet
from refimpl.errors import InputError, brief
from refimpl.weights import Array

MAX_CATEGORIES = 100  # unless the user calls the column categorical
_ENOUGH_ROWS = 20  # in fewer, values may all differ, or count up, by chance
_ID_NAME = re.compile(
    r"(^|[_.-])(id|uuid|guid)$|^(index|rowid|row_?(num|number|names?)|unnamed:_\d+)$"
)
_CAMEL_ID = re.compile(r"[a-z]I[dD]$")
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_DECORATED = r"^[-+(]?\p{Sc}?\s?[-+]?\d[\d.,\s]*([)%‰-]|\p{Sc}|\s?[\pL°]{1,4}(/\pL+)?)?$"
_DATE = (
    r"^(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}"  # 2024-03-01, 1/3/24
    r"|\d{1,2}[- ]\pL{3,9},?[- ]\d{2,4}|\pL{3,9} \d{1,2}, \d{4})"  # 1 Mar 2024, March 1, 2024
)
_NO_NUMBER = r"(?i)^(none|missing|nil|\.|-+|–|—)$"  # among numbers; as categories they are real
_TRUTH = r"(?i)^(true|false)$"


def holds_numbers(column: Column) -> bool:
    """Most cells decide. One stray word must not turn measurements into categories."""
    if not pa.types.is_string(column.type):
        return True
    tally = column.drop_null().value_counts()
    values, counts = tally.field("values"), tally.field("counts").to_numpy()
    counts = counts * ~matches(values, _NO_NUMBER)
    numeric = matches(values, _NUMBER) | matches(values, _DECORATED)
    all_truths = matches(values, _TRUTH)[counts > 0].all()
    return bool(counts.any() and (all_truths or 2 * counts[numeric].sum() >= counts.sum()))


def numbers(sheet: Sheet, name: str) -> Array:
    """The column as float64, with NaN for missing cells, and 1 and 0 for TRUE and FALSE."""
    column = cells = sheet.columns[name]
    if pa.types.is_string(column.type):
        column = each_distinct(column, _as_numbers)
    values = column.cast(pa.float64(), safe=False).to_numpy()
    if (unusable := np.abs(values) > np.finfo(np.float32).max).any():
        index = int(unusable.argmax())
        hint = (
            f"Write a bare, finite number, or leave the cell empty ({unusable.sum():,} are like "
            f"this). If these are names, pass {option('categorical', name)}."
        )
        raise InputError(sheet.place(name, index), "a number", brief(cells[index].as_py()), hint)
    return values


def _as_numbers(values: Column) -> Column:
    """Text that is no number becomes infinity, to be refused with it."""
    truths = pc.if_else(matches(values, "(?i)^true$"), "1", "0")
    others = pc.if_else(matches(values, _TRUTH), truths, "inf")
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
    """Refuses text for which one input a value would be a mistake."""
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
