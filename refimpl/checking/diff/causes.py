"""The words for each fault of a weight set: what was seen, and how to put it right."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np

from refimpl.checking.diff.diagnosis import Pair
from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.mistakes import Mistake
from refimpl.checking.diff.pairing import Pairing
from refimpl.checking.findings import Cause
from refimpl.text import listing

_SET_WEIGHTS = (
    "In TFF, weights set inside model_fn are ignored; use "
    "state = process.set_model_weights(state, tff.learning.models.ModelWeights.from_model(model))."
)
_LAYOUT_FIXES = {
    "transposed": "Transpose when you convert",
    "reshaped": "Reshaping keeps the order in memory, so convert with a transpose",
    "flatten-order": "Keras flattens height, width, channels and PyTorch channels first. Reorder",
    "flipped-kernel": "Keras and PyTorch correlate, while Theano and SciPy convolve. Flip back",
}
_MISTAKE_FIXES = {
    "transposed": (
        "PyTorch's kernels are (outputs, inputs[, height, width]), and Keras's and Flax's "
        "([height, width,] inputs, outputs). Transpose attention's before you split its heads."
    ),
    "reshaped": "Reshaping keeps the order in memory, so convert with a transpose.",
    "flatten-order": "Keras and Flax flatten height, width, channels, and PyTorch channels first.",
    "channel-order": "That is right only if the two models get their colours in opposite orders.",
    "statistics-exchanged": "In every framework the mean comes before the variance.",
    "gate-order": (
        "An LSTM's gates are input, forget, candidate, output everywhere. A GRU's are update, "
        "reset, candidate in Keras, and reset, update, candidate in PyTorch."
    ),
    "recurrent-bias": (
        "An LSTM's one bias is bias_ih + bias_hh. A GRU keeps both, stacked in that order in Keras."
    ),
    "reset-after": "It computes another function. Build it with reset_after=True.",
    "qkv-order": "PyTorch's in_proj holds all of the query, then the key, then the value.",
    "head-order": "Each head's values lie together: reshape to (heads, size), not (size, heads).",
}


def name_mistakes(mistakes: Mapping[str, Mistake]) -> Iterator[Cause]:
    """`mistakes` are by the label of the array that has them."""
    for kind in _distinct(mistake.kind for mistake in mistakes.values()):
        where = tuple(label for label, mistake in mistakes.items() if mistake.kind == kind)
        seen = "; ".join(_distinct(mistakes[label].seen for label in where)[:3])
        yield Cause(kind, f"{seen[0].upper()}{seen[1:]}.", _MISTAKE_FIXES[kind], where)


def name_causes(pairing: Pairing, pairs: dict[int, Pair]) -> tuple[Cause, ...]:
    causes = list(_unpaired(pairing))
    kinds = dict.fromkeys(kind for pair in pairs.values() for kind in pair.effects)
    for kind in sorted(kinds, key=lambda kind: kind != "non-finite"):
        affected = [pair for pair in pairs.values() if kind in pair.effects]
        if kind == "reordered":
            evidence, fix = _reordered(pairing, affected)
        else:
            evidence, fix = _WORDS.get(kind, _layout)(kind, affected)
        causes.append(Cause(kind, evidence, fix, tuple(pair.expected.label for pair in affected)))
    return tuple(causes)


def _distinct(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))


def _layout(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    moves = "; ".join(_distinct(pair.effects[kind] for pair in pairs)[:3])
    undos = _distinct(f"array{pair.transform.way.undo}" for pair in pairs if pair.transform)
    return f"The values are all there: {moves}.", f"{_LAYOUT_FIXES[kind]}: {listing(undos, 3)}"


def _reinitialized(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    evidence = "The weights never arrived: these arrays hold what an initializer gives."
    return evidence, f"Load the weights after the model is built. {_SET_WEIGHTS}"


def _partial_load(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    evidence = "Other arrays arrived, but these hold what an initializer gives."
    fix = (
        "Loading by name skips layers whose names differ (by_name=True, skip_mismatch=True, "
        "strict=False), and trainable_weights leaves out frozen layers. Load the whole list."
    )
    return evidence, fix


def _statistics(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    evidence = f"BatchNorm's {pairs[0].effects[kind]} mean is still 0 and its variance 1."
    fix = (
        "Copy non_trainable as well as trainable. Stock TFF never updates these: use "
        "GroupNormalization, or refimpl's backends, which average them."
    )
    return evidence, fix


def _precision(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    types = " or ".join(_distinct(pair.effects[kind] for pair in pairs))
    fix = "The lost digits cannot be restored. Keep float32 where you save, send and load them."
    return f"The expected values went through {types}.", fix


def _scaled(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    factors = {f"{float(pair.effects[kind]):.4g}": pair.effects[kind] for pair in pairs}
    fix = "Check the divisor of the mean: a sum over clients, or a second division, does this."
    if float(pairs[0].effects[kind]) < 0:
        fix = "Check the sign: TFF's delta is start minus end, and simple_fedavg's end minus start."
    return f"The expected values, multiplied by {listing(list(factors.values()))}.", fix


def _non_finite(kind: str, pairs: list[Pair]) -> tuple[str, str]:
    places = [
        f"{side} {entry.label} has {entry.non_finite:,}, first at {_first_non_finite(entry)}"
        for pair in pairs
        for side, entry in [("observed", pair.observed), ("expected", pair.expected)]
        if entry.non_finite
    ]
    fix = "Go back to earlier weights. doctor finds the client, batch and layer where it starts."
    return f"NaN or Inf: {listing(places, 3)}.", fix


def _first_non_finite(entry: Entry) -> list[int]:
    place = np.unravel_index(np.isfinite(entry.array).argmin(), entry.array.shape)
    return [int(index) for index in place]


_WORDS: dict[str, Callable[[str, list[Pair]], tuple[str, str]]] = {
    "reinitialized": _reinitialized,
    "partial-load": _partial_load,
    "statistics-left-behind": _statistics,
    "precision-loss": _precision,
    "scaled": _scaled,
    "non-finite": _non_finite,
}


def _reordered(pairing: Pairing, pairs: list[Pair]) -> tuple[str, str]:
    places = listing([f"{pair.expected.label} is at {pair.observed.label}" for pair in pairs], 4)
    order = sorted(pairing.partners, key=pairing.partners.__getitem__)
    entries = [pairing.expected[i] for i in order]
    labels = [entry.label for entry in entries]
    non_trainable = [entry.non_trainable for entry in entries]
    pattern = ""
    fix = "Pair the arrays by name, or in the order of Keras's get_weights()."
    if any(non_trainable) and non_trainable == sorted(non_trainable):
        pattern = "Trainable arrays come first, as in TFF, where Keras goes layer by layer: "
        fix = "Do not join TFF's two lists; call model_weights.assign_weights_to(keras_model)."
    elif labels == sorted(labels) or order == sorted(order, key=str):
        pattern = "They are sorted as text, which puts 10 before 2 and bias before kernel: "
    elif len(pairs) == 2:
        pattern = "Two arrays are swapped: "
    return f"{pattern}{places}.", fix


def _unpaired(pairing: Pairing) -> Iterator[Cause]:
    missing, extra = pairing.unpaired()
    if missing:
        yield _missing([pairing.expected[i] for i in missing], pairing)
    if extra:
        yield _extra([pairing.observed[j] for j in extra], pairing)


def _missing(missing: list[Entry], pairing: Pairing) -> Cause:
    evidence = f"{len(missing)} of the {len(pairing.expected)} expected arrays were not found."
    fix = "Save and load every array; check that both sides build the same layers."
    vector_pairs = len(missing) % 2 == 0 and all(entry.array.ndim == 1 for entry in missing)
    if all(entry.non_trainable for entry in missing) or (vector_pairs and not missing[0].named):
        fix = "Lists of trainable weights lack two for each BatchNorm; send get_weights()."
    return Cause("missing-arrays", evidence, fix, tuple(entry.label for entry in missing))


def _extra(extra: list[Entry], pairing: Pairing) -> Cause:
    shapes = {entry.array.shape for entry in pairing.expected}
    arrays = [entry.array for entry in extra]
    evidence = f"{len(extra)} of the {len(pairing.observed)} observed arrays were not expected."
    if counters := sum(array.dtype.kind != "f" or not array.ndim for array in arrays):
        evidence += f" Counters, such as of steps or batches: {counters}."
    if slots := sum(array.dtype.kind == "f" and array.shape in shapes for array in arrays):
        evidence += f" Shaped like weights, as an optimizer's slots are: {slots}."
    fix = "Leave out whatever is not the model's own weights."
    return Cause("extra-arrays", evidence, fix, tuple(entry.label for entry in extra))
