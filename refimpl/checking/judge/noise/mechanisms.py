"""What an aggregator's noise should be in one round, and what usual mistakes would add to it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from refimpl.checking.judge.gaps import peak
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

# Other bounds are tried at up to so many of the clients' norms, and on a straight line between.
_KNOTS = 32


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
    # What each suspect would add to the aggregate is a sum of multiples of these vectors.
    suspects: Sequence[str]
    vectors: Sequence[Array]
    coefficients: dict[str, Array]  # for each array: a row for each suspect, then for each knot
    # Of GaussianDP alone.
    bound: float = 0.0
    norms: Array = field(default_factory=lambda: np.zeros(0))  # the clients'
    knots: Array = field(default_factory=lambda: np.zeros(0))  # other bounds, as factors on it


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
    deltas = [each.delta for each in arrivals]
    parts = {name: part for name, part in layout.slices.items() if part.stop <= layout.moving}
    lengths = np.sqrt([[float(delta[p] @ delta[p]) for delta in deltas] for p in parts.values()])
    norms = np.linalg.norm(lengths, axis=0)
    examples = np.array([each.examples for each in arrivals], float)
    shares = examples / (examples.sum() or 1)
    place = np.arange(len(deltas))

    def shrinking(norms: Array | float, bound: float = bound) -> Array:
        return bound / np.maximum(norms, bound)

    own = shrinking(norms)
    of_mean = float(np.linalg.norm(sum(deltas, 0 * start))) / count
    of_weights = np.sqrt(abs(start @ start - 2 * np.array([d @ start for d in deltas]) + norms**2))
    # Each client's coefficient in the sum, under each suspect.
    suspects = {
        UNCLIPPED: np.ones_like(own),
        PLAIN_MEAN: count * shares,
        WEIGHTED: count * shares * own,
        WEIGHTED_SUM: len(deltas) * shares * own,
        FIRST_LOST: own * (place > 0),
        LAST_LOST: own * (place < len(deltas) - 1),
        STRETCHED: bound / np.where(norms > 0, norms, 1),
        NORM_SQUARED: shrinking(norms**2),
        NORMS_ADDED: shrinking(lengths.sum(axis=0)),
        MEAN_CLIPPED: np.full_like(own, shrinking(of_mean)),
        WEIGHTS_CLIPPED: shrinking(of_weights),
        VALUES_CLIPPED: np.ones_like(own),
        ARRAYS_CLIPPED: own,  # it differs from array to array, below
        SCALED: own,
    }
    row = {name: index for index, name in enumerate(suspects)}
    some = np.sort(norms)[np.linspace(0, len(norms) - 1, min(len(norms), _KNOTS), dtype=int)]
    knots = np.unique([0.0, 1.0, *(some / bound)])
    by_knots = [shrinking(norms, knot * bound) if knot else 0 * own for knot in knots]

    cut_off = sum((d - d.clip(-bound, bound) for d in deltas if peak(d) > bound), 0 * start)
    shared = np.zeros((len(suspects) + len(knots), len(deltas) + 3))
    of_deltas, (of_start, of_cut_off, of_aggregate) = shared[:, :-3], shared[:, -3:].T
    of_deltas[:] = (np.array([*suspects.values(), *by_knots]) - own) / count
    of_start[row[WEIGHTS_CLIPPED]] = (1 - suspects[WEIGHTS_CLIPPED]).sum() / count
    of_cut_off[row[VALUES_CLIPPED]] = -1 / count
    of_aggregate[row[SCALED]] = 1
    coefficients = {name: shared.copy() for name in parts}
    for each, of_array in zip(coefficients.values(), lengths, strict=True):
        each[row[ARRAYS_CLIPPED], :-3] = (shrinking(of_array) - own) / count

    scales = dict.fromkeys(parts, settings.value_noise_multiplier * bound / count)
    variances = dict.fromkeys(parts, 1.0)
    vectors = [*deltas, start, cut_off, replay.delta]
    return Mechanism(
        settings,
        arrivals,
        scales,
        variances,
        list(suspects),
        vectors,
        coefficients,
        bound,
        norms,
        knots,
    )


def _quantized(settings: Quantized, replay: Replay, arrivals: list[Arrival]) -> Mechanism:
    """Rounding within a step s varies by at most s/2, in Hoeffding's sense."""
    assert replay.delta is not None
    counted = [each for each in arrivals if each.weight]
    total = sum(each.weight for each in counted)
    down, to_nearest, steps, plain = np.zeros((4, len(replay.delta)), replay.delta.dtype)
    scales = {}
    variances = {}
    for name, part in large_arrays(settings, replay.variant.layout).items():
        shares = []
        variance = 0.0
        for each in counted:
            above, _, step = in_levels(each.delta[part], settings.bits)
            above -= np.floor(above)  # the chance of rounding up
            shares.append(step := step * each.weight / total)
            variance += step**2 * float(above @ (1 - above)) / len(above)
            down[part] -= step * above
            to_nearest[part] += step * np.rint(above)
            plain[part] += each.delta[part]
        steps[part] = sum(shares)
        if scale := float(np.linalg.norm(shares)) / 2:
            scales[name] = scale
            variances[name] = variance / scale**2
    vectors = [down, to_nearest, steps, plain, replay.delta]
    suspects = {
        NEAREST: [1, 1, 0, 0, 0],
        DOWN: [1, 0, 0, 0, 0],
        UP: [1, 0, 1, 0, 0],
        UNWEIGHTED: [0, 0, 0, 1 / max(len(counted), 1), -1],
        SCALED: [0, 0, 0, 0, 1],
    }
    coefficients = dict.fromkeys(scales, np.array([*suspects.values()], float))
    return Mechanism(settings, arrivals, scales, variances, list(suspects), vectors, coefficients)
