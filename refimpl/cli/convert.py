"""`refimpl convert`: writes a file of weights in another framework's layout."""

from pathlib import Path

import click

from refimpl.cli.output import json_option, print_json
from refimpl.cli.paths import Output
from refimpl.cli.weight_files import FILE, check_format, model_option, read_model, save
from refimpl.encoding import printable
from refimpl.files.convert import convert
from refimpl.layouts.table import LAYOUTS, TITLES
from refimpl.text import plural


@click.command("convert")
@click.argument("source", type=FILE)
@click.argument("output", type=Output(path_type=Path))
@click.option("--to", type=click.Choice(LAYOUTS), required=True, help="The layout to write.")
@click.option(
    "--layout", type=click.Choice(LAYOUTS), help="SOURCE's layout, if its names do not tell."
)
@click.option(
    "--like",
    metavar="FILE",
    type=FILE,
    help="The weights that the target has now. OUTPUT gets their names, order and shapes.",
)
@model_option
@json_option
def command(
    source: Path,
    output: Path,
    to: str,
    layout: str | None,
    like: Path | None,
    model_source: str | None,
    as_json: bool,
) -> None:
    """Convert weights between the layouts of Keras, TFF, PyTorch and Flax.

    OUTPUT is an .npz or .safetensors file, or with --to keras and --model any model format.

    \b
    Example:
      refimpl convert state.safetensors net.keras --to keras --model net.json
    """
    model = read_model(model_source)
    saved_with = model if to == "keras" else None
    check_format(output, saved_with)
    weights = convert(source, to, layout=layout, like=like, model=model)
    save(output, saved_with, weights)
    if as_json:
        shapes = {name: array.shape for name, array in weights.items()}
        print_json({"file": str(output), "layout": to, "arrays": shapes})
    else:
        arrays = plural(len(weights), "array")
        click.echo(printable(f"Wrote {arrays} in {TITLES[to]}'s layout to {output}."))
