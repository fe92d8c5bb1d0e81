"""The words "train" and "test" in the names of files, arrays and splits."""

import re
from collections.abc import Collection

from refimpl.data.read_options import name_list, option
from refimpl.errors import InputError

_WORD = re.compile(r"(?:^|[-_. ])(train|training|test|testing|t10k)(?=$|[-_. ])", re.IGNORECASE)


def split_of(name: str) -> str:
    """Which split a name such as `x_train` or `t10k-images` speaks of, if any."""
    if not (match := _WORD.search(name)):
        return ""
    return "train" if match[1].lower().startswith("train") else "test"


def without_split(name: str) -> str:
    return _WORD.sub("", name, count=1).strip("-_. ") or name


def choose_split(
    where: str, names: Collection[str], wanted: str | None, side: str = "train"
) -> str:
    """The split that was asked for, or else the only one, or the first for this `side`."""
    if wanted is not None and wanted in names:
        return wanted
    if wanted is None and len(names) == 1:
        return next(iter(names))
    if sided := [name for name in names if split_of(name) == (wanted or side)]:
        return sided[0]
    hint = f"Choose one with {option('split', 'NAME')}."
    raise InputError(where, f"the split {wanted or side!r}", name_list(names) or "none", hint)


def test_split(names: Collection[str], training: str) -> str | None:
    """The split that goes with `training`: `all_test` for `all_train`."""
    partner = training.replace("train", "test")
    return partner if partner != training and partner in names else None
