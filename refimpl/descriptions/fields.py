"""What all descriptions share: they are frozen records whose fields are checked once."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, TypeVar

from refimpl.errors import InputError, check_choice, check_count, check_number

Check = Callable[[str, Any], Any]  # (where, value) -> the value in its standard form
Entry = TypeVar("Entry")


class Description:
    """A dataclass that passes each field through the entry of that name in `checks`."""

    checks: ClassVar[Mapping[str, Check]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            where = f"{type(self).__name__}({field.name})"
            if field.name not in self.checks:
                raise TypeError(f"{where} has no entry in `checks`")
            value = self.checks[field.name](where, getattr(self, field.name))
            object.__setattr__(self, field.name, value)


def implementation(table: Mapping[type, Entry], description: object, backend: str) -> Entry:
    """A backend's code for a description. One that it lacks is refused, and never skipped."""
    if type(description) not in table:
        expected = "one of " + ", ".join(kind.__name__ for kind in table)
        hint = "docs/architecture.md says how to add one."
        raise InputError(backend, expected, type(description).__name__, hint)
    return table[type(description)]


def optional(check: Check) -> Check:
    return lambda where, value: None if value is None else check(where, value)


def one_of(*choices: Any) -> Check:
    return partial(check_choice, choices=choices)


any_number = partial(check_number, low=-math.inf)
positive = partial(check_number, open_low=True)
fraction = partial(check_number, high=1.0)
from_zero = partial(check_count, low=0)
flag = one_of(True, False)
