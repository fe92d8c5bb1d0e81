"""Descriptions of how the server combines deltas. As in TFF, one aggregator can wrap another."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, get_args

from refimpl.descriptions.fields import Description, flag, from_zero, one_of, optional, positive
from refimpl.errors import InputError, check_count, check_kind, check_number
from refimpl.weights import Array, Weights

# A user's own rule: (the clients' deltas, their weights) -> one delta.
Rule = Callable[[list[Weights], list[float]], Sequence[Array]]


class _Aggregator(Description):
    measurements: ClassVar[tuple[str, ...]] = ()  # what it reports of a round, under TFF's names
    # Whether TFF works out part of its result in float32, even for a float64 model.
    float32_in_tff: ClassVar[bool] = False

    @property
    def initial_estimates(self) -> dict[str, float]:
        """What it keeps between rounds."""
        return {}


@dataclass(frozen=True)
class Mean(_Aggregator):
    """The mean that the recipe's `weighting` asks for."""


@dataclass(frozen=True)
class Median(_Aggregator):
    """Each weight's median over the clients (Yin et al. 2018). Clients count alike."""


@dataclass(frozen=True)
class TrimmedMean(_Aggregator):
    """Each weight's plain mean, without the ⌊fraction·clients⌋ largest and smallest values."""

    fraction: float = 0.2

    checks = {"fraction": partial(check_number, high=0.5)}


@dataclass(frozen=True)
class AdaptiveNorm(Description):
    """A bound on clients' norms that adapts from round to round.

    The bound is estimate · multiplier + increment, and the estimate tracks `target_quantile`.
    This is TFF's `PrivateQuantileEstimationProcess.no_noise` (Andrew et al. 2021).
    """

    initial_estimate: float
    target_quantile: float
    learning_rate: float
    multiplier: float = 1.0
    increment: float = 0.0

    checks = {
        **dict.fromkeys(["initial_estimate", "learning_rate", "multiplier"], positive),
        "target_quantile": partial(check_number, high=math.nextafter(1.0, 2.0)),
        "increment": check_number,
    }


class Bounded(_Aggregator):
    """An aggregator with a bound on each client's norm, which is fixed or adapts."""

    norm: float | AdaptiveNorm
    name: ClassVar[str]  # of its estimate

    @property
    def initial_estimates(self) -> dict[str, float]:
        return (
            {self.name: self.norm.initial_estimate} if isinstance(self.norm, AdaptiveNorm) else {}
        )


def _check_norm(where: str, norm: Any) -> float | AdaptiveNorm:
    return norm if isinstance(norm, AdaptiveNorm) else positive(where, norm)


@dataclass(frozen=True)
class SecureMean(Bounded):
    """The mean as secure aggregation computes it: the arithmetic, and none of the cryptography.

    A secure sum adds integers, so each weighted delta is clamped to ±`norm` and rounded to 32 bits.
    Weights are clamped to 2²⁰ − 1 and rounded too. `weighted=False` counts the clients exactly.
    """

    norm: float | AdaptiveNorm = AdaptiveNorm(50.0, 0.95, 1.0, 2.0)
    weighted: bool = True

    name = "secure"
    largest_weight: ClassVar[float] = 2.0**20 - 1
    measurements = (
        "secure_upper_threshold",
        "secure_upper_clipped_count",
        "secure_lower_clipped_count",
    )
    float32_in_tff = True
    checks = {"norm": _check_norm, "weighted": flag}


