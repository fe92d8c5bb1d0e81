"""One round's noise, measured and held against what its aggregator should draw."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from refimpl.checking.judge import tolerances
from refimpl.checking.judge.gaps import peak
from refimpl.checking.judge.noise import bounds
from refimpl.checking.judge.noise.bounds import BoundFit, Range
from refimpl.checking.judge.noise.evidence import (
    EDGES,
    Directions,
    Evidence,
    Failure,
    Size,
    likeness,
    surprise_for,
)
from refimpl.checking.judge.noise.mechanisms import OTHER_RATE, Mechanism
from refimpl.checking.judge.noise.products import products_of_sums
from refimpl.checking.judge.noise.recovery import Recovered
from refimpl.checking.judge.observation import Quantity
from refimpl.checking.judge.perturbation import Perturbation
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.aggregators import GaussianDP, without_noise
from refimpl.engine.fedavg import Aggregate, Estimates, LocalStep, Round, WeightedDeltas
from refimpl.weights import Array

NEXT_BOUND = Quantity("metric", f"{GaussianDP.name} estimate")


@dataclass(frozen=True)
class Audit:
    """It is small, so that all of a run's can be kept."""

    evidence: Evidence
    failures: Sequence[Failure]
    surprise: float  # of its tests
    scales: dict[str, float]
    sample: Array  # of the noise, to compare with other rounds'
    starts: dict[str, Array]  # and the first values of each array that has enough
    # Of GaussianDP alone. An adaptive bound is noisy too, and so is known only within a range.
    bound: float = 0.0
    doubt: Range = (1.0, 1.0)  # the factors on it
    fit: BoundFit | None = None
    next_range: Range | None = None

    @property
    def smallest_error(self) -> float:
        return self.evidence.smallest_error(self.surprise)


def audit_round(
    replay: Replay, mechanism: Mechanism, recovered: Recovered, masks: bool
) -> tuple[Audit, Replay]:
    """And the replay with the run's own noise put in, by which all else can be judged as usual.

    Clients vary too. Unless that is by `masks`, it is seldom enough to show beside the noise, so
    it is measured only if a test fails without it.
    """
    auditor = _Auditor(replay, mechanism, recovered, masks)
    audit = auditor.audit()
    sizes = audit.evidence.sizes

    def is_a_lack(failure: Failure) -> bool:
        """Ties only add to what is measured, so they cannot explain too little noise."""
        size = sizes[failure.array] if failure.array else audit.evidence.size
        return failure.topic == "size" and size.factor < 1 and auditor.gaussian

    could_be_ties = not all(map(is_a_lack, audit.failures))
    if replay.variant.trains and (masks or could_be_ties or replay.target.allow_ties):
        for members, deviations in tolerances.ENSEMBLE_STAGES:
            auditor.add_members(members)
            audit = auditor.audit(deviations)
            # Variation that is less than one value's noise hides nothing.
            if not audit.failures and audit.evidence.size.slack < 1:
                break
    return audit, auditor.with_noise(audit)


