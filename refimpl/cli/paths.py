"""The types of the parameters that name files, and the check that no output destroys one.

The command group calls `check_paths` before every command. A parameter of type `Output` is
written, and any other `click.Path` is read.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from refimpl.data.sources import could_be_read
from refimpl.errors import InputError
from refimpl.files.atomic import check_writable, real_path
from refimpl.files.logs import belongs_to_log, check_log_folder, is_folder_log
from refimpl.files.shards import files_listed_in


class Input(click.Path):
    """A file, or a folder that is read whole. The `names` are built in, and are not paths."""

    def __init__(self, names: Collection[str] = ()) -> None:
        super().__init__()
        self.names = names


class DataInput(Input):
    """A source of examples. In a folder, only what has the name of data is read."""


class Output(click.Path):
    """A file that is created or replaced."""


class LogOutput(Output):
    """A file, or a TensorBoard folder. The folders above it are made if they are missing."""


@dataclass(frozen=True)
class _Given:
    """One path on the command line."""

    parameter: str
    text: str
    type: click.Path

    @property
    def path(self) -> Path:
        return Path(self.text) if isinstance(self.type, Output) else Path(self.text).expanduser()

    def __str__(self) -> str:
        return f"{self.parameter} {self.text}"


def check_paths(context: click.Context) -> None:
    """Refuses an output that is an input or another output, or that cannot be written."""
    given = list(_given_paths(context))
    outputs = [each for each in given if isinstance(each.type, Output)]
    for output, other in itertools.product(outputs, given):
        if other is not output and (clash := _clash(output, other)):
            hint = "Nothing was written. Choose another path."
            raise InputError(str(output), "a file of its own", f"{clash} {other}", hint)

    logs = [real_path(each.path) for each in outputs if isinstance(each.type, LogOutput)]
    new_folders = {folder for log in logs for folder in _missing_folders(log)}
    for output in outputs:
        path = real_path(output.path)
        if isinstance(output.type, LogOutput) and is_folder_log(output.path):
            check_log_folder(output.path)
            path /= "events"
        # In a folder that a log will make, what counts is whether that folder can be made.
        while path.parent in new_folders:
            path = path.parent
        check_writable(path)


def _given_paths(context: click.Context) -> Iterator[_Given]:
    for parameter in context.command.params:
        if isinstance(parameter.type, click.Path):
            value = context.params[str(parameter.name)]
            name = parameter.opts[0]
            if isinstance(parameter, click.Argument):
                name = name.upper()
            built_in = parameter.type.names if isinstance(parameter.type, Input) else ()
            for each in value if isinstance(value, tuple) else [value]:
                if each is not None and each not in built_in:
                    yield _Given(name, str(each), parameter.type)


def _clash(output: _Given, other: _Given) -> str | None:
    """How writing `output` would harm `other`, as words to put before `other`."""
    target = real_path(output.path)
    path = real_path(other.path)
    if _same(target, path):
        return "the same one as"
    if isinstance(output.type, LogOutput) and belongs_to_log(output.path, path):
        return "a log whose files include"
    if isinstance(other.type, Output):
        holds_files = isinstance(output.type, LogOutput) and is_folder_log(output.path)
        return "the folder of" if target in path.parents and not holds_files else None
    return "one that is read as part of" if _reads(other, target) else None


def _reads(source: _Given, target: Path) -> bool:
    """Whether `target` is read along with `source`, or would be once it exists."""
    path = real_path(source.path)
    if not isinstance(source.type, DataInput):
        files = [*path.rglob("*"), *files_listed_in(Path(source.path))]
        return path in target.parents or any(_same(target, file) for file in files)
    # Links inside the folder may lead anywhere, so each file that is there is compared too.
    nearby = [*path.glob("*"), *path.glob("*/*")] if path.is_dir() else path.parent.glob("*")
    return any(could_be_read(path, file) and _same(target, file) for file in [target, *nearby])


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:  # at least one does not exist yet
        return real_path(one) == real_path(other)


def _missing_folders(log: Path) -> list[Path]:
    folders = [log, *log.parents] if is_folder_log(log) else log.parents
    return [folder for folder in folders if not folder.exists()]
