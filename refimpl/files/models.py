"""Models and weights in and out of files, without TensorFlow."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.model import Model
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.errors import InputError, check_choice, check_kind
from refimpl.extras import require
from refimpl.files import exports, keras_writing
from refimpl.files.atomic import check_writable, replacing
from refimpl.files.keras_config import InputShape, model_from_config
from refimpl.files.model_formats import read_model_file
from refimpl.files.npz import write_arrays
from refimpl.files.reading import FilePath, naming
from refimpl.files.safetensors_format import write_safetensors
from refimpl.files.weights import LAYOUTS, check_weights, fit_to_model, is_path, read_weights
from refimpl.weights import Weights, WeightsLike


def load_model(
    path: FilePath,
    weights: FilePath | None = None,
    *,
    layout: str = "keras",
    input_shape: InputShape | None = None,
) -> tuple[Model, Weights | None]:
    """The model in a file, with its own weights or with those in the file `weights`.

    Architecture JSON alone gives None for the weights, which `backend.initialize` then draws.
    `input_shape` closes a size that the model leaves open; for several inputs it is a mapping by
    their names. `layout` is as in `load_weights`.
    A model that was saved with its preprocessing begins with its scaling, and takes raw values.
    """
    stored = read_model_file(path)
    architecture = stored.architecture
    if architecture is None and (record := exports.read_record(path)) and record.model:
        architecture = record.model
        stored = read_model_file(path, keras_writing.config_of(record.model))
    if architecture is None:
        hint = "Pass the architecture as the model, and this file as its weights."
        raise InputError(str(path), "a model's architecture", "weights alone", hint)
    if isinstance(architecture, Model):
        model = _with_input_shape(architecture, input_shape) if input_shape else architecture
        architecture = keras_writing.config_of(model)
    else:
        model = model_from_config(architecture, str(path), input_shape)
        stored = replace(stored, branches=False)  # this model has the very order of the file
    if weights is not None and (record := exports.read_record(weights)):
        scaling = record.preprocessing.scaling
        model = exports.without_scaling_layers(model, scaling)
        model = exports.with_scaling_layers(model, scaling) if record.model else model
        architecture = keras_writing.config_of(model)
    if weights is not None:
        given = read_weights("weights", weights, architecture)
        return model, fit_to_model(str(weights), given, model, layout)
    return model, fit_to_model(str(path), stored, model, layout) if stored.arrays else None


def _with_input_shape(model: Model, given: InputShape) -> Model:
    first = model.inputs[0].name
    shapes = given if isinstance(given, Mapping) else {first: given}
    for name in shapes:
        check_choice("input_shape", name, [each.name for each in model.inputs])
    layers = [
        replace(it, shape=tuple(shapes.get(str(it.name), it.shape)))
        if isinstance(it, Input)
        else it
        for it in model.layers
    ]
    return replace(model, layers=layers, input_shape=tuple(shapes.get(first, model.input_shape)))


def load_weights(
    path: WeightsLike, model: Model | None = None, *, layout: str = "keras"
) -> Weights:
    """A file's weights as `model` needs them, or without a model just as the file has them.

    With a `layout` of "pytorch", "flax" or "tff", they are converted as by `convert`.
    In place of a path, it takes any weights in memory.
    """
    where = str(path) if is_path(path) else "weights"
    if model is not None:
        check_kind("load_weights(model)", model, (Model,), "tff_backend.from_keras makes one.")
        given = read_weights(where, path, keras_writing.config_of(model))
        return fit_to_model(where, given, model, layout)
    if check_choice("layout", layout, LAYOUTS) != "keras":
        hint = "Only a model says which arrays are kernels, and where an image is flattened."
        raise InputError(where, "a model to convert the layout for", "none", hint)
    return Weights(read_weights(where, path).arrays)


def _write_npz(path: Path, model: Model, weights: Weights, metadata: Mapping[str, str]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        write_arrays(archive, weights.items())
        for name, text in metadata.items():
            archive.writestr(name, text)


# By suffix: the writer, and the library that it needs.
_WRITERS: dict[str, tuple[Callable[[Path, Model, Any, Mapping[str, str]], None], str | None]] = {
    ".keras": (keras_writing.write_keras, "h5py"),
    ".weights.h5": (keras_writing.write_weights_h5, "h5py"),
    ".h5": (keras_writing.write_h5, "h5py"),
    ".hdf5": (keras_writing.write_h5, "h5py"),
    ".json": (keras_writing.write_json, None),
    ".npz": (_write_npz, None),
    ".safetensors": (write_safetensors, "safetensors"),
}


def check_savable(path: FilePath, model: Model, *, with_weights: bool = True) -> str:
    """The format that `save_model` would write. Call it before training, to fail early."""
    check_kind("save_model(model)", model, (Model,), "Call save_model(path, model, weights).")
    suffix = next(filter(Path(path).name.lower().endswith, _WRITERS), None)
    if suffix is None:
        expected = "a name that ends in " + ", ".join(_WRITERS)
        raise InputError(str(path), expected, Path(path).name, "The suffix chooses the format.")
    if with_weights == (suffix == ".json"):
        expected, found = ("no weights", "some") if with_weights else ("weights", "none")
        hint = "A .json file holds the architecture alone; every other format holds weights."
        raise InputError(str(path), expected, found, hint)
    check_writable(path)
    if library := _WRITERS[suffix][1]:
        require(library, "files")
    if suffix not in (".npz", ".safetensors"):
        with naming(path):
            keras_writing.check_layers(model)
    return suffix


def save_model(
    path: FilePath,
    model: Model,
    weights: WeightsLike | None = None,
    *,
    preprocessing: Preprocessing | None = None,
) -> None:
    """Writes the format that the suffix names.

    Given the `preprocessing` of the clients that it was trained on, the saved model does their
    scaling itself, and the file records their columns and class names.
    """
    write = _WRITERS[check_savable(path, model, with_weights=weights is not None)][0]
    checked = None if weights is None else check_weights(model, weights)
    metadata = {}
    if preprocessing is not None:
        check_kind("preprocessing", preprocessing, (Preprocessing,), "Pass clients.preprocessing.")
        model = exports.with_scaling_layers(model, preprocessing.scaling)
        metadata = exports.Record(preprocessing, model).metadata()
        if checked is not None:
            checked = check_weights(
                model, [*exports.scaling_weights(preprocessing.scaling), *checked]
            )
    with replacing(path) as scratch:
        write(scratch, model, checked, metadata)
