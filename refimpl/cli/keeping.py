"""What `refimpl train` keeps on disk while it runs: the checkpoint, and the logs."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from refimpl.backend import State
from refimpl.cli.groups import option_group
from refimpl.cli.output import console
from refimpl.cli.paths import LogOutput, Output
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError
from refimpl.files.checkpoints import load_checkpoint, save_checkpoint
from refimpl.files.logs import open_log

_RUNNING_PER_SAVING = 20  # so checkpoints take at most a twentieth of the run


@dataclass(frozen=True)
class KeepOptions:
    checkpoint: str | None
    resume: bool
    logs: tuple[str, ...]


class Keeper:
    """`settings` is all, besides the recipe, that a resumed run must share with the first."""

    def __init__(self, options: KeepOptions, recipe: Recipe, settings: Mapping[str, Any]) -> None:
        self.options, self.recipe, self.settings = options, recipe, settings
        self.logs: list[Any] = []
        self.next_save = 0.0

    def resumed_state(self) -> State | None:
        path = self.options.checkpoint
        if self.options.resume:
            if path is None:
                raise InputError("--resume", "--checkpoint FILE too", "none", "Name the file.")
            return load_checkpoint(path, self.recipe, self.settings).state
        if path and Path(path).exists():
            hint = "Add --resume to continue that run, or choose another name."
            raise InputError("--checkpoint", "a new file", f"{path}, which exists", hint)
        return None

    @contextlib.contextmanager
    def keeping(self, state: State) -> Iterator[None]:
        """Whatever ends the block, Ctrl-C too, the last whole round is saved."""
        self.state = state
        resume_from = state.round if self.options.resume else None
        with contextlib.ExitStack() as stack:
            self.logs = [stack.enter_context(open_log(p, resume_from)) for p in self.options.logs]
            self._save(self.options.checkpoint)
            try:
                yield
            except KeyboardInterrupt:
                path = self.options.checkpoint or time.strftime("checkpoint-%Y%m%d-%H%M%S.npz")
                self._save(path)
                console(stderr=True).print(
                    f"Stopped before round {self.state.round}. To go on, repeat the command "
                    f"with: --checkpoint {path} --resume",
                    soft_wrap=True,
                )
                raise SystemExit(130) from None
            finally:
                self._save(self.options.checkpoint)

    def add(self, state: State, row: Mapping[str, Any]) -> None:
        """The log comes first, so that no checkpoint is ever ahead of it."""
        numbers = {k: len(v) if isinstance(v, list) else v for k, v in row.items() if k != "round"}
        for log in self.logs:
            log.write(row["round"], numbers | {"rejected": int(row["rejected"])})
        self.state = state
        if time.monotonic() >= self.next_save:
            self._save(self.options.checkpoint)

    def _save(self, path: str | None) -> None:
        if path:
            began = time.monotonic()
            save_checkpoint(path, self.state, self.recipe, self.settings)
            self.next_save = began + _RUNNING_PER_SAVING * (time.monotonic() - began)


keep_options = option_group(
    "keep",
    KeepOptions,
    click.option(
        "--checkpoint",
        metavar="FILE",
        type=Output(),
        help="Keep the run's whole state in this file.",
    ),
    click.option("--resume", is_flag=True, help="Go on from --checkpoint, bit for bit."),
    click.option(
        "--log",
        "logs",
        metavar="PATH",
        type=LogOutput(),
        multiple=True,
        help="A .csv or .jsonl file, or a TensorBoard folder. May be repeated.",
    ),
)
