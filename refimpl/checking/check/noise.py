"""A run's noise over all its rounds: the tests that need several, and what was measured."""

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from refimpl.checking.check import thresholds
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.noise import mechanisms
from refimpl.checking.judge.noise.audit import Audit
from refimpl.checking.judge.noise.evidence import Evidence, Failure, Size, likeness, surprise_for
from refimpl.descriptions.aggregators import GaussianDP, Quantized
from refimpl.weights import Array

# Each question, and the suspects that would have to be ruled out to answer it.
_QUESTIONS = {
    "Whether the deltas were clipped at all": [mechanisms.UNCLIPPED],
    "Whether the right thing was clipped": [
        mechanisms.ARRAYS_CLIPPED,
        mechanisms.VALUES_CLIPPED,
        mechanisms.WEIGHTS_CLIPPED,
        mechanisms.MEAN_CLIPPED,
    ],
    "Whether the clients were weighted as the recipe says": [
        mechanisms.WEIGHTED,
        mechanisms.UNWEIGHTED,
    ],
    "Whether the clients had the right learning rate": [mechanisms.OTHER_RATE],
    "Whether the clients' deltas reached the model at all": [mechanisms.SCALED],
    "Whether rounding is biased": [mechanisms.NEAREST, mechanisms.DOWN, mechanisms.UP],
}
_INTERVAL = surprise_for(1 - thresholds.CONFIDENCE, tests=1)


@dataclass(frozen=True)
class Measured:
    """A value with its 99.9% interval, and what the recipe says."""

    value: float
    low: float
    high: float
    claimed: float

    def times(self, claimed: float) -> "Measured":
        return Measured(self.value * claimed, self.low * claimed, self.high * claimed, claimed)

    def __str__(self) -> str:
        seen = f"{self.value:.4g} ({self.low:.4g} to {self.high:.4g})"
        if self.high == math.inf:
            seen = f"at least {self.low:.4g}" if self.low else "hidden by the noise"
        elif self.value and not self.low:
            seen = f"at most {self.high:.4g}"
        return f"{seen}; the recipe says {self.claimed:.4g}"


@dataclass(frozen=True)
class NoiseReport:
    """The multiplier is the sum's own, and an adaptive bound that of the first round."""

    factor: float  # the noise's deviation, over that which is due
    multiplier: Measured | None  # both are None under quantization
    clip: Measured | None
    unanswered: tuple[str, ...]

    def sentences(self) -> Iterator[str]:
        if self.multiplier:
            yield f"Noise multiplier: {self.multiplier}."
        else:
            yield f"The rounding errors are {self.factor:.3g} times as large as is due."
        if self.clip:
            yield f"Clipping bound: {self.clip}."
        yield from (
            f"Could not be answered: {each[0].lower()}{each[1:]}" for each in self.unanswered
        )
        if self.multiplier:
            yield "This tests the mechanism's arithmetic, and is no proof of privacy."


