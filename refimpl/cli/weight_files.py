"""What `refimpl diff` and `refimpl convert` share: the --model option, and the file they write."""

import zipfile
from pathlib import Path

import click

from refimpl import zoo
from refimpl.cli.paths import Input
from refimpl.descriptions.model import Model
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.atomic import replacing
from refimpl.files.models import check_savable, load_model, save_model
from refimpl.files.npz import write_arrays
from refimpl.weights import Weights

FILE = click.Path(exists=True, path_type=Path)
model_option = click.option(
    "--model",
    "model_source",
    metavar="NAME|FILE",
    type=Input(names=zoo.MODELS),
    help="The architecture, which names a list's arrays and says where an image is flattened: a "
    f"Keras file, or one of {', '.join(zoo.MODELS)}.",
)


def read_model(source: str | None) -> Model | None:
    if source is None:
        return None
    if source in zoo.MODELS:
        return zoo.MODELS[source]()
    if not Path(source).exists():
        expected = f"a model file, or one of {', '.join(zoo.MODELS)}"
        raise InputError("--model", expected, repr(source), "Check the spelling.")
    return load_model(source)[0]


def check_format(target: Path, model: Model | None) -> None:
    """`model` is None unless the weights will be in Keras's layout."""
    if model:
        check_savable(target, model)
    elif target.suffix not in (".npz", ".safetensors"):
        hint = "The other formats are for Keras's layout, and need --model."
        raise InputError(str(target), "a name that ends in .npz or .safetensors", target.name, hint)


def save(target: Path, model: Model | None, weights: Weights) -> None:
    if model:
        return save_model(target, model, weights)
    with replacing(target) as scratch:
        if target.suffix == ".safetensors":
            scratch.write_bytes(require("safetensors.numpy", "files").save(dict(weights.items())))
        else:
            with zipfile.ZipFile(scratch, "w") as archive:
                write_arrays(archive, weights.items())
