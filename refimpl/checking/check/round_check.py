"""What a report says about one round: its gaps, its rates and each client's part in it."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace

from refimpl.checking.check import thresholds
from refimpl.checking.check.causes.fitting import coefficients
from refimpl.checking.check.examiner import Outcome
from refimpl.checking.judge.gaps import TensorGap, worst_of
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.verdict import Judgement, Verdict


@dataclass(frozen=True)
class ClientShare:
    """A client's coefficient in the mean delta, by the recipe and in the run."""

    client: Hashable
    examples: int
    batches: int
    expected: float
    used: float | None  # None where it cannot be told
    gap: TensorGap | None = None  # the worst in its own delta, if that was recorded
    differs: bool = False  # whether that delta is wrong


@dataclass(frozen=True)
class RoundCheck:
    """`expected` holds the reference's rates and metrics, and `recorded` those in the trace.

    `used` holds the rates with which a replay reproduces the round, if any does.
    """

    round: int
    verdict: Verdict
    tensors: tuple[TensorGap, ...] = ()  # none if the round started from NaN
    differing: tuple[str, ...] = ()  # the names of those that nothing explains
    differences: tuple[str, ...] = ()  # all that is wrong, in words
    varies: str | None = None  # what could not be replayed
    smallest_error: float | None = None  # in the update's size, that the tests would have caught
    reason: str | None = None  # why it is inconclusive
    kinds: tuple[str, ...] = ()
    expected: Mapping[str, float] = field(default_factory=dict)
    used: Mapping[str, float] = field(default_factory=dict)
    recorded: Mapping[str, float] = field(default_factory=dict)
    clients: tuple[ClientShare, ...] = ()
    dropped: tuple[Hashable, ...] = ()  # by the reference, for a delta that is not finite

    @property
    def worst(self) -> TensorGap | None:
        """Of those that differ, if any do."""
        differing = [gap for gap in self.tensors if gap.name in self.differing]
        return worst_of(differing or self.tensors) if self.tensors else None


def describe_round(outcome: Outcome, recorded: Mapping[str, float]) -> RoundCheck:
    judgement = outcome.judgement
    replay = judgement.replay
    reproduced = None
    if outcome.explained or not (judgement.weights_differ or judgement.verdict == "inconclusive"):
        reproduced = outcome.closest
    return RoundCheck(
        replay.variant.state.round,
        judgement.verdict,
        replay.weight_gaps,
        tuple(q.name for q in judgement.differing if q.kind == "weights"),
        judgement.differences,
        judgement.varies,
        judgement.smallest_error,
        judgement.reason,
        expected={**replay.expected.rates, **replay.result.metrics},
        used=dict(reproduced.expected.rates) if reproduced else {},
        recorded=dict(recorded),
        clients=_clients(judgement, reproduced),
        dropped=replay.result.dropped,
    )


def _clients(judgement: Judgement, reproduced: Replay | None) -> tuple[ClientShare, ...]:
    replay = judgement.replay
    expected = replay.shares
    used = reproduced.shares if reproduced else _fitted(replay)
    gaps: dict[Hashable, list[TensorGap]] = {}
    for quantity, gap in replay.gaps.items():
        if quantity.kind == "delta":
            gaps.setdefault(quantity.owner, []).append(gap)
    wrong = {quantity.owner for quantity in judgement.differing if quantity.kind == "delta"}
    return tuple(
        ClientShare(
            client,
            sum(len(y) for _, y in batches),
            len(batches),
            expected[client],
            used.get(client),
            worst_of(gaps[client]) if client in gaps else None,
            client in wrong,
        )
        for client, batches in replay.variant.cohort.items()
    )


def _fitted(replay: Replay) -> dict[Hashable, float]:
    """Least-squares coefficients, but only if the clients' deltas do add up to what was seen."""
    if not (fitted := coefficients(replay)) or not (total := sum(fitted.values())):
        return {}
    shares = dict.fromkeys(replay.variant.cohort, 0.0) | fitted
    variant = replace(replay.variant, shares=shares, delta_scale=total)
    left = replay.distance(variant.finish(replay.uploads))
    return fitted if left < thresholds.COEFFICIENTS_LEAVE * replay.distance() else {}
