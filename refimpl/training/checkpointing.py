"""What a run keeps on disk while it runs, and what it must share with the run that it resumes."""

import contextlib
import functools
import hashlib
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from refimpl.backend import State
from refimpl.data.clients import Clients
from refimpl.data.federation import Federation
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError
from refimpl.files.atomic import locked, real_path
from refimpl.files.checkpoints import load_checkpoint, save_checkpoint
from refimpl.files.logs import Log, open_log
from refimpl.files.reading import reporting_damage
from refimpl.report.history import History, Record
from refimpl.training.rounds import Row

_RUNNING_PER_SAVING = 20  # so checkpoints take at most a twentieth of the run
_PATHS = ("data", "test_data")  # the settings that say where the data is, and not what it is


@dataclass(frozen=True)
class CheckpointOptions:
    checkpoint: str | None = None
    resume: bool = False
    logs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.resume and self.checkpoint is None:
            raise InputError("--resume", "--checkpoint FILE too", "none", "Name the file.")

    def saved_settings(self) -> dict[str, Any] | None:
        """The settings of the run that will be resumed, if there is one."""
        if self.checkpoint and self.resume:
            return load_checkpoint(self.checkpoint).settings
        return None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run before `round`, and `checkpoint` holds it."""

    def __init__(self, round: int, checkpoint: str) -> None:
        super().__init__(round, checkpoint)
        self.round = round
        self.checkpoint = checkpoint


class Checkpointer:
    """Keeps the state, the `history` and the logs of a run on disk, in step with each other.

    `settings` is whatever decides the run besides the recipe and the data's content.
    """

    def __init__(
        self,
        options: CheckpointOptions,
        recipe: Recipe,
        federation: Federation,
        settings: Mapping[str, Any],
        history: History,
    ) -> None:
        self.options = options
        self.recipe = recipe
        self.federation = federation
        self.settings = settings
        self.history = history
        self._logs: list[Log] = []
        self._next_save = 0.0

    @contextlib.contextmanager
    def running(self, start: State) -> Iterator[State]:
        """Yields the state to go on from. However the block ends, its last round is saved."""
        path = self.options.checkpoint
        with locked(path) if path else contextlib.nullcontext():
            if path and self.options.resume:
                start = self._resume(path)
            elif path and Path(path).exists():
                hint = "Add --resume to continue that run, or choose another name."
                raise InputError("--checkpoint", "a new file", f"{path}, which exists", hint)
            resume_from = start.round if self.options.resume else None
            self._logs = [open_log(log, resume_from) for log in self.options.logs]
            self._state = start
            try:
                self._save(path)
                yield start
            except KeyboardInterrupt:
                path = path or _new_checkpoint_name()
                raise Interrupted(self._state.round, path) from None
            finally:
                self._save(path)

    def add(self, state: State, row: Row) -> None:
        """The log comes first, so that no checkpoint is ever ahead of it."""
        numbers = {
            name: len(value) if isinstance(value, list) else value  # of dropped and empty clients
            for name, value in row.items()
            if name != "round"
        }
        for log in self._logs:
            log.write(row["round"], numbers)
        self._state = state
        if time.monotonic() >= self._next_save:
            self._save(self.options.checkpoint)

    def _save(self, path: str | None) -> None:
        if path:
            digests = self._digests  # slow only the first time, so it is not timed
            began = time.monotonic()
            extras = {"digests": digests, "record": msgspec.to_builtins(self.history.record)}
            extras["preprocessing"] = self.federation.preprocessing.to_json()
            save_checkpoint(path, self._state, self.recipe, self.settings, extras=extras)
            self._next_save = began + _RUNNING_PER_SAVING * (time.monotonic() - began)

    def _resume(self, path: str) -> State:
        saved = load_checkpoint(path)
        with reporting_damage(path, "a whole checkpoint"):
            digests = msgspec.convert(saved.extras.get("digests", {}), dict[str, str])
            record = msgspec.convert(saved.extras.get("record", {}), Record, str_keys=True)

        # An option that is newer than the checkpoint is not in it, and so cannot be compared.
        settings = {name: self.settings.get(name) for name in [*saved.settings, *_PATHS]}
        for name in _PATHS:
            if digests or _same_path(settings[name], saved.settings.get(name)):
                settings[name] = saved.settings.get(name)
        load_checkpoint(path, self.recipe, settings)  # refuses another recipe or other settings
        for part, digest in digests.items():
            if self._digests.get(part) != digest:
                raise InputError(
                    path,
                    f"the {part} data that the run began with ({digest})",
                    f"other data ({self._digests.get(part)})",
                    "Pass the same data and options, or start a new run from this file's weights.",
                )
        self.history.record = record
        return saved.state

    @functools.cached_property
    def _digests(self) -> dict[str, str]:
        return {"training": _digest(self.federation.train), "test": _digest(self.federation.test)}


def _digest(clients: Clients) -> str:
    """Stands for the clients' ids and examples, wherever and however they were stored."""
    digest = hashlib.sha256()
    if not clients.info.in_memory:  # parsing a whole database would take minutes
        with Path(clients.info.where).open("rb") as file:
            while chunk := file.read(2**20):
                digest.update(chunk)
        return f"a file with SHA-256 {digest.hexdigest()[:16]}"
    count = 0
    for client, examples in clients.items():
        count += len(examples)
        digest.update(f"{client} {examples.x.shape} {examples.y.shape}".encode(errors="replace"))
        for array in (examples.x, examples.y):
            digest.update(np.ascontiguousarray(array, np.float64).tobytes())
    return f"{count:,} examples with SHA-256 {digest.hexdigest()[:16]}"


def _same_path(one: object, other: object) -> bool:
    return isinstance(one, str) and isinstance(other, str) and real_path(one) == real_path(other)


def _new_checkpoint_name() -> str:
    """Claims the name too, since one Ctrl-C may stop several runs in the same second."""
    stem = time.strftime("checkpoint-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        name = f"{stem}.npz" if attempt == 1 else f"{stem}-{attempt}.npz"
        with contextlib.suppress(FileExistsError):
            Path(name).touch(exist_ok=False)
            break
    return name
