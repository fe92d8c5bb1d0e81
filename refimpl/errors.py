"""The one error for bad input, and the checks on single values that raise it."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any


class InputError(ValueError):
    """Input that cannot be used: where it is, what was expected, what was found, what to try."""

    def __init__(self, where: str, expected: str, found: str, hint: str) -> None:
        super().__init__(where, expected, found, hint)
        self.where = where
        self.expected = expected
        self.found = found
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.where}: expected {self.expected}, got {self.found}. {self.hint}"


def brief(value: object) -> str:
    """A value as an error shows it: never a screenful."""
    if shape := getattr(value, "shape", None):
        return f"an array of shape {shape}"
    text = str(value) if isinstance(value, Real) else repr(value)
    return text if len(text) <= 80 else f"a {type(value).__name__}"


def check_number(
    where: str, value: Any, low: float = 0.0, high: float = math.inf, *, open_low: bool = False
) -> float:
    """`value` as a Python float, if low <= value < high (low < value with `open_low`)."""
    if getattr(value, "shape", None) == ():  # a NumPy or TensorFlow scalar
        value = float(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and low <= number < high and not (open_low and number == low):
            return number
    expected = "a finite number"
    if low > -math.inf:
        expected += f" above {low:g}" if open_low else f" of at least {low:g}"
    if high < math.inf:
        expected += f" and below {high:g}"
    raise InputError(where, expected, brief(value), "Choose a value in that range.")


def check_count(where: str, value: Any, low: int = 1) -> int:
    """`value` as a Python int, if it is whole and at least `low`."""
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= low:
        return int(value)
    raise InputError(where, f"a whole number of at least {low}", brief(value), "Pass an int.")


def check_choice(where: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in list(choices):
        expected = "one of " + ", ".join(repr(choice) for choice in choices)
        raise InputError(where, expected, brief(value), "No other is supported.")
    return value


def check_kind(
    where: str, value: Any, kinds: tuple[type, ...], hint: str, *, exact: bool = False
) -> Any:
    """`exact` refuses a subclass. That of a description could hold what no backend would read."""
    if not (type(value) in kinds if exact else isinstance(value, kinds)):
        expected = "one of refimpl's " + ", ".join(kind.__name__ for kind in kinds)
        kind = value if isinstance(value, type) else type(value)
        found = f"{kind.__module__}.{kind.__name__}".removeprefix("builtins.")
        raise InputError(where, expected, f"the class {found}" if kind is value else found, hint)
    return value
