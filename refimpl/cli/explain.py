"""`refimpl explain`: one round of a tiny problem, with every number on screen."""

from dataclasses import asdict
from typing import Any

import click

from refimpl.checking.judge.verdict import PASSING
from refimpl.cli.output import console, json_option, print_json
from refimpl.errors import check_number
from refimpl.teaching.narration import function_names, narrate, narrate_comparison
from refimpl.teaching.tff_comparison import compare_with
from refimpl.teaching.worked_round import BAD_LABELS, Problem, work_round

_MAX_EPOCHS = 100  # each adds five lines


def _rate(ctx: click.Context, option: click.Parameter, value: float) -> float:
    return check_number(option.opts[0], value)


@click.command()
@click.option(
    "--weighting",
    type=click.Choice(["examples", "uniform"]),
    default=Problem.weighting,
    help="What a client counts for in the mean.",
)
@click.option(
    "--epochs",
    type=click.IntRange(1, _MAX_EPOCHS),
    default=Problem.epochs,
    help="Passes that each client makes over its points.",
)
@click.option("--rate", default=Problem.rate, callback=_rate, help="The clients' learning rate.")
@click.option("--server-rate", default=Problem.server_rate, callback=_rate, help="The server's.")
@click.option(
    "--bad-client",
    type=click.Choice(list(BAD_LABELS)),
    help="Spoil client C's label: missing is NaN, and wild is -1000.",
)
@click.option(
    "--tff", is_flag=True, help="Run the same round in TensorFlow Federated, and compare."
)
@json_option
def command(tff: bool, as_json: bool, **settings: Any) -> None:
    """Work one round of FedAvg, with every number on screen.

    Three clients fit a line. The numbers come from the real engine, and each step names the
    function that computes it.

    \b
    Examples:
      refimpl explain
      refimpl explain --bad-client wild
      refimpl explain --weighting uniform --tff
    """
    worked = work_round(Problem(**settings))
    comparison = None
    if tff:
        from tff_backend import TffBackend

        comparison = compare_with(TffBackend(worked.problem.recipe), worked)
    if as_json:
        extras = {"functions": function_names(), "tff": comparison and asdict(comparison)}
        print_json(asdict(worked) | extras)
    else:
        console().print(narrate(worked))
        invitation = "To check it against TFF, add --tff."
        console().print(narrate_comparison(comparison) if comparison else invitation)
    if comparison and comparison.verdict not in PASSING:
        raise click.exceptions.Exit(1)
