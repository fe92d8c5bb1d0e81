"""Layers for arrays that come as a plain list: by a model, by the other side, or by shapes."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from refimpl.descriptions.model import Parameter
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.layouts.conversion import plan
from refimpl.layouts.grouping import StoredLayer, group
from refimpl.layouts.sides import Side, with_neighbours
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import parse
from refimpl.weight_reading.pairing import Ordering


def side_by_model(where: str, weights: WeightSet, parameters: Sequence[Parameter]) -> Side:
    """For a list in Keras's layout, with an array for each of the `parameters`."""
    apart = {each.name for each in parameters if each.role != "trainable"}
    if len(parameters) - len(apart) != sum(weights.trainable.values()):
        apart = set()  # nothing was frozen there
    return Side(where, "keras", _layers(weights, "keras", [it.name for it in parameters], apart))


def side_by_partner(where: str, weights: WeightSet, layout: str, partner: Side | None) -> Side:
    """The list has the arrays that `partner` would become. Failing that, its shapes must tell."""
    if layout == "flax":
        raise InputError(where, "Flax's variables by name", "a list", "Pass the nested mapping.")
    expected = _sizes_once_converted(partner, layout) if partner else {}
    listed = [expected[name] for name in _in_listed_order(weights, list(expected), set())]
    fits = listed == [array.size for array in weights.arrays.values()]
    is_borrowed = bool(fits and partner and partner.ordering.is_kept)
    attends = bool(partner and any(layer.kind == "attention" for layer in partner.layers))
    names = list(expected) if is_borrowed else _names_from_shapes(weights, layout, attends)
    layers = _layers(weights, layout, names, set())
    if layout != "pytorch" and (not partner or partner.layout == "pytorch" or not is_borrowed):
        layers = [_dense_or_embedding(layer, partner) for layer in layers]
    # If the partner has these layers in another order, the model probably branches.
    branches = bool(partner and partner.ordering.is_kept and not fits)
    return with_neighbours(Side(where, layout, layers, Ordering(branches=branches)))


def _dense_or_embedding(layer: StoredLayer, partner: Side | None) -> StoredLayer:
    """A matrix without a bias is whichever the partner has a place for."""
    if layer.kind != "dense" or "bias" in layer.arrays:
        return layer
    shape = layer.arrays["weight"].shape
    sizes = [(it.kind, size) for it, size in partner.sizes.items()] if partner else []
    is_table = ("matrix", shape) in sizes or ("embedding", shape) in sizes
    is_kernel = ("matrix", shape[::-1]) in sizes or ("dense", shape) in sizes
    if not partner or (is_table and is_kernel):
        return replace(layer, doubt="a dense kernel or an embedding, and only a model says which")
    return replace(layer, kind="embedding") if is_table else layer


def _sizes_once_converted(partner: Side, layout: str) -> dict[str, int]:
    layers = plan(replace(partner, flattened={}), layout).layers
    return {name: it.size for each in layers for name, it in each.write(each.read()).items()}


def _in_listed_order(weights: WeightSet, names: Sequence[str], apart: set[str]) -> list[str]:
    """TFF lists the trainable arrays first."""
    if weights.order != "trainable first":
        return list(names)
    return sorted(names, key=lambda name: name in apart or parse(name).is_statistic)


def _layers(
    weights: WeightSet, layout: str, names: Sequence[str], apart: set[str]
) -> list[StoredLayer]:
    label_of = dict(zip(_in_listed_order(weights, names, apart), weights.arrays, strict=True))
    return [
        replace(layer, labels={term: label_of[name] for term, name in layer.labels.items()})
        for layer in group({name: weights.arrays[label_of[name]] for name in names}, layout)
    ]


def _names_from_shapes(weights: WeightSet, layout: str, attends: bool) -> list[str]:
    """Keras's words, which `group` takes for PyTorch's arrays too."""
    shapes = [array.shape for array in weights.arrays.values()]
    if not all(weights.trainable.values()) and weights.order == "trainable first":
        hint = "TFF lists them apart from their layers. Pass the model."
        raise InputError("weights", "a model to place non-trainable arrays", "none", hint)
    names: list[str] = []
    while (start := len(names)) < len(shapes):
        names += [f"layer_{start}{term}" for term in _next_layer(shapes[start:], layout, attends)]
    return names


def _next_layer(shapes: list[Shape], layout: str, attends: bool) -> list[str]:
    vectors = len(list(itertools.takewhile(lambda shape: len(shape) == 1, shapes[1:])))
    ranks = [len(shape) for shape in shapes[:8]]
    if layout != "pytorch" and ranks == [3, 2, 3, 2, 3, 2, 3, 1]:
        parts = ("query", "key", "value", "attention_output")
        return [f"/{part}/{term}" for part in parts for term in ("kernel", "bias")]
    if layout == "pytorch" and attends and ranks[0] == 2:
        size = shapes[0][1]
        if shapes[:4] == [(3 * size, size), (3 * size,), (size, size), (size,)]:
            return [".in_proj_weight", ".in_proj_bias", ".out_proj.weight", ".out_proj.bias"]
    if ranks[:2] == [2, 2] and len(ranks) > 2:
        step = -1 if layout == "pytorch" else 1
        (_, first), (units, width) = (shape[::step] for shape in shapes[:2])
        if first == width and width in (3 * units, 4 * units) and shapes[2][-1:] == (width,):
            if layout != "pytorch":
                return ["/kernel", "/recurrent_kernel", "/bias"]
            if shapes[2:4] == [(width,)] * 2:
                return [".weight_ih", ".weight_hh", ".bias_ih", ".bias_hh"]
    # A kernel has a bias if an odd number of vectors follows, since normalizations have pairs.
    count = 1 + vectors % 2 if ranks[0] > 1 else (4 if vectors >= 3 else 1 + min(vectors, 1))
    return ["/kernel", "/bias", "/moving_mean", "/moving_variance"][:count]
