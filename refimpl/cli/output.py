"""How every command prints: for people, or as JSON."""

import json
import math
from typing import Any

import click
from rich.console import Console

from refimpl.cli.paths import Output
from refimpl.extras import require

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead.")


def _ready_for_report(context: click.Context, option: click.Parameter, path: str | None) -> Any:
    """Fails before the run, not after it."""
    if path:
        require("plotly", "report")
        require("jinja2", "report")
    return path


report_option = click.option(
    "--report",
    metavar="FILE.html",
    type=Output(),
    callback=_ready_for_report,
    help="Also write one page of plots, which works offline.",
)


def console(*, stderr: bool = False) -> Console:
    """Markup is off, so that users' names print as they are. Pipes get lines of full width."""
    settings: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    plain = Console(stderr=stderr, **settings)
    return plain if plain.is_terminal else Console(stderr=stderr, width=120, **settings)


def print_json(value: Any) -> None:
    click.echo(json.dumps(_strict(value), indent=2, default=str))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
