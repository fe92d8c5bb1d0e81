"""Differentially private averaging (McMahan et al. 2018).

    Δ = (Σ Δₖ·min(1, C/‖Δₖ‖) + N(0, z²C²)) / K

No client can move the sum by more than the bound C, and the noise is z times that. K is the
expected number of clients, since the true number would itself tell who took part.
"""

import numpy as np

from refimpl import seeds
from refimpl.descriptions.aggregators import AdaptiveNorm, GaussianDP
from refimpl.engine.bounds import adapted, bound_of
from refimpl.engine.fedavg import Aggregate, Estimates, WeightedDeltas
from refimpl.engine.objective import Layout


def private_mean(
    settings: GaussianDP, layout: Layout, round: int, estimates: Estimates, deltas: WeightedDeltas
) -> Aggregate:
    bound = bound_of(settings, estimates)
    total = np.zeros(layout.moving, layout.dtype)
    norms = []
    for delta, _ in deltas:
        norms.append(norm := float(np.linalg.norm(delta)))
        total += delta * (bound / norm) if norm > bound else delta

    # Never the recipe's seed: that is published with a run, and would give the noise away.
    seed = None if settings.seed is None else seeds.derive(settings.seed, round)
    rng = np.random.default_rng(seed)
    if multiplier := settings.value_noise_multiplier:
        total += multiplier * bound * rng.standard_normal(len(total), total.dtype)
    mean = total / settings.clients_per_round

    if not isinstance(settings.clip, AdaptiveNorm):
        return Aggregate(mean, estimates, {})
    noise = rng.normal(0, settings.count_deviation)
    bound = next_bound(settings, bound, sum(norm <= bound for norm in norms), len(norms), noise)
    return Aggregate(mean, {**estimates, settings.name: bound}, {settings.name: bound})


def next_bound(
    settings: GaussianDP, bound: float, unclipped: int, clients: int, noise: float
) -> float:
    """Each client counts as +½ or −½, so that none can move the noisy count by more than ½."""
    assert isinstance(settings.clip, AdaptiveNorm)
    share = 1 / 2 + (unclipped - clients / 2 + noise) / settings.clients_per_round
    return adapted(settings.clip, bound, min(max(share, 0.0), 1.0))
