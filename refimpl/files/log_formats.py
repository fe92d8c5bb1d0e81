"""The three kinds of log: how each appends a row, and how it is cut back for a resumed run."""

import csv
import io
import json
import math
import struct
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.atomic import replacing
from refimpl.files.reading import reporting_damage

Row = dict[str, float]
Record = tuple[float, bytes]  # a round and its bytes
_HEADER, _TORN = -math.inf, math.inf  # as rounds: always kept, and never kept


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


def _replace(path: Path, data: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def _cut_back(path: Path, records: Iterable[Record], round: int, superseded: Path) -> None:
    with reporting_damage(path, "a log that refimpl wrote"):
        records = list(records)
    if later := [data for written, data in records if written >= round]:
        _append(superseded, b"".join(later))
    _replace(path, b"".join(data for written, data in records if written < round))


class _TextLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        _append(path, b"")  # a path that cannot be written fails now, before any training

    def has_rows(self) -> bool:
        return self.path.stat().st_size > 0

    def keep_before(self, round: int) -> None:
        superseded = self.path.with_name(f"{self.path.name}.superseded")
        _cut_back(self.path, self._records(), round, superseded)

    def _records(self) -> Iterator[Record]:
        lines = list(filter(str.strip, self.path.read_text("utf-8-sig").splitlines()))
        for index, line in enumerate(lines):
            try:
                round = self._round_of(line, index)
            except (ValueError, LookupError, TypeError):
                if index == 0 or index < len(lines) - 1:  # a kill can tear only the last line
                    raise InputError(
                        str(self.path),
                        "a log that refimpl wrote",
                        f"the line {line[:60]!r}",
                        "Choose another name for the log.",
                    ) from None
                round = _TORN
            yield round, f"{line}\n".encode()

    def _round_of(self, line: str, index: int) -> float:
        raise NotImplementedError


class JsonLinesLog(_TextLog):
    """One object a line. JSON has no NaN or infinity, so those are null."""

    def write(self, round: int, row: Row) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
        _append(self.path, f"{json.dumps({'round': round} | finite)}\n".encode())

    def _round_of(self, line: str, index: int) -> float:
        return int(json.loads(line)["round"])


class CsvLog(_TextLog):
    """One column a name. A name that comes late widens the table, with blanks above it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.columns: list[str] = []

    def write(self, round: int, row: Row) -> None:
        # The apostrophe stops a spreadsheet from running a name as a formula.
        cells = {"round": round} | {"'" * (n[0] in "=+-@") + n: value for n, value in row.items()}
        if new := [name for name in cells if name not in self.columns]:
            rows = self.path.read_bytes().splitlines()[1:]
            widened = b"".join(row + b"," * len(new) + b"\n" for row in rows)
            _replace(self.path, _csv_line([*self.columns, *new]) + widened)
            self.columns += new
        _append(self.path, _csv_line(cells.get(name, "") for name in self.columns))

    def _round_of(self, line: str, index: int) -> float:
        try:
            cells = next(csv.reader([line]))
        except csv.Error as error:
            raise ValueError from error
        if index == 0 and cells[0] == "round":
            self.columns = cells
            return _HEADER
        if len(cells) != len(self.columns):
            raise ValueError
        return int(cells[0])


def _csv_line(cells: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line, lineterminator="\n").writerow(cells)
    return line.getvalue().encode()


class TensorBoardLog:
    """TFRecord files of events. tensorboardX's own writer queues them, which a kill would lose."""

    def __init__(self, folder: Path) -> None:
        self.event = require("tensorboardX.proto.event_pb2", "tensorboard").Event
        self.checksum = require("tensorboardX.record_writer", "tensorboard").masked_crc32c
        if folder.is_file():
            hint = "Name a .csv or .jsonl file, or a folder for TensorBoard."
            raise InputError(str(folder), "a folder", "a file", hint)
        folder.mkdir(exist_ok=True)
        self.folder, self.earlier = folder, sorted(folder.glob("*.tfevents.*.refimpl"))
        # A TensorBoard that is already watching notices a new file, but not a shortened one.
        name = f"events.out.tfevents.{int(time.time())}.{len(self.earlier):04d}.refimpl"
        self.path = folder / name

    def has_rows(self) -> bool:
        return any(self.folder.glob("*tfevents*"))

    def keep_before(self, round: int) -> None:
        for path in self.earlier:
            _cut_back(path, self._records(path), round, self.folder / "superseded")

    def write(self, round: int, row: Row) -> None:
        events: list[Any] = [] if self.path.exists() else [{"file_version": "brain.Event:2"}]
        scalars = [{"tag": name, "simple_value": value} for name, value in row.items()]
        events.append({"step": round, "summary": {"value": scalars}})
        _append(self.path, b"".join(map(self._framed, events)))

    def _framed(self, fields: dict[str, Any]) -> bytes:
        data = self.event(wall_time=time.time(), **fields).SerializeToString()
        parts = (struct.pack("<Q", len(data)), data)
        return b"".join(part + struct.pack("<I", self.checksum(part)) for part in parts)

    def _records(self, path: Path) -> Iterator[Record]:
        """Each is a length of 8 bytes, its checksum of 4, the event, and its checksum of 4."""
        data, start = path.read_bytes(), 0
        while start < len(data):
            end = start + 16 + int.from_bytes(data[start : start + 8], "little")
            record = data[start:end]
            if end > len(data) or record[-4:] != struct.pack("<I", self.checksum(record[12:-4])):
                yield _TORN, data[start:]
                return
            event = self.event.FromString(record[12:-4])
            yield _HEADER if event.file_version else event.step, record
            start = end
