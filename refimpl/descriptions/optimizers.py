"""Descriptions of optimizers, with TFF's arguments and defaults."""

from dataclasses import dataclass
from typing import Any, get_args

from refimpl.descriptions.fields import Description, flag, fraction, optional
from refimpl.descriptions.schedules import PerBatch, Rate, check_rate
from refimpl.errors import InputError, check_kind, check_number


@dataclass(frozen=True)
class _Optimizer(Description):
    learning_rate: Rate | PerBatch

    checks = {
        **dict.fromkeys(["beta_1", "beta_2", "decay"], fraction),
        **dict.fromkeys(["weight_decay", "initial_preconditioner_value", "epsilon"], check_number),
        "learning_rate": check_rate,
        "momentum": optional(fraction),
        "nesterov": flag,
    }

    @property
    def slots(self) -> dict[str, float]:
        """What it remembers of each weight, under TFF's names, with their first values."""
        raise NotImplementedError(f"{type(self).__name__} must name its slots")

    @property
    def adaptive(self) -> bool:
        """Whether it divides by the size of past gradients, which magnifies rounding errors."""
        return "preconditioner" in self.slots


@dataclass(frozen=True)
class SGD(_Optimizer):
    """Gradient descent, with optional momentum.

    `nesterov` and `weight_decay` follow PyTorch's formulas, since TFF's SGD has neither.
    """

    learning_rate: Rate | PerBatch = 0.01
    momentum: float | None = None
    nesterov: bool = False
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nesterov and not self.momentum:
            raise InputError("SGD(nesterov)", "a momentum", "none", "Add one, as in momentum=0.9.")

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulator": 0.0} if self.momentum else {}


@dataclass(frozen=True)
class _Moments(_Optimizer):
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulator": 0.0, "preconditioner": 0.0}


@dataclass(frozen=True)
class Adam(_Moments):
    """Steps by the gradient's running mean over its root mean square (Kingma and Ba 2015)."""


@dataclass(frozen=True)
class AdamW(_Moments):
    """Adam with weight decay applied directly to the weights (Loshchilov and Hutter 2019)."""

    weight_decay: float = 0.004


@dataclass(frozen=True)
class Yogi(_Moments):
    """Adam with an additive update of the second moment (Zaheer et al. 2018)."""

    epsilon: float = 1e-3
    initial_preconditioner_value: float = 1e-6

    @property
    def slots(self) -> dict[str, float]:
        return {"accumulator": 0.0, "preconditioner": self.initial_preconditioner_value}


@dataclass(frozen=True)
class Adagrad(_Optimizer):
    """Divides the gradient by the root of the sum of its past squares (Duchi et al. 2011)."""

    initial_preconditioner_value: float = 0.1
    epsilon: float = 1e-7

    @property
    def slots(self) -> dict[str, float]:
        return {"preconditioner": self.initial_preconditioner_value}


@dataclass(frozen=True)
class RMSprop(_Optimizer):
    """Divides the gradient by the root of a running mean of its squares."""

    decay: float = 0.9
    epsilon: float = 1e-7

    @property
    def slots(self) -> dict[str, float]:
        return {"preconditioner": 0.0}


Optimizer = SGD | Adam | AdamW | Yogi | Adagrad | RMSprop


def check_optimizer(where: str, value: Any) -> Optimizer:
    hint = "No other is supported. tff_backend.from_keras_optimizer translates Keras's."
    return check_kind(where, value, get_args(Optimizer), hint, exact=True)
