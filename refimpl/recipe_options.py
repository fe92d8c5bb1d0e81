"""The recipe that the commands' options lead to, with a default for each learning rate."""

import dataclasses
from typing import Any

from refimpl.descriptions import aggregators, optimizers, recipes, schedules
from refimpl.errors import InputError
from refimpl.problem import Problem
from refimpl.training.rounds import RoundOptions

ALGORITHMS: dict[str, Any] = {
    "fedavg": recipes.FedAvg,
    "fedprox": recipes.FedProx,
    "fedsgd": recipes.FedSGD,
    "mimelite": recipes.MimeLite,
}
OPTIMIZERS: dict[str, Any] = {
    "sgd": optimizers.SGD,
    "momentum": lambda rate: optimizers.SGD(rate, momentum=0.9),
    "nesterov": lambda rate: optimizers.SGD(rate, momentum=0.9, nesterov=True),
    "adam": optimizers.Adam,
    "adamw": optimizers.AdamW,
    "adagrad": optimizers.Adagrad,
    "rmsprop": optimizers.RMSprop,
    "yogi": optimizers.Yogi,
}
AGGREGATORS = ("mean", "median", "trimmed-mean", "robust", "secure", "compression", "dp")
_AGGREGATOR_OPTIONS = {"noise_multiplier": "dp", "clip_norm": "dp", "bits": "compression"}
_CLIENT_RATES = {"sgd": 0.1, "momentum": 0.01, "nesterov": 0.01, "adagrad": 0.05}
_ADAPTIVE_CLIENT_RATE = 0.001
_ADAPTIVE_SERVER_RATE = 0.01
_PROXIMAL_STRENGTH = 0.01

Rate = float | schedules.Schedule


@dataclasses.dataclass(frozen=True)
class RecipeOptions:
    algorithm: str = "fedavg"
    client_optimizer: str | None = None
    client_rate: Rate | None = None
    server_optimizer: str = "sgd"
    server_rate: Rate | None = None
    weighting: str | None = None
    proximal_strength: float | None = None
    gradient_clip_norm: float | None = None
    aggregator: str = "mean"
    noise_multiplier: float | None = None
    clip_norm: float | None = None
    bits: int | None = None

    def build(self, problem: Problem, plan: RoundOptions, *, decay: float = 1.0) -> recipes.Recipe:
        """`decay` applies, each round, to a client rate that the user has not chosen."""
        kind = ALGORITHMS[self.algorithm]
        fields = {field.name for field in dataclasses.fields(kind)}
        settings: dict[str, Any] = {"loss": problem.loss, "seed": plan.seed}
        for name in ("weighting", "proximal_strength", "gradient_clip_norm"):
            if name not in fields:
                self._refuse(name)
            elif (value := getattr(self, name)) is not None:
                settings[name] = value
        if client_fields := fields & {"client_optimizer", "base_optimizer"}:
            settings[client_fields.pop()] = self._client_optimizer(decay)
        else:
            self._refuse("client_optimizer")
            self._refuse("client_rate")
        if kind is recipes.FedProx:
            settings.setdefault("proximal_strength", _PROXIMAL_STRENGTH)
        if self.aggregator == "dp" and "weighting" in fields:
            settings.setdefault("weighting", "unweighted")
        settings["aggregator"] = self._aggregator(plan.cohort_size or len(problem.federation.train))
        server = self._server_optimizer(kind.server_optimizer.learning_rate)
        return kind(problem.model, server_optimizer=server, **settings)

    def _aggregator(self, cohort_size: int) -> aggregators.Aggregator:
        for name, user in _AGGREGATOR_OPTIONS.items():
            if self.aggregator != user:
                self._refuse(name, "aggregator")
        if self.aggregator == "dp":
            return self._private_mean(cohort_size)
        robust = aggregators.robust_aggregator()
        choices: dict[str, aggregators.Aggregator] = {
            "mean": aggregators.Mean(),
            "median": aggregators.Median(),
            "trimmed-mean": aggregators.TrimmedMean(),
            "robust": robust,
            "secure": aggregators.secure_aggregator(weighted=self.weighting != "unweighted"),
            "compression": aggregators.with_innermost(
                robust, aggregators.Quantized(self.bits or 8)
            ),
        }
        return choices[self.aggregator]

    def _private_mean(self, cohort_size: int) -> aggregators.Aggregator:
        """Without TFF's zeroing, whose bound adapts with no noise and so would void ε."""
        if self.noise_multiplier is None:
            hint = "No value suits every run: more noise is more private, and learns less."
            raise InputError("--aggregator dp", "--noise-multiplier", "none", hint)
        if self.clip_norm is not None:
            return aggregators.GaussianDP(self.noise_multiplier, cohort_size, self.clip_norm)
        try:
            return aggregators.dp_aggregator(self.noise_multiplier, cohort_size, zeroing=False)
        except InputError as error:
            expected = "a noise multiplier below a tenth of the cohort, for a bound that adapts"
            found = f"{self.noise_multiplier:g} and {cohort_size:,} clients"
            hint = "Fix the bound with --clip-norm, or use more clients."
            raise InputError("--aggregator dp", expected, found, hint) from error

    def _refuse(self, name: str, choice: str = "algorithm") -> None:
        """Raises if an option is given that this `choice` has no use for."""
        if getattr(self, name) is not None:
            flag = "--" + name.replace("_", "-")
            hint = f"Leave it out, or change --{choice}."
            raise InputError(f"--{choice} {getattr(self, choice)}", f"no {flag}", flag, hint)

    def _client_optimizer(self, decay: float) -> optimizers.Optimizer:
        name = self.client_optimizer or "sgd"
        if self.client_rate is not None:
            return OPTIMIZERS[name](self.client_rate)
        rate = _CLIENT_RATES.get(name, _ADAPTIVE_CLIENT_RATE)
        return OPTIMIZERS[name](rate if decay == 1 else schedules.ExponentialDecay(rate, 1, decay))

    def _server_optimizer(self, sgd_rate: float) -> optimizers.Optimizer:
        default = (
            sgd_rate
            if self.server_optimizer in ("sgd", "momentum", "nesterov")
            else _ADAPTIVE_SERVER_RATE
        )
        rate = default if self.server_rate is None else self.server_rate
        return OPTIMIZERS[self.server_optimizer](rate)
