"""What a `Model` adds to a set of weights: its graph, and where it flattens an image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refimpl.descriptions.layers import DepthwiseConv2D
from refimpl.descriptions.model import Model, Parameter
from refimpl.layouts.conversion import converted
from refimpl.layouts.flattening import flattened_inputs
from refimpl.layouts.grouping import group
from refimpl.layouts.lists import side_by_partner
from refimpl.layouts.padding import unlike_paddings
from refimpl.layouts.sides import Side, named_side, without_counters
from refimpl.layouts.table import CONVOLUTIONS
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import Words
from refimpl.weight_reading.pairing import pair_layers
from refimpl.weights import Array


def arrays_for_model(
    where: str, weights: WeightSet, layout: str, model: Model, parameters: Sequence[Parameter] = ()
) -> list[Array]:
    """PyTorch's or Flax's weights as the model's arrays, or only as `parameters`."""
    parameters = parameters or model.parameters
    if layout == "pytorch" and (error := next(unlike_paddings(model), None)):
        raise error
    target = with_model(model_side(parameters), model, meets_pytorch=layout == "pytorch")
    weights = without_counters(weights, layout)
    if weights.named:
        source = named_side(where, weights, layout)
    else:
        source = side_by_partner(where, weights, layout, target)
    arrays = converted(source, target)
    return [arrays[parameter.name] for parameter in parameters]


def model_side(parameters: Sequence[Parameter]) -> Side:
    # Zeros that take no memory stand for the values.
    zeros = {each.name: np.broadcast_to(np.float32(0), each.shape) for each in parameters}
    return Side("model", "keras", group(zeros, "keras"))


def with_model(side: Side, model: Model, *, meets_pytorch: bool) -> Side:
    """`side` holds the model's weights, under any names."""
    names = _names_in_model(side, model)
    inputs = flattened_inputs(model) if meets_pytorch else {}
    flattened = {side.by_words[key].name: inputs[it] for key, it in names.items() if it in inputs}
    if side.layout != "keras":
        return replace(side, flattened=flattened)
    depthwise = {node.name for node in model.nodes if isinstance(node.layer, DepthwiseConv2D)}
    layers = [
        replace(layer, kind="depthwise" if names[key] in depthwise else "convolution")
        if key in names and layer.kind in CONVOLUTIONS
        else layer
        for key, layer in side.by_words.items()
    ]
    return _with_graph(replace(side, layers=layers, flattened=flattened), model, names)


def _names_in_model(side: Side, model: Model) -> dict[Words, str]:
    # Keras 3 puts the names of some of the models around a layer before its own.
    innermost = {key: layer.name.rpartition("/")[2] for key, layer in side.by_words.items()}
    own = model_side(model.parameters)
    if set(innermost.values()) == {layer.name for layer in own.layers}:
        return innermost
    partners = pair_layers(side.listing(), own.listing()).partners
    return {key: own.by_words[partner].name for key, partner in partners.items()}


def _with_graph(side: Side, model: Model, names: dict[Words, str]) -> Side:
    if len(names) < len(side.layers):
        return side
    keys = {name: key for key, name in names.items()}
    bits = {node.name: 1 << index for index, node in enumerate(model.nodes)}
    upstream: dict[str, int] = {}  # a bit for the layer, and for each that runs before it
    nearest: dict[str, Words | None] = {}  # the last layer with weights, back to any merge
    follows = {}
    for node in model.nodes:
        upstream[node.name] = bits[node.name]
        for source in node.sources:
            upstream[node.name] |= upstream.get(source, 0)
        before = nearest.get(node.sources[0]) if len(node.sources) == 1 else None
        nearest[node.name] = key = keys.get(node.name, before)
        if before and key and key != before and side.by_words[key].kind == "normalization":
            follows[key] = before

    def runs_before(first: Words, second: Words) -> bool:
        return bool(upstream[names[second]] & bits[names[first]])

    places = {node.name: index for index, node in enumerate(model.nodes)}
    layers = [side.by_words[key] for key in sorted(names, key=lambda key: places[names[key]])]
    ordering = replace(side.ordering, is_kept=True, runs_before=runs_before, follows=follows)
    return replace(side, layers=layers, ordering=ordering)
