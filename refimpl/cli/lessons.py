"""`refimpl lessons`: writes the course into a folder."""

from pathlib import Path

import click

from refimpl.cli.output import console
from refimpl.teaching.course import LESSONS, write_notebooks
from refimpl.text import plural


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--solutions/--no-solutions",
    default=True,
    help="Also write a solved copy of each lesson, in DIR/solutions.",
)
def command(folder: Path, solutions: bool) -> None:
    """Write the course into DIR, as Jupyter notebooks.

    A file that is already there is never changed. To start a lesson afresh, rename or delete its
    notebook, and run this again.

    \b
    Examples:
      refimpl lessons course
      refimpl lessons handout --no-solutions
    """
    folder = folder.expanduser()
    _write(folder, solved=False)
    if solutions:
        _write(folder / "solutions", solved=True)
    elif (folder / "solutions").exists():
        _say(f"{folder / 'solutions'} is still there. Move it before you hand this out.")
    _say("Open the notebooks in Jupyter, such as `jupyter lab`, and start with lesson 1.")


def _write(folder: Path, *, solved: bool) -> None:
    written = write_notebooks(folder, solved=solved)
    kept = f", and kept {len(LESSONS) - written} already there" if written < len(LESSONS) else ""
    _say(f"{folder}: wrote {plural(written, 'solution' if solved else 'lesson')}{kept}.")


def _say(line: str) -> None:
    console().print(line, soft_wrap=True)  # so that a path stays in one piece
