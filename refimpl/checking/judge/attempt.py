"""One replay of a round, held against the weights that were observed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.judge import comparison, tolerances
from refimpl.checking.judge.comparison import Sizes, TensorGap
from refimpl.checking.judge.ties import Tie
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.optimizers import Yogi
from refimpl.engine.client import Upload
from refimpl.engine.fedavg import WeightedMean
from refimpl.weights import Array, Weights


@dataclass(frozen=True)
class Target:
    """What a replay must reproduce."""

    observed: Weights
    strict: bool = False  # float64 gets its fixed allowance and nothing more
    drift: Sizes = field(default_factory=dict)  # earlier rounds' noise, in the server's optimizer


@dataclass(frozen=True)
class Attempt:
    variant: Variant
    target: Target
    result: RoundResult
    noise: Sizes  # how far rounding can move the mean delta
    uploads: Sequence[Upload] = ()  # if they were kept
    flips: tuple[Tie, ...] = ()

    @cached_property
    def allowance(self) -> Weights:
        recipe, before, cohort = (
            self.variant.recipe,
            self.variant.state.weights,
            self.variant.cohort,
        )
        if self.target.strict and recipe.model.dtype == "float64":
            return before.map(lambda w: np.full_like(w, comparison.float64_allowance(recipe, w)))
        roundings = 1 + len(cohort) + max(map(len, cohort.values()), default=0)
        return comparison.allowances(recipe, before, self.noise, roundings, self.result)

    @cached_property
    def gaps(self) -> tuple[TensorGap, ...]:
        gaps = self._compare(self.allowance)
        if all(gap.ok for gap in gaps) or not (jump := self._jump()):
            return gaps
        # Only a few weights can meet a jump in one round; a wrong rate moves them all.
        if np.count_nonzero(~(np.abs(self.residual()) <= 1)) > 1 + self.residual().size // 500:
            return gaps
        return self._compare(Weights((n, a + jump[n]) for n, a in self.allowance.items()))

    @property
    def fits(self) -> bool:
        return all(gap.ok for gap in self.gaps)

    def _compare(self, allowance: Weights) -> tuple[TensorGap, ...]:
        weights = self.variant.state.weights, self.result.state.weights, self.target.observed
        return comparison.compare_update(self.variant.recipe, *weights, allowance=allowance)

    def _jump(self) -> Sizes:
        """Yogi takes the sign of g² − v and an L1 penalty that of w, which rounding can turn."""
        recipe, before, after = self.variant.recipe, self.variant.state.weights, self.result.state
        optimizers = recipe.client_optimizer, recipe.server_optimizer
        share = sum(2 * (1 - it.beta_2) for it in optimizers if isinstance(it, Yogi))
        rate = (self.result.client_learning_rate or 1.0) * self.result.server_learning_rate
        jumps = {
            p.name: share * comparison.peak(after.weights[p.name] - before[p.name])
            + 2 * rate * (p.regularizer.l1 if p.regularizer else 0.0)
            for p in recipe.model.parameters
        }
        return jumps if recipe.model.dtype == "float32" and any(jumps.values()) else {}

    @cached_property
    def _unit(self) -> Array:
        return self.variant.broadcast.layout.pack(self.allowance).astype(np.float64)

    def in_allowances(self, first: Weights, second: Weights) -> Array:
        """first − second as one vector, in which all tensors count alike."""
        layout = self.variant.broadcast.layout
        return (layout.pack(first).astype(np.float64) - layout.pack(second)) / self._unit

    def residual(self, result: RoundResult | None = None) -> Array:
        """What this replay, or another's `result`, leaves unexplained."""
        return self.in_allowances(self.target.observed, (result or self.result).state.weights)

    def distance(self, result: RoundResult | None = None) -> float:
        distance = float(np.linalg.norm(self.residual(result)))
        return distance if math.isfinite(distance) else math.inf

    @cached_property
    def update(self) -> Array:
        return self.in_allowances(self.result.state.weights, self.variant.state.weights)

    def widened(self, shaken: Iterable[Upload]) -> "Attempt":
        """With room for as much as the mean delta moved in a shaken replay."""
        moved = self._mean(shaken) - self._mean(self.uploads)
        spread = self.variant.broadcast.layout.unpack(np.nan_to_num(moved, posinf=0, neginf=0))
        multiple = tolerances.SHAKE_MULTIPLE * abs(self.variant.delta_scale)
        measured = {name: multiple * comparison.peak(array) for name, array in spread.items()}
        return replace(self, noise=largest(self.noise, measured))

    def _mean(self, uploads: Iterable[Upload]) -> Array:
        mean = WeightedMean(self.variant.broadcast.weights[self.variant.broadcast.moving])
        for upload in uploads:
            mean.add(upload.delta, self.variant.share_of(upload))
        return mean.result()


def attempt(variant: Variant, target: Target, uploads: Sequence[Upload] | None = None) -> Attempt:
    """Without `uploads`, the clients are trained here and no delta is kept."""
    layout, recipe = variant.broadcast.layout, variant.recipe
    starts = [layout.slices[p.name].start for p in recipe.moving]
    names = [p.name for _, p in sorted(zip(starts, recipe.moving, strict=True))]
    squares, total = np.zeros(len(starts)), 0.0

    def measured(stream: Iterable[Upload]) -> Iterator[Upload]:
        nonlocal squares, total
        for upload in stream:
            weight = variant.share_of(upload)
            peaks = np.maximum.reduceat(np.abs(upload.delta), sorted(starts)).astype(np.float64)
            squares, total = squares + (weight * peaks) ** 2, total + weight
            yield upload

    result = variant.finish(measured(variant.uploads() if uploads is None else uploads))
    # The clients' errors are independent, so they add as squares.
    sizes = np.nan_to_num(np.sqrt(squares) / (total or 1.0) * abs(variant.delta_scale))
    slack = variant.slack * math.sqrt(len(variant.cohort))  # but this error they all share
    noise = comparison.delta_noise(recipe, dict(zip(names, sizes.tolist(), strict=True)), slack)
    return Attempt(variant, target, result, largest(noise, target.drift), uploads or ())


def largest(sizes: Sizes, others: Sizes) -> dict[str, float]:
    return {name: max(size, others.get(name, 0.0)) for name, size in sizes.items()}
