"""`refimpl explain`: one round of a tiny problem, with every number on screen."""

import re
from dataclasses import asdict
from typing import Any

import click

from refimpl.checking.judge.verdict import PASSING
from refimpl.cli.output import console, json_option, print_json
from refimpl.errors import InputError, brief, check_number
from refimpl.teaching.narration import function_names, narrate, narrate_comparison
from refimpl.teaching.tff_comparison import compare_with
from refimpl.teaching.worked_round import BAD_LABELS, NAMES, Pair, Problem, work_rounds

_MAX_EPOCHS = 100  # each adds five lines
_MAX_ROUNDS = 1000
_MAX_STEPS = 100_000  # all are kept, for --json
_MAX_SIZE = 1e12  # of a number, so that the first losses are far from an overflow
_PAIRS = "Write pairs such as '1,3 2.5,5' or '(1, 3) (2.5, 5)', with a dot for decimals."


def _rate(ctx: click.Context, option: click.Parameter, value: float) -> float:
    return check_number(option.opts[0], value)


def _pairs(where: str, text: str) -> tuple[Pair, ...]:
    # Brackets and the sign − are allowed so that what this command prints can be pasted back.
    plain = re.sub(r"\),?|[(;]", " ", text.replace("−", "-"))
    words = ",".join(part.strip() for part in plain.split(",")).split()
    return tuple(_pair(where, word) for word in words or [""])


def _pair(where: str, word: str) -> Pair:
    try:
        one, other = map(float, word.split(","))
    except ValueError:
        raise InputError(where, "two numbers with a comma between", brief(word), _PAIRS) from None
    for number in (one, other):
        check_number(where, number, -_MAX_SIZE, _MAX_SIZE)
    return one, other


def _points(ctx: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Any:
    if len(texts) > len(NAMES):
        hint = "For more, use `refimpl train`."
        raise InputError("--points", f"at most {len(NAMES)} clients", str(len(texts)), hint)
    named = zip(NAMES, texts, strict=False)
    return tuple(_pairs(f"--points of {name}", text) for name, text in named) or Problem.points


def _start(ctx: click.Context, option: click.Parameter, text: str) -> Pair:
    return _pair("--start", text.replace("−", "-").strip("() "))


@click.command()
@click.option(
    "--points",
    metavar="'X,Y X,Y ...'",
    multiple=True,
    callback=_points,
    help="One client's own points. Give it once for each client.",
)
@click.option("--start", metavar="W,B", default="1,0", callback=_start, help="The first line.")
@click.option(
    "--rounds",
    type=click.IntRange(1, _MAX_ROUNDS),
    default=Problem.rounds,
    help="The first is shown in full, and the others as one line each.",
)
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=Problem.batch_size,
    help="Points in each of a client's steps.",
)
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
    help="Spoil the last client's first label: missing is NaN, and wild is -1000.",
)
@click.option(
    "--tff", is_flag=True, help="Run the same round in TensorFlow Federated, and compare."
)
@json_option
def command(tff: bool, as_json: bool, **settings: Any) -> None:
    """Work one round of FedAvg, with every number on screen.

    A few clients fit a line. The numbers come from the real engine, and each step names the
    function that computes it.

    \b
    Examples:
      refimpl explain
      refimpl explain --points '0,1 1,3' --points '2,4' --rounds 10
      refimpl explain --bad-client wild
      refimpl explain --weighting uniform --tff
    """
    problem = Problem(**settings)
    if (steps := problem.rounds * sum(map(len, problem.cohort.values()))) > _MAX_STEPS:
        hint = "Ask for fewer --rounds or --epochs, or use `refimpl train`."
        raise InputError("explain", f"at most {_MAX_STEPS:,} local steps", f"{steps:,}", hint)
    rounds = work_rounds(problem)
    comparison = None
    if tff:
        from tff_backend import TffBackend

        comparison = compare_with(TffBackend(problem.recipe), rounds)
    if as_json:
        extras = {"functions": function_names(), "tff": comparison and asdict(comparison)}
        first, *later = map(asdict, rounds)
        print_json(first | {"later_rounds": later} | extras)
    else:
        console().print(narrate(rounds))
        invitation = "To check it against TFF, add --tff."
        console().print(narrate_comparison(comparison) if comparison else invitation)
    if comparison and comparison.verdict not in PASSING:
        raise click.exceptions.Exit(1)