@dataclass(frozen=True)
class GaussianDP(Bounded):
    """Differential privacy: the sum of clipped deltas, plus noise, over `clients_per_round`.

    The noise on the sum has the deviation `noise_multiplier` · `clip`. An adaptive `clip` follows a
    count with noise of its own, `clipped_count_stddev`, by default 5% of `clients_per_round`.
    Noise comes from the system's entropy unless there is a `seed`. The seed is never saved.
    """

    noise_multiplier: float
    clients_per_round: float
    clip: float | AdaptiveNorm
    _: KW_ONLY
    clipped_count_stddev: float | None = None
    seed: int | None = field(default=None, repr=False)

    name = "clip"
    float32_in_tff = True
    checks = {
        "noise_multiplier": check_number,
        "clients_per_round": positive,
        "clip": _check_norm,
        "clipped_count_stddev": optional(positive),
        "seed": optional(from_zero),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        clip = self.clip
        if isinstance(clip, AdaptiveNorm) and (clip.multiplier, clip.increment) != (1, 0):
            hint = "The bound is the estimate itself, as in TFF."
            raise InputError("GaussianDP(clip)", "no multiplier or increment", "one", hint)
        where = "GaussianDP(clipped_count_stddev)"
        if not (isinstance(clip, AdaptiveNorm) and self.noise_multiplier):
            if self.clipped_count_stddev:
                hint = "It is for an AdaptiveNorm, with a noise multiplier above 0."
                raise InputError(where, "None", f"{self.clipped_count_stddev:g}", hint)
        elif self.noise_multiplier >= 2 * self.count_deviation:
            expected = f"more than half the noise multiplier, {self.noise_multiplier:g}"
            hint = (
                "The count that adapts the bound would use up all the privacy. Its noise is 5% of "
                "the clients in a round by default: use more clients, less noise or a fixed clip."
            )
            raise InputError(where, expected, f"{self.count_deviation:g}", hint)

    @property
    def norm(self) -> float | AdaptiveNorm:  # type: ignore[override]
        return self.clip

    @property
    def measurements(self) -> tuple[str, ...]:  # type: ignore[override]
        """The next round's bound, if it adapts."""
        return tuple(self.initial_estimates)

    @property
    def count_deviation(self) -> float:
        """Of the noise on the count of unclipped clients."""
        if not (self.noise_multiplier and self.initial_estimates):
            return 0.0
        return self.clipped_count_stddev or 0.05 * self.clients_per_round

    @property
    def value_noise_multiplier(self) -> float:
        """The sum's own. With the count's it makes up the whole (Andrew et al. 2021, theorem 1)."""
        if not self.count_deviation:
            return self.noise_multiplier
        return (self.noise_multiplier**-2 - (2 * self.count_deviation) ** -2) ** -0.5


@dataclass(frozen=True)
class Quantized(_Aggregator):
    """The mean of deltas whose arrays of more than `threshold` values are sent in `bits` bits each.

    Rounding is random and unbiased, from the recipe's seed; `stochastic=False` takes the nearest
    level. `weighted=False` refuses a recipe that weights by examples.
    """

    bits: int = 8
    threshold: int = 20000
    _: KW_ONLY
    stochastic: bool = True
    weighted: bool = True

    checks = {
        "bits": lambda where, bits: int(check_number(where, check_count(where, bits), high=17)),
        "threshold": from_zero,
        "stochastic": flag,
        "weighted": flag,
    }


def check_aggregator(where: str, value: Any) -> "Aggregator":
    if callable(value) and not isinstance(value, type):
        return value
    hint = (
        "A function (deltas, weights) also works. No other of TFF's aggregators is supported, such "
        "as tree aggregation or distributed DP."
    )
    return check_kind(where, value, get_args(BuiltIn), hint, exact=True)


@dataclass(frozen=True)
class _NormBound(Bounded):
    norm: float | AdaptiveNorm
    inner: "Aggregator" = Mean()

    checks = {
        "norm": _check_norm,
        "inner": check_aggregator,
        "norm_order": one_of(1, 2, math.inf),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(type(inner) is type(self) for inner in built_in_parts(self.inner)):
            kind = type(self).__name__
            raise InputError(kind, f"one {kind} in a chain", "two", "Keep the tighter one.")


@dataclass(frozen=True)
class Clipping(_NormBound):
    """Shrinks a delta whose Euclidean norm exceeds `norm` to that norm, and hands on to `inner`."""

    name = "clipping"
    measurements = "clipping_norm", "clipped_count"
    float32_in_tff = True
    norm_order = 2


@dataclass(frozen=True)
class Zeroing(_NormBound):
    """Zeroes a delta whose norm exceeds `norm`, and hands on to `inner`. Its weight stays."""

    norm_order: float = math.inf

    name = "zeroing"
    measurements = "zeroing_norm", "zeroed_count"


BuiltIn = Mean | Median | TrimmedMean | SecureMean | GaussianDP | Quantized | Clipping | Zeroing
Aggregator = BuiltIn | Rule


def robust_aggregator(*, zeroing: bool = True, clipping: bool = True) -> Aggregator:
    """TFF's `robust_aggregator`: adaptive zeroing, then adaptive clipping, then the mean."""
    return _guarded(Mean(), zeroing, clipping)


def secure_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True
) -> Aggregator:
    """TFF's `secure_aggregator`: as `robust_aggregator`, around a `SecureMean`."""
    return _guarded(SecureMean(weighted=weighted), zeroing, clipping)


def dp_aggregator(
    noise_multiplier: float,
    clients_per_round: float,
    zeroing: bool = True,
    *,
    seed: int | None = None,
) -> Aggregator:
    """TFF's `dp_aggregator`: adaptive zeroing, then `GaussianDP` with a bound at the median."""
    clip = AdaptiveNorm(0.1, 0.5, 0.2)
    return _guarded(
        GaussianDP(noise_multiplier, clients_per_round, clip, seed=seed), zeroing, False
    )


def compression_aggregator(
    *, zeroing: bool = True, clipping: bool = True, weighted: bool = True, stochastic: bool = True
) -> Aggregator:
    """TFF's `compression_aggregator`: as `robust_aggregator`, around 8-bit quantization."""
    return _guarded(Quantized(8, stochastic=stochastic, weighted=weighted), zeroing, clipping)


def _guarded(aggregator: Aggregator, zeroing: bool, clipping: bool) -> Aggregator:
    if clipping:
        aggregator = Clipping(AdaptiveNorm(1.0, 0.8, 0.2), aggregator)
    if zeroing:
        aggregator = Zeroing(AdaptiveNorm(10.0, 0.98, math.log(10), 2.0, 1.0), aggregator)
    return aggregator


def parts(aggregator: Aggregator) -> Iterator[Aggregator]:
    """An aggregator and those that it wraps, from the outside in."""
    yield aggregator
    if not callable(aggregator) and hasattr(aggregator, "inner"):
        yield from parts(aggregator.inner)


def innermost(aggregator: Aggregator) -> Aggregator:
    *_, last = parts(aggregator)
    return last


def with_innermost(aggregator: Aggregator, other: Aggregator) -> Aggregator:
    if isinstance(aggregator, Clipping | Zeroing):
        return replace(aggregator, inner=with_innermost(aggregator.inner, other))
    return other


def is_noisy(aggregator: Aggregator) -> bool:
    """Whether it draws random numbers."""
    return without_noise(aggregator) is not aggregator


def without_noise(aggregator: Aggregator) -> Aggregator:
    """The aggregator that gives this one's expected delta."""
    last = innermost(aggregator)
    if isinstance(last, GaussianDP) and last.noise_multiplier:
        return with_innermost(aggregator, GaussianDP(0.0, last.clients_per_round, last.clip))
    if isinstance(last, Quantized) and last.stochastic:
        return with_innermost(aggregator, Mean())
    return aggregator


def built_in_parts(aggregator: Aggregator) -> list[BuiltIn]:
    return [part for part in parts(aggregator) if not callable(part)]


def check_weighting_fits(where: str, aggregator: Aggregator, weighting: str) -> None:
    """TFF's builders also refuse an aggregator that disagrees with them about weights."""
    last = innermost(aggregator)
    if isinstance(last, GaussianDP) and weighting == "examples":
        hint = (
            "A client with many examples would move the mean by more than the noise hides. "
            'Pass weighting="unweighted".'
        )
        raise InputError(where, "clients that count alike, for DP", f"{weighting=}", hint)
    weighted = weighting != "unweighted"
    if (isinstance(last, SecureMean) and last.weighted != weighted) or (
        isinstance(last, Quantized) and not last.weighted and weighting == "examples"
    ):
        expected = f"an aggregator with {weighted=}, for {weighting=}"
        raise InputError(where, expected, f"weighted={last.weighted}", "Change either one.")


def users_rule(aggregator: Aggregator) -> Rule | None:
    last = innermost(aggregator)
    return last if callable(last) else None


def initial_estimates(aggregator: Aggregator) -> dict[str, float]:
    estimates = (part.initial_estimates for part in built_in_parts(aggregator))
    return {name: value for each in estimates for name, value in each.items()}
