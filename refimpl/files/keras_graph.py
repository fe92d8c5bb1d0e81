"""A Keras configuration as one flat graph, with the models inside it opened up."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from refimpl.descriptions.wiring import MAX_LAYERS, THE_INPUT
from refimpl.errors import InputError, brief
from refimpl.files.keras_calls import Call, Tensor, calls_of, ends_of, leaves
from refimpl.files.keras_entries import (
    CONTAINERS,
    MARKS_SHARING,
    Entry,
    LayerNames,
    class_of,
    has_weights,
    layers_of,
    name_of,
    place_of,
)
from refimpl.files.obstacles import Obstacles

MAX_NESTING = 20
# With these, Keras 3.0 to 3.15 spell out how a mask travels from an Embedding's NotEqual.
_MASK_OPERATIONS = ("LogicalOr", "ExpandDims", "BroadcastTo", "Concatenate", "Any")


@dataclass(frozen=True)
class Context:
    """What the models around a layer impose on it."""

    depth: int = 0
    frozen: bool = False
    inference: bool = False  # it, or a model around it, is called with training=False


@dataclass(frozen=True)
class Use:
    """One call of a layer. The second of "dense" is named "dense_use2"."""

    entry: Entry
    name: str
    first_use: str  # the name of that, which may be its own
    sources: tuple[str, ...]
    context: Context
    is_operator: bool  # x + y, and not Add()([x, y])


@dataclass(frozen=True)
class StatedMask:
    """A call's `mask=`, which says that the tokens of these inputs mask the output of `source`."""

    place: str
    source: str
    tokens: frozenset[str]


class Graph:
    """`uses` are in an order in which they can run, and first uses in that of Keras's weights."""

    def __init__(self, model: Entry, obstacles: Obstacles) -> None:
        if class_of(model) not in CONTAINERS:
            hint = "A subclass's call method cannot be read; rebuild it from stock layers."
            raise InputError("the model", "Sequential or Functional", class_of(model), hint)
        self.inputs: dict[str, Entry | None] = {}
        self.uses: list[Use] = []
        self.masks: list[StatedMask] = []
        self._obstacles = obstacles
        self._names = LayerNames(model)
        self._marks_sharing = model.get(MARKS_SHARING, False)
        self._counts = Counter[str]()
        self._namesakes: dict[str, Entry] = {}
        self._open(model, self._add_inputs(model), Context())

    def _add_inputs(self, model: Entry) -> list[str]:
        entries = {name_of(entry): entry for entry in layers_of(model)}
        if class_of(model) == "Sequential":
            declared = [each for each in layers_of(model)[:1] if class_of(each) == "InputLayer"]
        else:
            declared = [entries[each.layer] for each in leaves(ends_of(model, "input_layers"))]
        self.inputs = {self._names[entry]: entry for entry in declared} or {THE_INPUT: None}
        return list(self.inputs)

    def _open(self, model: Entry, sources: list[str], context: Context) -> str:
        """Adds the uses of a model that reads `sources`, and gives the name of its output."""
        if context.depth > MAX_NESTING:
            expected = f"at most {MAX_NESTING} nested models"
            raise InputError("the model", expected, "more", "Open some of them up.")
        frozen = context.frozen or _freezes(model, context.depth)
        context = replace(context, depth=context.depth + 1, frozen=frozen)
        if class_of(model) != "Sequential":
            return self._open_functional(model, sources, context)
        for entry in layers_of(model):
            if class_of(entry) != "InputLayer":
                sources = [self._add(Call(entry, [], {}), sources, context)]
        return sources[0]

    def _open_functional(self, model: Entry, sources: list[str], context: Context) -> str:
        calls = calls_of(model)
        inputs = list(leaves(ends_of(model, "input_layers")))
        names = dict(zip(inputs, sources, strict=True))
        outputs = self._outputs(model, calls)
        needed = _ancestors(calls, outputs, with_options=False)
        for tensor in calls.keys() - _ancestors(calls, outputs, with_options=True):
            hint = "Keras's add_loss and add_metric leave such layers."
            self._obstacles.add(place_of(calls[tensor].entry), "a path to the output", "none", hint)
        order = list(_in_running_order({key: calls[key] for key in calls if key in needed}))
        for tensor in (each for each in order if each not in names):
            call = calls[tensor]
            read = [names[each] for each in _in_order_of_inputs(call)]
            names[tensor] = self._add(call, read, context)
        for tensor in order:
            self._check_call(calls[tensor], calls, names)
        return names[outputs[0]]

    def _outputs(self, model: Entry, calls: Mapping[Tensor, Call]) -> list[Tensor]:
        """Versions disagree on the number of an inner model's call, but nothing reads this one."""
        listed = list(leaves(ends_of(model, "output_layers")))
        if len(listed) > 1:
            where = f"the model {name_of(model)}"
            found = "the outputs " + " and ".join(each.layer for each in listed)
            self._obstacles.add(where, "one output", found, "Keep the one that the loss reads.")
        layers = {each.layer for each in listed}
        read = {source for call in calls.values() for source in call.inputs}
        own = [tensor for tensor in calls if tensor.layer in layers]
        return [tensor for tensor in own if tensor not in read] or own

    def _add(self, call: Call, sources: list[str], context: Context) -> str:
        entry = call.entry
        if call.options.get("training") is False:
            context = replace(context, inference=True)
        if class_of(entry) in CONTAINERS:
            return self._open(entry, sources, context)
        if len(self.uses) == MAX_LAYERS:
            raise InputError("the model", f"at most {MAX_LAYERS} layers", "more", "Check the file.")
        first_use = self._first_name(entry)
        self._counts[first_use] += 1
        count = self._counts[first_use]
        name = first_use if count == 1 else f"{first_use}_use{count}"
        self.uses.append(
            Use(entry, name, first_use, tuple(sources), context, len(call.arguments) > 1)
        )
        if count > 1 and class_of(entry) == "Dropout" and entry["config"].get("seed") is not None:
            hint = "Its seed's masks depend on the order of the calls. Make one for each use."
            self._obstacles.add(place_of(entry), "one use", "a layer that is shared", hint)
        return name

    def _first_name(self, entry: Entry) -> str:
        name = self._names[entry] or f"{class_of(entry).lower()}_{len(self.uses)}"
        namesake = self._namesakes.setdefault(name_of(entry), entry)
        is_alike = (
            self._names[namesake] != self._names[entry] and namesake["config"] == entry["config"]
        )
        if is_alike and has_weights(entry) and not self._marks_sharing:
            found = "a layer that is shared, or two layers of that name"
            hint = "This file does not say which. A .keras file does, and so do distinct names."
            self._obstacles.add(place_of(entry), "one layer of its name", found, hint)
        return name

    def _check_call(
        self, call: Call, calls: Mapping[Tensor, Call], names: Mapping[Tensor, str]
    ) -> None:
        """A call may have `training=False` and the mask of `mask_zero`, but nothing else."""
        place = place_of(call.entry)
        hint = "Call the layer with its input alone."
        if class_of(call.entry) in ("LSTM", "GRU", "Bidirectional") and len(call.inputs) > 1:
            # Keras 2 lists that option's tensors among the inputs.
            self._obstacles.add(f"{place}, initial_state", "none in its call", "a tensor", hint)
        for constant in leaves(call.arguments):
            if constant is not None and not isinstance(constant, Tensor):
                found = f"the constant {brief(constant)}"
                advice = "Rescaling multiplies by a number, and adds one."
                self._obstacles.add(f"{place}, its input", "layers' outputs", found, advice)
        for option, value in call.options.items():
            if option == "name" or all(each is None for each in leaves(value)):
                continue
            if option == "mask":
                for source, mask in zip(call.inputs, leaves(value), strict=False):
                    tokens = frozenset(names.get(it, "?") for it in _tokens(mask, calls))
                    self.masks.append(StatedMask(place, names[source], tokens))
            elif (option, value) != ("training", False):
                is_tensor = any(isinstance(each, Tensor) for each in leaves(value))
                found = f"{option}={'a tensor' if is_tensor else brief(value)}"
                self._obstacles.add(f"{place}, {option}", "none in its call", found, hint)


