"""Deciding which of a file's arrays is which of a model's. A doubt is an error, never a guess."""

import collections
import re
from collections.abc import Iterable

from refimpl.descriptions.layers import DEFAULT_NAMES
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.files.stored import WEIGHT_NAMES, Stored, natural_key, split_name
from refimpl.weights import Array

Wanted = dict[tuple[str, str], Shape]  # (layer, weight) -> shape, in the model's order
_KERAS_FIRST = re.compile(rf"\b({'|'.join(DEFAULT_NAMES.values())})$")
_NAME_THEM = "Give the model's layers the names in the file, or load it with its own architecture."


def match_arrays(stored: Stored, wanted: Wanted) -> list[Array]:
    """The file's arrays in the model's order: by name, by position, or else by layer."""
    arrays = stored.arrays
    if len(arrays) != len(wanted):
        expected = f"{len(wanted)} arrays ({_some('/'.join(key) for key in wanted)})"
        hint = "They are from another model; refimpl diff shows what is missing or extra."
        raise InputError("its arrays", expected, f"{len(arrays)} ({_some(arrays)})", hint)
    by_key = {split_name(name): name for name in arrays}
    if stored.order == "layers":
        names = list(arrays)
    elif by_key.keys() == wanted.keys():
        names = [by_key[key] for key in wanted]
    elif len(by_key) == len(arrays) and all(weight in WEIGHT_NAMES for _, weight in by_key):
        layers = _pair_layers(stored, wanted)
        names = [by_key[layers[layer], weight] for layer, weight in wanted]
    elif stored.numbers_give_order and _differ_in_numbers_only(arrays):  # arr_0, arr_1, ...
        names = sorted(arrays, key=natural_key)
    elif stored.order == "saved":
        names = list(arrays)
    else:
        hint = "This format keeps no order, so name each array layer/weight, as the model does."
        raise InputError("its arrays", _some("/".join(key) for key in wanted), _some(arrays), hint)
    for name, (key, shape) in zip(names, wanted.items(), strict=True):
        _check_fit(name, arrays[name], key, shape)
    return [arrays[name] for name in names]


def _pair_layers(stored: Stored, wanted: Wanted) -> dict[str, str]:
    """The file's layer for each of the model's: the one whose arrays have the same shapes."""
    found = _by_shapes({split_name(name): array.shape for name, array in stored.arrays.items()})
    pairs: dict[str, str] = {}
    for shapes, layers in _by_shapes(wanted).items():
        candidates = found.get(shapes, [])
        if len(candidates) != len(layers):
            expected = f"{len(layers)} with the arrays {dict(shapes)}"
            held = _some(f"{name} {array.shape}" for name, array in stored.arrays.items())
            hint = "Check the model's sizes, and the layout of the file."
            raise InputError(
                f"layers like {layers[0]}", expected, f"{len(candidates)} in {held}", hint
            )
        if len(layers) == 1 or (stored.numbers_give_order and _differ_in_numbers_only(candidates)):
            # A saved order is believed, unless it is just the alphabet's, with 10 before 2.
            if stored.order == "none" or candidates == sorted(candidates):
                candidates.sort(key=natural_key)
        elif stored.order == "none":
            expected, alike = "names or shapes that tell layers apart", " and ".join(candidates)
            raise InputError(" and ".join(layers), expected, f"{alike}, alike", _NAME_THEM)
        pairs.update(zip(layers, candidates, strict=True))
    return pairs


def _by_shapes(shapes: Wanted) -> dict[tuple[tuple[str, Shape], ...], list[str]]:
    layers = collections.defaultdict(list)
    for (layer, weight), shape in shapes.items():
        layers[layer].append((weight, shape))
    alike = collections.defaultdict(list)
    for layer, arrays in layers.items():
        alike[tuple(sorted(arrays))].append(layer)
    return alike


def _differ_in_numbers_only(names: Iterable[str]) -> bool:
    """Keras leaves the number off its first layer of a kind. Others' "fc" may follow "fc2"."""
    return len({re.sub(r"\d+", "0", _KERAS_FIRST.sub(r"\1_0", name)) for name in names}) <= 1


def _check_fit(name: str, array: Array, key: tuple[str, str], shape: Shape) -> None:
    expected = f"{'/'.join(key)} of shape {shape}"
    if array.shape != shape or split_name(name)[1] in set(WEIGHT_NAMES) - {key[1]}:
        hint = "Check the model against the file; refimpl diff names such faults."
        if array.shape != shape and sorted(array.shape) == sorted(shape):
            hint = "Its axes are in another order. If PyTorch saved it, pass layout='pytorch'."
        raise InputError(name, expected, f"{name} of shape {array.shape}", hint)


def _some(names: Iterable[str], most: int = 12) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
