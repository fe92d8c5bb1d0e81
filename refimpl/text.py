"""Small pieces of the sentences that reports and messages are made of."""

from collections.abc import Sequence


def listing(names: Sequence[object], limit: int = 6) -> str:
    """Names in a sentence: never a screenful."""
    shown = ", ".join(map(str, names[:limit]))
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def plural(count: int, noun: str) -> str:
    """
    >>> plural(1, "round"), plural(1200, "round")
    ('1 round', '1,200 rounds')
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def percentage(share: float) -> str:
    """To two significant digits.

    >>> percentage(0.000312), percentage(0.256), percentage(1.5)
    ('0.031%', '26%', '150%')
    """
    return f"{float(f'{100 * share:.2g}'):g}%"
