"""Names what is wrong with a noisy aggregator, from the sums that its audits kept.

The clients' part comes first. Only what is left of the gap once that is explained is noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.checking.check import thresholds
from refimpl.checking.check.noise import RunNoise
from refimpl.checking.findings import Cause
from refimpl.checking.judge.noise import mechanisms
from refimpl.checking.judge.noise.evidence import Failure, Size
from refimpl.descriptions.aggregators import AdaptiveNorm, GaussianDP, Quantized
from refimpl.text import listing

_CLIP = "Scale each client's whole delta by min(1, bound/norm), and only then sum them."
_ALIKE = "Count every client once, and divide the sum by a fixed number."
_UNBIASED = "Round up with a chance that equals the value's distance from the level below."
_FRESH = "Draw one new value for each weight in each round, from a generator that is seeded once."
_BOUND = "Check the bound, and how it moves between rounds."
_SENSITIVITY = "A large client then moves the mean by more than the noise was made to hide."
_ROUNDINGS = (mechanisms.NEAREST, mechanisms.DOWN, mechanisms.UP)
_CAUSES = {
    mechanisms.UNCLIPPED: Cause("update-clipping", "The deltas were not clipped.", _CLIP),
    **dict.fromkeys(
        [mechanisms.WEIGHTED, mechanisms.WEIGHTED_SUM],
        Cause(
            "weighted-by-examples", f"The clients counted by their examples. {_SENSITIVITY}", _ALIKE
        ),
    ),
    **{
        name: Cause(
            "client-dropped", f"The round is {name}.", "Look for a slice or a zip that loses it."
        )
        for name in (mechanisms.FIRST_LOST, mechanisms.LAST_LOST)
    },
    mechanisms.PLAIN_MEAN: Cause(
        "update-clipping", "The deltas were not clipped, and counted by their examples.", _CLIP
    ),
    **{
        name: Cause("update-clipping", f"Clipping went wrong: the round is {name}.", _CLIP)
        for name in (
            mechanisms.ARRAYS_CLIPPED,
            mechanisms.VALUES_CLIPPED,
            mechanisms.WEIGHTS_CLIPPED,
            mechanisms.MEAN_CLIPPED,
            mechanisms.STRETCHED,
            mechanisms.NORM_SQUARED,
            mechanisms.NORMS_ADDED,
        )
    },
    mechanisms.UNWEIGHTED: Cause(
        "unweighted-mean",
        "Every client counted the same, whatever its number of examples.",
        "Weight each client by its examples.",
    ),
    **{
        name: Cause("rounding-biased", f"Rounding is biased: the round is {name}.", _UNBIASED)
        for name in _ROUNDINGS
    },
}


@dataclass(frozen=True)
class _Answer:
    cause: Cause | None  # None if it is only a rival, which other mistakes could imitate
    gain: float  # by how much it lessens the sum of squares
    numbers: int = 0  # that were fitted
    noise: float | None = None  # the factor that it puts on the noise too


def name_noise_faults(noise: RunNoise, trains: bool) -> tuple[list[Cause], list[str]]:
    """The causes, and notes on those that could not be told apart."""
    known = noise.with_known_bounds
    if not _failures(known):
        return list(_of_adaptive_bound(noise)), []
    size = known.evidence.size
    if not np.isfinite(size.squares):
        return [], []
    repeats = [each.sentence for each in _failures(noise) if each.topic == "reuse"]
    if repeats and _is_all_noise(known):
        return [Cause("noise-reused", f"Noise is used more than once: {repeats[0]}.", _FRESH)], []

    answers = list(_answers(known, trains))
    best = max(
        known.gain_of_mixture(known.evidence.directions.names), *(each.gain for each in answers)
    )
    variance = max(size.squares - best, 0) / size.count
    directions = known.evidence.directions
    lengths = np.diag(directions.products)
    other = max(((directions.bias**2 + directions.scatter) / lengths)[lengths > 0], default=0.0)
    unit = variance + other / (2 * known.surprise)

    def shortfall(answer: _Answer) -> float:
        """Twice the logarithm of how much less likely it makes the run than the best could."""
        return (best - answer.gain) / unit + thresholds.NUMBER_COST * answer.numbers

    # The best possible fit takes up one squared deviation for each direction, by chance alone.
    chance = Size.of_normal(len(lengths)).limits(thresholds.FITS_BADLY, True)[1]
    if max(each.gain for each in answers) <= 2 * known.surprise * unit:
        is_explained = not _is_more_than_noise(noise, variance)
        return list(_of_noise(known, _failures(noise))) if is_explained else [], []

    answers.sort(key=lambda each: round(shortfall(each), 3))
    first = answers[0]
    left = replace(size, squares=size.squares - first.gain)
    # More left over than the noise is due to be is likelier a mistake that no suspect describes.
    is_too_much = first.noise is None and left.squares > left.limits(known.surprise, True)[1]
    if (best - first.gain) / unit > chance or is_too_much or not first.cause:
        return [], []
    rivals = [it for it in answers[1:] if shortfall(it) < shortfall(first) + thresholds.CLEAR_LEAD]
    options = " Or: ".join(dict.fromkeys(it.cause.evidence for it in (first, *rivals) if it.cause))
    if any(not it.cause or it.cause.kind != first.cause.kind for it in rivals):
        return [], [f"The noise leaves the cause open. These would fit: {options}"]
    return [replace(first.cause, evidence=options), *_of_size_left(known, left, first)], []


def _failures(noise: RunNoise) -> list[Failure]:
    return [*(each for audit in noise.audits.values() for each in audit.failures), *noise.failures]


def _is_all_noise(noise: RunNoise) -> bool:
    """A mistake in the clients' part repeats as reused noise does, but is of another size."""
    size = noise.evidence.size
    # The weights hold the earlier rounds' noise, so reused noise lies along them.
    suspects = set(noise.evidence.directions.names) - {mechanisms.WEIGHTS_CLIPPED}
    explained = noise.gain_of_mixture(list(suspects))
    is_as_due = 1 / thresholds.AS_DUE < size.factor**2 < thresholds.AS_DUE
    return is_as_due and explained < thresholds.NEARLY_CLOSES * size.squares


