"""How a list of layers forms a graph: what each is called, what it reads, and what reaches it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from refimpl.descriptions.graph_layers import Concatenate, Input, Merge
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.layers import Embedding, GlobalPooling, Layer
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError, brief, check_kind

MAX_LAYERS = 5000
THE_INPUT = ""  # the name by which a first layer reads the input of a model without an `Input`


@dataclass(frozen=True)
class Node:
    """A layer in its place in a model."""

    layer: Layer
    sources: tuple[str, ...]  # the names of what it reads
    inputs: Shape  # of one example, from the first of them
    outputs: Shape
    masks: tuple[str, ...]  # the Embeddings whose token 0 marks steps of its input as padding

    @property
    def name(self) -> str:
        return str(self.layer.name)

    @property
    def owner(self) -> str:
        """The name of the layer whose weights it uses."""
        return self.layer.shares or self.name


def named_layers(where: str, given: Iterable[Any]) -> tuple[Layer, ...]:
    """With the models among them opened up, and a name for each."""
    if not isinstance(given, Iterable):
        hint = "Write Model([Dense(10)], ...); tff_backend.from_keras converts a Keras model."
        raise InputError(where, "a list of layers", brief(given), hint)
    layers = list(itertools.islice(_opened(given), MAX_LAYERS + 1))
    if not 0 < len(layers) <= MAX_LAYERS:
        found = "more" if layers else "none"
        raise InputError(where, f"1 to {MAX_LAYERS} layers", found, "Change the list of layers.")
    hint = "No other layer is supported. tff_backend.from_keras converts a Keras model."
    taken = set()
    for index, layer in enumerate(layers):
        check_kind(f"layer {index}", layer, tuple(DEFAULT_NAMES), hint, exact=True)
        if layer.name and layer.name in taken:
            raise InputError(where, "distinct names", f"{layer.name!r} twice", "Rename one.")
        taken.add(layer.name)
    fresh = {kind: _numbered(stem) for kind, stem in DEFAULT_NAMES.items()}
    return tuple(
        layer
        if layer.name
        else replace(layer, name=next(n for n in fresh[type(layer)] if n not in taken))
        for layer in layers
    )


def _numbered(stem: str) -> Iterator[str]:
    return (f"{stem}_{number}" if number else stem for number in itertools.count())


def _opened(given: Iterable[Any]) -> Iterator[Any]:
    """An inner model's layers get its prefix, "model", "model_1" and so on, before their names."""
    prefixes = _numbered("model")
    for index, each in enumerate(given):
        if not hasattr(each, "nodes"):
            yield each
            continue
        if len(each.inputs) > 1:
            hint = "List its layers in this model, and connect them by name."
            raise InputError(f"layer {index}", "a model with one input", "several", hint)
        prefix = f"{next(prefixes)}_"
        for layer in each.layers:
            yield replace(
                layer.as_identity() if isinstance(layer, Input) else layer,
                name=prefix + layer.name,
                inputs=layer.inputs and tuple(prefix + name for name in layer.inputs),
                shares=layer.shares and prefix + layer.shares,
            )


def connect(layers: Sequence[Layer], input_shape: Shape) -> tuple[Node, ...]:
    """Each layer reads those that its `inputs` name, or else the one before it."""
    nodes: dict[str, Node] = {}
    shapes = {THE_INPUT: input_shape}
    masks: dict[str, tuple[str, ...]] = {THE_INPUT: ()}
    previous = THE_INPUT
    for layer in layers:
        name = str(layer.name)
        sources = () if isinstance(layer, Input) else tuple(layer.inputs or [previous])
        _check_sources(layer, sources, nodes)
        inputs = [shapes[source] for source in sources] or [input_shape]
        is_merge = isinstance(layer, Merge)
        shapes[name] = layer.merged_shape(inputs) if is_merge else layer.output_shape(inputs[0])  # type: ignore[attr-defined]
        arriving = tuple(dict.fromkeys(mask for source in sources for mask in masks[source]))
        nodes[name] = Node(layer, sources, inputs[0], shapes[name], arriving)
        masks[name] = masks_after(nodes[name], inputs)
        _check_sharing(nodes[name], nodes)
        previous = name

    read = {source for node in nodes.values() for source in node.sources}
    if unused := [name for name in nodes if name not in read and name != previous]:
        hint = "The last layer is the model's only output; remove this one, or connect it."
        raise InputError(unused[0], "a path to the output", "none", hint)
    return tuple(nodes.values())


