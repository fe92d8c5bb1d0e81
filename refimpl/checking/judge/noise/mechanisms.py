"""What an aggregator's noise should be in one round, and what usual mistakes would add to it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from refimpl.checking.judge.replay import Replay
from refimpl.descriptions.aggregators import GaussianDP, Quantized, innermost
from refimpl.engine.aggregators import behind_guards
from refimpl.engine.bounds import bound_of
from refimpl.engine.fedavg import Aggregate, Estimates, WeightedDeltas
from refimpl.engine.quantization import in_levels, large_arrays
from refimpl.weights import Array

# The suspects: other aggregates that a run may have made. Each name completes "the round differs".
SCALED = "in the size of the update"
OTHER_RATE = "as if the clients had another learning rate"
UNCLIPPED = "as if the deltas were not clipped"
PLAIN_MEAN = "as if it were the weighted mean of unclipped deltas"
WEIGHTED = "as if clients counted by their examples"
WEIGHTED_SUM = "as if the sum counted clients by their examples"
FIRST_LOST = "as if the first client were left out"
LAST_LOST = "as if the last client were left out"
NORM_SQUARED = "as if the norm were left squared"
NORMS_ADDED = "as if the norm were the sum of the arrays' norms"
ARRAYS_CLIPPED = "as if each array were clipped by itself"
VALUES_CLIPPED = "as if each value were clipped"
WEIGHTS_CLIPPED = "as if the weights were clipped, and not their change"
MEAN_CLIPPED = "as if the mean were clipped, and not each delta"
STRETCHED = "as if short deltas were stretched to the bound"
UNWEIGHTED = "as if all clients counted alike"
NEAREST = "as if values were rounded to the nearest level"
DOWN = "as if values were rounded down"
UP = "as if values were rounded up"

_BLOCK = 2**22  # values of the clients' deltas that are copied into one matrix at a time


class Arrival(NamedTuple):
    """A client's delta as it reaches the noisy aggregator, after any zeroing and clipping."""

    client: Hashable
    delta: Array
    weight: float
    examples: float


@dataclass(frozen=True)
class Mechanism:
    """Each value's noise is independent, with a tail no heavier than a normal's at its `scale`."""

    settings: GaussianDP | Quantized
    arrivals: Sequence[Arrival]
    scales: dict[str, float]  # of the arrays that have noise
    variances: dict[str, float]  # their mean variances, as shares of the scales' squares
    suspects: dict[str, Array]  # what each would add to the aggregate
    bound: float = 0.0  # of GaussianDP, and the clients' norms
    norms: Array = field(default_factory=lambda: np.zeros(0))


def mechanism_of(replay: Replay) -> Mechanism:
    settings = innermost(replay.variant.recipe.aggregator)
    if isinstance(settings, GaussianDP):
        return _gaussian(settings, replay, _arrivals(replay))
    assert isinstance(settings, Quantized)
    return _quantized(settings, replay, _arrivals(replay))


def _arrivals(replay: Replay) -> list[Arrival]:
    arrived: list[tuple[Array, float]] = []

    def collect(estimates: Estimates, deltas: WeightedDeltas) -> Aggregate:
        arrived.extend(deltas)
        return Aggregate(None, estimates, {})

    collecting = behind_guards(replay.variant.recipe.aggregator, collect)
    replay.variant.edited(lambda r: replace(r, aggregator=collecting)).finish(replay.uploads)
    return [
        Arrival(upload.client, delta, weight, upload.metrics["num_examples"])
        for upload, (delta, weight) in zip(replay.uploads, arrived, strict=False)
    ]


