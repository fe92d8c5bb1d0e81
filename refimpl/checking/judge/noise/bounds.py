"""What a round shows of GaussianDP's clipping bound: the one that it used, and the next."""

import math
from dataclasses import dataclass

import numpy as np

from refimpl.checking.judge.noise.evidence import Size
from refimpl.checking.judge.noise.mechanisms import Mechanism
from refimpl.descriptions.aggregators import GaussianDP
from refimpl.engine.gaussian_dp import next_bound
from refimpl.weights import Array

Range = tuple[float, float]


@dataclass(frozen=True)
class BoundFit:
    """How well the round is explained by f times the recipe's bound, for any f.

    While the same clients are clipped, what f adds to the aggregate is linear in f. So it is enough
    to know what is added at the knots, where one more client is.
    """

    knots: Array  # rising, from 0
    scores: Array  # what each adds · the noise
    products: Array  # ... · what each adds

    def at(self, factors: Array) -> tuple[Array, Array]:
        """For what each factor adds: its product with the noise, and with itself."""
        places = np.interp(factors, self.knots, np.arange(len(self.knots)))
        low = np.minimum(places.astype(int), len(self.knots) - 2)
        high = low + 1
        a, b = high - places, places - low
        products = self.products
        lengths = (
            a**2 * products[low, low]
            + 2 * a * b * products[low, high]
            + b**2 * products[high, high]
        )
        return a * self.scores[low] + b * self.scores[high], lengths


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
