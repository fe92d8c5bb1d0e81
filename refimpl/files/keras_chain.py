"""The layers of a Keras configuration in the order in which they run, if they form one chain."""

from collections.abc import Iterator
from typing import Any

from refimpl.errors import InputError, brief

Entry = dict[str, Any]  # Keras's {"class_name": ..., "config": ...}, for a model or a layer

CONTAINERS = ("Sequential", "Functional", "Model")
MAX_NESTING = 20
_ONE_CHAIN = "Only layers that follow one another, each used once, are supported."


def layers_of(model: Entry) -> list[Entry]:
    config = model["config"]
    return config if isinstance(config, list) else config["layers"]  # a bare list before Keras 2.3


def class_of(entry: Entry) -> str:
    """The class's name, with its module if that is not Keras: a user's `Dense` is another class."""
    module = entry.get("module") or "keras"
    is_stock = module.split(".")[0] in ("keras", "tf_keras", "tensorflow")
    return entry["class_name"] if is_stock else f"{module}.{entry['class_name']}"


def chain(model: Entry, trainable: bool = True, depth: int = 0) -> Iterator[Entry]:
    """Every layer, with models inside models opened up. A frozen model freezes its layers."""
    if depth > MAX_NESTING:
        raise InputError("the model", f"at most {MAX_NESTING} nested models", "more", _ONE_CHAIN)
    if class_of(model) not in CONTAINERS:
        hint = "A subclass's call method cannot be read; rebuild it from stock layers."
        raise InputError("the model", "Sequential or Functional", class_of(model), hint)
    if class_of(model) != "Sequential":
        _check_links(model)
    if isinstance(model["config"], dict):
        trainable = trainable and model["config"].get("trainable", True)
    for entry in layers_of(model):
        if class_of(entry) in CONTAINERS:
            yield from chain(entry, trainable, depth + 1)
        else:
            yield entry if trainable else entry | {"config": entry["config"] | {"trainable": False}}


def _check_links(model: Entry) -> None:
    """Keras lists a functional model's layers by depth, so in a chain each feeds the next."""
    previous: list[str] = []
    for entry in layers_of(model):
        name, calls = entry["config"]["name"], entry["inbound_nodes"]
        where = f"layer {name} ({class_of(entry)})"
        if len(calls) > 1:
            raise InputError(where, "one call", f"a layer shared by {len(calls)}", _ONE_CHAIN)
        if (sources := _sources(calls)) != previous:
            found = f"input from {' and '.join(sources)}" if sources else "a second input"
            raise InputError(where, f"input from {''.join(previous)} alone", found, _ONE_CHAIN)
        for option, value in _call_options(calls).items():
            hint = "Call the layer with its input alone."
            raise InputError(where, f"no {option} in its call", f"{option}={brief(value)}", hint)
        previous = [name]
    if (outputs := _sources(model["config"]["output_layers"])) != previous:
        found = "the outputs " + " and ".join(outputs)
        raise InputError("the model", f"one output, {''.join(previous)}", found, _ONE_CHAIN)


def _sources(node: Any) -> list[str]:
    """The layers named in a node. Every version writes a tensor as [layer, call, output, ...]."""
    match node:
        case [str(name), int(), int(), *_]:
            return [name]
        case list() | dict():
            parts = node.values() if isinstance(node, dict) else node
            return [name for part in parts for name in _sources(part)]
    return []


def _call_options(calls: list[Any]) -> dict[str, Any]:
    match calls:
        case [{"kwargs": options}]:
            # Keras 3 records training=False for a plain call too, and overrides it in training.
            given = {k: v for k, v in options.items() if (k, v) != ("training", False)}
        case [[[_, _, _, dict(options)]]] | [[_, _, _, dict(options)]]:
            given = options
        case _:
            given = {}
    return {key: value for key, value in given.items() if value is not None and key != "inputs"}
