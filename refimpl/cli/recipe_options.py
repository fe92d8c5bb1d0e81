"""The options that choose an algorithm and its settings, and the recipe that they lead to."""

import ast
import dataclasses
from typing import Any

import click

from refimpl.cli.groups import option_group
from refimpl.cli.model_options import Problem
from refimpl.descriptions import aggregators, optimizers, recipes, schedules
from refimpl.errors import InputError

_ALGORITHMS: dict[str, Any] = {
    "fedavg": recipes.FedAvg,
    "fedprox": recipes.FedProx,
    "fedsgd": recipes.FedSGD,
    "mimelite": recipes.MimeLite,
}
_OPTIMIZERS: dict[str, Any] = {
    "sgd": optimizers.SGD,
    "momentum": lambda rate: optimizers.SGD(rate, momentum=0.9),
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "adagrad": optimizers.Adagrad,
    "rmsprop": optimizers.RMSprop,
    "yogi": optimizers.Yogi,
}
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


@dataclasses.dataclass(frozen=True)
class RecipeOptions:
    algorithm: str
    client_optimizer: str | None
    client_rate: Any
    server_optimizer: str
    server_rate: Any
    weighting: str | None
    proximal_strength: float | None
    gradient_clip_norm: float | None
    aggregator: str

    def build(self, problem: Problem, seed: int, *, decay: float = 1.0) -> recipes.Recipe:
        """`decay` applies, each round, to a client rate that the user has not chosen."""
        kind = _ALGORITHMS[self.algorithm]
        fields = {field.name for field in dataclasses.fields(kind)}
        client_field = next(iter(fields & {"client_optimizer", "base_optimizer"}), None)
        optional = ("weighting", "proximal_strength", "gradient_clip_norm")
        settings = {name: value for name in optional if (value := getattr(self, name)) is not None}
        for name in (*optional, "client_optimizer", "client_rate"):
            applies = client_field if name.startswith("client") else name in fields
            if getattr(self, name) is not None and not applies:
                flag, hint = "--" + name.replace("_", "-"), "Leave it out, or change --algorithm."
                raise InputError(f"--algorithm {self.algorithm}", f"no {flag}", flag, hint)

        if client_field:
            settings[client_field] = self._client_optimizer(decay)
        if kind is recipes.FedProx:
            settings.setdefault("proximal_strength", 0.01)
        if self.aggregator == "robust":
            settings["aggregator"] = aggregators.robust_aggregator()
        usual = kind.server_optimizer.learning_rate if self.server_optimizer in _PLAIN else 0.01
        rate = usual if self.server_rate is None else self.server_rate
        server = _OPTIMIZERS[self.server_optimizer](rate)
        return kind(
            problem.model, server_optimizer=server, loss=problem.loss, seed=seed, **settings
        )

    def _client_optimizer(self, decay: float) -> optimizers.Optimizer:
        name, rate = self.client_optimizer or "sgd", self.client_rate
        if rate is None:
            rate = {"sgd": 0.1, "momentum": 0.01, "adagrad": 0.05}.get(name, 0.001)
            rate = rate if decay == 1 else schedules.ExponentialDecay(rate, 1, decay)
        return _OPTIMIZERS[name](rate)


_PLAIN = ("sgd", "momentum")

recipe_options = option_group(
    "algorithm",
    RecipeOptions,
    click.option("--algorithm", type=click.Choice(list(_ALGORITHMS)), default="fedavg"),
    click.option(
        "--client-optimizer", type=click.Choice(list(_OPTIMIZERS)), help="By default sgd."
    ),
    click.option(
        "--client-rate",
        metavar="RATE",
        callback=_parse_rate,
        help=f"Either {_RATE_FORMS}. By default it suits the optimizer: 0.1 for sgd.",
    ),
    click.option("--server-optimizer", type=click.Choice(list(_OPTIMIZERS)), default="sgd"),
    click.option(
        "--server-rate",
        metavar="RATE",
        callback=_parse_rate,
        help="Like --client-rate. By default 1 (0.1 in fedsgd), or 0.01 for adaptive optimizers.",
    ),
    click.option(
        "--weighting",
        type=click.Choice(["examples", "uniform", "unweighted"]),
        help="By default examples.",
    ),
    click.option("--proximal-strength", type=float, help="FedProx's mu, by default 0.01."),
    click.option("--gradient-clip-norm", type=float, help="Bound each client gradient's norm."),
    click.option("--aggregator", type=click.Choice(["mean", "robust"]), default="mean"),
)
