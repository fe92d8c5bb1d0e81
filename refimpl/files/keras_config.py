"""A Keras architecture, as any version from 2.2 to 3 writes it, turned into a `Model`."""

from collections.abc import Sequence
from typing import Any

from refimpl.descriptions.layers import Embedding
from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief
from refimpl.files.keras_chain import Entry, chain, class_of
from refimpl.files.keras_layers import check_off, layer_from_entry
from refimpl.files.reading import naming, reporting_damage


def model_from_config(
    config: Entry, where: str = "the Keras model", input_shape: Sequence[int] | None = None
) -> Model:
    """`input_shape` is needed only where the configuration leaves a size open."""
    with naming(where), reporting_damage(where, "a Keras architecture"):
        everything = chain(config)
        entries = [entry for entry in everything if class_of(entry) != "InputLayer"]
        layers = []
        for entry in entries:
            with naming(_place(entry)):
                layers.append(layer_from_entry(entry))
        shape = _input_shape(config, everything) if input_shape is None else input_shape
        model = Model(layers, tuple(shape), _dtype(entries))
        for entry, inputs in zip(entries, model.shapes, strict=False):
            _check_axis(entry, len(inputs))
        if class_of(everything[0]) == "InputLayer":
            _check_input(everything[0], model)
        return model


def _place(entry: Entry) -> str:
    return f"layer {entry['config'].get('name')}"


def _input_shape(config: Entry, entries: list[Entry]) -> Sequence[int]:
    first = entries[0]["config"] if entries else {}
    places = (
        first.get("batch_shape"),
        first.get("batch_input_shape"),
        isinstance(config["config"], dict) and config["config"].get("build_input_shape"),
        (config.get("build_config") or {}).get("input_shape"),
    )
    # The legacy encoder wraps a tuple or a TensorShape as {"items": [...]}.
    shapes = [(s["items"] if isinstance(s, dict) else s)[1:] for s in places if s]
    for shape in shapes:
        if None not in shape:
            return shape
    found = f"the shape {tuple(shapes[0])}" if shapes else "none"
    hint = "Give the model an Input of fixed size, or pass input_shape= to load_model."
    raise InputError("the input", "a size for every axis", found, hint)


def _dtype_of(entry: Entry) -> Any:
    dtype = entry["config"].get("dtype")
    if not isinstance(dtype, dict):
        return dtype
    is_plain = dtype["class_name"] in ("Policy", "DTypePolicy", "FloatDTypePolicy")
    return dtype["config"]["name"] if is_plain else dtype["class_name"]


def _dtype(entries: list[Entry]) -> str:
    """The one dtype of all layers. Keras 2.2 wrote it only for the first."""
    stated = [(entry, dtype) for entry in entries if (dtype := _dtype_of(entry))]
    for entry, dtype in stated:
        hint = "Give every layer the same dtype, float32 or float64."
        if dtype not in ("float32", "float64"):
            raise InputError(_place(entry), "dtype float32 or float64", brief(dtype), hint)
        if dtype != stated[0][1]:
            expected = f"dtype {stated[0][1]}, like {_place(stated[0][0])}"
            raise InputError(_place(entry), expected, dtype, hint)
    return stated[0][1] if stated else "float32"


def _check_axis(entry: Entry, last: int) -> None:
    if (axis := entry["config"].get("axis", -1)) not in (-1, last, [-1], [last]):
        hint = "Only the last axis is supported; put the channels there."
        raise InputError(_place(entry), f"axis -1 or {last}", f"axis={brief(axis)}", hint)


def _check_input(entry: Entry, model: Model) -> None:
    with naming(_place(entry)):
        check_off({key: value for key, value in entry["config"].items() if key != "name"})
    dtype = _dtype_of(entry) or model.dtype
    # Whole numbers and wider floats reach the first layer as they would without Keras's cast.
    exact = dtype in (model.dtype, "float64") or dtype.startswith(("int", "uint"))
    if not exact and not (dtype == "float32" and isinstance(model.layers[0], Embedding)):
        hint = f"Keras would round the input; write Input(shape, dtype={model.dtype!r})."
        raise InputError(_place(entry), f"dtype {model.dtype}, like the layers", dtype, hint)
