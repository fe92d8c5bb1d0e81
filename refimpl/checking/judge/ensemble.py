"""Tests an observed round against an ensemble of replays that vary as correct runs do.

Each round is reduced to some statistics of its gap from one central replay. The observed round's
must lie within so many standard deviations of the members'.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from refimpl.backend import RoundResult, State
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.observation import Observation, tensors
from refimpl.checking.judge.perturbation import Perturbation
from refimpl.checking.judge.replay import Replay, observe, run_replay
from refimpl.checking.judge.statistics import NO_DROPOUT, Statistic, Statistics, counting_alike
from refimpl.checking.judge.variant import Variant
from refimpl.engine.fedavg import Upload
from refimpl.weights import Array, Weights

MOST_MEMBERS, FINAL_DEVIATIONS = tolerances.ENSEMBLE_STAGES[-1]


class History(Protocol):
    """Gives each member the server's state that its own earlier rounds would have left."""

    def state_of(self, member: Perturbation) -> State | None: ...

    def note(self, member: Perturbation, original: Variant, result: RoundResult) -> None:
        """What a member made of the round `original`, so that it need not be run again."""


class Ensemble:
    """Members are added until the tests are clear. Only their statistics are kept."""

    def __init__(self, replay: Replay, masks: bool, history: History | None = None) -> None:
        self.replay = replay
        self.masks = masks
        self.history = history
        statistics = self._around_mean_over_masks() if masks else self._around_replay()
        self.centre = statistics.centre
        self.statistics = list(statistics)
        self.observed = self._measure(replay.target.observed)
        self.members: list[Array] = []
        self.squares = {name: np.zeros_like(w) for name, w in replay.result.state.weights.items()}

        for size, self.deviations in tolerances.ENSEMBLE_STAGES:
            while len(self.members) < size:
                self._add_member()
            failed = self._observed_excesses(self.deviations).max() > tolerances.EARLY_FAILURE
            ordinary = self._observed_excesses(tolerances.ORDINARY_DEVIATIONS).max() <= 1
            if failed or (ordinary and self.relative_spread < tolerances.CLEARLY_CONCLUSIVE):
                break

    @cached_property
    def failures(self) -> list[Statistic]:
        """The tests that the observed round fails, the worst first."""
        excesses = self._observed_excesses(self.deviations)
        return [self.statistics[i] for i in np.argsort(-excesses) if excesses[i] > 1]

    @property
    def could_be_a_swing(self) -> bool:
        """Whether it fails by no more than a rare mask, which no member drew, can cause."""
        excess = self._observed_excesses(self.deviations).max()
        return bool(self.masks and 1 < excess <= tolerances.RARE_SWING)

    @property
    def leanings(self) -> dict[Hashable, float]:
        return self._leanings(self.observed)

    def _leanings(self, measured: Array) -> dict[Hashable, float]:
        """For each test of the weighting, how many deviations a round lies towards a plain mean."""
        offsets = measured - np.mean(self.members, axis=0)
        deviations = (
            np.sign(offsets) * FINAL_DEVIATIONS * self._excesses(measured, FINAL_DEVIATIONS)
        )
        pairs = zip(self.statistics, deviations.tolist(), strict=True)
        return {test.weighting: deviation for test, deviation in pairs if test.weighting}

    def strain(self, weights: Mapping[str, Array]) -> float:
        """At most 1 if a round that ended at these weights would be an ordinary member."""
        values = {**self.centre.expected.values, **tensors("weights", Weights(weights))}
        measured = self._measure(Observation(values))
        excesses = self._excesses(measured, tolerances.EXPLAINED_DEVIATIONS)
        # A smaller update has smaller variation too, which is no fault of the answer's.
        pairs = zip(excesses, self.statistics, strict=True)
        worst = max(e for e, s in pairs if s.of_weights and s.name != NO_DROPOUT)
        # A plain mean shortens the update too, so a mere factor could otherwise pass for it.
        leaning = max(self._leanings(measured).values(), default=0.0)
        return max(worst, leaning / tolerances.ORDINARY_DEVIATIONS)

    @property
    def relative_spread(self) -> float:
        """The standard deviation of the sharpest test of the update's size, as a share of it."""
        low, high = self._limits(FINAL_DEVIATIONS)
        means = np.mean(self.members, axis=0)
        spreads = [
            max(high[i] - means[i], means[i] - low[i]) / length / FINAL_DEVIATIONS
            for i, statistic in enumerate(self.statistics)
            if statistic.update and (length := statistic.update + means[i]) > 0
        ]
        return float(min(spreads, default=np.inf))

    @property
    def smallest_error(self) -> float:
        """The smallest error in the update's size that would be caught, even with bad luck.

        An error e scales the update's own variation too, by 1 + e if the update is too large.
        """
        # The spread is itself measured on few members, and may have come out too small.
        uncertainty = tolerances.BAD_LUCK_DEVIATIONS / (2 * len(self.members) - 2) ** 0.5
        spread = self.relative_spread * (1 + uncertainty)
        luck = tolerances.BAD_LUCK_DEVIATIONS * spread
        return (FINAL_DEVIATIONS * spread + luck) / (1 - luck) if luck < 1 else np.inf

    @property
    def is_conclusive(self) -> bool:
        """Whether a halved update, with its halved variation, would be caught. It is the harder."""
        deviations = FINAL_DEVIATIONS + tolerances.BAD_LUCK_DEVIATIONS / 2
        return deviations * self.relative_spread <= 1 / 2

    @property
    def spread(self) -> dict[str, float]:
        """How far a typical weight of each tensor lies from the centre, in a typical member."""
        count = len(self.members)
        return {name: float(np.mean(total) / count) ** 0.5 for name, total in self.squares.items()}

    @property
    def spread_of_each(self) -> dict[str, Array]:
        """Of each weight. So few members give it only roughly, so it is raised a little."""
        least = {name: tolerances.SPREAD_FLOOR * typical for name, typical in self.spread.items()}
        count = len(self.members)
        return {name: np.sqrt(total / count) + least[name] for name, total in self.squares.items()}

    def _run(self, member: int) -> tuple[Observation, list[Upload], Variant]:
        perturbation = Perturbation(member, self.masks)
        variant = self.replay.variant
        if self.history and (state := self.history.state_of(perturbation)):
            variant = variant.with_server_state(state)
        variant = perturbation.apply(variant)
        uploads = list(variant.uploads())
        result = variant.finish(uploads)
        if self.history:
            self.history.note(perturbation, self.replay.variant, result)
        return observe(variant, result, uploads, self.replay.target), uploads, variant

    def _around_replay(self) -> Statistics:
        # One of each pair, since opposite errors show the same weights to be unsteady.
        members = (MOST_MEMBERS + 2 * pair for pair in range(tolerances.STEADINESS_REPLAYS))
        samples = [self._run(member)[0] for member in members]
        return Statistics(self.replay.with_uploads(), samples, masks=False)

    def _around_mean_over_masks(self) -> Statistics:
        """A centre with little noise, and without the recipe's masks, which the run may share."""
        samples = []
        counted_alike = []
        totals: list[Upload] = []
        for member in range(tolerances.CENTRE_REPLAYS):
            sample, uploads, variant = self._run(MOST_MEMBERS + member)
            samples.append(sample)
            counted_alike.append(counting_alike(variant).finish(uploads))
            pairs = zip(totals, uploads, strict=False)
            totals = [replace(a, delta=a.delta + b.delta) for a, b in pairs] or uploads
        means = [replace(total, delta=total.delta / len(samples)) for total in totals]
        centre = run_replay(self.replay.variant, self.replay.target, means)
        return Statistics(centre, samples, True, counted_alike)

    def _add_member(self) -> None:
        member = self._run(len(self.members))[0]
        self.members.append(self._measure(member))
        for name, w in member.weights.items():
            self.squares[name] += (w - self.centre.result.state.weights[name]) ** 2

    def _measure(self, observation: Observation) -> Array:
        centre = self.centre.expected.values
        gaps = {q: observation.values[q] - centre[q] for q in self.centre.allowances}
        return np.array([statistic.measure(gaps) for statistic in self.statistics])

    def _limits(self, deviations: float) -> tuple[Array, Array]:
        members = np.array(self.members)
        floors = [statistic.floor for statistic in self.statistics]
        is_size = np.array([statistic.is_size for statistic in self.statistics])
        spread = members.std(axis=0, ddof=1)
        if not self.masks:
            # The centre is a correct run too, and the only one whose errors are of the real size.
            with_centre = np.vstack([members, np.zeros_like(spread)]).std(axis=0, ddof=1)
            spread = np.where(is_size, spread, np.maximum(spread, with_centre))
        margin = np.hypot(deviations * spread, floors)
        noise = self._moved_by_rounding_alone()
        widened = [
            s.of_weights and s.quantity and s.quantity.name in noise for s in self.statistics
        ]
        margin *= [tolerances.ROUNDING_ALONE_MULTIPLE if each else 1.0 for each in widened]
        low = members.mean(axis=0) - margin
        high = members.mean(axis=0) + margin
        if not self.masks:  # members' errors are larger than real ones, so a run can lie nearer 0
            low, high = np.minimum(low, -margin), np.maximum(high, margin)
        largest = np.maximum(high, tolerances.SIZE_MULTIPLE * members.max(axis=0))
        if self.masks:  # masks vary a size by factors, so its logarithm is nearer to normal
            logs = np.log(np.abs(members) + floors + np.finfo(float).tiny)
            by_factors = logs.mean(axis=0) + FINAL_DEVIATIONS * logs.std(axis=0, ddof=1)
            largest = np.maximum(
                largest,
                np.where(
                    [s.is_size and bool(s.quantity) for s in self.statistics], np.exp(by_factors), 0
                ),
            )
        return np.where(is_size, -largest, low), np.where(is_size, largest, high)

    def _moved_by_rounding_alone(self) -> set[str]:
        updates = self._typical_updates
        small = tolerances.ROUNDING_ALONE_UPDATE * np.median(list(updates.values()))
        return {
            name
            for name, spread in self.spread.items()
            if spread > updates[name] and (updates[name] < small or not self.masks)
        }

    @cached_property
    def _typical_updates(self) -> dict[str, float]:
        before = self.centre.variant.state.weights
        after = self.centre.result.state.weights
        return {name: float(np.mean((w - before[name]) ** 2)) ** 0.5 for name, w in after.items()}

    def _excesses(self, measured: Array, deviations: float) -> Array:
        """Above 1 for a statistic outside its limits. One that is not finite is always outside."""
        low, high = self._limits(deviations)
        excesses = np.abs(2 * measured - low - high) / (high - low)
        return np.nan_to_num(excesses, nan=np.inf, posinf=np.inf)

    def _observed_excesses(self, deviations: float) -> Array:
        """What is within plain rounding of the replay passes in any case."""
        gaps = self.replay.gaps
        weights_match = self.replay.weights_match
        within = [gaps[s.quantity].ok if s.quantity else weights_match for s in self.statistics]
        return np.where(within, 0.0, self._excesses(self.observed, deviations))
