"""Descriptions of starting values, with Keras's names. A seed gives Keras 2.14's own numbers."""

from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from refimpl.descriptions.fields import (
    Description,
    any_number,
    from_zero,
    one_of,
    optional,
    positive,
)
from refimpl.errors import check_choice, check_kind


class _Initializer(Description):
    checks = {
        **dict.fromkeys(["value", "minval", "maxval", "mean", "gain"], any_number),
        **dict.fromkeys(["stddev", "scale"], positive),
        "mode": one_of("fan_in", "fan_out", "fan_avg"),
        "distribution": one_of("truncated_normal", "untruncated_normal", "uniform"),
        "name": lambda where, name: str(name),
        "seed": optional(from_zero),
    }


@dataclass(frozen=True)
class Constant(_Initializer):
    """The same value everywhere."""

    value: float = 0.0


@dataclass(frozen=True)
class RandomUniform(_Initializer):
    """A uniform distribution from `minval` to `maxval`."""

    minval: float = -0.05
    maxval: float = 0.05
    seed: int | None = None


@dataclass(frozen=True)
class RandomNormal(_Initializer):
    """A normal distribution."""

    mean: float = 0.0
    stddev: float = 0.05
    seed: int | None = None


@dataclass(frozen=True)
class TruncatedNormal(_Initializer):
    """A normal distribution, drawn again wherever it lands beyond two standard deviations."""

    mean: float = 0.0
    stddev: float = 0.05
    seed: int | None = None


@dataclass(frozen=True)
class VarianceScaling(_Initializer):
    """Values of variance `scale / fan`, the family of Glorot, He and LeCun."""

    scale: float = 1.0
    mode: str = "fan_in"
    distribution: str = "truncated_normal"
    seed: int | None = None


@dataclass(frozen=True)
class Orthogonal(_Initializer):
    """A matrix with orthonormal rows or columns, times `gain` (Saxe et al. 2014)."""

    gain: float = 1.0
    seed: int | None = None


@dataclass(frozen=True)
class Unknown(_Initializer):
    """One of Keras's that has no twin here. That matters only if its weights are not given."""

    name: str


Initializer = (
    Constant
    | RandomUniform
    | RandomNormal
    | TruncatedNormal
    | VarianceScaling
    | Orthogonal
    | Unknown
)

GlorotUniform = partial(VarianceScaling, 1.0, "fan_avg", "uniform")
GlorotNormal = partial(VarianceScaling, 1.0, "fan_avg", "truncated_normal")
HeUniform = partial(VarianceScaling, 2.0, "fan_in", "uniform")
HeNormal = partial(VarianceScaling, 2.0, "fan_in", "truncated_normal")
LecunUniform = partial(VarianceScaling, 1.0, "fan_in", "uniform")
LecunNormal = partial(VarianceScaling, 1.0, "fan_in", "truncated_normal")

BY_NAME: dict[str, Initializer] = {
    "zeros": Constant(0.0),
    "ones": Constant(1.0),
    "uniform": RandomUniform(),
    "random_uniform": RandomUniform(),
    "random_normal": RandomNormal(),
    "truncated_normal": TruncatedNormal(),
    "glorot_uniform": GlorotUniform(),
    "glorot_normal": GlorotNormal(),
    "orthogonal": Orthogonal(),
    "he_uniform": HeUniform(),
    "he_normal": HeNormal(),
    "lecun_uniform": LecunUniform(),
    "lecun_normal": LecunNormal(),
}


def check_initializer(where: str, value: Any) -> Initializer:
    if isinstance(value, str):
        return BY_NAME[check_choice(where, value, BY_NAME)]
    hint = "Use a name such as 'he_normal', or a record from refimpl.initializers."
    return check_kind(where, value, get_args(Initializer), hint, exact=True)
