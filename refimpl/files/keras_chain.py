"""The layers of a Keras configuration in the order in which they run, if they form one chain."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from refimpl.errors import InputError, brief

Entry = dict[str, Any]  # Keras's {"class_name": ..., "config": ...}, for a model or a layer
Version = tuple[int, int]

CONTAINERS = ("Sequential", "Functional", "Model")
MAX_NESTING = 20
_ONE_CHAIN = "Only layers that follow one another are supported."


@dataclass(frozen=True)
class _Context:
    """What the models around a layer impose on it."""

    depth: int = 0
    frozen: bool = False
    inference: bool = False  # it, or a model around it, is called with training=False


def layers_of(model: Entry) -> list[Entry]:
    config = model["config"]
    return config if isinstance(config, list) else config["layers"]  # a bare list before Keras 2.3


def class_of(entry: Entry) -> str:
    """The class's name, with its module if that is not Keras: a user's `Dense` is another class."""
    module = entry.get("module") or "keras"
    is_stock = module.split(".")[0] in ("keras", "tf_keras", "tensorflow")
    return entry["class_name"] if is_stock else f"{module}.{entry['class_name']}"


def chain(model: Entry) -> list[Entry]:
    """One entry for each use of a layer, with models inside models opened up.

    What Keras says outside a layer's own settings, such as a frozen model or a call with
    `training=False`, is written into them. A layer's later uses get names of their own.
    """
    uses = list(_uses(model, _Context()))
    version = _version(model)
    entries = []
    inference = False
    for entry, context in uses:
        # In Keras 3.16, one call's training=False also holds for every layer after it.
        inference = context.inference or (inference and (version is None or version >= (3, 16)))
        entries.append(_as_it_trains(entry, replace(context, inference=inference), version))
    return list(_with_distinct_names(entries))


def _version(model: Entry) -> Version | None:
    """Keras 3 leaves its version out of JSON, where only an input's settings hint at it."""
    if found := re.match(r"(\d+)\.(\d+)", str(model.get("keras_version"))):
        return int(found[1]), int(found[2])
    inputs = next(iter(layers_of(model)), {}).get("config", {})
    if "batch_input_shape" in inputs:
        return 2, 0
    if "batch_shape" in inputs and "optional" not in inputs:  # which came with 3.13
        return 3, 0
    return None


def _with(entry: Entry, **settings: Any) -> Entry:
    return entry | {"config": entry["config"] | settings}


def _place(entry: Entry) -> str:
    return f"layer {entry['config'].get('name')} ({class_of(entry)})"


def _uses(model: Entry, context: _Context) -> Iterator[tuple[Entry, _Context]]:
    if context.depth > MAX_NESTING:
        raise InputError("the model", f"at most {MAX_NESTING} nested models", "more", _ONE_CHAIN)
    if class_of(model) not in CONTAINERS:
        hint = "A subclass's call method cannot be read; rebuild it from stock layers."
        raise InputError("the model", "Sequential or Functional", class_of(model), hint)
    context = replace(
        context, depth=context.depth + 1, frozen=context.frozen or _freezes(model, context.depth)
    )
    if class_of(model) == "Sequential":
        calls: list[tuple[Entry, Any]] = [(entry, None) for entry in layers_of(model)]
    else:
        calls = _calls_in_order(model)
    for entry, call in calls:
        inner = replace(context, inference=_asks_for_inference(entry, call) or context.inference)
        if class_of(entry) in CONTAINERS:
            yield from _uses(entry, inner)
        else:
            yield entry, inner


def _freezes(model: Entry, depth: int) -> bool:
    """In Keras 3, a layer that was thawed inside a frozen inner model trains. In Keras 2, not."""
    if isinstance(model["config"], list) or model["config"].get("trainable", True):
        return False
    # Keras 2 does not save a Sequential's flag, and calls an input's shape batch_input_shape.
    is_keras_3 = class_of(model) == "Sequential" or "batch_shape" in layers_of(model)[0]["config"]
    return depth == 0 or not is_keras_3


