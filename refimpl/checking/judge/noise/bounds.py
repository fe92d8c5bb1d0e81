"""What a round shows of GaussianDP's clipping bound: the one that it used, and the next."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from refimpl.checking.judge.noise.evidence import Size
from refimpl.checking.judge.noise.mechanisms import UNCLIPPED, Mechanism
from refimpl.descriptions.aggregators import GaussianDP
from refimpl.engine.gaussian_dp import next_bound
from refimpl.weights import Array

Range = tuple[float, float]


@dataclass(frozen=True)
class BoundFit:
    """How well the round is explained by f times the recipe's bound, for any f.

    While the same clients are clipped, that adds V + f·W to the aggregate. So it is enough to keep,
    for each number of clipped clients, the products of V and W with each other and with the noise.
    """

    norms: Array  # as multiples of the bound, in rising order
    products: Array  # [clipped clients, (V, W), (V, W, noise)]

    @classmethod
    def of(cls, mechanism: Mechanism, noise: Array, scale: float) -> BoundFit:
        assert isinstance(mechanism.settings, GaussianDP)
        unit = 1 / (scale * mechanism.settings.clients_per_round)
        vectors = np.stack([mechanism.suspects[UNCLIPPED] / scale, 0 * noise, noise])
        products = [vectors[:2] @ vectors.T]
        for index in np.argsort(-mechanism.norms):
            delta = mechanism.arrivals[index].delta.astype(float)
            # To clip one more client takes its delta from V, and gives its direction to W.
            shares = unit * np.array([-1, mechanism.bound / (mechanism.norms[index] or 1), 0])
            along = vectors @ delta
            change = np.outer(shares, along) + np.outer(along + shares * (delta @ delta), shares)
            products.append(products[-1] + change[:2])
            vectors[0] += shares[0] * delta
            vectors[1] += shares[1] * delta
        return cls(np.sort(mechanism.norms) / mechanism.bound, np.array(products))

    def at(self, factors: Array) -> tuple[Array, Array]:
        """For what each factor adds: its product with the noise, and with itself."""
        clipped = len(self.norms) - np.searchsorted(self.norms, factors, side="right")
        (vv, vw, vn), (_, ww, wn) = np.moveaxis(self.products[clipped], 0, -1)
        return vn + factors * wn, vv + 2 * factors * vw + factors**2 * ww


def narrowed(doubt: Range, size: Size, surprise: float) -> Range:
    """The factors on the bound that remain, now that the noise has shown its size."""
    if doubt == (1, 1) or not size.passes(surprise, gaussian=True):
        return doubt
    known = Size.of_normal(size.count, size.squares, size.slack)
    low, high = known.limits(surprise, gaussian=True)
    least = math.sqrt(size.squares / high)
    most = math.sqrt(size.squares / low) if low > 0 else math.inf
    return min(max(least, doubt[0]), doubt[1]), max(min(most, doubt[1]), doubt[0])


def next_range(mechanism: Mechanism, doubt: Range, surprise: float, blur: float) -> Range:
    """Where an adaptive bound can go. The clients' norms are known up to the share `blur`."""
    settings = mechanism.settings
    assert isinstance(settings, GaussianDP)
    low, high = (factor * mechanism.bound for factor in doubt)
    most_below = int((mechanism.norms <= high * (1 + blur)).sum())
    fewest_below = int((mechanism.norms <= low / (1 + blur)).sum())
    noise = math.sqrt(2 * surprise) * settings.count_deviation
    clients = len(mechanism.norms)
    return (
        next_bound(settings, low, most_below, clients, noise),
        next_bound(settings, high, fewest_below, clients, -noise),
    )
