"""Writes traces: python -m parity_tests.foreign OUT --seeds 0 90"""

from itertools import cycle
from pathlib import Path

import click

from parity_tests.foreign import ARCHITECTURES, BUGS, DROPOUTS, FRAMEWORKS, make_plan, run


@click.command()
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seeds", type=(int, int), required=True, metavar="FIRST END", help="Without END.")
@click.option("--data", envvar="REFIMPL_DATA", required=True, help="The folder of public data.")
@click.option("--bug", "bugs", type=click.Choice(list(BUGS)), multiple=True, help="Taken in turn.")
@click.option("--framework", type=click.Choice(FRAMEWORKS), multiple=True)
@click.option("--model", type=click.Choice(list(ARCHITECTURES)), multiple=True)
@click.option("--dropout", type=click.Choice(DROPOUTS), multiple=True)
@click.option("--dropout-rate", type=float, multiple=True)
def main(out, seeds, data, bugs, **choices):
    """Write one trace for each seed into OUT, and keep those already there.

    The seed draws each choice from the values given for it, or else from all.
    """
    out.mkdir(parents=True, exist_ok=True)
    pins = {name: values for name, values in choices.items() if values}
    for seed, bug in zip(range(*seeds), cycle(bugs or [None])):
        plan = make_plan(seed, bug, **pins)
        path = out / f"{plan.name}.trace"
        if not path.exists():
            run(plan, data).save(path)
        click.echo(path)


if __name__ == "__main__":
    main()
