"""A round's aggregator: guards that clip or zero each delta, then the mean or a user's rule."""

import math

import numpy as np

from refimpl.backend import State
from refimpl.descriptions.aggregators import AdaptiveNorm, Clipping, Guard, Mean, unwrap
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.fedavg import WeightedMean
from refimpl.weight_checks import check_delta
from refimpl.weights import Array


class Guarding:
    """One guard during one round."""

    def __init__(self, guard: Guard, state: State) -> None:
        self.guard, self.norms = guard, list[float]()
        if isinstance(guard.norm, AdaptiveNorm):
            self.estimate = state.estimates[guard.name]
            self.bound = self.estimate * guard.norm.multiplier + guard.norm.increment
        else:
            self.bound = guard.norm

    def apply(self, delta: Array) -> Array:
        norm = float(np.linalg.norm(delta, self.guard.norm_order))
        self.norms.append(norm)
        if not norm > self.bound:  # NaN passes, and the server rejects the round
            return delta
        return (
            delta * (self.bound / norm)
            if isinstance(self.guard, Clipping)
            else np.zeros_like(delta)
        )

    def next_estimate(self, adaptive: AdaptiveNorm) -> float:
        """E ← E·exp(−η·(share of norms ≤ E − target)). Without clients, E stays."""
        if not self.norms:
            return self.estimate
        below = sum(norm <= self.estimate for norm in self.norms) / len(self.norms)
        return self.estimate * math.exp(
            -adaptive.learning_rate * (below - adaptive.target_quantile)
        )


class Aggregation:
    def __init__(self, broadcast: Broadcast, state: State) -> None:
        guards, self.centre = unwrap(broadcast.recipe.aggregator)
        self.broadcast, self.guards = broadcast, [Guarding(guard, state) for guard in guards]
        self.mean = WeightedMean(broadcast.weights[broadcast.moving])
        self.held: list[tuple[Array, float]] = []  # a user's rule sees all deltas at once

    def add(self, delta: Array, weight: float) -> None:
        for guarding in self.guards:
            delta = guarding.apply(delta)
        if isinstance(self.centre, Mean):
            self.mean.add(delta, weight)
        elif weight:
            self.held.append((delta, weight))

    def result(self) -> Array:
        if isinstance(self.centre, Mean) or not self.held:
            return self.mean.result()
        layout = self.broadcast.layout
        deltas = [layout.unpack(delta) for delta, _ in self.held]
        combined = self.centre(deltas, [weight for _, weight in self.held])
        return layout.pack(check_delta(self.broadcast.recipe, "the aggregator's result", combined))

    def measurements(self) -> dict[str, float]:
        measured = {}
        for each in self.guards:
            measured[f"{each.guard.name}_norm"] = each.bound
            measured[each.guard.count_name] = sum(norm > each.bound for norm in each.norms)
        return measured

    def estimates(self) -> dict[str, float]:
        return {
            each.guard.name: each.next_estimate(each.guard.norm)
            for each in self.guards
            if isinstance(each.guard.norm, AdaptiveNorm)
        }
