"""Text as categories. Spellings that differ only in case, spacing or accent encoding are one."""

import re
import unicodedata
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from refimpl.data.read_options import option, some
from refimpl.data.tables.sheet import Sheet
from refimpl.errors import InputError
from refimpl.weights import Array

_DIGITS = re.compile(r"([0-9]{1,30})")


@dataclass(frozen=True)
class Categories:
    names: tuple[str, ...]  # sorted, each in its commonest spelling
    codes: Array  # each row's position in `names`; -1 where the cell is missing
    notes: list[str]


def categorize(sheet: Sheet, name: str, verbatim: bool) -> Categories:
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
    """In a word, case is a slip of the hand. In A and a, or AA and Aa, it may be the meaning."""
    for texts in merged:
        key = category_key(texts[0], verbatim=False)
        if len(key) <= 2 and key != "no" and len({text.rstrip(".") for text in texts}) > 1:
            hint = f"Spell them alike, or keep them apart with {option('categorical', name)}."
            where = f"{sheet.where}, column {name!r}"
            raise InputError(where, "one spelling of each value", " and ".join(texts), hint)
    listed = some(" = ".join(texts) for texts in merged)
    return [f"In {name}, these spellings count as one: {listed}."] if merged else []
