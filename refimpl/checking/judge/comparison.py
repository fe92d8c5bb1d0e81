"""How far an observed round is from the expected one, and how far rounding could have taken it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.judge import tolerances
from refimpl.descriptions.aggregators import clips
from refimpl.descriptions.optimizers import SGD, Adagrad, RMSprop
from refimpl.descriptions.recipes import Recipe
from refimpl.files.weights import check_weights
from refimpl.weights import Array, Weights

Sizes = Mapping[str, float]  # one number for each tensor


@dataclass(frozen=True)
class TensorGap:
    """One tensor's worst element: the furthest beyond its allowance, or else the largest gap."""

    name: str
    gap: float  # infinite where the observed value is not finite
    allowance: float
    update: float  # the largest change that the reference made to this tensor
    index: tuple[int, ...]

    @property
    def ok(self) -> bool:
        return self.gap <= self.allowance

    @property
    def excess(self) -> float:
        """The gap, in allowances."""
        return self.gap / self.allowance


def compare_update(
    recipe: Recipe, before: Any, expected: Any, observed: Any, *, allowance: Weights | None = None
) -> tuple[TensorGap, ...]:
    """Each tensor's gap between two rounds that both started from `before`.

    The default allowance knows only these weights. `judge_round` knows the clients and the
    server's optimizer too, and resolves ties.
    """
    before, expected, observed = (
        check_weights(recipe.model, weights) for weights in (before, expected, observed)
    )
    updates = {name: peak(expected[name] - before[name]) for name in before.names}
    allowance = allowance or allowances(recipe, before, delta_noise(recipe, updates), roundings=16)
    return tuple(
        tensor_gap(name, expected[name], observed[name], allowance[name], updates[name])
        for name in before.names
    )


def tensor_gap(
    name: str, expected: Array, observed: Array, allowance: Array | float, update: float
) -> TensorGap:
    with np.errstate(all="ignore"):
        gaps = np.abs(observed - expected)
        # `argmax` finds a NaN first.
        worst = np.argmax(gaps if np.all(gaps <= allowance) else gaps / allowance)
    gap, index = float(gaps.flat[worst]), np.unravel_index(worst, gaps.shape)
    allowed = float(np.broadcast_to(allowance, gaps.shape)[index])
    gap = gap if math.isfinite(gap) else math.inf
    return TensorGap(name, gap, allowed, update, tuple(map(int, index)))


def worst_of(gaps: Sequence[TensorGap]) -> TensorGap:
    return max(gaps, key=lambda gap: gap.excess)


def peak(array: Array) -> float:
    return float(max(array.max(), -array.min()))


def is_adaptive(optimizer: Any) -> bool:
    return optimizer is not None and not isinstance(optimizer, SGD)


def delta_noise(recipe: Recipe, deltas: Sizes, share: float = 0.0) -> dict[str, float]:
    """What rounding in the gradients can do to deltas of these sizes."""
    if recipe.model.dtype == "float32":
        adaptive = is_adaptive(recipe.client_optimizer)
        share = tolerances.DELTA_SHARE_ADAPTIVE if adaptive else tolerances.DELTA_SHARE
    step = float(np.finfo(recipe.model.dtype).eps)
    floor = tolerances.CANCELLATION_STEPS * step * max(deltas.values())
    return {name: share * size + floor for name, size in deltas.items()}


def allowances(
    recipe: Recipe,
    before: Weights,
    noise: Sizes,
    roundings: int,
    result: RoundResult | None = None,
) -> Weights:
    """For each weight: the error of the mean delta, as the server's step passes it on."""
    limits = np.finfo(recipe.model.dtype)
    storage = tolerances.STORAGE_STEPS * float(limits.eps) * math.sqrt(roundings)

    def allowance(name: str, w: Array) -> Array:
        stored = storage * np.abs(w) + float(limits.tiny)
        gain = _server_gain(recipe, result, name) if result else 1.0
        allowed = stored + gain * (stored + noise.get(name, 0.0))
        if recipe.model.dtype == "float64":
            return np.maximum(allowed, float64_allowance(recipe, w))
        return allowed

    return Weights((name, allowance(name, w)) for name, w in before.items())


def float64_allowance(recipe: Recipe, w: Array) -> float:
    clipped = clips(recipe.aggregator)
    allowed = tolerances.WEIGHTS_AFTER_CLIPPING if clipped else tolerances.WEIGHTS["float64"]
    return allowed * max(1.0, peak(w))


def _server_gain(recipe: Recipe, result: RoundResult, name: str) -> Array | float:
    """A bound on how far the server's step moves when its deltas, past and present, move by 1."""
    optimizer, state = recipe.server_optimizer, result.state.server_optimizer
    rate, steps = result.server_learning_rate, max(state.steps, 1)
    if all(p.name != name for p in recipe.model.with_role("trainable")):
        return 1.0
    if isinstance(optimizer, SGD):
        momentum = optimizer.momentum or 0.0
        return rate * (1 - momentum**steps) / (1 - momentum)
    squares = np.abs(state.slots["preconditioner"][name])
    if isinstance(optimizer, Adagrad):
        return 2 * rate / np.sqrt(squares + optimizer.epsilon)
    if not isinstance(optimizer, RMSprop):
        rate *= math.sqrt(1 - optimizer.beta_2**steps)
    # Twice, because the error is in the root as well as above it.
    return 2 * rate / (np.sqrt(squares) + optimizer.epsilon)