def _gaussian(settings: GaussianDP, replay: Replay, arrivals: list[Arrival]) -> Mechanism:
    assert replay.delta is not None
    layout = replay.variant.layout
    start = replay.variant.round.broadcast.weights[: layout.moving]
    bound = bound_of(settings, replay.variant.state.estimates)
    count = settings.clients_per_round
    examples = sum(each.examples for each in arrivals) or 1
    parts = {name: part for name, part in layout.slices.items() if part.stop <= layout.moving}

    def shrinking(norms: Array | np.floating) -> Array:
        return bound / np.maximum(norms, bound)

    # Most suspects are sums of the deltas, with other coefficients than the recipe's.
    summed = [
        UNCLIPPED,
        PLAIN_MEAN,
        WEIGHTED,
        STRETCHED,
        NORM_SQUARED,
        NORMS_ADDED,
        WEIGHTS_CLIPPED,
    ]
    sums = np.zeros((len(summed) + 2, layout.moving))
    *_, of_weights, of_arrays, of_values = sums
    norms = [np.zeros(0)]
    for block, deltas in _in_blocks(arrivals):
        squares = np.array([np.einsum("ij,ij->i", *[deltas[:, p]] * 2) for p in parts.values()])
        norms.append(lengths := np.sqrt(squares.sum(axis=0, dtype=float)))
        own = shrinking(lengths) / count
        shares = np.array([each.examples for each in block]) / examples
        kept = shrinking(np.sqrt(abs(start @ start - 2 * (deltas @ start) + lengths**2)))
        stretched = bound / np.where(lengths > 0, lengths, 1) / count
        others = [
            np.full_like(own, 1 / count),
            shares,
            shares * shrinking(lengths),
            stretched,
            shrinking(lengths**2) / count,
            shrinking(np.sqrt(squares).sum(axis=0)) / count,
            kept / count,
        ]
        sums[: len(summed)] += (np.array(others) - own).astype(deltas.dtype) @ deltas
        of_weights += start * float((1 - kept).sum() / count)
        for part, each in zip(parts.values(), shrinking(np.sqrt(squares)), strict=True):
            of_arrays[part] += (each / count - own).astype(deltas.dtype) @ deltas[:, part]
        of_values += deltas.clip(-bound, bound, out=deltas).sum(axis=0) / count
    of_values -= replay.delta

    suspects = dict(zip([*summed, ARRAYS_CLIPPED, VALUES_CLIPPED], sums, strict=True))
    unclipped = replay.delta + suspects[UNCLIPPED]
    suspects[MEAN_CLIPPED] = unclipped * shrinking(np.linalg.norm(unclipped)) - replay.delta
    suspects[SCALED] = replay.delta
    suspects[WEIGHTED_SUM] = (replay.delta + suspects[WEIGHTED]) * len(
        arrivals
    ) / count - replay.delta
    for name, lost in [(FIRST_LOST, arrivals[:1]), (LAST_LOST, arrivals[-1:])]:
        clipped = (each.delta * shrinking(np.linalg.norm(each.delta)) for each in lost)
        suspects[name] = sum(clipped, 0.0 * replay.delta) * (-1 / count)
    scales = dict.fromkeys(parts, settings.value_noise_multiplier * bound / count)
    variances = dict.fromkeys(parts, 1.0)
    return Mechanism(settings, arrivals, scales, variances, suspects, bound, np.concatenate(norms))


def _in_blocks(arrivals: list[Arrival]) -> Iterator[tuple[list[Arrival], Array]]:
    size = max(1, _BLOCK // len(arrivals[0].delta)) if arrivals else 1
    for first in range(0, len(arrivals), size):
        block = arrivals[first : first + size]
        yield block, np.stack([each.delta for each in block])


def _quantized(settings: Quantized, replay: Replay, arrivals: list[Arrival]) -> Mechanism:
    """Rounding within a step s varies by at most s/2, in Hoeffding's sense."""
    assert replay.delta is not None
    counted = [each for each in arrivals if each.weight]
    total = sum(each.weight for each in counted)
    down, up, nearest, plain = np.zeros((4, len(replay.delta)), replay.delta.dtype)
    scales = {}
    variances = {}
    for name, part in large_arrays(settings, replay.variant.layout).items():
        squared_scale = variance = steps = 0.0
        for each in counted:
            levels, _, step = in_levels(each.delta[part], settings.bits)
            step *= each.weight / total
            above = levels - np.floor(levels)  # the chance of rounding up
            squared_scale += step**2 / 4
            variance += step**2 * float(np.mean(above) - above @ above / len(above))
            steps += step
            down[part] -= step * above
            nearest[part] += step * np.rint(above)
            plain[part] += each.delta[part]
        nearest[part] += down[part]
        up[part] = down[part] + steps
        if squared_scale:
            scales[name] = squared_scale**0.5
            variances[name] = max(variance, 0) / squared_scale
    plain = plain / max(len(counted), 1) - replay.delta
    suspects = {NEAREST: nearest, DOWN: down, UP: up, UNWEIGHTED: plain, SCALED: replay.delta}
    return Mechanism(settings, arrivals, scales, variances, suspects)
