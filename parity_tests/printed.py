"""Whether a program printed the text that a page shows.

The two must have the same words, signs and numbers in the same order. Spaces and line breaks are
ignored. Only these may differ:

- `...` on the page stands for any text.
- The last digit of a decimal with three or more significant digits may be off by one, since
  another processor can round it the other way.
- A number after `~` depends on the machine, like a timing or a gap that is only rounding. It stands
  for any number from 0 to a thousand times as large.
"""

import re
from decimal import Decimal

_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]\d+)?"
_TOKEN = re.compile(rf"\.\.\.|~?{_NUMBER}|\w+|\S")
_ROUNDED_DIGITS = 3  # shorter numbers are mostly settings, such as 0.1 and 0.05
_MACHINE_FACTOR = 1000  # above any slow machine's timing, and far below a gap that is a fault


def agrees(shown, printed):
    first, *later = (_TOKEN.findall(part) for part in shown.split("..."))
    tokens = _TOKEN.findall(printed)
    if not _occurs_at(0, first, tokens):
        return False
    position = len(first)
    if not later:
        return position == len(tokens)

    *middle, last = later
    for part in middle:
        starts = (at for at in range(position, len(tokens) + 1) if _occurs_at(at, part, tokens))
        if (start := next(starts, None)) is None:
            return False
        position = start + len(part)
    start = len(tokens) - len(last)
    return start >= position and _occurs_at(start, last, tokens)


def _occurs_at(start, part, tokens):
    found = tokens[start : start + len(part)]
    return len(found) == len(part) and all(map(_same_token, part, found))


def _same_token(shown, printed):
    if shown == printed:
        return True
    if not (re.fullmatch(f"~?{_NUMBER}", shown) and re.fullmatch(_NUMBER, printed)):
        return False
    if shown.startswith("~"):
        return Decimal(printed) <= _MACHINE_FACTOR * Decimal(shown[1:])
    _, digits, exponent = Decimal(shown).as_tuple()
    is_rounded = "." in shown and len(digits) >= _ROUNDED_DIGITS
    return is_rounded and abs(Decimal(printed) - Decimal(shown)) <= Decimal(1).scaleb(exponent)
