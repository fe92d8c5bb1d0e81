"""The numbers that a run really used, found by least squares."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from refimpl.checking.check import thresholds
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.aggregators import Mean
from refimpl.descriptions.optimizers import SGD
from refimpl.weights import Array

_MOST_STEPS = 8
_MOST_CLIENTS = 2000  # the fit takes the square of their number
_SOLVABLE = 1e10  # a condition number; beyond it, some clients' deltas are as good as parallel
# A fit stops once its number, or the gap, changes by less than these shares.
_SETTLED = 1e-7
_STALLED = 1e-3
# It is then rounded by up to this share, if that leaves a gap within this multiple.
_ROUNDING = 2e-3
_AS_GOOD = 1.05


@dataclass(frozen=True)
class Guess:
    """A round with one mistake put in, and what to say if that removes the gap."""

    variant: Variant
    cause: Cause


# Gives None where its mistake cannot apply, or would change nothing.
Mistake = Callable[[Replay, Run], Guess | None]


def closest(base: Replay, guesses: Iterable[Guess]) -> Guess | None:
    """Of guesses about the server, the one that leaves the smallest gap."""
    listed = list(guesses)
    if len(listed) == 1:
        return listed[0]
    distances = [base.distance(guess.variant.finish(base.uploads)) for guess in listed]
    return listed[int(np.argmin(distances))] if listed else None


def coefficients(replay: Replay) -> dict[Hashable, float] | None:
    """The cₖ for which the server's step on Σ cₖ·Δₖ comes closest to the observed weights.

    None where that step is not linear in the deltas, or the deltas cannot be told apart.
    """
    variant = replay.variant
    uploads = [upload for upload in replay.uploads if upload.delta.any()]
    optimizer = variant.recipe.server_optimizer
    layout = variant.layout
    rate = replay.result.server_learning_rate
    linear = isinstance(optimizer, SGD) and isinstance(variant.recipe.aggregator, Mean)
    if not (linear and rate and 0 < len(uploads) <= _MOST_CLIENTS):
        return None
    moved = variant.round.broadcast.weights.astype(np.float64) - layout.pack(
        replay.target.observed.weights
    )
    mean = moved[: layout.trainable] / rate
    if momentum := getattr(optimizer, "momentum", None):
        mean -= momentum * layout.pack(variant.round.state.server_optimizer.slots["accumulator"])
    products = np.zeros((len(uploads), len(uploads)))
    along = np.zeros(len(uploads))
    for start in range(0, layout.trainable, 2**14):
        block = slice(start, min(start + 2**14, layout.trainable))
        deltas = np.array([upload.delta[block] for upload in uploads], np.float64)
        products += deltas @ deltas.T
        along += deltas @ mean[block]
    if not np.isfinite(along).all() or not np.linalg.cond(products) < _SOLVABLE:
        return None
    fitted = np.linalg.solve(products, along).tolist()
    return {upload.client: value for upload, value in zip(uploads, fitted, strict=True)}


def fit_number(
    residual: Callable[[float], Array], starts: Sequence[float], *, positive: bool = True
) -> float | None:
    """The number whose residual is smallest, by Gauss-Newton steps along secants.

    People type short numbers, so the fit is rounded as far as it stays about as good.
    """
    points = [(value, residual(value)) for value in dict.fromkeys(starts)]
    for _ in range(_MOST_STEPS):
        points = sorted(points, key=lambda point: _length(point[1]))[:2]
        (best, here), (other, there) = points
        slope = (there - here) / (other - best)
        if not 0 < _length(slope) < np.inf:
            break
        value = best - float(slope @ here / (slope @ slope))
        value = min(max(value, best / 8), 8 * best) if positive else value
        if abs(value - best) <= _SETTLED * abs(best) or value == other:
            break
        points.append((value, residual(value)))
        if _length(points[2][1]) >= _length(there):  # overshot: look nearer next time
            points[1:] = [(nearer := best + (value - best) / 4, residual(nearer))]
        elif abs(_length(points[2][1]) / _length(here) - 1) < _STALLED:
            break
    best, here = min(points, key=lambda point: _length(point[1]))
    if not np.isfinite(_length(here)):
        return None
    shorter = dict.fromkeys(float(f"{best:.{digits}g}") for digits in (2, 3, 4))
    near = (value for value in shorter if abs(value - best) < _ROUNDING * abs(best))
    return next((v for v in near if _length(residual(v)) <= _AS_GOOD * _length(here)), best)


def same_number(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=thresholds.SAME_NUMBER)


def _length(vector: Array) -> float:
    return float(np.nan_to_num(np.linalg.norm(vector), nan=np.inf, posinf=np.inf))
