"""Users' names in charts: short enough to fit, still distinct, and never read as markup."""

import html
import re
from collections import Counter
from collections.abc import Iterable, Sequence

_WORD = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_COMPARED = 300  # characters of a name; the work grows with their square


def label(name: object, longest: int = 80) -> str:
    """plotly reads tags and entities in its labels, and TeX between dollar signs."""
    text = html.escape(_elided(str(name), longest), quote=False)
    return text.replace("$", "&#36;").replace("%", "&#37;")


def short_names(names: Iterable[str], longest: int = 14) -> dict[str, str]:
    """Long names lose their middle. If some then read alike, they keep the words that differ.

    >>> list(short_names(["clinic-north-07-cardiology", "clinic-north-08-cardiology"]).values())
    ['…07…', '…08…']
    """
    whole = list(dict.fromkeys(names))
    short = [_elided(name, longest) for name in whole]
    if len(set(short)) < len(whole):
        short = [
            name if len(name) <= longest else _elided(words, longest)
            for name, words in zip(whole, _differing_words(whole), strict=True)
        ]
    seen = Counter[str]()
    distinct = {}
    for name, text in zip(whole, short, strict=True):
        seen[text] += 1
        distinct[name] = text if seen[text] == 1 else f"{text} ({seen[text]})"
    return distinct


def _elided(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"


def _differing_words(names: Sequence[str]) -> list[str]:
    """Of each name, the words at which it parts from another that began in the same way."""
    names = [_elided(name, _COMPARED) for name in names]
    following: dict[str, set[str]] = {}
    for name in names:
        for word in _WORD.finditer(name):
            following.setdefault(name[: word.start()], set()).add(word[0])

    def kept(word: re.Match[str]) -> str:
        return word[0] if len(following[word.string[: word.start()]]) > 1 else "…"

    return [re.sub("…+", "…", _WORD.sub(kept, name)) for name in names]
