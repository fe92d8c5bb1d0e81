"""Comparing two sets of weights, and naming what happened between them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.checking.diff.causes import name_causes
from refimpl.checking.diff.diagnosis import Pair, diagnose
from refimpl.checking.diff.entries import read_side
from refimpl.checking.diff.pairing import Pairing, named_after
from refimpl.checking.diff.report import DiffReport, TensorDiff
from refimpl.checking.diff.transforms import EXACT, finite_blocks, likely_layouts
from refimpl.descriptions.model import Model
from refimpl.errors import check_kind
from refimpl.weights import Weights, WeightsLike

_REVERSIBLE = {"reordered", "transposed", "reshaped", "flatten-order", "flipped-kernel", "scaled"}


def diff(expected: WeightsLike, observed: WeightsLike, model: Model | None = None) -> DiffReport:
    """Whether `observed` holds the weights in `expected`, and if not, why.

    Each is a list or mapping of arrays, a `Weights`, a state, TFF's `ModelWeights`, a Keras or TFF
    model, or a file's path. `model` gives a plain list its names, and says how each array starts.

    >>> kernel = np.arange(6.0).reshape(2, 3)
    >>> report = diff({"dense/kernel:0": kernel}, {"fc1.weight": kernel.T})
    >>> report.verdict, report.kinds, report.repaired
    ('different', ['transposed'], Weights(dense/kernel:0: float64[2, 3]))
    """
    expected_side = read_side("expected", expected)
    observed_side = read_side("observed", observed)
    with np.errstate(all="ignore"):  # what overflows fails its test
        if model is not None:
            hint = "Leave it out: a Keras model can itself be one of the two sets."
            check_kind("diff(model)", model, (Model,), hint)
            expected_side = named_after(model, expected_side)
        pairing = Pairing(expected_side, observed_side)
        pairs = diagnose(pairing)
        tensors = tuple(_tensors(pairing, pairs))

    verdict = _verdict(tensors)
    repairable = len(pairs) == len(pairing.expected) and all(
        pair.transform and pair.effects.keys() <= _REVERSIBLE for pair in pairs.values()
    )
    repair = partial(_repaired, list(pairs.values())) if repairable else None
    notes = tuple(_notes(pairing, verdict, tensors))
    return DiffReport(verdict, name_causes(pairing, pairs), tensors, notes, repair)


def _verdict(tensors: tuple[TensorDiff, ...]) -> str:
    verdicts = {tensor.verdict for tensor in tensors}
    if verdicts == {"same"}:
        return "same"
    return "rounding" if verdicts <= {"same", "rounding"} else "different"


def _repaired(pairs: list[Pair]) -> Weights:
    return Weights(
        (pair.expected.label, pair.transform.undone(pair.expected.array))
        for pair in pairs
        if pair.transform
    )


def _tensors(pairing: Pairing, pairs: dict[int, Pair]) -> Iterator[TensorDiff]:
    for index, entry in enumerate(pairing.expected):
        if index in pairs:
            yield _tensor(pairs[index])
        else:
            yield TensorDiff("missing", entry.label, entry.array.shape)
    for index in pairing.unpaired()[1]:
        entry = pairing.observed[index]
        yield TensorDiff("extra", observed_name=entry.label, observed_shape=entry.array.shape)


def _tensor(pair: Pair) -> TensorDiff:
    verdict = "different"
    if pair.transform and not pair.effects:
        verdict = "same" if pair.transform.change is EXACT else "rounding"
    has_no_cause = pair.unexplained and "non-finite" not in pair.effects
    return TensorDiff(
        verdict,
        name=pair.expected.label,
        shape=pair.expected.array.shape,
        observed_name=pair.observed.label,
        observed_shape=pair.observed.array.shape,
        gap=0.0 if verdict == "same" else _largest_gap(pair),
        kinds=tuple(pair.effects),
        unexplained=_describe(pair) if has_no_cause else "",
    )


def _largest_gap(pair: Pair) -> float | None:
    """None where there is nothing to subtract: another shape, or no finite value."""
    if not pair.same_shape or pair.observed.non_finite >= max(pair.observed.array.size, 1):
        return None
    blocks = finite_blocks(pair.expected.array.ravel(), pair.observed.array.ravel())
    return max((float(np.abs(a - b).max(initial=0)) for a, b in blocks), default=0.0)


def _describe(pair: Pair) -> str:
    """What can still be said of a difference without a cause."""
    size = pair.expected.array.size
    if size != pair.observed.array.size:
        return "another size"
    cosine, layout = likely_layouts(pair.expected, pair.observed)[0]
    is_close = cosine > thresholds.CLOSE_COSINE and size >= thresholds.MIN_VALUES_FOR_CLOSE
    if layout.moves and is_close:
        return f"close, but not equal, once {' and '.join(layout.moves)} is undone"
    if not pair.same_shape:
        return "another shape"
    expected = pair.expected.finite
    observed = pair.observed.finite
    same_range = pair.expected.extremes == pair.observed.extremes
    if same_range and np.array_equal(np.sort(expected), np.sort(observed)):
        return "the same values in another order"
    differs = expected != observed
    if (count := np.count_nonzero(differs)) < thresholds.FEW_VALUES_SHARE * size:
        first = np.unravel_index(np.argmax(differs), pair.expected.array.shape)
        return f"{count:,} of {size:,} values, first at {list(map(int, first))}"
    squares = [((a - b) @ (a - b), a @ a) for a, b in finite_blocks(expected, observed)]
    gap, length = np.sqrt(np.sum(squares, axis=0))
    if not length:
        return "expected all zeros"
    if gap > length and cosine < thresholds.MIN_COSINE:
        return "unrelated values"
    return f"off by {100 * gap / length:.3g}%"


def _notes(pairing: Pairing, verdict: str, tensors: tuple[TensorDiff, ...]) -> Iterator[str]:
    """What the verdict does not cover."""
    order = [j for _, j in sorted(pairing.intended.items())]
    if pairing.by_name and order != sorted(order):
        yield "Arrays were paired by name. Their order differs, so do not pass them on as a list."
    constants = [(e.array.shape, e.constant) for e in pairing.expected if e.constant is not None]
    if verdict != "different" and len(constants) > len(set(constants)):
        yield "Some arrays are equal and constant, so a swap among them could not show."
    doubles = all(entry.array.dtype == np.float64 for entry in pairing.expected + pairing.observed)
    gaps = [tensor.gap or 0.0 for tensor in tensors]
    if verdict == "rounding" and doubles and max(gaps) > thresholds.FLOAT64_ROUNDING:
        yield "Both sets are float64, whose own rounding is far smaller: look for a float32 step."
    if any(tensor.unexplained.startswith("off by") for tensor in tensors):
        yield "If training lies between the two sets, check can replay it and name the cause."