def _is_more_than_noise(noise: RunNoise, variance: float) -> bool:
    """Noise of the wrong size would not repeat, and only too much could move a client's share."""
    audits = noise.with_known_bounds.audits.values()  # another bound moves the shares too
    topics = {each.topic for audit in audits for each in audit.failures}
    is_lopsided = "signal" in topics and variance < thresholds.AS_DUE
    return is_lopsided or any(each.topic in ("reuse", "correlation") for each in _failures(noise))


def _answers(noise: RunNoise, trains: bool) -> Iterator[_Answer]:
    directions = noise.evidence.directions
    size = noise.evidence.size
    scores = dict(zip(directions.names, directions.scores.tolist(), strict=True))
    lengths = dict(zip(directions.names, np.diag(directions.products).tolist(), strict=True))

    def fitted(name: str) -> tuple[float, float]:
        """The best multiple of a suspect, and its gain."""
        multiple = scores[name] / lengths[name] if lengths.get(name) else 0.0
        return multiple, multiple * scores.get(name, 0.0)

    def is_only_a_symptom(factor: float) -> bool:
        """Any mistake in training shortens the part that lies along the right update."""
        unseen = (1 - factor**2) * lengths[mechanisms.SCALED]
        return trains and 0 < unseen < 2 * (size.limits(noise.surprise, True)[1] - size.most)

    for name, cause in _CAUSES.items():
        if name in scores:
            yield _Answer(cause, 2 * scores[name] - lengths[name])
    seen = "The clients' part of the update has the wrong sign."
    flipped = Cause("update-scaled", seen, "A delta is start minus end, and is subtracted.")
    yield _Answer(flipped, -4 * (scores[mechanisms.SCALED] + lengths[mechanisms.SCALED]))
    yield _Answer(None, fitted(mechanisms.OTHER_RATE)[1], 1)

    multiple, gain = fitted(mechanisms.SCALED)
    factor = replace(size, squares=size.squares - gain).factor
    length = lengths[mechanisms.SCALED]
    reach = math.sqrt(2 * noise.surprise) * factor
    apart = abs(1 + multiple - factor) - reach / math.sqrt(2 * size.count)
    is_noise_alike = apart * math.sqrt(length) <= reach and not _passes(noise, size.squares - gain)
    if isinstance(noise.settings, Quantized):
        biased = noise.gain_of_mixture(_ROUNDINGS)
        seen = "Rounding is biased: on average, a value does not come back as it was."
        yield _Answer(Cause("rounding-biased", seen, _UNBIASED), biased, len(_ROUNDINGS))
        yield _Answer(None, gain, 1)
    elif is_noise_alike:
        seen = f"The whole update, with its noise, is {factor:.3g} times its due."
        fix = "Check the server's rate, what the sum is divided by, and the clipping bound."
        yield _Answer(Cause("update-scaled", seen, fix), gain, 0, factor)
    else:
        yield _Answer(None, gain, 2)
    if isinstance(noise.settings, GaussianDP):
        factor = noise.bound_factor().value
        score, length = (float(each[0]) for each in noise.added_by_bound(np.array([factor])))
        bound = next(iter(noise.audits.values())).bound
        seen = f"The round is as if the bound were {factor * bound:.3g}, and not {bound:.3g}."
        named = None if is_only_a_symptom(factor) else Cause("update-clipping", seen, _BOUND)
        yield _Answer(named, 2 * score - length, 2 if is_noise_alike else 1)


