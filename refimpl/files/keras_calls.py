"""The calls of layers in one functional Keras model, from any version's `inbound_nodes`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from refimpl.files.keras_entries import CONTAINERS, Entry, class_of, layers_of, name_of

_INPUT_ARGUMENTS = ("inputs", "sequences", "x", "y")


class Tensor(NamedTuple):
    """The output of a layer's call of that number."""

    layer: str
    call: int


@dataclass(frozen=True)
class Call:
    entry: Entry
    arguments: list[Any]  # of Tensors, lists and dicts of them, and constants
    options: dict[str, Any]

    @property
    def inputs(self) -> list[Tensor]:
        return [each for each in leaves(self.arguments) if isinstance(each, Tensor)]


def calls_of(model: Entry) -> dict[Tensor, Call]:
    """By their outputs, in the order of Keras's layers. An input has one, without arguments."""
    nodes = [entry["inbound_nodes"] for entry in layers_of(model)]
    is_keras_3 = any(isinstance(node, dict) and "args" in node for each in nodes for node in each)
    mentioned = set(_tensors([nodes, model["config"]["output_layers"]]))
    calls = {}
    for entry in layers_of(model):
        name = name_of(entry)
        # Keras 2 counts the building of an inner model as its call 0, if it has an Input.
        is_counted = class_of(entry) in CONTAINERS and not is_keras_3
        first = int(is_counted and Tensor(name, 0) not in mentioned)
        for number, node in enumerate(entry["inbound_nodes"] or [[]], first):
            calls[Tensor(name, number)] = _call(entry, node, is_keras_3)
    return calls


def ends_of(model: Entry, end: str) -> Any:
    """Its "input_layers" or "output_layers", as Tensors in Keras's lists and dicts."""
    return _with_tensors(model["config"][end])


def branches(model: Entry) -> bool:
    """Whether any layer, however deep, reads several others."""
    entries = layers_of(model)
    nodes = (node for entry in entries for node in entry.get("inbound_nodes") or ())
    inner = (entry for entry in entries if class_of(entry) in CONTAINERS)
    return any(map(_joins, nodes)) or any(map(branches, inner))


def _joins(node: Any) -> bool:
    in_options = _tensors(_keras_2_options(node))  # where Keras 2 has the y of x + y
    return len({*_tensors(node), *in_options}) > 1


def leaves(nested: Any) -> Iterator[Any]:
    """In Keras's order, which sorts a dict by its keys."""
    if isinstance(nested, dict):
        nested = [nested[key] for key in sorted(nested)]
    if isinstance(nested, list):
        for part in nested:
            yield from leaves(part)
    else:
        yield nested


def _tensors(nested: Any) -> Iterator[Tensor]:
    return (each for each in leaves(_with_tensors(nested)) if isinstance(each, Tensor))


def _with_tensors(nested: Any) -> Any:
    """Every version writes a tensor as [layer, call, output], and Keras 2 adds the options."""
    match nested:
        case ["_CONSTANT_VALUE", _, constant, *_]:
            return constant
        case [str(name), int(number), int(), *_]:
            return Tensor(name, number)
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return _with_tensors(history)
        case {"class_name": "__tuple__", "config": {"value": list(parts)} | list(parts)}:
            return _with_tensors(parts)
        case list():
            return [_with_tensors(part) for part in nested]
        case dict():
            return {key: _with_tensors(part) for key, part in nested.items()}
    return nested


def _keras_2_options(node: Any) -> dict[str, Any]:
    """They follow each of the tensors."""
    match node:
        case [str(), int(), _, dict(options)]:
            return options
        case [first, *_]:
            return _keras_2_options(first)
        case dict():
            return _keras_2_options(list(node.values()))
    return {}


def _call(entry: Entry, node: Any, is_keras_3: bool) -> Call:
    if not node:
        return Call(entry, [], {})
    arguments = _with_tensors(node["args"] if is_keras_3 else [node])
    options = _with_tensors(node["kwargs"] if is_keras_3 else _keras_2_options(node))
    arguments += [options.pop(key) for key in _INPUT_ARGUMENTS if key in options]
    return Call(entry, arguments, options)
