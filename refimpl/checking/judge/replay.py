"""A round run on the reference, and held against what was observed."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.allowances import (
    ScaledAllowances,
    Sizes,
    delta_errors,
    fixed_allowance,
)
from refimpl.checking.judge.gaps import TensorGap, peak, tensor_gap
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.variant import Variant
from refimpl.engine.backend import as_client_update
from refimpl.engine.fedavg import Upload
from refimpl.engine.schedules import rate_at
from refimpl.weights import Array, Weights


@dataclass(frozen=True)
class Target:
    """What a replay must reproduce, and how closely."""

    observed: Observation
    fixed: bool = False  # the proof's fixed allowances, in place of those that follow the update
    rate_tolerance: float = tolerances.RATES
    earlier_errors: Sizes = field(default_factory=dict)  # that the server's optimizer still holds
    spread: Mapping[str, Array | float] = field(default_factory=dict)  # among correct runs
    # For a noisy aggregator: the server's next state, which shows the noise and is not judged;
    # the factors within which an adaptive bound is known; and whether to allow for ties at once.
    clues: Mapping[Quantity, Array] = field(default_factory=dict)
    bound_doubt: tuple[float, float] = (1.0, 1.0)
    allow_ties: bool = False

    @property
    def seen(self) -> dict[Quantity, Array]:
        return {**self.clues, **self.observed.values}


@dataclass(frozen=True)
class Replay:
    variant: Variant
    target: Target
    result: RoundResult
    shares: dict[Hashable, float]  # each client's coefficient in the mean delta
    mean_errors: Sizes  # how far rounding can move the mean delta
    delta: Array | None  # the aggregate, on which the server stepped
    uploads: Sequence[Upload] = ()  # if they were kept

    @property
    def matches(self) -> bool:
        return not self.contradictions and all(gap.ok for gap in self.gaps.values())

    @cached_property
    def expected(self) -> Observation:
        return observe(self.variant, self.result, self.uploads, self.target)

    @cached_property
    def allowances(self) -> dict[Quantity, Array | float]:
        """For each quantity that both sides have, in the same shape."""
        recipe = self.variant.recipe
        values = self.expected.values
        shared = [
            quantity
            for quantity, observed in self.target.observed.values.items()
            if quantity in values and values[quantity].shape == observed.shape
        ]
        if self.target.fixed:
            return {q: fixed_allowance(recipe, q, values[q]) for q in shared}
        scaled = ScaledAllowances(self.variant, self.result, self.expected, self.mean_errors)
        return {quantity: scaled.of(quantity) for quantity in shared}

    @cached_property
    def gaps(self) -> dict[Quantity, TensorGap]:
        gaps = {}
        for quantity, allowance in self.allowances.items():
            expected = self.expected.values[quantity]
            observed = self.target.observed.values[quantity]
            update = peak(expected - self.start_of(quantity))
            gaps[quantity] = tensor_gap(quantity.name, expected, observed, allowance, update)
        return gaps

    @property
    def weight_gaps(self) -> tuple[TensorGap, ...]:
        return tuple(gap for quantity, gap in self.gaps.items() if quantity.kind == "weights")

    @property
    def weights_match(self) -> bool:
        return all(gap.ok for gap in self.weight_gaps)

    def start_of(self, quantity: Quantity) -> Array | float:
        """The value from which this round changed it."""
        kind, name, owner = quantity
        if kind == "weights":
            return self.variant.state.weights[name]
        if kind in ("accumulator", "preconditioner"):
            return getattr(self.variant.state, str(owner)).slots[kind][name]
        return 0.0

    @cached_property
    def contradictions(self) -> dict[str, str]:
        """A sentence for each count, rate or shape that differs. Nothing excuses these."""
        observed, expected = self.target.observed, self.expected
        found = {}
        for name, fact in observed.facts.items():
            if fact != expected.facts.get(name):
                found[name] = f"{name} is {fact}, and should be {expected.facts.get(name)}"
        for name, rate in observed.rates.items():
            if not self._rate_agrees(name, rate):
                due = f"{expected.rates[name]:.9g}" if name in expected.rates else "absent"
                found[name] = (
                    f"the {name.replace('_', ' learning ')} is {rate:.9g}, and should be {due}"
                )
        for quantity in observed.values.keys() - self.allowances.keys():
            found[str(quantity)] = f"the reference has nothing of the shape of {quantity}"
        return found

    def _rate_agrees(self, name: str, rate: float) -> bool:
        if (expected := self.expected.rates.get(name)) is None:
            return False
        # A schedule that decays by subtraction keeps the rounding errors of its first value.
        optimizer = getattr(self.variant.recipe, name.replace("rate", "optimizer"))
        scale = max(expected, tolerances.RATE_FLOOR * rate_at(optimizer.learning_rate, 0))
        return abs(rate - expected) <= self.target.rate_tolerance * scale

    def with_uploads(self) -> "Replay":
        return self if self.uploads else replace(self, uploads=list(self.variant.uploads()))

    # The search for causes sees the weights as one vector, in which all tensors count alike.

    @cached_property
    def allowance_of_each(self) -> Array:
        return self._for_each_weight({})

    @cached_property
    def unit(self) -> Array:
        """What a correct run may be off by, in each weight."""
        return self._for_each_weight(self.target.spread)

    def _for_each_weight(self, spread: Mapping[str, Array | float]) -> Array:
        layout = self.variant.layout
        unit = np.empty(len(self.variant.round.broadcast.weights))
        for name, view in layout.views(unit).items():
            view[...] = self.allowances[Quantity("weights", name)] + spread.get(name, 0)
        return unit

    def in_allowances(self, first: Weights, second: Weights) -> Array:
        """first − second, in units of what a correct run may be off by."""
        layout = self.variant.layout
        return (layout.pack(first) - layout.pack(second)) / self.unit

    def residual(self, result: RoundResult | None = None) -> Array:
        """What this replay, or another's `result`, leaves unexplained."""
        observed = self.target.observed.weights
        return self.in_allowances(observed, (result or self.result).state.weights)

    def distance(self, result: RoundResult | None = None) -> float:
        distance = float(np.linalg.norm(self.residual(result)))
        return distance if math.isfinite(distance) else math.inf

    @cached_property
    def update(self) -> Array:
        return self.in_allowances(self.result.state.weights, self.variant.state.weights)