def _passes(noise: RunNoise, squares: float) -> bool:
    evidence = noise.evidence
    return replace(evidence.size, squares=squares).passes(noise.surprise, evidence.gaussian)


def _of_size_left(noise: RunNoise, left: Size, answer: _Answer) -> Iterator[Cause]:
    if noise.evidence.gaussian and answer.noise is None and not _passes(noise, left.squares):
        yield _wrong_size(noise, left)


def _of_noise(noise: RunNoise, failures: Sequence[Failure]) -> Iterator[Cause]:
    """For a run in which the clients' part is right."""
    evidence = noise.evidence
    topics = {each.topic: each.sentence for each in reversed(failures)}
    if "bound" in topics:
        yield Cause("update-clipping", f"{topics['bound'].capitalize()}.", _BOUND)
    bare = [name for name, size in evidence.sizes.items() if _is_absent(noise, size)]
    if bare and len(bare) < len(evidence.sizes):
        if evidence.gaussian:
            fix = "Add noise to every array that the clients change."
            yield Cause("noise-missing", f"There is no noise in array {listing(bare)}.", fix)
        else:
            yield _wrong_size(noise, evidence.sizes[bare[0]], f"array {listing(bare)}")
        return

    size = evidence.size
    each_round = (audit.evidence.size.at_factor(size.factor) for audit in noise.audits.values())
    if not all(each.passes(noise.surprise, evidence.gaussian) for each in each_round):
        sizes = {number: audit.evidence.size for number, audit in noise.audits.items()}
        # A mistake in the clients' part that grows from round to round can only add.
        limits = (each.squares <= each.limits(noise.surprise, True)[1] for each in sizes.values())
        if evidence.gaussian and all(limits):
            factors = listing(
                [f"{each.factor:.3g} times in round {n}" for n, each in sizes.items()]
            )
            seen = f"The noise changes between rounds. Against its due, it is {factors}."
            yield Cause("noise-scaled", seen, "Give every round noise of the same deviation.")
        return
    uneven = [
        f"{each.factor:.3g} times in array {name}"
        for name, each in evidence.sizes.items()
        if not each.at_factor(size.factor).passes(noise.surprise, evidence.gaussian)
    ]
    if uneven and evidence.gaussian and not bare:
        seen = f"The noise differs between arrays. Against its due, it is {listing(uneven)}."
        yield Cause("noise-scaled", seen, "Give every weight noise of the same deviation.")
        return
    if "shape" in topics:
        seen = (
            f"The noise is not Gaussian: its distribution is {evidence.distance_from_normal:.2g} "
            f"from the normal one, and its deviation {size.factor:.3g} times its due."
        )
        yield Cause("noise-not-gaussian", seen, "Draw it from a normal distribution with mean 0.")
    elif not _passes(noise, size.squares) and (evidence.gaussian or size.factor < 1 or not uneven):
        yield _wrong_size(noise, size)


