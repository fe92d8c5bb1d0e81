"""TFF's optimizers. Each rule returns what to subtract from the weights `w`.

`g` is the gradient and `t` counts steps from 1. The slots `m` (TFF's accumulator) and `v`
(its preconditioner) are updated in place.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refimpl.descriptions.optimizers import SGD, Adagrad, Adam, AdamW, RMSprop, Yogi
from refimpl.weights import Array


def sgd(o: SGD, rate: float, t: int, w: Array, g: Array, m: Array | None = None) -> Array:
    """rate·g, or with momentum: m ← β·m + g, then rate·m.

    Keras keeps rate·g in m instead, which differs as soon as the rate changes.
    """
    if m is None:
        return rate * g
    m[...] = o.momentum * m + g
    return rate * m


def adagrad(o: Adagrad, rate: float, t: int, w: Array, g: Array, v: Array) -> Array:
    """v ← v + g², then rate·g/√(v + ε) (Duchi et al. 2011)."""
    v += g * g
    return rate * g / np.sqrt(v + o.epsilon)


def rmsprop(o: RMSprop, rate: float, t: int, w: Array, g: Array, v: Array) -> Array:
    """v follows g², then rate·g/(√v + ε). Keras puts ε under the root."""
    _follow(v, g * g, o.decay)
    return rate * g / (np.sqrt(v) + o.epsilon)


def adam(o: Adam | AdamW, rate: float, t: int, w: Array, g: Array, m: Array, v: Array) -> Array:
    """m follows g and v follows g², then rate·c·m/(√v + ε) (Kingma and Ba 2015, section 2)."""
    _follow(m, g, o.beta_1)
    _follow(v, g * g, o.beta_2)
    return _corrected(rate, o, t, w.dtype.type) * m / (np.sqrt(v) + o.epsilon)


def adamw(o: AdamW, rate: float, t: int, w: Array, g: Array, m: Array, v: Array) -> Array:
    """Adam's step, plus rate·λ·w (Loshchilov and Hutter 2019)."""
    return adam(o, rate, t, w, g, m, v) + rate * o.weight_decay * w


def yogi(o: Yogi, rate: float, t: int, w: Array, g: Array, m: Array, v: Array) -> Array:
    """Adam with v ← v + (1 − β₂)·sign(g² − v)·g² (Zaheer et al. 2018).

    TFF's Yogi holds its rate and both β in float32, whatever the model's dtype.
    """
    _follow(m, g, float(np.float32(o.beta_1)))
    squared = g * g
    v += (1 - float(np.float32(o.beta_2))) * np.sign(squared - v) * squared
    return _corrected(rate, o, t, np.float32) * m / (np.sqrt(v) + o.epsilon)


def _follow(average: Array, value: Array, decay: float) -> None:
    """An exponential moving average. β is rounded before 1 − β is taken, as in TFF."""
    average += (value - average) * (1 - float(average.dtype.type(decay)))


def _corrected(rate: float, o: Adam | AdamW | Yogi, t: int, real: Any) -> float:
    """rate·c, where c = √(1 − β₂ᵗ)/(1 − β₁ᵗ) makes up for m and v starting at zero."""
    first, second = (real(1) - real(math.pow(real(beta), t)) for beta in (o.beta_1, o.beta_2))
    return float(real(rate) * np.sqrt(second) / first)


RULES: dict[type, Callable[..., Array]] = {
    SGD: sgd,
    Adagrad: adagrad,
    RMSprop: rmsprop,
    Adam: adam,
    AdamW: adamw,
    Yogi: yogi,
}
