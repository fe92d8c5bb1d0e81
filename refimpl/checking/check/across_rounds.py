"""What only several rounds can show of a run that draws random numbers of its own.

Masks and noise are drawn anew in each round, and a mistake comes back. So a weak sign that keeps
coming back is a mismatch, and a lone round that masks may have thrown off is not yet one.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from refimpl.checking.check import thresholds
from refimpl.checking.check.noise import RunNoise
from refimpl.checking.check.round_check import RoundCheck
from refimpl.checking.judge.verdict import Judgement

_LEANS = "round after round is nearer to the plain mean of the clients than to the recipe's"
_LONE_SWING = (
    "A round lies further out than any replay with other masks. A rare mask can do that, and so "
    "can a mistake. Record the run again, or more rounds of it: a mistake comes back."
)


class MaskEvidence:
    def __init__(self) -> None:
        self.leanings: dict[int, dict[Hashable, float]] = {}  # by round, and then by test
        self.swings: set[int] = set()  # the rounds that fail, but might by chance

    def add(self, round: int, judgement: Judgement) -> None:
        if (ensemble := judgement.ensemble) and ensemble.masks:
            self.leanings[round] = ensemble.leanings
            if ensemble.could_be_a_swing and not judgement.has_outside_evidence:
                self.swings.add(round)

    def weighed(self, rounds: Sequence[RoundCheck]) -> list[RoundCheck]:
        """The rounds' verdicts in the light of each other. For a run in which no cause is known."""
        if self._leans():
            return [
                _failed(each, [_LEANS]) if each.round in self.leanings else each for each in rounds
            ]
        wrong = {each.round for each in rounds if each.verdict == "mismatch"}
        if wrong <= self.swings and len(wrong) < max(2, thresholds.FEW_SWINGS * len(rounds)):
            unclear = {"verdict": "inconclusive", "reason": _LONE_SWING}
            return [replace(each, **unclear) if each.round in wrong else each for each in rounds]  # type: ignore[arg-type]
        return list(rounds)

    def _leans(self) -> bool:
        rounds = self.leanings.values()
        needed = max(
            thresholds.LEANING * len(rounds), thresholds.POOLED_LEANING * math.sqrt(len(rounds))
        )
        return len(rounds) > 1 and any(
            sum(min(each.get(test, 0.0), thresholds.MOST_LEANING) for each in rounds) > needed
            for test in set().union(*rounds)
        )


def with_noise_pooled(rounds: Sequence[RoundCheck], noise: RunNoise) -> list[RoundCheck]:
    """A fault that shows only in the rounds together is one of them all."""
    if not noise.failures or any(audit.failures for audit in noise.audits.values()):
        return list(rounds)
    found = list(dict.fromkeys(f"over all rounds, {each.sentence}" for each in noise.failures))
    return [_failed(each, found) if each.round in noise.audits else each for each in rounds]


def _failed(each: RoundCheck, differences: Sequence[str]) -> RoundCheck:
    differences = (*differences, *each.differences)
    return replace(
        each, verdict="mismatch", differences=differences, weights_differ=True, reason=None
    )
