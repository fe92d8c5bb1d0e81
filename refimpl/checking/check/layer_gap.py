"""The first layer at which a live model parts from the reference, on the same weights and batch."""

import collections
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.checking.check import thresholds
from refimpl.checking.judge.gaps import peak, tensor_gap
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import own_layers
from refimpl.engine.layers import Output
from refimpl.engine.network import Network
from refimpl.engine.objective import BatchKey
from refimpl.engine.plan import layer_steps
from refimpl.engine.steps import Step
from refimpl.errors import InputError
from refimpl.weights import Array, Weights

# (weights, x, y, training) -> each layer's output in order, and each trainable array's gradient
Probe = Callable[[Weights, Array, Array, bool], tuple[Mapping[str, Array], Sequence[Array] | None]]

_BATCHES = 3  # a tie can turn in one of them, but hardly in most


@dataclass(frozen=True)
class LayerGap:
    layer: str
    quantity: str  # "activations" or "gradients"
    gap: float
    allowance: float


def first_layer_gap(variant: Variant, probe: Probe) -> LayerGap | None:
    batches = (batch for client in variant.cohort.values() for batch in client if len(batch[1]))
    found = [next(_gaps(variant, probe, *b), None) for b in itertools.islice(batches, _BATCHES)]
    votes = collections.Counter(gap and (gap.layer, gap.quantity) for gap in found)
    return max(found, key=lambda gap: votes[gap and (gap.layer, gap.quantity)], default=None)


def _gaps(variant: Variant, probe: Probe, x: Array, y: Array) -> Iterator[LayerGap]:
    """In the order of the work: forward through the layers, and then back."""
    model = own_layers("check(probe)", variant.recipe)
    training = not any(getattr(layer, "rate", 0) for layer in model.layers)  # no Dropout masks
    outputs, gradients = _reference(variant, x, y, training)
    live_outputs, live_gradients = probe(variant.state.weights, x, y, training)
    for layer, live in _paired(model, live_outputs):
        if layer in outputs:
            yield from _gap(layer, "activations", outputs[layer], live, peak(outputs[layer]))
    if live_gradients is None:
        return
    layers = {parameter.name: parameter.layer for parameter in model.with_role("trainable")}
    names = list(layers)
    if len(live_gradients) != len(names):
        hint = "Freeze the same layers in the live model and in the recipe's."
        raise InputError("probe", f"{len(names)} gradients", str(len(live_gradients)), hint)
    largest = max(peak(gradients[name]) for name in names)
    for name, live in reversed(list(zip(names, live_gradients, strict=True))):
        size = max(peak(gradients[name]), thresholds.SMALL_GRADIENT * largest)
        yield from _gap(layers[name], "gradients", gradients[name], live, size)


def _paired(model: Model, live: Mapping[str, Array]) -> list[tuple[str, Array]]:
    """By name, or in a chain of as many layers by position. Else only the output is sure."""
    names = [node.name for node in model.nodes if node.sources]
    if live.keys() == set(names):
        return [(name, live[name]) for name in names]
    if len(names) == len(live) and not any(layer.inputs for layer in model.layers):
        return list(zip(names, live.values(), strict=True))
    return [(names[-1], output) for output in list(live.values())[-1:]]


def _gap(layer: str, quantity: str, ours: Array, live: Array, size: float) -> Iterator[LayerGap]:
    allowance = thresholds.LAYERS[ours.dtype.name] * size + float(np.finfo(ours.dtype).tiny)
    if np.shape(live) != ours.shape:
        yield LayerGap(layer, quantity, np.inf, allowance)
    elif not (gap := tensor_gap(layer, ours, np.asarray(live), allowance, size)).ok:
        yield LayerGap(layer, quantity, gap.gap, allowance)


def _reference(
    variant: Variant, x: Array, y: Array, training: bool
) -> tuple[dict[str, Array], Weights]:
    outputs: dict[str, Array] = {}

    def watched(step: Step) -> Step:
        def function(*arguments: Array, **settings: object) -> Output:
            output = step.function(*arguments, **settings)
            outputs[str(step.layer.name)] = output[0]  # a layer's last step gives its output
            return output

        return replace(step, function=function)

    recipe = variant.recipe
    model = own_layers("check(probe)", recipe)
    steps = [watched(step) for step in layer_steps(model, training=training)]
    network = Network(steps, variant.layout, recipe.loss, recipe.metric_names)
    with np.errstate(all="ignore"):
        g, _ = network.gradient(variant.round.broadcast.weights, (x, y), BatchKey())
    return outputs, variant.layout.unpack(g)
