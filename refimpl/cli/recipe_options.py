"""The options that choose a command's algorithm and its settings."""

import ast
from typing import Any

import click

from refimpl.cli.groups import option_group
from refimpl.descriptions import schedules
from refimpl.errors import InputError
from refimpl.recipe_options import AGGREGATORS, ALGORITHMS, OPTIMIZERS, RecipeOptions

_SCHEDULES: dict[str, Any] = {
    "linear": schedules.LinearDecay,
    "exponential": schedules.ExponentialDecay,
    "inverse-time": schedules.InverseTimeDecay,
    "piecewise": schedules.PiecewiseConstantDecay,
    "cosine": schedules.CosineDecay,
}
_RATE_FORMS = (
    "a number, linear:FIRST,DROP,FLOOR, exponential:FIRST,ROUNDS,FACTOR, "
    "inverse-time:FIRST,ROUNDS,DECAY, cosine:FIRST,ROUNDS or piecewise:[ROUNDS],[RATES]"
)


def _parse_rate(context: click.Context, option: click.Parameter, text: str | None) -> Any:
    if text is None:
        return None
    name, _, arguments = text.rpartition(":")
    try:
        if not name:
            return schedules.check_rate(option.opts[0], float(text))
        return _SCHEDULES[name](*ast.literal_eval(arguments + ","))
    except InputError:
        raise
    except (KeyError, SyntaxError, TypeError, ValueError):
        hint = "For example: 0.1, or exponential:0.1,1,0.95."
        raise InputError(option.opts[0], _RATE_FORMS, repr(text), hint) from None


recipe_options = option_group(
    "algorithm",
    RecipeOptions,
    click.option("--algorithm", type=click.Choice(list(ALGORITHMS)), default="fedavg"),
    click.option("--client-optimizer", type=click.Choice(list(OPTIMIZERS)), help="By default sgd."),
    click.option(
        "--client-rate",
        metavar="RATE",
        callback=_parse_rate,
        help=f"Either {_RATE_FORMS}. By default it suits the optimizer: 0.1 for sgd.",
    ),
    click.option("--server-optimizer", type=click.Choice(list(OPTIMIZERS)), default="sgd"),
    click.option(
        "--server-rate",
        metavar="RATE",
        callback=_parse_rate,
        help="Like --client-rate. By default 1 (0.1 in fedsgd), or 0.01 for adaptive optimizers.",
    ),
    click.option(
        "--weighting",
        type=click.Choice(["examples", "uniform", "unweighted"]),
        help="By default examples, or unweighted for dp.",
    ),
    click.option("--proximal-strength", type=float, help="FedProx's mu, by default 0.01."),
    click.option("--gradient-clip-norm", type=float, help="Bound each client gradient's norm."),
    click.option("--aggregator", type=click.Choice(AGGREGATORS), default="mean"),
    click.option(
        "--noise-multiplier",
        type=click.FloatRange(0),
        help="For dp: the noise on the sum, as a multiple of the clipping bound.",
    ),
    click.option(
        "--clip-norm",
        type=click.FloatRange(0, min_open=True),
        help="For dp: a fixed bound on each delta's norm. By default it adapts to their median.",
    ),
    click.option("--bits", type=click.IntRange(1, 16), help="For compression; by default 8."),
)
