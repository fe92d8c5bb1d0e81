"""A run's numbers, written round by round as CSV, JSON Lines or TensorBoard scalars."""

import abc
import csv
import io
import json
import math
import struct
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, SupportsFloat

import numpy as np

from refimpl.errors import InputError, brief, check_count
from refimpl.extras import require
from refimpl.files.atomic import real_path, replacing
from refimpl.files.reading import FilePath, reporting_damage

_Row = dict[str, float]
_Record = tuple[float, bytes]  # a round, and its bytes in the file
# The "rounds" of two special records, so that resuming always keeps one and never the other.
_HEADER = -math.inf
_UNFINISHED = math.inf  # a kill cut it short

_SUPERSEDED = "superseded"


class Log(abc.ABC):
    """Each row reaches the operating system before `write` returns, so a kill cannot lose it."""

    def write(self, round: int, values: Mapping[str, SupportsFloat | None]) -> None:
        """One row. Rows may have different names, and a value of None is left out."""
        row = {
            _name(name): _number(name, value) for name, value in values.items() if value is not None
        }
        self._add(check_count("the log's round", round, 0), row)

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *error: object) -> None:
        return None  # no file stays open between rows

    @abc.abstractmethod
    def _add(self, round: int, row: _Row) -> None: ...

    @abc.abstractmethod
    def has_rows(self) -> bool: ...

    @abc.abstractmethod
    def keep_before(self, round: int) -> None:
        """Moves the rows from `round` on to the file of superseded rows."""


def open_log(path: FilePath, resume_from: int | None = None) -> Log:
    """A log in a .csv file, a .jsonl file or, for any other name, a TensorBoard folder.

    A log that has rows is refused, unless `resume_from` is the first round that will be written
    now. Rows from that round on move to a file `superseded` beside the rest, so none repeats.
    """
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    log = _TensorBoardLog(path) if is_folder_log(path) else _BY_SUFFIX[path.suffix.lower()](path)
    if resume_from is not None:
        log.keep_before(check_count("resume_from", resume_from, 0))
    elif log.has_rows():
        hint = "Choose another name or delete it; only a resumed run adds to a log."
        raise InputError(str(path), "a new log", "one that exists", hint)
    return log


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
        return inside and (file.name == _SUPERSEDED or "tfevents" in file.name)
    return file == real_path(f"{log}.{_SUPERSEDED}")


class _TextLog(Log):
    """A line for each row."""

    form: ClassVar[str]  # in words, for an error

    def __init__(self, path: Path) -> None:
        self.path = path
        _append(path, b"")  # a path that cannot be written fails now, before any training

    def has_rows(self) -> bool:
        return self.path.stat().st_size > 0

    def keep_before(self, round: int) -> None:
        _cut_back(self.path, self._records(), round, Path(f"{self.path}.{_SUPERSEDED}"))

    def _records(self) -> Iterator[_Record]:
        text = self.path.read_text("utf-8-sig")
        lines = [line for line in text.splitlines() if line.strip(", \t")]
        for index, line in enumerate(lines):
            try:
                round = self._round_of(line, index)
            except (ValueError, LookupError, TypeError, csv.Error):
                if index == 0 or index < len(lines) - 1:  # a kill can cut only the last line
                    expected = f"a log as refimpl writes it, with {self.form}"
                    hint = "Restore that form, or choose another name for the log."
                    found = f"the line {line[:60]!r}"
                    raise InputError(str(self.path), expected, found, hint) from None
                round = _UNFINISHED
            yield round, f"{line}\n".encode()

    @abc.abstractmethod
    def _round_of(self, line: str, index: int) -> float: ...


class _JsonLinesLog(_TextLog):
    """One object a line. JSON has no NaN or infinity, so those are null."""

    form = "one object a line"

    def _add(self, round: int, row: _Row) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        _append(self.path, f"{json.dumps({'round': round} | finite)}\n".encode())

    def _round_of(self, line: str, index: int) -> float:
        return int(json.loads(line)["round"])


