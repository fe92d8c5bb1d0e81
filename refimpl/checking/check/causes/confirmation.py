"""Decides which answers are believed: those that the judge passes as it would a correct run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from refimpl.checking.check import thresholds
from refimpl.checking.check.causes.budget import Budget
from refimpl.checking.check.causes.explanation import Explanation, same_weights
from refimpl.checking.check.causes.root import Root
from refimpl.checking.judge.ensemble import Ensemble
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.verdict import Judgement

Judge = Callable[[Replay, bool], Judgement]  # the flag says that the masks are the reference's


@dataclass
class Confirmation:
    """Of one round's answers."""

    root: Root
    judge: Judge
    budget: Budget
    is_whole_run: bool  # if not, the half is known
    is_repeat: bool = False  # the answers have passed in an earlier round
    rejected: list[Explanation] = field(default_factory=list)

    def is_due(self, answer: Explanation) -> bool:
        """Any other answer waits for the remaining questions, which may do better."""
        root = self.root
        if root.is_exact(answer) or root.distance(answer) < thresholds.ALL_BUT_CLOSES * root.gap:
            return True
        return root.is_nearly_closed(answer) and root.accepts(answer)

    def exact(self, answers: Sequence[Explanation]) -> list[Explanation]:
        """Those that reproduce the round, the simplest first."""
        exact = [each for each in answers if each.answers and self.root.is_exact(each)]
        if not exact:
            return []
        return self._with_rivals(min(exact, key=lambda each: each.complexity), exact)

    def best(self, answers: Sequence[Explanation]) -> list[Explanation]:
        """The best answer, if it passes, and then those that are as good."""
        if exact := self.exact(answers):
            return exact
        root = self.root
        hopeful = list(filter(self._is_hopeful, answers))
        if not hopeful or (self.rejected and not self.budget.affords("clients")):
            return []
        nearest = min(map(root.distance, hopeful))
        near = [each for each in hopeful if root.distance(each) <= thresholds.AS_CLOSE * nearest]
        best = min(near, key=lambda each: (each.complexity, root.distance(each)))
        if not (strain := self._test(best)):
            self.rejected.append(best)
            return []

        limit = min(1, max(thresholds.AS_CLOSE * strain(best), 1 / 2))
        # A fitted number can imitate a plain answer, so it is a rival only if it does better.
        rivals = [
            each
            for each in near
            if each.numbers <= best.numbers or root.distance(each) < root.distance(best)
            if strain(each) <= limit
        ]
        return self._with_rivals(best, rivals)

    def _is_hopeful(self, answer: Explanation) -> bool:
        root = self.root
        if not answer.answers or not (root.is_nearly_closed(answer) or root.accepts(answer)):
            return False
        if root.noisy and not self.judge(answer.replay.with_uploads(), True).ok:
            return False
        # One that matches but is not exact does so only by its own wide allowances.
        return not answer.exact and not any(
            same_weights(answer.replay, other.replay) for other in self.rejected
        )

    def _test(self, best: Explanation) -> Callable[[Explanation], float] | None:
        """None if it fails. Otherwise the test that it passed, to try on the others."""
        root = self.root
        # A new ensemble is not needed for clients that are as they were, or for a known finding.
        if (self.is_repeat or "clients" not in best.halves) and root.accepts(best):
            return _strain_in(root.ensemble, root.replay)
        if root.other_masks or not (judgement := self.judge(best.replay.with_uploads(), True)).ok:
            return None
        strain = _strain_in(judgement.ensemble, best.replay)
        return strain if root.is_nearly_closed(best) or strain(best) <= 1 else None

    def _with_rivals(self, best: Explanation, passing: Sequence[Explanation]) -> list[Explanation]:
        rivals = [
            replace(each, distinct=not (best.exact or same_weights(each.replay, best.replay)))
            for each in passing
            if each is not best
            and len(each.causes) == len(best.causes)
            and each.is_rare <= best.is_rare
            and each.numbers <= max(best.numbers, 1)
        ]
        halves = {each.halves for each in (best, *rivals) if each.numbers}
        is_factor = any(question.scales and question.numbers for question in best.questions)
        either = is_factor and (self.root.other_masks or len(halves) > 1)
        either = either or any(question.either_half for question in best.questions)
        return [replace(best, either_half=either and self.is_whole_run), *rivals]


def _strain_in(ensemble: Ensemble | None, centre: Replay) -> Callable[[Explanation], float]:
    return lambda answer: ensemble.strain(answer.left_over_at(centre)) if ensemble else 0.0
