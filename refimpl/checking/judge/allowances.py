"""How far plain rounding can move each number of a round. docs/matching.md gives the reasons."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.gaps import peak
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.aggregators import built_in_parts
from refimpl.descriptions.recipes import Recipe
from refimpl.weights import Array

Sizes = Mapping[str, float]  # one number for each tensor


def partly_float32(recipe: Recipe) -> bool:
    """Whether TFF works out some of this recipe's weights in float32."""
    parts = built_in_parts(recipe.aggregator)
    return recipe.model.dtype == "float32" or any(part.float32_in_tff for part in parts)


def fixed_allowance(recipe: Recipe, quantity: Quantity, expected: Array) -> float:
    """The proof's allowance: absolute for values up to 1, and relative above."""
    tolerance = tolerances.WEIGHTS[recipe.model.dtype]
    if quantity.kind == "metric":
        tolerance = tolerances.METRICS
    elif partly_float32(recipe):
        tolerance = max(tolerance, tolerances.WEIGHTS_AFTER_CLIPPING)
    size = peak(expected)
    return tolerance * (max(1.0, size) if math.isfinite(size) else 1.0)


def delta_errors(variant: Variant, sizes: Sizes) -> dict[str, float]:
    """What rounding in the gradients can do to deltas whose largest values are `sizes`."""
    recipe = variant.recipe
    relative = variant.slack
    if recipe.model.dtype == "float32":
        adaptive = recipe.client_optimizer and recipe.client_optimizer.adaptive
        relative = tolerances.DELTA_ERROR_ADAPTIVE if adaptive else tolerances.DELTA_ERROR
    ulp = float(np.finfo(recipe.model.dtype).eps)
    floor = tolerances.CANCELLATION_ULPS * ulp * max(sizes.values())
    return {name: relative * size + floor for name, size in sizes.items()}


@dataclass(frozen=True)
class ScaledAllowances:
    """Allowances that follow the size of the round's update, which is far below the weights'."""

    variant: Variant
    result: RoundResult
    expected: Observation
    mean_errors: Sizes  # of the mean delta

    def of(self, quantity: Quantity) -> Array | float:
        recipe = self.variant.recipe
        fixed = fixed_allowance(recipe, quantity, self.expected.values[quantity])
        if quantity.kind == "metric":
            return fixed
        scaled = self._of_weights(quantity) if quantity.kind == "weights" else self._other(quantity)
        return np.maximum(scaled, fixed) if recipe.model.dtype == "float64" else scaled

    def _storage_error(self, name: str) -> Array:
        """A weight is rounded at each local step, and again for each client in the mean."""
        cohort = self.variant.cohort
        roundings = 1 + len(cohort) + max(map(len, cohort.values()), default=0)
        limits = np.finfo(self.variant.recipe.model.dtype)
        relative = tolerances.STORAGE_ULPS * float(limits.eps) * math.sqrt(roundings)
        return relative * np.abs(self.variant.state.weights[name]) + float(limits.tiny)

    def _of_weights(self, quantity: Quantity) -> Array:
        stored = self._storage_error(quantity.name)
        delta_error = stored + self.mean_errors.get(quantity.name, 0.0)
        ulp = float(np.finfo(stored.dtype).eps)
        result = tolerances.STORAGE_ULPS * ulp * np.abs(self.result.state.weights[quantity.name])
        return np.maximum(stored, result) + self._server_gain(quantity.name) * delta_error

    def _server_gain(self, name: str) -> Array | float:
        """How far the server's step can move when its deltas, past and present, move by 1."""
        optimizer = self.variant.recipe.server_optimizer
        state = self.result.state.server_optimizer
        layout = self.variant.round.server_optimizer.layout
        if self.result.rejected or layout.slices[name].stop > layout.trainable:
            return 1.0
        rate = self.result.server_learning_rate
        if not optimizer.adaptive:
            momentum = getattr(optimizer, "momentum", None) or 0.0
            steps = state.steps + getattr(optimizer, "nesterov", False)
            return rate * (1 - momentum**steps) / (1 - momentum)
        correction = math.sqrt(1 - getattr(optimizer, "beta_2", 0.0) ** state.steps)
        if self.variant.recipe.conventions.server_optimizer in ("flower", "paper"):
            correction = 1 - getattr(optimizer, "beta_1", 0.0) ** state.steps
        root = np.sqrt(np.abs(state.slots["preconditioner"][name]))
        # Twice, because the error is in the root as well as above it.
        return 2 * rate * correction / (root + getattr(optimizer, "epsilon", 0.0))

    def _other(self, quantity: Quantity) -> Array:
        """Deltas, gradients and slots have their own relative error, and that of the mean delta."""
        kind, name, owner = quantity
        names = self.variant.layout.slices
        siblings = (Quantity(kind, other, owner) for other in names)
        values = self.expected.values
        sizes = {q.name: peak(values[q]) for q in siblings if q in values}
        own = delta_errors(self.variant, sizes)[name]
        inherited = self._storage_error(name) + self.mean_errors[name]
        if kind == "preconditioner":  # it holds squares
            return 2 * own + inherited * (2 * math.sqrt(sizes[name]) + inherited)
        return own + inherited