def observe(
    variant: Variant, result: RoundResult, uploads: Iterable[Upload], target: Target
) -> Observation:
    """A replay's side of the comparison with `target`."""
    if not target.observed.has_updates:
        return Observation.of(result)
    return Observation.of(result, (as_client_update(u, variant.layout) for u in uploads))


def run_replay(variant: Variant, target: Target, uploads: Sequence[Upload] | None = None) -> Replay:
    """Without `uploads`, the clients are trained here. Their deltas are kept only if observed."""
    if uploads is None and target.observed.has_updates:
        uploads = list(variant.uploads())
    layout = variant.layout
    starts = {n: place.start for n, place in layout.slices.items() if place.stop <= layout.moving}
    offsets = np.array(list(starts.values()))
    peaks: list[Array] = []
    weights: dict[Hashable, float] = {}

    def measuring(stream: Iterable[Upload]) -> Iterator[Upload]:
        for upload in stream:
            highest = np.maximum.reduceat(upload.delta, offsets)
            peaks.append(np.maximum(highest, -np.minimum.reduceat(upload.delta, offsets)))
            weights[upload.client] = variant.weight_of(upload)
            yield upload

    aggregates: list[Array | None] = []
    stream = measuring(variant.uploads() if uploads is None else uploads)
    result = variant.finish(stream, on_aggregate=aggregates.append)
    total = sum(weights.values()) or 1.0
    shares = {client: variant.delta_scale * weight / total for client, weight in weights.items()}
    contributions = np.reshape(peaks, (-1, len(starts))) * np.array(list(shares.values()))[:, None]
    # Clients' rounding errors are independent, so they add as squares. Slack they all share.
    order = 1 if variant.slack else 2
    sizes = np.nan_to_num(np.linalg.norm(contributions, order, axis=0))
    errors = delta_errors(variant, dict(zip(starts, sizes.tolist(), strict=True)))
    errors = {
        name: max(error, target.earlier_errors.get(name, 0)) for name, error in errors.items()
    }
    return Replay(variant, target, result, shares, errors, aggregates[-1], uploads or ())
