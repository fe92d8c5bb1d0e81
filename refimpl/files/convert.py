"""Weights from one framework's layout into another's."""

import numpy as np

from refimpl.descriptions.model import Model
from refimpl.errors import InputError, check_choice, check_kind
from refimpl.files.conversion_sides import Given, read_given, sides_of, with_lists_apart
from refimpl.layouts.conversion import converted
from refimpl.layouts.table import LAYOUTS, Arrays
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import parse
from refimpl.weights import Weights, WeightsLike


def convert(
    weights: WeightsLike,
    to: str,
    *,
    layout: str | None = None,
    like: WeightsLike | None = None,
    model: Model | None = None,
) -> Weights:
    """`weights` as new arrays in the layout `to`: "keras", "tff", "pytorch" or "flax".

    `layout` is their own, where their names leave a doubt. `like` is the weights that the target
    has now, whose names, order and shapes the result takes. `model` is the architecture, and gives
    those for Keras and TFF. What cannot be known is an error, never a guess.

    >>> convert({"fc.weight": np.ones((2, 3)), "fc.bias": np.ones(2)}, "flax")
    Weights(params/fc/kernel: float64[3, 2], params/fc/bias: float64[2])
    """
    check_choice("convert(to)", to, LAYOUTS)
    if isinstance(like, Model) and model is None:
        like, model = None, like
    if model is not None:
        hint = "A Keras model can be `weights` or `like`, and brings its architecture."
        check_kind("convert(model)", model, (Model,), hint)
    source = read_given("weights", weights, layout, model)
    if source.layout is None:
        hint = f"Say whose they are: layout= (--layout) is one of {', '.join(LAYOUTS)}."
        raise InputError(source.where, "weights of a known layout", "names that do not tell", hint)
    target = None if like is None else read_given("like", like, to, model)
    if model and not target and to in ("keras", "tff"):
        target = _empty(model)
    source = with_lists_apart(source, target, model)
    target = target and with_lists_apart(target, source, model)
    if target:
        ours, theirs = sides_of(source, target, model)
        arrays = in_place_of(target.weights, converted(ours, theirs))
    else:
        arrays = converted(sides_of(source, None, model)[0], "keras" if to == "tff" else to)
    names = list(arrays)
    if to == "tff":
        flags = (target or source).weights.trainable
        names.sort(key=lambda name: not flags.get(name, not parse(name).is_statistic))
    return Weights((name, np.array(arrays[name], order="C")) for name in names)


def _empty(model: Model) -> Given:
    zeros = {it.name: np.broadcast_to(np.float32(0), it.shape) for it in model.parameters}
    flags = {it.name: it.role == "trainable" for it in model.parameters}
    return Given("model", WeightSet(zeros, "layers", trainable=flags), "keras")


def in_place_of(target: WeightSet, arrays: Arrays) -> Arrays:
    """In the target's order. It keeps its counters, so that PyTorch finds every key."""
    return {label: arrays.get(label, own) for label, own in target.arrays.items()}