def _check_sources(layer: Layer, sources: Sequence[str], earlier: Mapping[str, Node]) -> None:
    where = str(layer.name)
    if isinstance(layer, Input):
        if layer.inputs or not all(isinstance(node.layer, Input) for node in earlier.values()):
            raise InputError(where, "an Input before all other layers", "a later one", "Move it.")
        if layer.name == "sample_weight":
            hint = "A batch keeps its weights under that name."
            raise InputError("Input", "another name", repr(layer.name), hint)
        return
    if unknown := [name for name in sources if name != THE_INPUT and name not in earlier]:
        hint = "To read the model's input, begin the list with Input(shape, name=...)."
        raise InputError(where, "the names of earlier layers", repr(unknown[0]), hint)
    if isinstance(layer, Merge) != (len(sources) > 1):
        expected = "two or more inputs" if isinstance(layer, Merge) else "one input"
        hint = 'Add, Multiply and Concatenate join layers, as in Add(inputs=["a", "b"]).'
        raise InputError(where, expected, str(len(sources)), hint)
    source = earlier.get(sources[0])
    if isinstance(layer, Embedding) and source and not isinstance(source.layer, Input):
        hint = "It reads the model's input as whole numbers; move it to the front."
        raise InputError(where, "Embedding on an input", f"it after {source.name}", hint)


def masks_after(node: Node, inputs: Sequence[Shape]) -> tuple[str, ...]:
    """As in Keras, a mask travels with its sequence until a layer that does not know of masks."""
    layer = node.layer
    if isinstance(layer, Embedding):
        return (node.name,) if layer.mask_zero else ()
    joins_steps = isinstance(layer, Concatenate) and layer.axis not in (-1, len(node.outputs))
    is_stretched = len({shape[:-1] for shape in inputs}) > 1
    if node.masks and (layer.mask == "refuses" or joins_steps or is_stretched):
        hint = "Keras's versions disagree on what a mask does there. Leave out mask_zero."
        raise InputError(node.name, "no mask", f"that of {node.masks[0]}", hint)
    keeps_steps = node.outputs[:-1] == node.inputs[:-1] and not isinstance(layer, GlobalPooling)
    return node.masks if keeps_steps and layer.mask != "drops" else ()


def _check_sharing(node: Node, nodes: Mapping[str, Node]) -> None:
    if not (name := node.layer.shares):
        return
    owner = nodes.get(name)
    if not owner or owner.layer.shares:
        hint = "Name the first layer that has these weights."
        raise InputError(node.name, "an earlier layer to share with", repr(name), hint)
    own = {"name": node.name, "inputs": node.layer.inputs, "shares": name}
    own |= {"training": node.layer.training} if hasattr(node.layer, "training") else {}
    fits = type(owner.layer) is type(node.layer) and replace(owner.layer, **own) == node.layer  # type: ignore[arg-type]
    if not fits or owner.layer.weight_shapes(owner.inputs) != node.layer.weight_shapes(node.inputs):
        hint = f"Write it as dataclasses.replace(that layer, name=..., shares={name!r})."
        raise InputError(node.name, f"the settings and sizes of {name}", "others", hint)
    if len({getattr(it.layer, "tracks_statistics", False) for it in (owner, node)}) > 1:
        hint = "Keras would read statistics that the other use is moving. Set both alike."
        raise InputError(node.name, f"training=False only if {name} has it", "it on one", hint)