class _CsvLog(_TextLog):
    """One column a name. A name that comes late widens the table, with blanks above it."""

    form = "commas, one header that begins with `round`, and whole rounds below it"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns: list[str] = []

    def _add(self, round: int, row: _Row) -> None:
        cells = {"round": round} | {_as_text(name): value for name, value in row.items()}
        if new := [name for name in cells if name not in self.columns]:
            lines = self.path.read_bytes().splitlines()[1:]
            widened = b"".join(line + b"," * len(new) + b"\n" for line in lines)
            _replace(self.path, _csv_line([*self.columns, *new]) + widened)
            self.columns += new
        _append(self.path, _csv_line(cells.get(name, "") for name in self.columns))

    def _round_of(self, line: str, index: int) -> float:
        cells = next(csv.reader([line], skipinitialspace=True))
        if index == 0 and cells[0] == "round":
            self.columns = cells
            return _HEADER
        if len(cells) != len(self.columns):
            raise ValueError
        return int(cells[0])


_BY_SUFFIX: dict[str, type[_CsvLog | _JsonLinesLog]] = {".csv": _CsvLog, ".jsonl": _JsonLinesLog}


class _TensorBoardLog(Log):
    """TFRecord files of events.

    tensorboardX's SummaryWriter queues events, which a kill would lose. Its RecordWriter can
    neither append nor read, and waits for the disk at every flush.
    """

    def __init__(self, folder: Path) -> None:
        self.event = require("tensorboardX.proto.event_pb2", "tensorboard").Event
        self.checksum = require("tensorboardX.record_writer", "tensorboard").masked_crc32c
        check_log_folder(folder)
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.earlier = sorted(folder.glob("*.tfevents.*.refimpl"))
        # A TensorBoard that is already watching notices a new file, but not a shortened one.
        name = f"events.out.tfevents.{int(time.time())}.{len(self.earlier):04d}.refimpl"
        self.path = folder / name

    def has_rows(self) -> bool:
        return any(self.folder.glob("*tfevents*"))

    def keep_before(self, round: int) -> None:
        for path in self.earlier:
            _cut_back(path, self._records(path), round, self.folder / _SUPERSEDED)

    def _add(self, round: int, row: _Row) -> None:
        start = b"" if self.path.exists() else self._framed(file_version="brain.Event:2")
        scalars = [{"tag": name, "simple_value": value} for name, value in row.items()]
        _append(self.path, start + self._framed(step=round, summary={"value": scalars}))

    def _framed(self, **fields: Any) -> bytes:
        """A length of 8 bytes, its checksum of 4, the event, and its checksum of 4."""
        event = self.event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(event)), event)
        return b"".join(part + struct.pack("<I", self.checksum(part)) for part in parts)

    def _records(self, path: Path) -> Iterator[_Record]:
        data = path.read_bytes()
        start = 0
        while start < len(data):
            end = start + 16 + int.from_bytes(data[start : start + 8], "little")
            record = data[start:end]
            if end > len(data) or record[-4:] != struct.pack("<I", self.checksum(record[12:-4])):
                yield _UNFINISHED, data[start:]
                return
            event = self.event.FromString(record[12:-4])
            yield _HEADER if event.file_version else event.step, record
            start = end


def _name(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable() or name in ("", "round"):
        expected = "a name on one line, other than 'round'"
        raise InputError("the log", expected, brief(name), "The round is written for you.")
    return name


def _number(name: str, value: object) -> float:
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    if not isinstance(value, int | float):
        raise InputError(f"the log, {name}", "one number", brief(value), "Log each number apart.")
    return int(value) if isinstance(value, int) else value  # True becomes 1


def _as_text(name: str) -> str:
    """An apostrophe stops a spreadsheet from running a name as a formula."""
    return f"'{name}" if name[0] in "=+-@" else name


def _csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


def _replace(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def _cut_back(path: Path, records: Iterable[_Record], round: int, superseded: Path) -> None:
    with reporting_damage(path, "a log that refimpl wrote"):
        records = list(records)
    if later := [data for written, data in records if written >= round]:
        _append(superseded, b"".join(later))
    _replace(path, b"".join(data for written, data in records if written < round))
