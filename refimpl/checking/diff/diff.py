"""Comparing two sets of weights, and naming what happened between them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.checking.diff.across_layouts import Comparison, compare
from refimpl.checking.diff.causes import name_causes, name_mistakes
from refimpl.checking.diff.diagnosis import Pair, diagnose
from refimpl.checking.diff.entries import side_of
from refimpl.checking.diff.pairing import Pairing, named_after
from refimpl.checking.diff.report import DiffReport, TensorDiff
from refimpl.checking.diff.transforms import EXACT, finite_blocks, likely_rearrangements
from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief, check_kind
from refimpl.files.conversion_sides import Given, read_given, with_lists_apart
from refimpl.files.convert import in_place_of
from refimpl.layouts.table import TITLES
from refimpl.text import listing
from refimpl.weight_reading.holders import MAX_ARRAYS, WeightSet
from refimpl.weights import Weights, WeightsLike

_REVERSIBLE = {"reordered", "transposed", "reshaped", "flatten-order", "flipped-kernel", "scaled"}


def diff(
    expected: WeightsLike,
    observed: WeightsLike,
    model: Model | None = None,
    *,
    layouts: Sequence[str | None] | None = None,
) -> DiffReport:
    """Whether `observed` holds the weights in `expected`, and if not, why.

    Each is a list or mapping of arrays, a `Weights`, a state, TFF's `ModelWeights`, a Keras or TFF
    model, or a file's path. `model` gives a plain list its names, and says how each array starts.

    `layouts` has one of "keras", "tff", "pytorch" and "flax" for each, or None to go by its names.
    If they differ, "same" means correctly converted, and `repaired` is the correct conversion of
    `expected`. With `model` and no `layouts`, it is the conversion into that model.

    >>> kernel = np.arange(4.0).reshape(2, 2)
    >>> report = diff({"fc.weight": kernel}, {"dense/kernel:0": kernel})
    >>> report.verdict, report.kinds, report.repaired
    ('different', ['transposed'], Weights(dense/kernel:0: float64[2, 2]))
    """
    if model is not None:
        hint = "Leave it out: a Keras model can itself be one of the two sets."
        check_kind("diff(model)", model, (Model,), hint)
    if layouts is not None and (not isinstance(layouts, tuple | list) or len(layouts) != 2):
        hint = "For example, layouts=('pytorch', 'keras')."
        raise InputError("diff(layouts)", "one for each set", brief(layouts), hint)
    stated = layouts or (None, None)
    first = read_given("expected", expected, stated[0])
    second = read_given("observed", observed, stated[1])
    for given in (first, second):
        if len(given.weights.arrays) > MAX_ARRAYS:
            limit = f"at most {MAX_ARRAYS:,} arrays"
            raise InputError(given.where, limit, "more", "Compare a part.")
    if model and first.layout is None:
        first = replace(first, layout="keras")
    first, second = with_lists_apart(first, second, model), with_lists_apart(second, first, model)
    with np.errstate(all="ignore"):  # what overflows fails its test
        if {first.layout, second.layout} in ({None, "pytorch"}, {None, "flax"}):
            return _with_one_unknown(first, second, model)
        return _compare(first, second, model, is_stated=bool(layouts))


def _compare(first: Given, second: Given, model: Model | None, is_stated: bool) -> DiffReport:
    layouts = first.arrays_layout, second.arrays_layout
    if None in layouts or layouts[0] == layouts[1]:
        return _in_one_layout(first, second, model)
    if layouts[0] != "keras" or is_stated:
        return _across_layouts(first, second, model)
    if model:
        report = _across_layouts(second, first, model)
        return replace(report, tensors=tuple(map(_mirrored, report.tensors)))
    report = _across_layouts(first, second, model)
    # With nothing to repair, programs expect a foreign set back in Keras's layout.
    imported = Weights(first.weights.arrays)
    return replace(report, _repair=partial(imported.map, np.array)) if report.ok else report


def _with_one_unknown(first: Given, second: Given, model: Model | None) -> DiffReport:
    """The other set is PyTorch's or Flax's, so this one may be a copy of it or Keras's."""
    unknown, known = (first, second) if first.layout is None else (second, first)
    reports = {}
    for layout in (str(known.layout), "keras"):
        a, b = (replace(it, layout=layout) if it is unknown else it for it in (first, second))
        reports[layout] = _compare(a, b, model, is_stated=False)
    # Arrays of other shapes could not even be loaded, which rules their layout out.
    fitting = {layout: it for layout, it in reports.items() if it.shapes_fit} or reports
    layout = min(fitting, key=lambda it: sum(t.verdict == "different" for t in fitting[it].tensors))
    report = fitting[layout]
    note = f"Nothing says whose layout {unknown.where} has, and it fits {TITLES[layout]}'s best."
    if len(fitting) == 1:
        note = f"By its shapes, {unknown.where} has {TITLES[layout]}'s layout."
    elif report.ok and not all(it.ok for it in fitting.values()):
        other = next(TITLES[it] for it in reports if it != layout)
        note = (
            f"{unknown.where} is right if it has {TITLES[layout]}'s layout, and not if {other}'s."
        )
        report = replace(report, verdict="inconclusive", _repair=None)
    return replace(report, notes=(f"{note} Pass layouts= (--layouts) to say.", *report.notes))


