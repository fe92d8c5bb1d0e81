"""`refimpl outputs`: compares a ported model's outputs with those of its source."""

import click

from refimpl.checking.outputs.compare import compare_outputs
from refimpl.cli.output import console, json_option, print_json
from refimpl.cli.paths import Input
from refimpl.errors import InputError
from refimpl.files.models import LAYOUTS, load_model
from refimpl.files.npz import read_npz
from refimpl.text import listing


@click.command("outputs")
@click.argument("port", type=Input())
@click.argument("batch", type=Input())
@click.option("--weights", metavar="FILE", type=Input(), help="Take the port's weights from here.")
@click.option(
    "--layout", type=click.Choice(LAYOUTS), default="keras", help="The weight file's layout."
)
@click.option(
    "--tolerance",
    type=float,
    help="The gap to allow, as a share of the largest value. By default, float32's rounding.",
)
@json_option
def command(
    port: str, batch: str, weights: str | None, layout: str, tolerance: float | None, as_json: bool
) -> None:
    """Find why a ported model gives other outputs than its source.

    PORT is a model file. BATCH is an .npz with the input as x (or x/NAME for each of several), and
    the source's result as outputs. Any other arrays in it are outputs of the source's layers, in
    order. The exit status is 0 if the outputs are the same but for rounding, and otherwise 1.

    \b
    Example:
      refimpl outputs port.keras batch.npz
    """
    model, own = load_model(port, weights if layout == "keras" else None)
    arrays = own if layout == "keras" else weights
    if arrays is None:
        raise InputError(port, f"weights in the layout {layout}", "none", "Add --weights FILE.")
    layers = read_npz(batch)
    names = list(layers)
    inputs = {name[2:]: layers.pop(name) for name in names if name.startswith("x/")}
    if "outputs" not in layers or not (inputs or "x" in layers):
        hint = "Write it with numpy.savez(path, x=x, outputs=y, **layers)."
        raise InputError(batch, "the arrays x and outputs", listing(names), hint)
    x, outputs = inputs or layers.pop("x"), layers.pop("outputs")
    report = compare_outputs(model, arrays, x, outputs, layers, layout=layout, tolerance=tolerance)
    if as_json:
        print_json(report.to_dict())
    else:
        console().print(report)
    raise SystemExit(0 if report.ok else 1)
