"""What a user can say about how to read data, and the words with which errors refer to it."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from refimpl.descriptions.preprocessing import SEVERAL_LABELS
from refimpl.errors import InputError, brief, check_choice

MISSING = ("error", "fill", "drop")
LABEL_TYPES = ("class", "quantity", *SEVERAL_LABELS)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The arguments of `load_clients` that its readers need."""

    client: str | None = None
    label: str | None = None
    features: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    label_type: str | None = None
    missing: str = "error"
    decimal: str | None = None
    header: bool | None = None
    defaults: int = 2  # 1 prepares data as version 0.1 did, which its checkpoints need

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, MISSING)
        check_choice("label_type", self.label_type, (None, *LABEL_TYPES))
        check_choice("header", self.header, (None, True, False))
        check_choice("defaults", self.defaults, (1, 2))
        check_choice("decimal", self.decimal, (None, ".", ","))
        for role in ("client", "label"):
            if (name := getattr(self, role)) is not None:
                object.__setattr__(self, role, _name(role, name))
        for role in ("features", "ignore", "categorical"):
            value = getattr(self, role)
            names = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
            object.__setattr__(self, role, tuple(_name(role, name) for name in names))

    def allow(self, where: str, *roles: str) -> "ReadOptions":
        """These options, if they name no columns but `roles`. Others would have no effect."""
        for role in ("client", "label", "features", "ignore", "categorical"):
            if role not in roles and (value := getattr(self, role)):
                found = option(role, value if isinstance(value, str) else value[0])
                hint = "This source has no such columns. Leave it out, or check the source."
                raise InputError(where, f"no --{role}", found, hint)
        return self


def _name(role: str, name: Any) -> str:
    if not isinstance(name, str | int):  # a DataFrame's columns may be numbered
        raise InputError(role, "the name of a column or array", brief(name), "Pass text.")
    return str(name)


def name_key(name: str) -> str:
    """What two spellings of one column's name share: `Body mass (g)` is `body_mass_g`."""
    return re.sub(r"[\s_()\[\]\"]+", "_", unicodedata.normalize("NFKC", name).casefold()).strip("_")


def option(name: str, value: str) -> str:
    """One option for a message, as it is typed on the command line and in Python."""
    python = [value] if name in ("features", "ignore", "categorical") else value
    shell = value if re.fullmatch(r"[\w.,-]+", value) else repr(value)
    return f"--{name.replace('_', '-')} {shell} (in Python, {name}={python!r})"


def name_list(names: Iterable[Any], most: int = 20) -> str:
    """Names for a message: the first few, each cut short."""
    texts = [str(name) for name in names]
    shown = [text[:60] if text.isprintable() else repr(text[:60]) for text in texts[:most]]
    return ", ".join(shown) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