class _Auditor:
    def __init__(
        self, replay: Replay, mechanism: Mechanism, recovered: Recovered, masks: bool
    ) -> None:
        assert replay.delta is not None
        self.replay = replay
        self.expected = replay.delta
        self.mechanism = mechanism
        self.recovered = recovered
        self.masks = masks
        self.gaussian = isinstance(mechanism.settings, GaussianDP)
        self.parts = {name: replay.variant.layout.slices[name] for name in mechanism.scales}
        self.members: list[Array] = []  # how far each lies from the replay
        quiet = without_noise(replay.variant.recipe.aggregator)
        self.without_noise = replay.variant.with_recipe(aggregator=quiet)

    def add_members(self, count: int) -> None:
        """Replays with other rounding, or other masks."""
        for member in range(len(self.members), count):
            variant = Perturbation(member, self.masks).apply(self.without_noise)
            self.members.append(self._change_under(variant))

    def _change_under(self, variant: Variant) -> Array:
        aggregates: list[Array | None] = []
        variant.finish(variant.uploads(), on_aggregate=aggregates.append)
        return 0 * self.expected if aggregates[-1] is None else aggregates[-1] - self.expected

    @cached_property
    def _trained_suspects(self) -> dict[str, Array]:
        """Clipping removes a delta's length, and so most of what another client rate changes."""
        if not (self.gaussian and self.without_noise.trains):
            return {}
        half = self.without_noise.edited(lambda round: round.with_hook(_halve_the_rate))
        return {OTHER_RATE: self._change_under(half)}

    def _products(self, vectors: Sequence[Array]) -> dict[str, Array]:
        """For each array, in units of its scale: of `vectors`, the suspects and the knots."""
        mechanism = self.mechanism
        products = {}
        for name, part in self.parts.items():
            own = mechanism.coefficients[name]
            coefficients = np.zeros(np.add(own.shape, len(vectors)))
            coefficients[len(vectors) :, len(vectors) :] = own
            np.fill_diagonal(coefficients[: len(vectors), : len(vectors)], 1)
            pieces = [vector[part] for vector in (*vectors, *mechanism.vectors)]
            products[name] = products_of_sums(coefficients / mechanism.scales[name], pieces)
        return products

    def audit(self, deviations: float = 0.0) -> Audit:
        """`deviations` of the members' are allowed for."""
        mechanism = self.mechanism
        centre = np.mean(self.members, axis=0) if self.members and self.masks else 0.0
        noise = self.recovered.delta - self.expected - centre
        members = [member - centre for member in self.members]
        names = [*self._trained_suspects, *mechanism.suspects]
        by_array = self._products([noise, *members, *self._trained_suspects.values()])
        products = np.sum([*by_array.values()], axis=0)
        of_members = slice(1, 1 + len(members))
        of_suspects = slice(of_members.stop, of_members.stop + len(names))
        of_knots = slice(of_suspects.stop, None)

        fit = None
        doubt = self.replay.target.bound_doubt
        unsure = 0.0  # how far another bound within the doubt could move the clients' part
        if self.gaussian:
            fit = BoundFit(mechanism.knots, products[0, of_knots], products[of_knots, of_knots])
            unsure = math.sqrt(abs(fit.at(np.array(doubt))[1]).max())

        sizes = {}
        errors = []
        for name, part in self.parts.items():
            squares, *varying = np.diag(by_array[name])[: of_members.stop].tolist()
            errors.append(
                float(np.linalg.norm(self.recovered.error[part])) / mechanism.scales[name]
            )
            other = errors[-1] + unsure + tolerances.SIZE_MULTIPLE * max(varying, default=0) ** 0.5
            count = part.stop - part.start
            due = count * mechanism.variances[name]
            sizes[name] = Size(
                count, squares, due, due * doubt[0] ** 2, count * doubt[1] ** 2, other**2
            )

        between = products[of_suspects, of_suspects]
        between = between + np.eye(len(names)) * tolerances.PRODUCT_ERROR * peak(between)
        bias = np.sqrt(np.diag(between)) * (math.hypot(*errors) + unsure)
        scatter = np.zeros(len(names))
        if members:
            reaches = products[of_members, of_suspects]
            bias += abs(reaches.mean(axis=0))
            scatter = deviations**2 * reaches.var(axis=0, ddof=1)
        directions = Directions(names, products[0, of_suspects], between, bias, scatter)
        return self._tested(noise, sizes, directions, fit)

    def _tested(
        self, noise: Array, sizes: dict[str, Size], directions: Directions, fit: BoundFit | None
    ) -> Audit:
        mechanism = self.mechanism
        for name, part in self.parts.items():
            noise[part] /= mechanism.scales[name]
        evidence = Evidence(self.gaussian, sizes, directions, self._shape(noise, sizes))
        # Each array has at most four axes to compare along, and one other array.
        tests = evidence.tests + len(mechanism.arrivals) + 5 * len(sizes) + 3
        surprise = surprise_for(tolerances.ROUND_FALSE_ALARMS, tests)
        failures = [
            *evidence.failures(surprise),
            *self._of_clients(noise, evidence, surprise),
            *self._of_reuse(noise, sizes, surprise),
            *self._of_peaks(noise, evidence, surprise),
        ]
        sample = _evenly(noise, tolerances.NOISE_SAMPLE).copy()
        length = tolerances.ARRAY_START
        starts = {
            n: noise[p][:length].copy() for n, p in self.parts.items() if sizes[n].count >= length
        }
        of_bound = mechanism.bound, self.replay.target.bound_doubt, fit
        audit = Audit(evidence, failures, surprise, mechanism.scales, sample, starts, *of_bound)
        return self._with_next_bound(audit)

    def _shape(self, noise: Array, sizes: dict[str, Size]) -> Array:
        """Nothing is counted where something other than noise could bend the shape."""
        size = sum(sizes.values(), Size())
        if not (self.gaussian and size.slack < tolerances.PURE_NOISE * size.squares < math.inf):
            return np.zeros(len(EDGES) + 1)
        values = _evenly(noise, tolerances.SHAPE_SAMPLE)
        width = (EDGES[1] - EDGES[0]) * math.sqrt(size.squares / size.count)
        bins = (values / width + (len(EDGES) + 1) / 2).clip(0, len(EDGES)).astype(int)
        return np.bincount(bins, minlength=len(EDGES) + 1).cumsum().astype(float)

    def _of_clients(self, noise: Array, evidence: Evidence, surprise: float) -> Iterator[Failure]:
        limit = math.sqrt(2 * surprise) * evidence.deviation + math.sqrt(evidence.size.slack)
        noise = noise.astype(self.expected.dtype)
        scales = np.array([*self.mechanism.scales.values()])
        for arrival in self.mechanism.arrivals:
            pieces = [(arrival.delta[part], noise[part]) for part in self.parts.values()]
            along, squares = np.array([(d @ n, d @ d) for d, n in pieces], float).T
            if abs(along @ (1 / scales)) > limit * math.sqrt(squares @ scales**-2):
                yield Failure("signal", f"the round differs in client {arrival.client}'s share")

    def _of_reuse(self, noise: Array, sizes: dict[str, Size], surprise: float) -> Iterator[Failure]:
        """Noise that was broadcast repeats along an axis, and a seed repeats in the next array."""
        parameters = [p for p in self.replay.variant.recipe.moving if self.gaussian]
        for parameter in parameters:
            array = noise[self.parts[parameter.name]].reshape(parameter.shape)
            for axis in range(min(array.ndim, 4)):
                lines = np.moveaxis(array, axis, 0)
                pairs = min(len(lines) // 2, -(-tolerances.NOISE_SAMPLE * len(lines) // array.size))
                even, odd = lines[0 : 2 * pairs : 2].ravel(), lines[1 : 2 * pairs : 2].ravel()
                what = f"neighbours along axis {axis} of array {parameter.name}"
                yield from likeness(even, odd, surprise, sizes[parameter.name].slack, what)
        names = [parameter.name for parameter in sorted(parameters, key=lambda p: p.size)]
        for smaller, larger in itertools.pairwise(names):
            first = noise[self.parts[smaller]]
            second = noise[self.parts[larger]][: len(first)]
            slack = sizes[smaller].slack + sizes[larger].slack
            yield from likeness(first, second, surprise, slack, f"arrays {smaller} and {larger}")

    def _of_peaks(self, noise: Array, evidence: Evidence, surprise: float) -> Iterator[Failure]:
        reach = math.sqrt(2 * (surprise + math.log(len(noise)))) * evidence.deviation
        for name, part in self.parts.items():
            furthest = peak(noise[part])
            if not furthest <= reach + math.sqrt(evidence.sizes[name].slack):
                sentence = f"a value of array {name} is off by {furthest:.3g} deviations"
                yield Failure("peak", sentence, name)

    def _with_next_bound(self, audit: Audit) -> Audit:
        if not self.mechanism.settings.initial_estimates:
            return audit
        doubt = bounds.narrowed(audit.doubt, audit.evidence.size, audit.surprise)
        blur = tolerances.VARYING_NORMS if self.members else tolerances.STEADY_NORMS
        low, high = bounds.next_range(self.mechanism, doubt, audit.surprise, blur)
        if NEXT_BOUND not in (seen := self.replay.target.seen):
            return replace(audit, next_range=(low, high))
        bound = float(seen[NEXT_BOUND][0])
        failures = list(audit.failures)
        if not low * (1 - tolerances.METRICS) <= bound <= high * (1 + tolerances.METRICS):
            sentence = (
                f"the next clipping bound is {bound:.4g}, and not within {low:.4g} to {high:.4g}"
            )
            failures.append(Failure("bound", sentence))
        return replace(
            audit, failures=failures, next_range=(bound, bound) if bound > 0 else (low, high)
        )

    def with_noise(self, audit: Audit) -> Replay:
        bound = {GaussianDP.name: math.prod(audit.next_range) ** 0.5} if audit.next_range else {}
        noisy = {name: self.recovered.delta[place] for name, place in self.parts.items()}
        places = self.parts  # so that the edit keeps no more of this round alive than it needs

        def edit(round: Round) -> Round:
            def aggregator(estimates: Estimates, deltas: WeightedDeltas) -> Aggregate:
                delta, estimates, measurements = round.aggregator(estimates, deltas)
                for name, values in noisy.items() if delta is not None else ():
                    delta[places[name]] = values  # type: ignore[index]
                return Aggregate(delta, {**estimates, **bound}, {**measurements, **bound})

            return replace(round, aggregator=aggregator)

        variant = self.without_noise.edited(edit)
        aggregates: list[Array | None] = []
        result = variant.finish(self.replay.uploads, on_aggregate=aggregates.append)
        return replace(self.replay, variant=variant, result=result, delta=aggregates[-1])


def _evenly(values: Array, count: int) -> Array:
    return values[:: math.ceil(len(values) / count)]


def _halve_the_rate(step: LocalStep) -> None:
    step.learning_rate /= 2
