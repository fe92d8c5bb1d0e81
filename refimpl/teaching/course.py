"""Writes the lessons, which are kept as Python files, as Jupyter notebooks."""

import os
from pathlib import Path
from typing import Any

from refimpl.extras import require
from refimpl.files.atomic import replacing

LESSONS = sorted((Path(__file__).parent / "lessons").glob("[0-9]*.py"))
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}


def notebook(lesson: Path, *, solved: bool = False) -> Any:
    """With `solved`, the exercise's cell holds the solution."""
    made = require("jupytext", "lessons").read(lesson, fmt="py:percent")
    made.metadata = {"kernelspec": _KERNEL}
    for cell in made.cells:
        tags = cell.metadata.get("tags", [])
        cell.metadata = {"tags": tags} if tags else {}
        if solved and "exercise" in tags:
            cell.source = (lesson.parent / "solutions" / lesson.name).read_text("utf-8").strip()
    return made


def write_notebooks(folder: Path, *, solved: bool = False) -> int:
    """Writes those that are missing, and says how many. Any other may hold a student's work."""
    jupytext = require("jupytext", "lessons")
    folder.mkdir(parents=True, exist_ok=True)
    written = 0
    for lesson in LESSONS:
        path = folder / f"{lesson.stem}.ipynb"
        if not os.path.lexists(path):
            text = jupytext.writes(notebook(lesson, solved=solved), fmt="ipynb")
            with replacing(path) as scratch:
                scratch.write_text(text, encoding="utf-8")
            written += 1
    return written
