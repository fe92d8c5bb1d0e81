"""Lets a lesson's exercise mark itself, without ever stopping the notebook."""

import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.encoding import printable
from refimpl.errors import InputError, brief
from refimpl.testing.results import ConformanceError

_CLOSE = 1e-6  # of the largest expected value: loose enough for finite differences


class _NotYetError(Exception):
    pass


def exercise(test: Callable[[], None]) -> bool:
    """Runs `test` at once and prints how it went. As a decorator, it leaves True or False behind.

    >>> @exercise
    ... def passed():
    ...     expect(2 + 2, 5, "Count again.")
    Not yet: expected 5, got 4. Count again.
    """
    try:
        test()
    except Exception as error:
        print(printable(f"Not yet: {_what_went_wrong(error)}"))
        return False
    print("Correct.")
    return True


def _what_went_wrong(error: BaseException) -> str:
    if isinstance(error, ConformanceError) and error.__cause__:
        return _what_went_wrong(error.__cause__)  # the student's own exception
    if isinstance(error, NotImplementedError):
        return "write your answer in the cell above, then run both cells again."
    if isinstance(error, ConformanceError) and error.report is not None:
        return f"{_where_to_look(error.report.kinds)}\n\n{error}"
    if isinstance(error, _NotYetError | ConformanceError | InputError):
        return str(error)
    return f"that raised an error.\n{''.join(traceback.format_exception(error))}"


def _where_to_look(kinds: list[str]) -> str:
    """A report says what the code computed. This adds the slips in Python that lead there."""
    if "clients-chained" in kinds:
        return (
            "does each client start from its own copy of the server's weights?\n"
            "After `w = W`, `w -= ...` changes W too."
        )
    if not kinds:
        return "follow the small case below by hand, and check which loop each line is in."
    return "read the lines `seen` and `fix` below."


def expect(found: Any, expected: Any, hint: str) -> None:
    """A number or an array must have the expected shape and, up to rounding, its values."""
    if found is None:
        raise _NotYetError("got None. Is a `return` missing?")
    if np.shape(found) != np.shape(expected):
        raise _NotYetError(f"expected shape {np.shape(expected)}, got {np.shape(found)}. {hint}")
    gap = np.abs(np.subtract(found, expected)).max()
    if not gap <= _CLOSE * np.abs(expected).max():
        if np.ndim(found):
            raise _NotYetError(f"off by up to {gap:.2g}. {hint}")
        raise _NotYetError(f"expected {brief(expected)}, got {brief(found)}. {hint}")


def expect_that(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _NotYetError(otherwise)