def _in_one_layout(first: Given, second: Given, model: Model | None) -> DiffReport:
    expected = side_of(first)
    if model is not None and first.layout not in ("pytorch", "flax"):
        expected = named_after(model, expected)
    pairing = Pairing(expected, side_of(second))
    pairs = diagnose(pairing)
    tensors = tuple(_tensors(pairing, pairs))
    verdict = _verdict(tensors)
    repairable = len(pairs) == len(pairing.expected) and all(
        pair.transform and pair.effects.keys() <= _REVERSIBLE for pair in pairs.values()
    )
    counters = first.weights if first.layout == "pytorch" else None
    repair = partial(_repaired, list(pairs.values()), counters) if repairable else None
    notes = [*_notes_on_order(pairing), *_notes(pairing, verdict, tensors)]
    is_transposed = any("transposed" in tensor.kinds for tensor in tensors)
    if is_transposed and None in (first.layout, second.layout):
        notes.append("Both were taken to have one layout. If one is PyTorch's, pass layouts=.")
    causes = name_causes(pairing, pairs)
    return DiffReport(verdict, causes, tensors, tuple(notes), repair, _shapes_fit(tensors))


def _across_layouts(source: Given, result: Given, model: Model | None) -> DiffReport:
    done = compare(source, result, model)
    pairing = Pairing(*done.sides(), by_labels=True)
    pairs = diagnose(pairing)
    converted = tuple(_tensors(pairing, pairs))
    tensors = tuple(_traced_back(tensor, done) for tensor in converted)
    verdict = _verdict(tensors)
    if (done.doubts or done.conversion.alike) and verdict != "different":
        verdict = "inconclusive"
    causes = (*name_mistakes(done.mistakes), *name_causes(pairing, pairs))
    is_finite = not any(entry.non_finite for entry in pairing.expected)
    repair = done.repaired if done.is_repairable and is_finite else None
    notes = (*done.notes(), *_notes(pairing, verdict, tensors))
    layouts = str(source.layout), str(result.layout)
    return DiffReport(verdict, causes, tensors, notes, repair, _shapes_fit(converted), layouts)


def _traced_back(tensor: TensorDiff, done: Comparison) -> TensorDiff:
    """Under the source's names, and with the mistake that was made in it."""
    if mistake := done.mistakes.get(str(tensor.name)):
        kinds = tuple(dict.fromkeys([mistake.kind, *tensor.kinds]))
        tensor = replace(tensor, verdict="different", gap=None, kinds=kinds)
    if origins := done.origins.get(str(tensor.name)):
        shape = next(iter(origins.values())).shape
        tensor = replace(tensor, name=listing(list(origins), 2), shape=shape)
    return tensor


def _mirrored(tensor: TensorDiff) -> TensorDiff:
    return replace(
        tensor,
        name=tensor.observed_name,
        shape=tensor.observed_shape,
        observed_name=tensor.name,
        observed_shape=tensor.shape,
    )


def _shapes_fit(tensors: Sequence[TensorDiff]) -> bool:
    return all(tensor.shape == tensor.observed_shape for tensor in tensors)


def _verdict(tensors: tuple[TensorDiff, ...]) -> str:
    verdicts = {tensor.verdict for tensor in tensors}
    if verdicts == {"same"}:
        return "same"
    return "rounding" if verdicts <= {"same", "rounding"} else "different"


def _repaired(pairs: list[Pair], with_counters: WeightSet | None) -> Weights:
    arrays = {
        it.expected.label: it.transform.undone(it.expected.array) for it in pairs if it.transform
    }
    return Weights(in_place_of(with_counters, arrays) if with_counters else arrays)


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
    cosine, way = likely_rearrangements(pair.expected, pair.observed)[0]
    is_close = cosine > thresholds.CLOSE_COSINE and size >= thresholds.MIN_VALUES_FOR_CLOSE
    if way.moves and is_close:
        return f"close, but not equal, once {' and '.join(way.moves)} is undone"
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


def _notes_on_order(pairing: Pairing) -> Iterator[str]:
    order = [j for _, j in sorted(pairing.intended.items())]
    if pairing.by_name and order != sorted(order):
        yield "Arrays were paired by name. Their order differs, so do not pass them on as a list."


def _notes(pairing: Pairing, verdict: str, tensors: tuple[TensorDiff, ...]) -> Iterator[str]:
    """What the verdict does not cover."""
    constants = [(e.array.shape, e.constant) for e in pairing.expected if e.constant is not None]
    if verdict != "different" and len(constants) > len(set(constants)):
        yield "Some arrays are equal and constant, so a swap among them could not show."
    doubles = all(entry.array.dtype == np.float64 for entry in pairing.expected + pairing.observed)
    gaps = [tensor.gap or 0.0 for tensor in tensors]
    if verdict == "rounding" and doubles and max(gaps) > thresholds.FLOAT64_ROUNDING:
        yield "Both sets are float64, whose own rounding is far smaller: look for a float32 step."
    if any(tensor.unexplained.startswith("off by") for tensor in tensors):
        yield "If training lies between the two sets, check can replay it and name the cause."
