"""What a report says about one round: its gaps, its rates and each client's part in it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.check.causes.fitting import coefficients
from refimpl.checking.check.investigation import Outcome
from refimpl.checking.check.run import Run, named
from refimpl.checking.judge import comparison
from refimpl.checking.judge.attempt import Attempt
from refimpl.checking.judge.comparison import TensorGap, worst_of
from refimpl.checking.judge.replay import Verdict, judgement_of
from refimpl.engine.client import Upload
from refimpl.engine.fedavg import client_weight
from refimpl.weights import Weights


@dataclass(frozen=True)
class ClientShare:
    """A client's coefficient in the mean delta, by the recipe and in the run."""

    client: Hashable
    examples: int
    batches: int
    expected: float
    used: float | None  # None where it cannot be told
    gap: TensorGap | None = None  # the worst in its own delta, if recorded and the round is off


@dataclass(frozen=True)
class RoundCheck:
    """`expected` holds the reference's rates and metrics, and `recorded` those in the trace.

    `used` holds the rates with which a replay reproduces the round, if any does.
    """

    round: int
    verdict: Verdict
    tensors: tuple[TensorGap, ...] = ()  # none if the round started from NaN
    flips: int = 0
    reason: str | None = None
    kinds: tuple[str, ...] = ()
    expected: Mapping[str, float] = field(default_factory=dict)
    used: Mapping[str, float] = field(default_factory=dict)
    recorded: Mapping[str, float] = field(default_factory=dict)
    clients: tuple[ClientShare, ...] = ()
    dropped: tuple[Hashable, ...] = ()  # by the reference, for a delta that is not finite

    @property
    def worst(self) -> TensorGap | None:
        return worst_of(self.tensors) if self.tensors else None


def describe_round(run: Run, index: int, outcome: Outcome) -> RoundCheck:
    replay, judgement = outcome.replay, judgement_of(outcome.replay, outcome.doubt)
    reproduced = next((it for it in (outcome.explained, replay) if it and it.fits), None)
    return RoundCheck(
        replay.variant.state.round,
        judgement.verdict,
        judgement.tensors,
        judgement.flips,
        judgement.reason,
        expected=_rates(replay.result) | replay.result.metrics,
        used=_rates(reproduced.result) if reproduced else {},
        recorded=dict(run.trace.rounds[index].figures),
        clients=_clients(run, index, replay, reproduced),
        dropped=replay.result.dropped,
    )


def _rates(result: RoundResult) -> dict[str, float]:
    rates = {"client_rate": result.client_learning_rate, "server_rate": result.server_learning_rate}
    return {name: rate for name, rate in rates.items() if rate is not None}


def _clients(
    run: Run, index: int, replay: Attempt, reproduced: Attempt | None
) -> tuple[ClientShare, ...]:
    cohort, recorded = replay.variant.cohort, run.trace.rounds[index].deltas
    expected, gaps = _shares(replay), {}
    used = _shares(reproduced) if reproduced else _fitted(replay)
    if recorded and not replay.fits:
        uploads = replay.uploads or replay.variant.uploads()
        gaps = {
            u.client: _delta_gap(replay, u, d) for u in uploads if (d := recorded.get(u.client))
        }
    return tuple(
        ClientShare(c, _rows(replay, c), len(cohort[c]), expected[c], used.get(c), gaps.get(c))
        for c in cohort
    )


def _rows(replay: Attempt, client: Hashable) -> int:
    return sum(len(y) for _, y in replay.variant.cohort[client])


def _shares(replay: Attempt) -> dict[Hashable, float]:
    variant, weighting = replay.variant, replay.variant.recipe.weighting
    left_out = () if weighting == "unweighted" else replay.result.dropped
    weights = variant.shares or {
        c: client_weight(weighting, _rows(replay, c), c in left_out) for c in variant.cohort
    }
    total = sum(weights.values()) or 1.0
    return {client: variant.delta_scale * weight / total for client, weight in weights.items()}


def _fitted(replay: Attempt) -> dict[Hashable, float]:
    """Least-squares coefficients, but only if the clients' deltas do add up to what was seen."""
    if not (fitted := coefficients(replay)) or not (total := sum(fitted.values())):
        return {}
    shares = dict.fromkeys(replay.variant.cohort, 0.0) | fitted
    variant = replace(replay.variant, shares=shares, delta_scale=total)
    left = replay.distance(variant.finish(replay.uploads))
    return fitted if left < replay.distance() / 100 else {}


def _delta_gap(replay: Attempt, upload: Upload, recorded: Weights) -> TensorGap:
    """Either sign will do: TFF's delta is start minus end, and its simple_fedavg's the reverse."""
    recipe, before = replay.variant.recipe, replay.variant.state.weights
    trainable = recipe.model.with_role("trainable")
    options = trainable, recipe.model.parameters
    parameters = next((it for it in options if len(it) == len(recorded)), recipe.moving)
    observed = named(f"client {upload.client!r}, delta", recorded, recipe.model, parameters)
    expected = replay.variant.broadcast.layout.unpack(upload.delta)
    sizes = {name: comparison.peak(array) for name, array in expected.items()}
    # The round's own noise is that of a mean; one client's can be as many times larger.
    noise = comparison.delta_noise(recipe, sizes, replay.variant.slack)
    noise = {
        name: size + len(replay.variant.cohort) * replay.noise[name] for name, size in noise.items()
    }
    roundings = 1 + len(replay.variant.cohort[upload.client])
    allowance = comparison.allowances(recipe, before, noise, roundings)
    names = [name for name in expected.names if name in observed]
    sign = -1 if sum(np.vdot(expected[name], observed[name]) for name in names) < 0 else 1
    return worst_of(
        [
            comparison.tensor_gap(n, expected[n], sign * observed[n], allowance[n], sizes[n])
            for n in names
        ]
    )
