"""A setting is an edit of a port: of some of its layers, of its input, or of its output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.batch_checks import map_inputs
from refimpl.descriptions import layers
from refimpl.descriptions.model import Model
from refimpl.descriptions.wiring import THE_INPUT, Node
from refimpl.engine.objective import BatchKey
from refimpl.engine.plan import layer_steps
from refimpl.engine.steps import forward
from refimpl.weights import Array

Numbers = tuple[float, ...]


@dataclass(frozen=True, eq=False)
class Setting:
    kind: str
    where: tuple[str, ...]  # the layers that it changes
    usual: Sequence[Any]  # values to try
    describe: Callable[[Any], str]
    fix: str
    edit_layer: Callable[[Node, Any], Sequence[layers.Layer]] | None = None
    edit_input: Callable[[Array, Any], Array] | None = None
    edit_output: Callable[[Array, Any], Array] | None = None
    starts: Sequence[Numbers] = ()  # the port's own value, in each form that can be fitted
    in_pytorch: Any = None  # the value that PyTorch's layers have by default, if it is another


Choice = Mapping[Setting, Any]


@dataclass(frozen=True)
class Port:
    model: Model
    weights: Mapping[str, Array]
    x: Any

    def layer_outputs(self, choice: Choice, dtype: type = np.float64) -> Iterator[tuple[str, Any]]:
        """Each value on the way through the edited model, with its layer. The last is the output.

        A layer may give several, such as those before and after its activation.
        """
        x = self.x
        for setting in sorted(choice, key=lambda it: it.kind):  # channel order before scaling
            x = setting.edit_input(x, choice[setting]) if setting.edit_input else x
        x = map_inputs(lambda part: part.astype(dtype) if part.dtype.kind == "f" else part, x)
        weights: dict[str, Array] = {
            name: array.astype(dtype, copy=False) for name, array in self.weights.items()
        }
        model, layer_of = _edited(self.model, choice)
        y = x
        for step, (y, *_) in forward(layer_steps(model, training=True), x, weights, BatchKey()):
            if isinstance(y, np.ndarray):
                yield layer_of[str(step.layer.name)], y
        for setting, value in choice.items():
            y = setting.edit_output(y, value) if setting.edit_output else y
        yield self.model.nodes[-1].name, y


def _edited(model: Model, choice: Choice) -> tuple[Model, dict[str, str]]:
    """The model, and the layer that each new one comes from. An edit may make several of one."""
    edited: list[layers.Layer] = []
    layer_of: dict[str, str] = {}
    last_part = {THE_INPUT: THE_INPUT}
    for node in model.nodes:
        parts = _parts(node, choice)
        sources = tuple(last_part[name] for name in node.sources)
        for number, part in enumerate(parts):
            name = part.name or f"{node.name}, part {number}"
            inputs = sources if node.layer.inputs and not number else None
            is_as_it_was = (name, inputs) == (part.name, part.inputs)
            edited.append(part if is_as_it_was else replace(part, name=name, inputs=inputs))
            layer_of[name], last_part[node.name] = node.name, name
    return replace(model, layers=edited), layer_of


def _parts(node: Node, choice: Choice) -> list[layers.Layer]:
    """The part that has the name is the layer itself, which the next edit applies to."""
    parts = [_for_inference(node.layer)]
    for setting, value in choice.items():
        names = [part.name for part in parts]
        if setting.edit_layer and node.name in setting.where and node.name in names:
            at = names.index(node.name)
            parts[at : at + 1] = setting.edit_layer(replace(node, layer=parts[at]), value)
    return parts


def _for_inference(layer: layers.Layer) -> layers.Layer:
    """The steps are those of training, so that one setting can turn BatchNorm back to it."""
    if isinstance(layer, layers.BatchNormalization):
        return replace(layer, training=False)
    return replace(layer, rate=0.0) if isinstance(layer, layers.Dropout) else layer
