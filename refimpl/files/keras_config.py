"""A Keras architecture, as any version from 2.2 to 3 writes it, turned into a `Model`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.layers import Layer
from refimpl.descriptions.model import Model, ModelInput
from refimpl.descriptions.wiring import THE_INPUT
from refimpl.errors import InputError, brief
from refimpl.files.keras_entries import (
    CONTAINERS,
    Entry,
    all_entries,
    class_of,
    has_weights,
    name_of,
    version_of,
)
from refimpl.files.keras_graph import Graph, Use
from refimpl.files.keras_layers import check_off, layer_from_entry
from refimpl.files.keras_masks import keras_3_differences, masking_tokens
from refimpl.files.keras_training import as_it_trains
from refimpl.files.obstacles import Obstacles
from refimpl.files.reading import naming, reporting_damage

InputShape = Sequence[int | None] | Mapping[str, Sequence[int | None]]  # by name, for several


def model_from_config(
    config: Entry,
    where: str = "the Keras model",
    input_shape: InputShape | None = None,
    obstacles: Obstacles | None = None,
) -> Model:
    """`input_shape` closes a size that is left open. `obstacles` are those found beforehand."""
    obstacles = Obstacles() if obstacles is None else obstacles
    with naming(where), reporting_damage(where, "a Keras architecture"):
        with obstacles.noted():
            model = _described(config, input_shape, obstacles)
            if model and not obstacles:
                return model
        raise obstacles.error()


def _described(config: Entry, input_shape: InputShape | None, obstacles: Obstacles) -> Model | None:
    graph = Graph(config, obstacles)
    version = version_of(config)
    layers = {}
    for use in graph.uses:
        entry = use.entry
        with obstacles.noted():
            entry = as_it_trains(use, graph.uses, version)
        if layer := layer_from_entry(entry, obstacles):
            layers[use.name] = layer
    dtype = _dtype(graph.uses, obstacles)
    shapes = {}
    for name, declared in graph.inputs.items():
        with obstacles.noted():
            shapes[name] = _input_shape(config, graph, name, input_shape)
        if declared:
            settings = {key: value for key, value in declared["config"].items() if key != "name"}
            check_off(_place(declared), settings, obstacles)
    if obstacles:  # without a model, only Keras's own record tells a layer's number of axes
        for use in graph.uses:
            built_for = (use.entry.get("build_config") or {}).get("input_shape")
            if use.name in layers and isinstance(built_for, list):
                _check_axis(use.entry, len(built_for) - 1, obstacles)
        return None

    model = _connected(graph, layers, shapes, dtype)
    nodes = {node.name: node for node in model.nodes}
    for use in graph.uses:
        _check_axis(use.entry, len(nodes[use.name].inputs), obstacles)
    for declared, described in zip(graph.inputs.values(), model.inputs, strict=True):
        if declared:
            _check_input_dtype(declared, described, model.dtype, obstacles)
    for error in [*_unlike_layers(graph, model), *keras_3_differences(model, version)]:
        obstacles.add(error.where, error.expected, error.found, error.hint)
    return model


def _connected(
    graph: Graph, layers: Mapping[str, Layer], shapes: Mapping[str, Any], dtype: str
) -> Model:
    """As one would write it: `Input`, `inputs` and `shares` appear only where they are needed."""
    reads_of_inputs = sum(source in shapes for use in graph.uses for source in use.sources)
    listed: list[Layer] = []
    if reads_of_inputs > 1:
        listed += (Input(shape, name=name or "input") for name, shape in shapes.items())
    is_chain = all(len(use.sources) == 1 for use in graph.uses)
    previous = list(shapes)[-1]
    for use in graph.uses:
        layer = replace(layers[use.name], name=use.name)
        if use.sources != (previous,):
            layer = replace(layer, inputs=[source or "input" for source in use.sources])
        # Among branches, the reuse of any layer affects the order of the weights in Keras's files.
        is_same = not is_chain and layers[use.name] == layers[use.first_use]
        if use.name != use.first_use and (has_weights(use.entry) or is_same):
            layer = replace(layer, shares=use.first_use)
        listed.append(layer)
        previous = use.name
    return Model(listed, tuple(next(iter(shapes.values()))), dtype)


def _unlike_layers(graph: Graph, model: Model) -> Iterator[InputError]:
    """The calls that do something else than the layers that describe them would."""
    tokens = masking_tokens(model)
    shapes = {node.name: node.outputs for node in model.nodes}
    for use in (use for use in graph.uses if use.is_operator):
        hint = "An operator treats that otherwise than a layer; use Keras's Add or Multiply."
        if any(tokens[source] for source in use.sources):
            yield InputError(_place(use.entry), "no mask", "that of an Embedding", hint)
        if len({len(shapes[source]) for source in use.sources}) > 1:
            yield InputError(_place(use.entry), "equal numbers of axes", "others", hint)
    for mask in graph.masks:
        is_unnamed = model.inputs[0].name == THE_INPUT
        stated = {THE_INPUT if is_unnamed and it in graph.inputs else it for it in mask.tokens}
        if stated != tokens.get(mask.source, set()):
            hint = (
                "Only the mask of an Embedding's mask_zero is supported, as Keras 2 passes it on."
            )
            yield InputError(mask.place, "no mask in its call", "another mask", hint)


def _place(entry: Entry) -> str:
    return f"layer {name_of(entry)}"


def _input_shape(config: Entry, graph: Graph, name: str, given: InputShape | None) -> Any:
    if isinstance(given, Mapping):
        if unknown := given.keys() - graph.inputs.keys():
            expected = f"names among {list(graph.inputs)}"
            raise InputError("input_shape", expected, repr(min(unknown)), "Check the names.")
        given = given.get(name)
    elif given is not None and len(graph.inputs) > 1:
        hint = f"The inputs are {list(graph.inputs)}."
        raise InputError("input_shape", "a mapping from names to shapes", brief(given), hint)
    if given is not None:
        return given
    shapes = _stated_shapes(config, graph.inputs[name] or _first_layer(config))
    closed = [shape for shape in shapes if None not in shape]
    sequences = [shape for shape in shapes if None not in shape[1:] and len(shape) <= 2]
    if closed or sequences:
        return [*closed, *sequences][0]
    found = f"the shape {tuple(shapes[0])}" if shapes else "none"
    hint = "Only a sequence's length may be open. Give the model an Input, or pass input_shape=."
    raise InputError(f"the input {name}".strip(), "a size for every axis", found, hint)


def _first_layer(config: Entry) -> Entry:
    layers = (entry for entry in all_entries(config) if class_of(entry) not in CONTAINERS)
    return next(layers, {"config": {}})


def _stated_shapes(config: Entry, first: Entry) -> list[Any]:
    places = [first["config"].get("batch_shape"), first["config"].get("batch_input_shape")]
    if class_of(config) == "Sequential":
        places += [
            isinstance(config["config"], dict) and config["config"].get("build_input_shape"),
            (config.get("build_config") or {}).get("input_shape"),
        ]
    # The legacy encoder wraps a tuple or a TensorShape as {"items": [...]}.
    return [(s["items"] if isinstance(s, dict) else s)[1:] for s in places if s]


def _dtype_of(entry: Entry) -> Any:
    dtype = entry["config"].get("dtype")
    if not isinstance(dtype, dict):
        return dtype
    is_plain = dtype["class_name"] in ("Policy", "DTypePolicy", "FloatDTypePolicy")
    return dtype["config"]["name"] if is_plain else dtype["class_name"]


def _dtype(uses: Sequence[Use], obstacles: Obstacles) -> str:
    """The one dtype of all layers. Keras 2.2 wrote it only for the first."""
    stated = [
        (f"{_place(use.entry)}, dtype", dtype)
        for use in uses
        if class_of(use.entry) != "TFOpLambda"  # an operator keeps that of its inputs
        for entry in (use.entry, *map(use.entry["config"].get, ["layer", "backward_layer"]))
        if entry and (dtype := _dtype_of(entry))
    ]
    usable = (dtype for _, dtype in stated if dtype in ("float32", "float64"))
    chosen = next(usable, "float32")
    for where, dtype in stated:
        if dtype != chosen:
            hint = "Give every layer the same dtype, float32 or float64."
            obstacles.add(where, chosen, brief(dtype), hint)
    return chosen


def _check_axis(entry: Entry, last: int, obstacles: Obstacles) -> None:
    axis = entry["config"].get("axis", -1)
    is_for_all = (
        axis in (None, []) and class_of(entry) == "Normalization" and not has_weights(entry)
    )
    if class_of(entry) != "Concatenate" and not is_for_all and axis not in (-1, last, [-1], [last]):
        hint = "Only the last axis is supported; put the channels there."
        obstacles.add(f"{_place(entry)}, axis", f"-1 or {last}", f"axis={brief(axis)}", hint)


def _check_input_dtype(entry: Entry, input: ModelInput, wanted: str, obstacles: Obstacles) -> None:
    dtype = _dtype_of(entry) or wanted
    # Whole numbers and wider floats reach the first layer as they would without Keras's cast.
    exact = dtype in (wanted, "float64") or dtype.startswith(("int", "uint"))
    if not exact and not (dtype == "float32" and input.vocabulary):
        hint = f"Keras would round the input; write Input(shape, dtype={wanted!r})."
        obstacles.add(_place(entry), f"dtype {wanted}, like the layers", dtype, hint)
