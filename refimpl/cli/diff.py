"""`refimpl diff`: compares two files of weights, without TensorFlow."""

from pathlib import Path

import click

from refimpl.checking.diff.diff import diff
from refimpl.cli.output import console, json_option, print_json
from refimpl.cli.paths import Output
from refimpl.cli.weight_files import FILE, check_format, model_option, read_model, save
from refimpl.encoding import printable
from refimpl.layouts.table import LAYOUTS


@click.command("diff")
@click.argument("expected", type=FILE)
@click.argument("observed", type=FILE)
@click.option(
    "--layouts",
    nargs=2,
    type=click.Choice(LAYOUTS),
    help="The layouts of EXPECTED and OBSERVED, where their names do not tell.",
)
@model_option
@click.option(
    "--repair",
    metavar="FILE",
    type=Output(path_type=Path),
    help="Write OBSERVED with its faults undone, or across layouts the correct conversion: .npz, "
    ".safetensors, or with --model any model format.",
)
@json_option
def command(
    expected: Path,
    observed: Path,
    layouts: tuple[str, str] | None,
    model_source: str | None,
    repair: Path | None,
    as_json: bool,
) -> None:
    """Compare two files of weights, and name what differs.

    Each is a .keras, .h5, .npz or .safetensors file, or a checkpoint. The exit status is 0 if
    they are the same but for rounding, or correctly converted. Otherwise it is 1, even after a
    repair.

    \b
    Example:
      refimpl diff trained.keras exported.safetensors --repair fixed.npz
    """
    model = read_model(model_source)
    saved_with = None if layouts and layouts[1] in ("pytorch", "flax") else model
    if repair:
        check_format(repair, saved_with)
    report = diff(expected, observed, model, layouts=layouts)
    written = None
    if repair and report.repaired is not None:
        save(repair, saved_with, report.repaired)
        written = str(repair)
    if as_json:
        print_json(report.to_dict() | {"repaired_file": written})
    else:
        console().print(report)
    if repair:
        lost = f"Did not write {repair}: some values are lost, or their cause or place is unknown."
        click.echo(printable(f"Wrote {repair}.") if written else lost, err=True)
    raise SystemExit(0 if report.ok else 1)
