"""Compares a port's outputs with those of its source, and names the settings that differ."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refimpl.batch_checks import check_inputs, fields_of, map_inputs
from refimpl.checking.findings import Cause
from refimpl.checking.outputs import thresholds
from refimpl.checking.outputs.edits import Port
from refimpl.checking.outputs.measuring import Bench, readings
from refimpl.checking.outputs.report import LayerGap, OutputsReport
from refimpl.checking.outputs.search import Search, Trial
from refimpl.checking.outputs.settings import EVALUATION_MODE, settings_of
from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.layers import Dropout
from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief, check_kind, check_number
from refimpl.files.convert import convert
from refimpl.files.models import load_weights
from refimpl.text import listing
from refimpl.weight_reading.holders import as_numbers
from refimpl.weights import Array, WeightsLike


def compare_outputs(
    model: Model,
    weights: WeightsLike,
    x: ArrayLike | Mapping[str, ArrayLike],
    outputs: ArrayLike,
    layers: Mapping[str, ArrayLike] | None = None,
    *,
    layout: str = "keras",
    tolerance: float | None = None,
) -> OutputsReport:
    """Whether the port, `model` with `weights`, gives the `outputs` that its source gave for `x`.

    `layers` holds outputs of the source's layers, under any names, in the order in which they ran.
    `layout` is that of the weights. `tolerance`, a share of an array's largest value, takes the
    place of float32's rounding for a source of lower precision.

    >>> import refimpl as ri
    >>> port = ri.Model([ri.Dense(1, use_bias=False), ri.LeakyReLU()], (1,))
    >>> compare_outputs(port, [[[1.0]]], [[-1], [2]], outputs=[[-0.01], [2]])
    <OutputsReport: different, leaky-slope>
    """
    check_kind("compare_outputs(model)", model, (Model,), "refimpl.load_model gives one.")
    if tolerance is not None:
        tolerance = check_number("tolerance", tolerance, high=thresholds.UNRELATED, open_low=True)
    port = _port(model, weights, x, layout)
    recorded = _layer_outputs(model, layers)
    bench = Bench(port, [*recorded.values(), _output(port, outputs)], tolerance)
    with np.errstate(all="ignore"):  # a wrong setting may overflow
        return _report(Search(bench, settings_of(port)), [*recorded, "output"])


def _port(model: Model, weights: WeightsLike, x: Any, layout: str) -> Port:
    if layout in ("pytorch", "flax"):  # load_weights would refuse the padding that is in question
        weights, layout = convert(weights, "keras", layout=layout, model=model), "keras"
    arrays = load_weights(weights, model, layout=layout).map(lambda it: it.astype(np.float64))
    if not isinstance(x, Mapping):
        x = as_numbers("x", x)
        if x.ndim > 2 and x.shape[-1] != x.shape[1] == model.input_shape[-1]:
            x = np.moveaxis(x, 1, -1)
    # Inputs are read in float64, which keeps every float32 as it is.
    x = check_inputs("x", x, replace(model, dtype="float64"))
    parts = list(fields_of(x).values())
    if not len(parts[0]) or not all(np.isfinite(part).all() for part in parts):
        found = "NaN or Inf" if len(parts[0]) else "no rows"
        raise InputError("x", "a batch of finite values", found, "Pass a few real examples.")
    # Where a length is open, the padding depends on the batch's.
    shapes = {it.name: part.shape[1:] for it, part in zip(model.inputs, parts, strict=True)}
    closed = [
        replace(it, shape=shapes[str(it.name)]) if isinstance(it, Input) else it
        for it in model.layers
    ]
    model = replace(model, layers=closed, input_shape=parts[0].shape[1:])
    return Port(model, dict(arrays.items()), x)


def _output(port: Port, outputs: ArrayLike) -> Array:
    array = np.atleast_1d(as_numbers("outputs", outputs))
    shape = len(next(iter(fields_of(port.x).values()))), *port.model.output_shape
    if not readings(array.shape, shape, strict=True):
        hint = "Pass what the source gave for x. If that is its shape, the port has other layers."
        raise InputError("outputs", f"shape {shape}", str(array.shape), hint)
    if not np.isfinite(array).all():
        raise InputError("outputs", "finite values", "NaN or Inf", "Record another batch.")
    return array


def _layer_outputs(model: Model, layers: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
    if not isinstance(layers, Mapping | None):
        hint = "Give each of the source's layers a name."
        raise InputError("layers", "a mapping from names to outputs", brief(layers), hint)
    arrays = {str(name): as_numbers(f"layers[{name!r}]", it) for name, it in (layers or {}).items()}
    own = [node.name for node in model.nodes if node.name in arrays]
    return {name: arrays[name] for name in own} if len(own) == len(arrays) else arrays


def _report(search: Search, names: list[str]) -> OutputsReport:
    start, bench = search.start, search.bench
    best = search.explanation() if start.differing else start
    causes = [*_causes(search, best), *_dropout(best, names)]
    # An array that is far from all of the port's, even once the gap is closed, has no counterpart.
    compared = [
        it
        for it in start.gaps
        if it in best.gaps and (best.gaps[it].agrees or it in best.differing)
    ]
    own = [node.name for node in bench.port.model.nodes]

    def row(number: int) -> LayerGap:
        name, gap, after = names[number], start.gaps[number], best.gaps[number]
        layer = best.pairs[number].layer if after.agrees or number == bench.last else None
        return LayerGap(name, layer, gap.agrees, gap.size, gap.allowance, after.size)

    rows = tuple(map(row, compared))
    first = next((it.name for it in rows[:-1] if not it.agrees), None)
    if best.choice and first is None:
        first = min((setting.where[0] for setting in best.choice), key=own.index)
    notes = list(_advice(best, len(rows))) if best.differing else []
    if left_out := [name for number, name in enumerate(names) if number not in compared]:
        notes.append(f"Left out, since the port computes nothing like it: {listing(left_out)}.")
    verdict = "different" if start.differing else "same" if _is_telling(start) else "inconclusive"
    if verdict == "inconclusive":
        notes.append(
            "The outputs barely depend on x, or rounding swamps them. Use real examples and "
            "trained weights, or pass the outputs of the source's layers too."
        )
    explained = bool(causes) and not best.differing
    return OutputsReport(verdict, tuple(causes), first, explained, rows, tuple(notes))


def _causes(search: Search, best: Trial) -> Iterator[Cause]:
    own = [node.name for node in search.bench.port.model.nodes]
    for setting in sorted(best.choice, key=lambda it: own.index(it.where[0])):
        evidence = (
            f"The source acts as the port would with {setting.describe(best.choice[setting])}."
        )
        if rivals := [other.describe(value) for other, value in search.rivals(best, setting)]:
            evidence += f" This batch cannot tell that from {', or from '.join(rivals)}."
        yield Cause(setting.kind, evidence, setting.fix, setting.where)


def _dropout(best: Trial, names: list[str]) -> Iterator[Cause]:
    """Its mask cannot be replayed, but it shows: some values are 0, and the rest larger alike."""
    for number in best.differing[:1]:
        if rate := best.bench.dropout_rate(best.choice, number):
            evidence = f"The source's {names[number]} is Dropout at work, at a rate of {rate:.2g}."
            yield Cause("training-mode", evidence, EVALUATION_MODE, (names[number],))


def _is_telling(start: Trial) -> bool:
    """Whether some array that agrees depends on the input, by far more than its allowance."""
    bench, gaps = start.bench, start.gaps
    response = bench.response(start.pairs, map_inputs(np.zeros_like, bench.port.x))
    times = thresholds.DECISIVE if bench.tolerance else thresholds.RESPONSE
    # Only the output can show that a layer which agrees with nothing does not matter.
    witnesses = gaps if all(gap.agrees for gap in gaps.values()) else [bench.last]
    return any(response[it] > times * gaps[it].allowance for it in witnesses)


def _advice(best: Trial, arrays: int) -> Iterator[str]:
    yield "Check the weights with refimpl.diff, and that both sides have the same layers."
    if arrays == 1:
        yield "With the outputs of the source's layers, this would name the first that differs."
        if any(isinstance(it, Dropout) and it.rate for it in best.bench.port.model.layers):
            yield f"Dropout's masks cannot be replayed. {EVALUATION_MODE}"
    if not best.bench.tolerance and best.gaps[best.bench.last].size < 0.01:
        yield "A source in 16 bits or a GPU's TF32 can be this far off. If so, pass a tolerance."