@dataclass(frozen=True)
class RunNoise:
    settings: GaussianDP | Quantized
    audits: Mapping[int, Audit]  # by round

    @cached_property
    def evidence(self) -> Evidence:
        return functools.reduce(operator.add, (each.evidence for each in self.audits.values()))

    @cached_property
    def surprise(self) -> float:
        pairs = len(self.audits) * (thresholds.ROUNDS_COMPARED + 1)
        return surprise_for(tolerances.RUN_FALSE_ALARMS, self.evidence.tests + 2 * pairs)

    @cached_property
    def failures(self) -> list[Failure]:
        """Those that no single round need show."""
        return [*self._repeats(), *self.evidence.failures(self.surprise)]

    def _repeats(self) -> Iterator[Failure]:
        rounds = list(self.audits) if self.evidence.gaussian else []
        for index, number in enumerate(rounds[1:], 1):
            for earlier in [rounds[0], *rounds[max(1, index - thresholds.ROUNDS_COMPARED) : index]]:
                if found := list(self._likenesses(earlier, number)):
                    yield found[0]
                    return

    def _likenesses(self, first: int, second: int) -> Iterator[Failure]:
        one, other = self.audits[first], self.audits[second]
        slack = one.evidence.size.slack + other.evidence.size.slack
        what = f"rounds {first} and {second}"
        yield from likeness(one.sample, other.sample, self.surprise, slack, what)
        if not one.starts:
            return
        # A seed such as round + position comes back in another array. The closest pair is tested.
        units = [
            [start / np.linalg.norm(start) for start in it.starts.values()] for it in (one, other)
        ]
        cosines = np.nan_to_num(abs(np.inner(*units)))
        a, b = (list(one.starts)[i] for i in np.unravel_index(cosines.argmax(), cosines.shape))
        slack = one.evidence.sizes[a].slack + other.evidence.sizes[b].slack
        what = f"array {a} in round {first} and array {b} in round {second}"
        yield from likeness(
            one.starts[a], other.starts[b], self.surprise + math.log(cosines.size), slack, what
        )

    @cached_property
    def with_known_bounds(self) -> "RunNoise":
        """Where a bound is in doubt, the size of the noise cannot be told from it."""
        known = {n: each for n, each in self.audits.items() if each.doubt == (1, 1)}
        return RunNoise(self.settings, known) if 0 < len(known) < len(self.audits) else self

    def report(self) -> NoiseReport:
        if not isinstance(self.settings, GaussianDP):
            return NoiseReport(self.evidence.size.factor, None, None, tuple(self._unanswered()))
        known = self.with_known_bounds
        first = next(iter(known.audits.values()))
        return NoiseReport(
            known.evidence.size.factor,
            known.noise_factor().times(self.settings.value_noise_multiplier),
            known.bound_factor().times(first.bound),
            tuple(self._unanswered()),
        )

    def gain_of_mixture(self, suspects: Sequence[str]) -> float:
        """By how much the best sum of multiples of these lessens the sum of squares."""
        directions = self.evidence.directions
        lengths = np.sqrt(np.diag(directions.products))
        used = np.flatnonzero(np.isin(directions.names, suspects) & (lengths > 0))
        cosines = directions.products[np.ix_(used, used)] / np.outer(lengths[used], lengths[used])
        scores = directions.scores[used] / lengths[used]
        return float(scores @ np.linalg.pinv(cosines, 1e-12, hermitian=True) @ scores)

    def noise_factor(self) -> Measured:
        """Only an upper limit where part of the gap is a mistake in the clients' part."""
        size = self.evidence.size
        suspects = self.evidence.directions.names
        gain = self.gain_of_mixture(suspects) if math.isfinite(size.squares) else 0.0
        by_chance = Size.of_normal(len(suspects)).limits(self.surprise, True)[1]
        if is_mixed := gain > by_chance * size.squares / size.count + size.slack:
            size = replace(size, squares=max(size.squares - gain, 0.0))

        def reaching(limit: int) -> float:
            """The factor at which that limit reaches what was seen. Both rise with it."""
            below, above = 0.0, thresholds.WIDEST_INTERVAL * (size.factor + size.slack**0.5)
            for _ in range(thresholds.HALVINGS):
                middle = (below + above) / 2
                is_above = size.at_factor(middle).limits(_INTERVAL, True)[limit] > size.squares
                below, above = (below, middle) if is_above else (middle, above)
            return below

        return Measured(size.factor, 0.0 if is_mixed else reaching(1), reaching(0), 1.0)

    def added_by_bound(self, factors: Array) -> tuple[Array, Array]:
        """For what each factor on the bound adds: its product with the noise, and with itself."""
        fits = [each.fit.at(factors) for each in self.audits.values() if each.fit]
        return tuple(np.sum(fits, axis=0))

    def bound_factor(self) -> Measured:
        """The factors that leave hardly more unexplained than the best does."""
        size = self.evidence.size

        def gains(factors: Array) -> Array:
            scores, lengths = self.added_by_bound(factors)
            return 2 * scores - lengths

        factors = widest = np.geomspace(1e-4, 1e4, 161)
        for _ in range(thresholds.ZOOMS):
            found = gains(factors)
            best = int(found.argmax())
            deviation = math.sqrt(max(size.squares - found[best], 0) / size.count)
            reach = math.sqrt(2 * _INTERVAL) * deviation + math.sqrt(size.slack)
            near = np.flatnonzero(found >= found[best] - reach**2)
            low, high = factors[max(near[0] - 1, 0)], factors[min(near[-1] + 1, len(factors) - 1)]
            value = float(factors[best])
            factors = np.geomspace(low, high, len(factors))
        # Above the longest delta, every bound gives the same round.
        is_open = gains(widest[-1:])[0] >= found[best] - reach**2
        return Measured(
            value, float(low) * (low > widest[0]), math.inf if is_open else float(high), 1.0
        )

    def _unanswered(self) -> Iterator[str]:
        evidence = self.evidence
        directions = evidence.directions
        resolutions = directions.resolutions(self.surprise, evidence.deviation)
        lengths = dict(zip(directions.names, np.sqrt(np.diag(directions.products)), strict=True))
        rounding = thresholds.NO_EFFECT * lengths[mechanisms.SCALED]
        for question, suspects in _QUESTIONS.items():
            hidden = [name for name in suspects if resolutions.get(name, 0) > 1]
            if any(lengths[name] > rounding for name in hidden):
                yield f"{question}. The noise drowns it; more rounds or clients would show it."
            elif hidden:
                yield f"{question}. That would change nothing in these rounds."
        if evidence.gaussian and evidence.shape_limit(self.surprise) > thresholds.LAPLACE_DISTANCE:
            yield "Whether the noise is Gaussian. Too few values show the noise alone."
        if self.settings.initial_estimates:
            yield "Whether the count that moves the bound has noise of its own. It is not tested."
