"""Sums of a run's noise, in units of its scale, and the limits that a correct run keeps to.

The sums of several rounds add up, and are tested as one round's are. Each limit is a tail bound
that a correct run passes with a chance of at most e⁻ˣ, where x is called the `surprise`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from refimpl.checking.judge import tolerances
from refimpl.checking.judge.noise.mechanisms import SCALED
from refimpl.weights import Array

Topic = Literal["signal", "size", "shape", "reuse", "correlation", "peak", "bound"]

# The normal distribution is compared at these points.
EDGES = np.linspace(-4, 4, 81)
_NORMAL = np.array([(1 + math.erf(edge / math.sqrt(2))) / 2 for edge in EDGES])


class Failure(NamedTuple):
    topic: Topic
    sentence: str
    array: str | None = None


def surprise_for(false_alarms: float, tests: int) -> float:
    """By the union bound, so many two-sided tests then fail with at most that chance."""
    return math.log(2 * tests / false_alarms)


@dataclass(frozen=True)
class Size:
    """How much noise some values have."""

    count: int = 0
    squares: float = 0.0  # their sum
    due: float = 0.0  # what that sum is expected to be, and the limits of that expectation
    least: float = 0.0
    most: float = 0.0
    slack: float = 0.0  # a bound on the squares of all that is not noise: rounding, ties, masks

    @classmethod
    def of_normal(cls, count: int, squares: float = 0.0, slack: float = 0.0) -> Size:
        return cls(count, squares, count, count, count, slack)

    def __add__(self, other: Size) -> Size:
        return Size(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def limits(self, surprise: float, gaussian: bool) -> tuple[float, float]:
        """On `squares`. Laurent and Massart (2000) bound chi-squared, and so rounding too."""
        ratio = surprise / self.count
        high = self.most * (1 + 2 * math.sqrt(ratio) + 2 * ratio)
        if gaussian:  # the second is Chernoff's bound, which is the sharper for few values
            low = self.least * max(1 - 2 * math.sqrt(ratio), math.exp(-1 - 2 * ratio))
        else:  # Maurer (2003), for fourth moments up to 3. Slack moves the chances of rounding up.
            variance = self.most / self.count
            shortfall = variance * math.sqrt(6 * surprise) + 4 * math.sqrt(variance * self.slack)
            low = max(0.0, self.least - shortfall * math.sqrt(self.count))
        # ‖noise + rest‖² = ‖noise‖² + 2·noise·rest + ‖rest‖², and the middle term is normal.
        reach = math.sqrt(2 * ratio * self.most)
        across = 2 * math.sqrt(self.slack)
        return low - across * min(reach, math.sqrt(low)), high + across * reach + self.slack

    def passes(self, surprise: float, gaussian: bool) -> bool:
        low, high = self.limits(surprise, gaussian)
        return low <= self.squares <= high

    @property
    def factor(self) -> float:
        """The deviation that was measured, over that which is due."""
        return math.sqrt(max(self.squares, 0) / (self.due or self.count))

    def at_factor(self, factor: float) -> Size:
        """If the noise that is due were `factor` times as large."""
        due, least, most = (each * factor**2 for each in (self.due, self.least, self.most))
        return Size(self.count, self.squares, due, least, most, self.slack)


@dataclass(frozen=True)
class Directions:
    """How far the noise reaches along what each suspect would add to it."""

    names: Sequence[str]
    scores: Array  # suspect · noise
    products: Array  # suspect · suspect
    bias: Array  # what rounding, or a bound that is not known exactly, can add to a score
    scatter: Array  # the square of what ties or masks can

    def __add__(self, other: Directions) -> Directions:
        fields = ("scores", "products", "bias", "scatter")
        return Directions(self.names, *(getattr(self, f) + getattr(other, f) for f in fields))

    def limits(self, surprise: float, deviation: float) -> Array:
        variances = deviation**2 * np.diag(self.products)
        return self.bias + np.sqrt(2 * surprise * variances + self.scatter)

    def resolutions(self, surprise: float, deviation: float) -> dict[str, float]:
        """The share of each suspect that would be caught, even with bad luck."""
        lengths = np.diag(self.products)
        luck = tolerances.BAD_LUCK_DEVIATIONS * deviation * np.sqrt(lengths)
        shares = np.nan_to_num((self.limits(surprise, deviation) + luck) / lengths, nan=np.inf)
        return dict(zip(self.names, shares.tolist(), strict=True))


@dataclass(frozen=True)
class Evidence:
    gaussian: bool
    sizes: Mapping[str, Size]  # by array
    directions: Directions
    below_edges: Array  # of some standardized values: how many lie below each edge, and in all

    def __add__(self, other: Evidence) -> Evidence:
        names = {**self.sizes, **other.sizes}
        sizes = {n: self.sizes.get(n, Size()) + other.sizes.get(n, Size()) for n in names}
        directions = self.directions + other.directions
        return Evidence(self.gaussian, sizes, directions, self.below_edges + other.below_edges)

    @property
    def size(self) -> Size:
        return sum(self.sizes.values(), Size())

    @property
    def deviation(self) -> float:
        """The most that a value's is due to be."""
        return math.sqrt(self.size.most / self.size.count)

    @property
    def tests(self) -> int:
        return len(self.sizes) + len(self.directions.names) + 2

    def failures(self, surprise: float) -> Iterator[Failure]:
        directions = self.directions
        excesses = abs(directions.scores) / (directions.limits(surprise, self.deviation) + 1e-300)
        for index in np.argsort(-excesses):
            if not excesses[index] <= 1:
                name = directions.names[index]
                # A score below 0 points away from a suspect, which would then be the wrong word.
                leans = directions.scores[index] > 0
                yield Failure("signal", f"the round differs {name if leans else SCALED}")
        for name, size in [(None, self.size), *self.sizes.items()]:
            if not size.passes(surprise, self.gaussian):
                where = f" in array {name}" if name else ""
                yield Failure("size", f"the noise{where} is {size.factor:.3g} times its due", name)
        if self.distance_from_normal > self.shape_limit(surprise):
            yield Failure("shape", "the noise is not Gaussian")

    @property
    def distance_from_normal(self) -> float:
        """Kolmogorov's: the largest gap between the two distribution functions."""
        *below, count = self.below_edges
        return float(abs(np.array(below) / count - _NORMAL).max()) if count else 0.0

    def shape_limit(self, surprise: float) -> float:
        """Dvoretzky, Kiefer and Wolfowitz's, and a quarter of the measured deviation's error."""
        count = self.below_edges[-1]
        return (math.sqrt(1 / 2) + 1 / 4) * math.sqrt(surprise / count) if count else math.inf

    def smallest_error(self, surprise: float) -> float:
        """In the update's size. That scales the clients' part, and the noise with it."""
        by_signal = self.directions.resolutions(surprise, self.deviation)[SCALED]
        size = self.size
        low, _ = size.limits(surprise, self.gaussian)
        _, unlucky = size.limits(tolerances.BAD_LUCK_DEVIATIONS**2 / 2, self.gaussian)
        return min(by_signal, math.sqrt(unlucky / low) - 1 if low > 0 else math.inf)

    def is_conclusive(self, surprise: float) -> bool:
        """Whether a halved update would be caught."""
        halved = self.size.at_factor(1 / 2).limits(
            tolerances.BAD_LUCK_DEVIATIONS**2 / 2, self.gaussian
        )
        limit = self.directions.resolutions(surprise, self.deviation)[SCALED]
        return limit <= 1 / 2 or halved[1] < self.size.limits(surprise, self.gaussian)[0]


def likeness(
    first: Array, second: Array, surprise: float, slack: float, what: str
) -> Iterator[Failure]:
    """Independent normal vectors have a cosine above t with a chance below (1 − t²)^((n − 1)/2).

    `slack` bounds the squares of what they may share besides noise.
    """
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    if first.size < 2 or not lengths:
        return
    limit = math.sqrt(1 - math.exp(-2 * surprise / (first.size - 1)))
    shared = slack + 2 * math.sqrt(2 * surprise * slack * lengths / first.size)
    if (cosine := abs(float(np.vdot(first, second))) / lengths) > limit + shared / lengths:
        if cosine > tolerances.SAME_NOISE:
            yield Failure("reuse", f"{what} have the same noise")
        else:
            yield Failure("correlation", f"{what} have correlated noise")