def _freezes(model: Entry, depth: int) -> bool:
    """In Keras 3, a layer that was thawed inside a frozen inner model trains. In Keras 2, not."""
    if isinstance(model["config"], list) or model["config"].get("trainable", True):
        return False
    # Keras 2 does not save a Sequential's flag, and calls an input's shape batch_input_shape.
    is_keras_3 = class_of(model) == "Sequential" or "batch_shape" in layers_of(model)[0]["config"]
    return depth == 0 or not is_keras_3


def _in_order_of_inputs(call: Call) -> list[Tensor]:
    """A dict that is passed to an inner model goes by its keys, or else by its inputs' names."""
    given = call.arguments[0]
    if not isinstance(given, dict) or class_of(call.entry) not in ("Functional", "Model"):
        return call.inputs
    inputs = ends_of(call.entry, "input_layers")
    keys = sorted(inputs) if isinstance(inputs, dict) else [each.layer for each in leaves(inputs)]
    return [given[key] for key in keys] if given.keys() == set(keys) else call.inputs


def _ancestors(
    calls: Mapping[Tensor, Call], outputs: list[Tensor], with_options: bool
) -> set[Tensor]:
    found: set[Tensor] = set()
    waiting = list(outputs)
    while waiting:
        if (tensor := waiting.pop()) not in found:
            found.add(tensor)
            read = [calls[tensor].arguments, calls[tensor].options if with_options else {}]
            waiting += (each for each in leaves(read) if isinstance(each, Tensor))
    return found


def _in_running_order(calls: Mapping[Tensor, Call]) -> Iterator[Tensor]:
    """Of the calls whose inputs are ready, always the first. So layers keep Keras's order."""
    place = {tensor: index for index, tensor in enumerate(calls)}
    missing = {tensor: set(call.inputs) for tensor, call in calls.items()}
    readers = defaultdict(list)
    for tensor, sources in missing.items():
        for source in sources:
            readers[source].append(tensor)
    ready = [(place[tensor], tensor) for tensor in calls if not missing[tensor]]
    while ready:
        _, tensor = heapq.heappop(ready)
        yield tensor
        for reader in readers[tensor]:
            missing[reader].remove(tensor)
            if not missing[reader]:
                heapq.heappush(ready, (place[reader], reader))
    if stuck := [tensor for tensor in calls if missing[tensor]]:
        where = place_of(calls[stuck[0]].entry)
        raise InputError(where, "an earlier layer's output", "its own", "Check the file.")


def _tokens(mask: Any, calls: Mapping[Tensor, Call]) -> set[Any]:
    """The tensors whose zeros make a mask. None stands for any other ingredient."""
    if mask is None:
        return set()
    call = calls.get(mask)
    if call is None or class_of(call.entry) not in ("NotEqual", "ZerosLike", *_MASK_OPERATIONS):
        return {None}
    if class_of(call.entry) == "NotEqual":
        return {call.arguments[0] if call.arguments[1:] == [0] else None}
    if class_of(call.entry) == "ZerosLike":  # it only gives a mask its shape
        return set()
    return set().union(*(_tokens(source, calls) for source in set(call.inputs)))
