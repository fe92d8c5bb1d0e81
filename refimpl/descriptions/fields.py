"""What all descriptions share: they are frozen records whose fields are checked once."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

from refimpl.errors import check_choice, check_count, check_number

Check = Callable[[str, Any], Any]  # (where, value) -> the value in its standard form


class Description:
    """A dataclass that passes each field through the entry of that name in `checks`."""

    checks: ClassVar[Mapping[str, Check]] = {}
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if check := self.checks.get(field.name):
                value = check(f"{type(self).__name__}({field.name})", getattr(self, field.name))
                object.__setattr__(self, field.name, value)


def optional(check: Check) -> Check:
    return lambda where, value: None if value is None else check(where, value)


def one_of(*choices: Any) -> Check:
    return partial(check_choice, choices=choices)


any_number = partial(check_number, low=-math.inf)
positive = partial(check_number, open_low=True)
fraction = partial(check_number, high=1.0)
from_zero = partial(check_count, low=0)
flag = one_of(True, False)
