"""Text as tokens, numbered as in TFF's Shakespeare task, so that its models and weights fit."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.errors import InputError, brief

# CHARACTERS[i] is the token i + 1.
CHARACTERS = (
    "dhlptx@DHLPTX $(,048cgkoswCGKOSW[_#'/37;?bfjnrvzBFJNRVZ\"&*.26:\naeimquyAEIMQUY]!%)-159\r"
)
PADDING = 0
UNKNOWN, BEGIN, END = range(len(CHARACTERS) + 1, len(CHARACTERS) + 4)
VOCABULARY = END + 1
STEPS = 80

_TOKEN_OF_BYTE = np.full(256, UNKNOWN, np.uint8)
_TOKEN_OF_BYTE[list(CHARACTERS.encode())] = range(1, UNKNOWN)


def from_snippets(snippets: Iterable[str | bytes], steps: int = STEPS) -> Examples:
    """Each snippet's bytes between BEGIN and END, padded and cut into rows of `steps` + 1.

    `x` is a row without its last token, and `y` the row without its first.

    >>> from_snippets(["dhl"], steps=5).y.tolist()
    [[1, 2, 3, 89, 0]]
    """
    tokens: list[int] = []
    for snippet in snippets:
        encoded = snippet.encode() if isinstance(snippet, str) else snippet
        tokens += [BEGIN, *_TOKEN_OF_BYTE[list(encoded)].tolist(), END]
        tokens += [PADDING] * (-len(tokens) % (steps + 1))
    rows = np.array(tokens, np.int32).reshape(-1, steps + 1)
    return Examples(rows[:, :-1], rows[:, 1:])


def from_windows(where: str, windows: Sequence[str], following: Sequence[str]) -> Examples:
    """LEAF's examples: equally long windows of a text, and the character that follows each.

    The tokens stay bytes, since LEAF's windows overlap and so hold each character 80 times.
    """
    if len(windows) != len(following):
        found = f"{len(windows):,} in x and {len(following):,} in y"
        raise InputError(where, "one character in y for each text in x", found, "Pair them.")
    steps = len(windows[0])
    for row, (window, character) in enumerate(zip(windows, following, strict=True)):
        if (len(window), len(character)) != (steps, 1):
            expected = f"{steps} characters in x, as in row 0, and one in y"
            found = f"{len(window)} in x and {brief(character)} in y"
            raise InputError(f"{where}, row {row}", expected, found, "Spaces count: keep them.")
    texts = np.char.add(windows, following).astype(f"U{steps + 1}")
    code_points = texts.view(np.uint32).reshape(-1, steps + 1)
    rows = _TOKEN_OF_BYTE.take(code_points, mode="clip")  # all past ASCII are unknown
    return Examples(rows[:, :-1], rows[:, 1:])


def as_text(clients: Clients, *remarks: str) -> Clients:
    """Clients whose examples are these tokens. A model needs all, whichever of them occur."""
    info = clients.info
    if info.options.label_type:
        expected = f"labels of the type {info.options.label_type}"
        hint = "Text needs a model with an output for each step, such as shakespeare_lstm."
        raise InputError(info.where, expected, "text, with a label for each step", hint)
    notes = [f"Characters became the {VOCABULARY} tokens of TFF's Shakespeare task."]
    if info.in_memory and (rows := sum(map(_rows_with_unknown, clients.values()))):
        notes.append(f"Characters that it lacks became one token, in {rows:,} of the rows.")
    return clients.map(
        lambda examples: Examples(examples.x.astype(np.int32), examples.y.astype(np.int32)),
        count_classes=lambda: VOCABULARY,
        preprocessing=replace(info.preprocessing, label_type="sequence"),
        notes=(*info.notes, *remarks, *notes),
    )


def _rows_with_unknown(examples: Examples) -> int:
    return int(((examples.x == UNKNOWN) | (examples.y == UNKNOWN)).any(axis=1).sum())
