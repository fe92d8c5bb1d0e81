"""Comparing two sets of weights, and naming what happened between them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from refimpl.checking.diff.alignment import as_model, in_one_order
from refimpl.checking.diff.causes import name_causes
from refimpl.checking.diff.entries import read_side
from refimpl.checking.diff.matching import likely_layouts
from refimpl.checking.diff.pairing import Pairing
from refimpl.checking.diff.pairs import Pair, explain
from refimpl.checking.diff.report import DiffReport, TensorDiff
from refimpl.checking.diff.values import EXACT, finite_blocks
from refimpl.checking.judge.tolerances import WEIGHTS
from refimpl.descriptions.model import Model
from refimpl.errors import check_kind
from refimpl.weights import Weights

_REVERSIBLE = {"reordered", "transposed", "reshaped", "flatten-order", "flipped-kernel", "scaled"}


def diff(expected: Any, observed: Any, model: Model | None = None) -> DiffReport:
    """Whether `observed` holds the weights in `expected`, and if not, why.

    Each is a list or mapping of arrays, a `Weights`, a state, TFF's `ModelWeights`, a Keras or TFF
    model, or a file's path. `model` gives a plain list its names, and says how each array starts.

    >>> kernel = np.arange(6.0).reshape(2, 3)
    >>> report = diff({"dense/kernel:0": kernel}, {"fc1.weight": kernel.T})
    >>> report.verdict, report.kinds, report.repaired
    ('different', ['transposed'], Weights(dense/kernel:0: float64[2, 3]))
    """
    ours, theirs = read_side("expected", expected), read_side("observed", observed)
    if model is not None:
        hint = "Leave it out: a Keras model can itself be one of the two sets."
        check_kind("diff(model)", model, (Model,), hint)
    with np.errstate(all="ignore"):  # what overflows fails its test
        pairing = Pairing(*in_one_order(as_model(ours, model) if model else ours, theirs))
        pairs = explain(pairing)
        tensors = tuple(_tensors(pairing, pairs))

    verdicts = {tensor.verdict for tensor in tensors} - {"same"}
    verdict = "different" if verdicts - {"rounding"} else "rounding" if verdicts else "same"
    whole = len(pairs) == len(ours.entries) and all(
        pair.match and pair.effects.keys() <= _REVERSIBLE for pair in pairs.values()
    )
    repair = partial(_repaired, list(pairs.values())) if whole else None
    notes = tuple(_notes(pairing, verdict, tensors))
    return DiffReport(verdict, name_causes(pairing, pairs), tensors, notes, repair)


def _repaired(pairs: list[Pair]) -> Weights:
    return Weights(
        (pair.expected.label, pair.match.restored(pair.expected.array))
        for pair in pairs
        if pair.match
    )


def _tensors(pairing: Pairing, pairs: dict[int, Pair]) -> Iterator[TensorDiff]:
    for index, entry in enumerate(pairing.expected):
        if index in pairs:
            yield _tensor(pairs[index])
        else:
            yield TensorDiff("missing", entry.label, entry.array.shape)
    for index in pairing.free()[1]:
        entry = pairing.observed[index]
        yield TensorDiff("extra", observed_name=entry.label, observed_shape=entry.array.shape)


def _tensor(pair: Pair) -> TensorDiff:
    a, b = pair.expected, pair.observed
    verdict, gap = "different", None
    if pair.match and not pair.effects:
        verdict = "same" if pair.match.change is EXACT else "rounding"
    if pair.comparable and b.non_finite < max(b.array.size, 1):
        blocks = () if verdict == "same" else finite_blocks(a.array.ravel(), b.array.ravel())
        gap = max((float(np.abs(x - y).max(initial=0)) for x, y in blocks), default=0.0)
    unexplained = _describe(pair) if pair.open and "non-finite" not in pair.effects else ""
    shapes = a.label, a.array.shape, b.label, b.array.shape
    return TensorDiff(verdict, *shapes, gap, tuple(pair.effects), unexplained)


def _describe(pair: Pair) -> str:
    """What can still be said of a difference without a cause."""
    a, b = pair.expected, pair.observed
    if a.array.size != b.array.size:
        return "another size"
    likeness, layout = likely_layouts(a, b)[0]
    if layout.moves and likeness > 0.9 and a.array.size >= 32:
        return f"close, but not equal, once {' and '.join(layout.moves)} is undone"
    if not pair.comparable:
        return "another shape"
    if a.extremes == b.extremes and np.array_equal(np.sort(a.finite), np.sort(b.finite)):
        return "the same values in another order"
    if (changed := np.count_nonzero(a.finite != b.finite)) < a.array.size / 10:
        first = np.unravel_index(np.argmax(a.finite != b.finite), a.array.shape)
        return f"{changed:,} of {a.array.size:,} values, first at {list(map(int, first))}"
    blocks = finite_blocks(a.finite, b.finite)
    gap, length = np.sqrt(np.sum([((x - y) @ (x - y), x @ x) for x, y in blocks], axis=0))
    if not length:
        return "expected all zeros"
    return (
        "unrelated values"
        if gap > length and likeness < 0.5
        else f"off by {100 * gap / length:.3g}%"
    )


def _notes(pairing: Pairing, verdict: str, tensors: tuple[TensorDiff, ...]) -> Iterator[str]:
    """What the verdict does not cover."""
    order = [j for _, j in sorted(pairing.claims.items())]
    if pairing.by_name and order != sorted(order):
        yield "Arrays were paired by name. Their order differs, so do not pass them on as a list."
    constants = [(e.array.shape, e.constant) for e in pairing.expected if e.constant is not None]
    if verdict != "different" and len(constants) > len(set(constants)):
        yield "Some arrays are equal and constant, so a swap among them could not show."
    doubles = all(entry.array.dtype == np.float64 for entry in pairing.expected + pairing.observed)
    gaps = [tensor.gap or 0.0 for tensor in tensors]
    if verdict == "rounding" and doubles and max(gaps) > WEIGHTS["float64"]:
        yield "Both sets are float64, whose own rounding is far smaller: look for a float32 step."
    if any(tensor.unexplained.startswith("off by") for tensor in tensors):
        yield "If training lies between the two sets, check can replay it and name the cause."
