"""The `refimpl` command: finds the subcommand, and turns bad input into one message."""

import copy
import importlib
import sys
from typing import Any

import click

from refimpl.cli.paths import check_paths
from refimpl.encoding import printable, spell_out_on_standard_streams
from refimpl.errors import InputError

_COMMANDS = (
    "parity",
    "train",
    "check",
    "diff",
    "convert",
    "outputs",
    "doctor",
    "explain",
    "lessons",
)


class _BadInput(click.ClickException):
    exit_code = 2

    def format_message(self) -> str:
        return printable(self.message, sys.stderr.encoding)  # click would send UTF-8 for ASCII


def _with_path_check(command: click.Command) -> click.Command:
    @click.pass_context
    def run(context: click.Context, /, **values: Any) -> Any:
        check_paths(context)
        return context.invoke(command, **values)

    checked = copy.copy(command)
    checked.callback = run
    return checked


class _Commands(click.Group):
    """Each command is `command` in the module of its name, imported only when it is wanted."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        spell_out_on_standard_streams()
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return _with_path_check(importlib.import_module(f"refimpl.cli.{cmd_name}").command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except (InputError, ImportError, OSError) as error:
            raise _BadInput(str(error)) from error


@click.group(cls=_Commands, context_settings={"show_default": True, "max_content_width": 100})
@click.version_option(package_name="fedavg-refimpl")
def main() -> None:
    """FedAvg in pure NumPy, tested against TensorFlow Federated (TFF).

    Exit status: 0 for success, a match or a consistent run; 1 for a mismatch, no conclusion or a
    run that diverged; 2 for bad input.

    \b
    Example:
      refimpl parity
    """
