"""Asks the questions, alone and together, and keeps only the answers that the judge then passes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from refimpl.checking.check import thresholds
from refimpl.checking.check.causes import (
    aggregation,
    arrays,
    carried,
    gradients,
    layer_settings,
    losses,
    optimizers,
    rates,
    regression,
    shares,
    steps,
)
from refimpl.checking.check.causes.budget import Budget
from refimpl.checking.check.causes.confirmation import Confirmation, Judge
from refimpl.checking.check.causes.explanation import Explanation
from refimpl.checking.check.causes.questions import STATISTICS, Guess, Question
from refimpl.checking.check.causes.root import Root, make_root
from refimpl.checking.check.run import Run
from refimpl.checking.check.server_state import state_after
from refimpl.checking.judge.verdict import ROUNDING, Judgement
from refimpl.errors import InputError

# Where several answers fit equally, the earlier is named.
_TOPICS = [
    shares,
    rates,
    regression,
    carried,
    losses,
    layer_settings,
    gradients,
    steps,
    optimizers,
    arrays,
    aggregation,
]


class CauseSearch:
    def __init__(
        self,
        run: Run,
        judge: Judge,
        conventions: Sequence[Question],
        thorough: bool,
    ) -> None:
        self.run = run
        self.judge = judge
        self.budget = Budget(run, thorough)
        self.cut_short = False
        self.first = self._possible([*losses.about_the_recipe(run), *conventions])
        self.others = self._possible(q for topic in _TOPICS for q in topic.questions(run))

    def _possible(self, questions: Iterable[Question]) -> list[Question]:
        return [each for each in questions if each.half == "server" or self.run.half != "server"]

    def root(self, judgement: Judgement) -> Root:
        return make_root(judgement, self.budget)

    def explain(self, root: Root, earlier: Explanation | None) -> list[Explanation]:
        """All the explanations that pass equally well, the simplest first."""
        confirm = Confirmation(root, self.judge, self.budget, not self.run.half)
        # A server's second mistake may show only from its second step on.
        if earlier and (base := self._again(root, earlier, anew=False)):
            common = (q for q in self.others if q.half == "server" and not q.rare)
            if found := confirm.exact(self._ask(root, base, common)):
                return found

        start = Explanation(root.replay)
        tried: list[Explanation] = []
        for _ in range(thresholds.MOST_CAUSES):
            for stage in self._stages(root, start, tried):
                tried += stage
                if any(map(confirm.is_due, stage)) and (found := confirm.best(tried)):
                    return found
                tried[:] = self._closest(tried, root)
            if found := confirm.best(tried):
                return found
            if not start.questions and (found := self._in_one_client(confirm)):
                return found
            # Several mistakes at once: go on from the one that helps most.
            best = min((it for it in tried if not it.is_rare), key=root.distance, default=start)
            if not root.distance(best) < thresholds.HELPS * root.distance(start):
                break
            start = best
        return []

    def _in_one_client(self, confirm: Confirmation) -> list[Explanation]:
        """Only an exact answer counts, since this multiplies the questions."""
        if self.run.half:  # the uploads have shown which clients differ
            return []
        asked = sorted((q for q in self.others if q.half == "clients"), key=lambda q: q.numbers)
        stages = [[q for q in asked if q.scales], *([q] for q in asked if not q.scales)]
        for alone, stage in itertools.product(confirm.root.suspects(), stages):
            if found := confirm.exact(self._ask(alone, Explanation(alone.replay), stage)):
                return found
        return []

    def _stages(
        self, root: Root, start: Explanation, tried: list[Explanation]
    ) -> Iterator[list[Explanation]]:
        """The cheapest first. `tried` holds the results of the stages so far."""
        # Mean deltas over many masks cannot be trained again, so only the server can be asked.
        first, usable = (
            [q for q in questions if q.half == "server" or not root.other_masks]
            for questions in (self.first, self.others)
        )
        server = [q for q in usable if q.half == "server"]
        ask = partial(self._ask, root)

        yield ask(start, first)
        yield ask(start, (q for q in server if not q.numbers))
        yield ask(start, (q for q in usable if q.scales or (q in server and q.numbers == 1)))
        # Several numbers can imitate a mistake on the clients, so they come after the plain ones.
        clients = [q for q in usable if q.half == "clients" and not q.scales]
        for question in [
            *(q for q in clients if not q.numbers),
            *(q for q in server if q.numbers > 1),
            *(q for q in clients if q.numbers),
        ]:
            yield ask(start, [question])
        if start.questions:
            return
        # A factor on the update hides any other mistake, so the closest get one as a partner.
        singles = [each for each in tried if not (each.numbers or each.is_rare)]
        forms = [q for q in first if q.half == "server"]
        factors = [q for q in usable if q.scales and q.numbers and q.half == "clients"]
        for single in sorted(singles, key=root.distance_at_any_scale)[: thresholds.PAIRED]:
            yield ask(single, [*forms, *server, *factors])
        for single in [each for each in tried if each.numbers == 1 and each.questions[0].scales]:
            yield ask(single, first)

    def _ask(
        self, root: Root, base: Explanation, questions: Iterable[Question]
    ) -> list[Explanation]:
        answers: list[Explanation] = []
        for question in questions:
            if self._affords(root, question, base) and (answer := self._with(root, base, question)):
                answers = self._closest([*answers, answer], root)
                if self.budget.is_huge and root.is_exact(answer):
                    return answers
        best = min(answers, key=root.distance, default=base)
        # A number that was fitted before the rest was known is a little off.
        if base.numbers and root.distance(best) < thresholds.HELPS * root.distance(base):
            answers.append(self._with_all(root, sorted(best.questions, key=lambda q: q.numbers)))
        return answers

    def _closest(self, answers: list[Explanation], root: Root) -> list[Explanation]:
        """Each may hold all of a round's deltas, so not all are kept."""
        count = 1 if self.budget.is_huge else thresholds.CANDIDATES_KEPT
        if len(answers) <= count:
            return answers
        keys = root.distance, root.distance_at_any_scale
        kept = {id(each) for key in keys for each in sorted(answers, key=key)[:count]}
        if root.other_masks and not self.budget.is_huge:  # their noise can put the truth far down
            kept |= {id(each) for each in answers if not (each.numbers or each.is_rare)}
        return [each for each in answers if id(each) in kept]

    def _affords(self, root: Root, question: Question, base: Explanation) -> bool:
        # Under other masks a factor can pass for a wrong weighting, so plain rivals are asked too.
        is_rival = root.other_masks and not (question.numbers or question.rare)
        is_essential = not base.questions and (
            question.scales or is_rival or question in self.first
        )
        affords = is_essential or self.budget.affords(question.half)
        self.cut_short |= not affords
        return affords

    def try_other_rates(self, judgement: Judgement) -> list[Explanation]:
        """For a round that varies enough to pass, though it may have used another rate.

        That is believed if the trace says so, or if it reproduces the round exactly.
        """
        replay = judgement.replay
        if replay.matches:
            return []
        root = Root(replay, None, False)
        found = self._with_all(root, self._possible(rates.RECORDED))
        if found.causes and self.judge(found.replay, False).ok:
            return [found]
        if judgement.varies == ROUNDING and rates.is_stretched(replay):
            for question in self._possible(rates.FITTED):
                if (fitted := self._with(root, Explanation(replay), question)) and fitted.exact:
                    return [fitted]
        return []

    def repeat(
        self, root: Root, earlier: Sequence[Explanation], exactly: bool = False
    ) -> list[Explanation]:
        """An earlier round's explanations: with their own numbers, or else with new ones."""
        for anew in (False, True):
            confirm = Confirmation(root, self.judge, self.budget, not self.run.half, is_repeat=True)
            again = (self._again(root, explanation, anew) for explanation in earlier)
            answers = [each for each in again if each]
            if found := confirm.exact(answers) if exactly else confirm.best(answers):
                return found
        return []

    def _again(self, root: Root, earlier: Explanation, anew: bool) -> Explanation | None:
        if root.other_masks and "clients" in earlier.halves:
            return None
        if anew and not any(guess.lasting and q.numbers for q, guess in earlier.answers):
            return None
        then = earlier.replay.variant
        if then.kept and not (root.replay.variant.kept or self.run.half):
            root = root.holding_all_but(then.cohort.keys() - then.kept.keys())
        found = Explanation(root.replay)
        # The server goes on from the state that this explanation implies.
        if earlier.replay.result.state.round == root.replay.variant.state.round and not anew:
            variant = root.replay.variant.with_server_state(state_after(earlier.replay))
            found = Explanation(replace(root.replay, variant=variant))
        for question, guess in earlier.answers:
            lasting = None if anew or not guess.lasting else guess
            found = self._with(root, found, question, lasting) or found
        return found if found.causes else None

    def _with_all(self, root: Root, questions: Iterable[Question]) -> Explanation:
        found = Explanation(root.replay)
        for question in questions:
            found = self._with(root, found, question) or found
        return found

    def _with(
        self, root: Root, base: Explanation, question: Question, earlier: Guess | None = None
    ) -> Explanation | None:
        """None if the question cannot apply, is already answered, or changes nothing here."""
        if not _goes_with(question, base.questions):
            return None
        before = base.replay.with_uploads()
        try:
            if earlier and earlier.lasting:
                guess: Guess | None = replace(earlier, variant=earlier.lasting(before.variant))
            else:
                guess = question.ask(before, self.run)
            if not guess or (not question.convention and base.has_kind(guess.cause.kind)):
                return None
            replay = root.replayed(guess.variant, question.half, before)
        except (InputError, ValueError, LookupError, ArithmeticError):
            return None  # the user's own code, or the recipe, refuses what the question supposes
        if not earlier and replay.result.state.weights == before.result.state.weights:
            return None
        replay, guess = root.confined(replay, guess, question.half)
        return Explanation(replay, (*base.answers, (question, guess)))


def _goes_with(question: Question, answered: Sequence[Question]) -> bool:
    if question in answered or question.subject in {it.subject for it in answered} - {None}:
        return False
    # Only common faults are believed together. Among rare ones, some pair always fits.
    faults = [it for it in (*answered, question) if not it.convention and it.subject != STATISTICS]
    return len(faults) < 2 or not any(it.rare for it in faults)
