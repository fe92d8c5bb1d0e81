"""A bound on the clients' norms, which is fixed or tracks a quantile (Andrew et al. 2021)."""

import math
from collections.abc import Callable
from typing import Any

from refimpl.descriptions.aggregators import AdaptiveNorm, Bounded
from refimpl.engine.fedavg import Estimates


def bound_of(
    settings: Bounded, estimates: Estimates, real: Callable[[float], Any] = float
) -> float:
    limit = settings.norm
    if not isinstance(limit, AdaptiveNorm):
        return float(real(limit))
    return float(real(estimates[settings.name]) * real(limit.multiplier) + real(limit.increment))


def track(settings: Bounded, estimates: Estimates, norms: list[float]) -> Estimates:
    """The estimates for the next round. Without norms, they stay."""
    limit = settings.norm
    if not (isinstance(limit, AdaptiveNorm) and norms):
        return estimates
    estimate = estimates[settings.name]
    below = sum(norm <= estimate for norm in norms) / len(norms)
    return {**estimates, settings.name: adapted(limit, estimate, below)}


def adapted(limit: AdaptiveNorm, estimate: float, below: float) -> float:
    """E ← E·exp(−η·(b − target)), where b is the share of the norms that are at most E."""
    return estimate * math.exp(-limit.learning_rate * (below - limit.target_quantile))