def _as_it_trains(entry: Entry, context: _Context, version: Version | None) -> Entry:
    if (kind := class_of(entry)) == "InputLayer":
        return entry
    if kind == "Dropout" and entry["config"].get("rate") and _is_idle(entry, context, version):
        entry = _with(entry, rate=0.0)
    if kind == "BatchNormalization" and entry["config"].get("trainable", True):
        if _is_idle(entry, context, version):
            entry = _with(entry, training=False)
        elif context.frozen:
            hint = "Keras updates its statistics but not its weights. Freeze it, or thaw the model."
            expected = "a frozen layer in a frozen model"
            raise InputError(_place(entry), expected, "a thawed one", hint)
    return _with(entry, trainable=False) if context.frozen else entry


def _is_idle(entry: Entry, context: _Context, version: Version | None) -> bool:
    """Whether the layer acts as at inference while the model trains.

    Keras 3.0 to 3.15 override `training=False`, and also record it for a plain call of Dropout.
    """
    if not context.inference:
        return False
    if version is None:
        hint = (
            "Keras 3.16 honours that in training, and 3.0 to 3.15 do not. Save the model as "
            '.keras, or add the version at the top of the JSON: "keras_version": "3.15".'
        )
        expected = "Keras's version, since a call has training=False"
        raise InputError(_place(entry), expected, "none", hint)
    return not (3, 0) <= version < (3, 16)


def _with_distinct_names(entries: list[Entry]) -> Iterator[Entry]:
    """The second use of "re_lu" is "re_lu_use2"."""
    uses = Counter[str]()
    for entry in entries:
        config = entry["config"]
        name = config.get("name")
        uses[name] += 1
        if not name or uses[name] == 1:
            yield entry
            continue
        has_weights = any(setting.endswith("_initializer") for setting in config)
        if has_weights or config.get("seed") is not None:
            hint = (
                "Only a layer without weights or a seed can be used twice. Make one for each use."
            )
            found = "a layer that is shared, or two layers of that name"
            raise InputError(_place(entry), "one use", found, hint)
        yield _with(entry, name=f"{name}_use{uses[name]}")


def _calls_in_order(model: Entry) -> list[tuple[Entry, Any]]:
    """A functional model's layers, each with one of its calls, traced back from the output."""
    layers = {entry["config"]["name"]: entry for entry in layers_of(model)}
    sources = _sources(model["config"]["output_layers"])
    if len(sources) != 1:
        found = "the outputs " + " and ".join(name for name, _ in sources)
        raise InputError("the model", "one output", found, _ONE_CHAIN)
    calls: dict[tuple[str, int], tuple[Entry, Any]] = {}
    while sources:
        name, number = sources[0]
        entry = layers[name]
        nodes = entry["inbound_nodes"] or [None]
        if class_of(entry) in CONTAINERS:
            # Versions of Keras disagree on the number of an inner model's first call.
            number = 0
            if len(nodes) > 1:
                found = f"a model shared by {len(nodes)}"
                raise InputError(_place(entry), "one call", found, "Make a new one for each.")
        if (name, number) in calls:
            raise InputError(_place(entry), "an earlier layer's output", "its own", _ONE_CHAIN)
        calls[name, number] = entry, nodes[number]
        if len(sources := _sources(nodes[number])) > 1:
            found = "input from " + " and ".join(name for name, _ in sources)
            raise InputError(_place(entry), "input from one layer", found, _ONE_CHAIN)
    used = {name for name, _ in calls}
    for name, entry in layers.items():
        if name not in used:
            raise InputError(_place(entry), "a path to the output", "none", _ONE_CHAIN)
    return list(reversed(calls.values()))


def _sources(node: Any) -> list[tuple[str, int]]:
    """The (layer, call) of each tensor. Every version writes one as [layer, call, output, ...]."""
    match node:
        case [str(name), int(number), int(), *_]:
            return [(name, number)]
        case list() | dict():
            parts = node.values() if isinstance(node, dict) else node
            return [source for part in parts for source in _sources(part)]
    return []


def _call_options(call: Any) -> dict[str, Any]:
    match call:
        case {"kwargs": options}:  # Keras 3
            return options
        case [[_, _, _, dict() as options]] | [_, _, _, dict() as options]:
            return options
    return {}


def _asks_for_inference(entry: Entry, call: Any) -> bool:
    """Whether the call has `training=False`. Any other option is refused."""
    options = _call_options(call)
    for option, value in options.items():
        if value is not None and option != "inputs" and (option, value) != ("training", False):
            hint = "Call the layer with its input alone."
            found = f"{option}={brief(value)}"
            raise InputError(_place(entry), f"no {option} in its call", found, hint)
    return options.get("training") is False