def _is_absent(noise: RunNoise, size: Size) -> bool:
    return size.squares <= size.slack and not size.passes(noise.surprise, noise.evidence.gaussian)


def _wrong_size(noise: RunNoise, size: Size, where: str = "the large arrays") -> Cause:
    settings = noise.settings
    is_absent = size.squares <= size.slack
    if isinstance(settings, Quantized):
        seen = f"Rounding is {size.factor:.3g} times as coarse as {settings.bits} bits make it."
        seen = f"Nothing was quantized in {where}." if is_absent else seen
        fix = "Check the bits, and that the levels span each array's least and greatest value."
        return Cause("other-quantization", seen, fix)
    bound = next(iter(noise.audits.values())).bound
    multiplier = settings.value_noise_multiplier
    fix = (
        f"Add noise of deviation {multiplier:.4g} · {bound:.4g} to the sum of the clipped deltas, "
        f"and then divide by {settings.clients_per_round:g}."
    )
    if is_absent:
        return Cause("noise-missing", "The update has no noise.", fix)
    seen = (
        f"The noise is {size.factor:.3g} times its due, as for a multiplier of "
        f"{size.factor * multiplier:.3g}, where the recipe says {multiplier:.3g}."
    )
    hints = [
        f"That is as if {hint}."
        for factor, hint in _familiar_factors(settings, bound)
        if size.at_factor(factor).passes(noise.surprise, gaussian=True)
    ]
    clip = settings.clip
    if isinstance(clip, AdaptiveNorm) and abs(math.log(size.factor)) < clip.learning_rate:
        hints.append("It may have been sized for the next round's bound, and not for this one's.")
    if noise.evidence.directions.resolutions(noise.surprise, size.factor)[mechanisms.SCALED] > abs(
        size.factor - 1
    ):
        hints.append(
            "The noise hides whether the clients' part is scaled too, as by a server's rate."
        )
    return Cause("noise-scaled", " ".join([seen, *hints]), fix)


def _familiar_factors(settings: GaussianDP, bound: float) -> list[tuple[float, str]]:
    count = settings.clients_per_round
    on_sum = settings.value_noise_multiplier * bound
    return [
        (count, "noise that is sized for the sum were added to the mean"),
        (1 / count, "noise that is sized for the mean were added to the sum"),
        (count**0.5, "each client added the whole sum's noise"),
        (count**-0.5, "each client added noise that is sized for the mean"),
        (1 / bound, "the deviation were the multiplier alone, without the bound"),
        (1 / settings.value_noise_multiplier, "the deviation were the bound alone"),
        (on_sum, "the variance were taken for the deviation"),
        (on_sum / count, "the mean's variance were taken for its deviation"),
        (
            settings.noise_multiplier / settings.value_noise_multiplier,
            "no privacy were set aside for the count that moves the bound",
        ),
    ]


def _of_adaptive_bound(noise: RunNoise) -> Iterator[Cause]:
    """The rounds whose bound is known are right, and a later one has noise for another bound."""
    for number, audit in noise.audits.items():
        size = audit.evidence.size
        if audit.doubt != (1, 1) and not size.passes(audit.surprise, gaussian=True):
            used = audit.bound * math.sqrt(size.squares / size.count)
            low, high = (audit.bound * factor for factor in audit.doubt)
            seen = (
                f"The adaptive bound does not move as it should. Round {number}'s noise is that of "
                f"a bound of {used:.3g}, where {low:.3g} to {high:.3g} is due."
            )
            fix = "Count the clients whose norm is at most the bound (Andrew et al. 2021)."
            yield Cause("update-clipping", seen, fix)
            return
