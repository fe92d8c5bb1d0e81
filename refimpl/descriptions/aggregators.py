"""Descriptions of how the server combines deltas: guards in front of a mean or a user's rule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from refimpl.descriptions.fields import Description, one_of, positive
from refimpl.errors import InputError, check_kind, check_number
from refimpl.weights import Array, Weights

# A user's own rule: (the clients' deltas, their weights) -> one delta.
Rule = Callable[[list[Weights], list[float]], Sequence[Array]]


@dataclass(frozen=True)
class Mean(Description):
    """The mean that the recipe's `weighting` asks for."""


@dataclass(frozen=True)
class AdaptiveNorm(Description):
    """A bound of estimate · multiplier + increment, whose estimate tracks a quantile of the norms.

    This is TFF's `PrivateQuantileEstimationProcess.no_noise` (Andrew et al. 2021).
    """

    initial_estimate: float
    target_quantile: float
    learning_rate: float
    multiplier: float = 1.0
    increment: float = 0.0

    checks = {
        **dict.fromkeys(["initial_estimate", "learning_rate", "multiplier"], positive),
        "target_quantile": partial(check_number, high=math.nextafter(1.0, 2.0)),
        "increment": check_number,
    }


def check_aggregator(where: str, value: Any) -> "Aggregator":
    if callable(value) and not isinstance(value, type):
        return value
    hint = "No other of TFF's aggregators is supported; a function (deltas, weights) also works."
    return check_kind(where, value, (Mean, Clipping, Zeroing), hint)


@dataclass(frozen=True)
class _Guard(Description):
    norm: float | AdaptiveNorm
    inner: "Aggregator" = Mean()

    name: ClassVar[str]  # these two are the names of TFF's measurements
    count_name: ClassVar[str]
    checks = {
        "norm": lambda at, norm: norm if isinstance(norm, AdaptiveNorm) else positive(at, norm),
        "inner": check_aggregator,
        "norm_order": one_of(1, 2, math.inf),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(guard.name == self.name for guard in unwrap(self.inner)[0]):
            kind = type(self).__name__
            raise InputError(kind, f"one {kind} in a chain", "two", "Keep the tighter one.")


@dataclass(frozen=True)
class Clipping(_Guard):
    """Shrinks a delta whose Euclidean norm exceeds `norm` to that norm, and hands on to `inner`."""

    name, count_name, norm_order = "clipping", "clipped_count", 2


@dataclass(frozen=True)
class Zeroing(_Guard):
    """Zeroes a delta whose norm exceeds `norm`, and hands on to `inner`. Its weight stays."""

    norm_order: float = math.inf

    name, count_name = "zeroing", "zeroed_count"


Guard = Clipping | Zeroing
Aggregator = Mean | Guard | Rule


def robust_aggregator(*, zeroing: bool = True, clipping: bool = True) -> Aggregator:
    """TFF's `robust_aggregator`: adaptive zeroing, then adaptive clipping, then the mean."""
    aggregator: Aggregator = Mean()
    if clipping:
        aggregator = Clipping(AdaptiveNorm(1.0, 0.8, 0.2), aggregator)
    if zeroing:
        aggregator = Zeroing(AdaptiveNorm(10.0, 0.98, math.log(10), 2.0, 1.0), aggregator)
    return aggregator


def unwrap(aggregator: Aggregator) -> tuple[list[Guard], Mean | Rule]:
    """The guards from the outside in, and what lies at their centre."""
    guards = []
    while isinstance(aggregator, Clipping | Zeroing):
        guards.append(aggregator)
        aggregator = aggregator.inner
    return guards, aggregator


def clips(aggregator: Aggregator) -> bool:
    return any(isinstance(guard, Clipping) for guard in unwrap(aggregator)[0])


def initial_estimates(aggregator: Aggregator) -> dict[str, float]:
    return {
        guard.name: guard.norm.initial_estimate
        for guard in unwrap(aggregator)[0]
        if isinstance(guard.norm, AdaptiveNorm)
    }
