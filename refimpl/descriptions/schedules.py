"""Descriptions of learning rates that change. Steps count from 0.

A client's step is the round. The server's is the number of rounds that it has accepted.
`PerBatch` makes a client count batches instead. Those are TFF's three ways.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from refimpl.descriptions.fields import Description, flag, from_zero, one_of, positive
from refimpl.errors import InputError, check_count, check_kind, check_number


class _Schedule(Description):
    checks = {
        **dict.fromkeys(["initial_learning_rate", "decrement", "floor", "alpha"], check_number),
        **dict.fromkeys(["staircase", "before_use"], flag),
        "decay_steps": check_count,
        "decay_rate": positive,
        "dtype": one_of("float32", "float64"),
        "boundaries": lambda where, steps: tuple(from_zero(where, step) for step in steps),
        "values": lambda where, rates: tuple(check_number(where, rate) for rate in rates),
    }


@dataclass(frozen=True)
class LinearDecay(_Schedule):
    """The recurrence rate ← max(rate − decrement, floor), carried out in `dtype`.

    With `before_use`, step 0 already uses the first decayed rate. To follow a rate that is
    kept in a TFF state bit for bit, ask for "float32": the closed form rounds differently.
    """

    initial_learning_rate: float
    decrement: float
    floor: float = 0.0
    before_use: bool = False
    dtype: str = "float64"


@dataclass(frozen=True)
class _Decay(_Schedule):
    initial_learning_rate: float
    decay_steps: int
    decay_rate: float
    staircase: bool = False


@dataclass(frozen=True)
class ExponentialDecay(_Decay):
    """initial · decay_rate^(step / decay_steps). `staircase` rounds the quotient down."""


@dataclass(frozen=True)
class InverseTimeDecay(_Decay):
    """initial / (1 + decay_rate · step / decay_steps). `staircase` rounds the quotient down."""


@dataclass(frozen=True)
class PiecewiseConstantDecay(_Schedule):
    """values[i] while step ≤ boundaries[i], and the last value after the last boundary."""

    boundaries: Sequence[int]
    values: Sequence[float]

    def __post_init__(self) -> None:
        super().__post_init__()
        steps = list(self.boundaries)
        if not steps or steps != sorted(set(steps)) or len(self.values) != len(steps) + 1:
            raise InputError(
                "PiecewiseConstantDecay",
                "rising boundaries, and one value more than boundaries",
                f"boundaries {steps} and {len(self.values)} values",
                "For example: PiecewiseConstantDecay([9], [0.1, 0.01]).",
            )


@dataclass(frozen=True)
class CosineDecay(_Schedule):
    """Half a cosine wave, from initial to alpha · initial at `decay_steps`, then constant."""

    initial_learning_rate: float
    decay_steps: int
    alpha: float = 0.0


Schedule = LinearDecay | ExponentialDecay | InverseTimeDecay | PiecewiseConstantDecay | CosineDecay
Rate = float | Schedule | Callable[[int], float]


@dataclass(frozen=True)
class PerBatch(Description):
    """A client rate that counts batches, from 0 again for every client in every round."""

    schedule: Schedule

    checks = {
        "schedule": lambda where, value: check_kind(
            where, value, get_args(Schedule), "TFF cannot run a Python function between batches."
        )
    }


def check_rate(where: str, value: Any) -> Rate | PerBatch:
    is_rule = isinstance(value, (*get_args(Schedule), PerBatch)) or callable(value)
    return value if is_rule else check_number(where, value)


def call_rate(function: Callable[[int], float], step: int) -> float:
    """A user's own rate, which can only be checked when it is asked for."""
    return check_number(f"the learning rate of step {step}", function(step))
