"""Descriptions of optimizers, with TFF's arguments and defaults."""

from dataclasses import dataclass
from typing import Any, get_args

from refimpl.descriptions.fields import Description, fraction, optional, positive
from refimpl.descriptions.schedules import PerBatch, Rate, check_rate
from refimpl.errors import check_kind, check_number


@dataclass(frozen=True)
class _Optimizer(Description):
    learning_rate: Rate | PerBatch

    checks = {
        **dict.fromkeys(["beta_1", "beta_2", "decay"], fraction),
        **dict.fromkeys(["weight_decay", "initial_preconditioner_value"], check_number),
        "learning_rate": check_rate,
        "momentum": optional(fraction),
        "epsilon": positive,
    }


@dataclass(frozen=True)
class SGD(_Optimizer):
    learning_rate: Rate | PerBatch = 0.01
    momentum: float | None = None


@dataclass(frozen=True)
class _Moments(_Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7


@dataclass(frozen=True)
class Adam(_Moments): ...


@dataclass(frozen=True)
class AdamW(_Moments):
    weight_decay: float = 0.004


@dataclass(frozen=True)
class Yogi(_Moments):
    epsilon: float = 1e-3
    initial_preconditioner_value: float = 1e-6


@dataclass(frozen=True)
class Adagrad(_Optimizer):
    initial_preconditioner_value: float = 0.1
    epsilon: float = 1e-7


@dataclass(frozen=True)
class RMSprop(_Optimizer):
    decay: float = 0.9
    epsilon: float = 1e-7


Optimizer = SGD | Adam | AdamW | Yogi | Adagrad | RMSprop


def slot_names(optimizer: Optimizer) -> tuple[str, ...]:
    """What the optimizer remembers of each weight, under TFF's names."""
    if isinstance(optimizer, SGD):
        return ("accumulator",) if optimizer.momentum else ()
    if isinstance(optimizer, Adagrad | RMSprop):
        return ("preconditioner",)
    return ("accumulator", "preconditioner")


def check_optimizer(where: str, value: Any) -> Optimizer:
    hint = "No other is supported. tff_backend.from_keras_optimizer translates Keras's."
    return check_kind(where, value, get_args(Optimizer), hint)
