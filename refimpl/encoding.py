"""Text for an output whose encoding lacks some characters, such as a pipe on Windows."""

import codecs
import io
import sys
import unicodedata

_HANDLER = "refimpl.spell_out"
_SYMBOLS = {
    **dict.fromkeys("−–—─━", "-"),
    **dict.fromkeys("“”", '"'),
    "·": "*",
    "×": "x",
    "←": "<-",
    "→": "->",
    "≤": "<=",
    "≥": ">=",
    "±": "+/-",
    "…": "...",
    "‖": "||",
    "√": "sqrt",
    "∂": "d",
    "²": "^2",
    "ŷ": "y_hat",
    **dict(zip("▁▂▃▄▅▆▇█", "_.-=+*#@", strict=True)),
}


def spell_out_on_standard_streams() -> None:
    """From now on, what standard output or error cannot encode is spelled in ASCII."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def printable(text: str, encoding: str | None = None) -> str:
    """`text` as standard output, or another `encoding`, can hold it.

    >>> printable("W ← W − η·Δ, café", "cp1252")
    'W <- W - eta·Delta, café'
    """
    encoding = encoding or getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, _HANDLER).decode(encoding)


def _spelled(character: str) -> str:
    """Other characters, as in users' names, become escapes, so that no two names look alike."""
    match unicodedata.name(character, "").split():
        case ["GREEK", case, "LETTER", name]:
            return name.title() if case == "CAPITAL" else name.lower()
    return _SYMBOLS.get(character) or character.encode("ascii", "backslashreplace").decode()


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    if not isinstance(error, UnicodeEncodeError):
        raise error
    return "".join(map(_spelled, error.object[error.start : error.end])), error.end


codecs.register_error(_HANDLER, _spell_out)
