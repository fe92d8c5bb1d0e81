"""`refimpl diff`: compares two files of weights, without TensorFlow."""

import zipfile
from pathlib import Path

import click

from refimpl import zoo
from refimpl.checking.diff.diff import diff
from refimpl.cli.output import console, json_option, print_json
from refimpl.cli.paths import Input, Output
from refimpl.descriptions.model import Model
from refimpl.errors import InputError
from refimpl.files.atomic import replacing
from refimpl.files.models import check_savable, load_model, save_model
from refimpl.files.npz import write_arrays
from refimpl.weights import Weights

_FILE = click.Path(exists=True, path_type=Path)


@click.command("diff")
@click.argument("expected", type=_FILE)
@click.argument("observed", type=_FILE)
@click.option(
    "--model",
    "source",
    metavar="NAME|FILE",
    type=Input(names=zoo.MODELS),
    help="The model of EXPECTED, for its arrays' names and initializers: a Keras file, or one of "
    f"{', '.join(zoo.MODELS)}.",
)
@click.option(
    "--repair",
    metavar="FILE",
    type=Output(path_type=Path),
    help="Write OBSERVED with its faults undone: .npz, or with --model any model format.",
)
@json_option
def command(
    expected: Path, observed: Path, source: str | None, repair: Path | None, as_json: bool
) -> None:
    """Compare two files of weights, and name what differs.

    Each is a .keras, .h5, .npz or .safetensors file, or a checkpoint. The exit status is 0 if
    they are the same but for rounding, and 1 if they differ, even after a repair.

    \b
    Example:
      refimpl diff trained.keras exported.safetensors --repair fixed.npz
    """
    model = _model(source) if source else None
    if repair:
        _check_format(repair, model)
    report = diff(expected, observed, model)
    written = None
    if repair and report.repaired is not None:
        _save(repair, model, report.repaired)
        written = str(repair)
    if as_json:
        print_json(report.to_dict() | {"repaired_file": written})
    else:
        console().print(report)
    if repair:
        lost = f"Did not write {repair}: some values are lost, or differ for no known cause."
        click.echo(f"Wrote {repair}." if written else lost, err=True)
    raise SystemExit(0 if report.ok else 1)


def _model(source: str) -> Model:
    if source in zoo.MODELS:
        return zoo.MODELS[source]()
    if not Path(source).exists():
        expected = f"a model file, or one of {', '.join(zoo.MODELS)}"
        raise InputError("--model", expected, repr(source), "Check the spelling.")
    return load_model(source)[0]


def _check_format(target: Path, model: Model | None) -> None:
    if model:
        check_savable(target, model)
    elif target.suffix != ".npz":
        hint = "The other formats need --model, which may be the EXPECTED file itself."
        raise InputError("--repair", "a name that ends in .npz", target.name, hint)


def _save(target: Path, model: Model | None, weights: Weights) -> None:
    if model:
        return save_model(target, model, weights)
    with replacing(target) as scratch, zipfile.ZipFile(scratch, "w") as archive:
        write_arrays(archive, weights.items())
