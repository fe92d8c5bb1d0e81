"""A run's numbers, written round by round as CSV, JSON Lines or TensorBoard scalars."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.errors import InputError, brief, check_count
from refimpl.files.atomic import real_path
from refimpl.files.log_formats import CsvLog, JsonLinesLog, TensorBoardLog
from refimpl.files.reading import FilePath

Sink = CsvLog | JsonLinesLog | TensorBoardLog
_BY_SUFFIX: dict[str, type[Sink]] = {".csv": CsvLog, ".jsonl": JsonLinesLog}


class Log:
    """Each row reaches the operating system before `write` returns, so a kill cannot lose it."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, round: int, values: Mapping[str, Any]) -> None:
        """One row. Rows may have different names, and a value of None is left out."""
        row = {
            _name(name): _number(name, value) for name, value in values.items() if value is not None
        }
        self._sink.write(check_count("the log's round", round, 0), row)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *error: object) -> None:
        """Nothing is held open between rows."""


def open_log(path: FilePath, resume_from: int | None = None) -> Log:
    """A log in a .csv file, a .jsonl file or, for any other name, a TensorBoard folder.

    A log that has rows is refused, unless `resume_from` is the first round that will be written
    now. Rows from that round on move to a file `superseded` beside the rest, so none repeats.
    """
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    sink = _BY_SUFFIX.get(path.suffix.lower(), TensorBoardLog)(path)
    if resume_from is not None:
        sink.keep_before(check_count("resume_from", resume_from, 0))
    elif sink.has_rows():
        hint = "Choose another name or delete it; only a resumed run adds to a log."
        raise InputError(str(path), "a new log", "one that exists", hint)
    return Log(sink)


def is_folder_log(path: Path) -> bool:
    return path.suffix.lower() not in _BY_SUFFIX


def check_log_folder(path: Path) -> None:
    if path.is_file():
        hint = "Name a .csv or .jsonl file, or a folder for TensorBoard."
        raise InputError(str(path), "a folder", "a file", hint)


def belongs_to_log(log: Path, file: Path) -> bool:
    """Whether the log at `log` may write to `file`, a real path other than the log's own."""
    if is_folder_log(log):
        inside = file.parent == real_path(log)
        return inside and (file.name == "superseded" or "tfevents" in file.name)
    return file == real_path(f"{log}.superseded")


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name.isprintable() or name in ("", "round"):
        expected = "a name on one line, other than 'round'"
        raise InputError("the log", expected, brief(name), "The round is written for you.")
    return name


def _number(name: str, value: Any) -> float:
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if not isinstance(value, int | float):
        raise InputError(f"the log, {name}", "one number", brief(value), "Log each number apart.")
    return int(value) if isinstance(value, int) else value
