"""Goes through a run round by round, and carries what each round showed into the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from refimpl.backend import State
from refimpl.checking.check import hints, thresholds
from refimpl.checking.check.causes import direct
from refimpl.checking.check.causes.noise import name_noise_faults
from refimpl.checking.check.causes.root import Root
from refimpl.checking.check.causes.search import CauseSearch, Explanation
from refimpl.checking.check.conventions import Conventions
from refimpl.checking.check.counts import judge_counts
from refimpl.checking.check.noise import RunNoise
from refimpl.checking.check.run import Half, PastRound, Run
from refimpl.checking.check.server_state import ServerHistory, state_after
from refimpl.checking.findings import Cause
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.allowances import Sizes
from refimpl.checking.judge.noise.audit import Audit
from refimpl.checking.judge.replay import Replay, Target, run_replay
from refimpl.checking.judge.variant import Variant
from refimpl.checking.judge.verdict import Judgement, has_noise, judge, judge_exactly
from refimpl.descriptions.aggregators import GaussianDP, Quantized, innermost, is_noisy

_FLOAT32_SIZED = (
    "The gap is of the size of float32 rounding, so part of this float64 run may be computed in "
    "float32. Give every Keras layer dtype='float64', Softmax too, and check the inputs."
)
_MAYBE_INFERENCE = (
    "The trained arrays differ too, as they would if BatchNorm ran in inference mode, in which it "
    "measures nothing."
)
_CUT_SHORT = (
    "The search for causes stopped early, to bound its time. check(..., thorough=True), or "
    "--thorough, tries all."
)


@dataclass(frozen=True)
class Outcome:
    judgement: Judgement  # of the recipe's own round
    causes: tuple[Cause, ...] = ()  # those that needed no search
    explained: Replay | None = None  # the round with its causes put in, if that reproduces it
    halves: frozenset[Half] = frozenset()  # in which those causes lie, where that is certain

    @property
    def closest(self) -> Replay:
        return self.explained or self.judgement.with_noise or self.judgement.replay


@dataclass(eq=False)
class Finding:
    """Rounds that have one explanation. Several may fit, until a later round rules some out."""

    explanations: list[Explanation]  # the simplest first
    rounds: list[int] = field(default_factory=list)
    later: str = ""  # what a later round showed, if its numbers were others
    root: Root | None = None  # of its first round, while another cause may yet explain that


class Examiner:
    def __init__(self, run: Run, strict: bool, thorough: bool, allow_ties: bool = False) -> None:
        """With `allow_ties`, every noisy round gets an ensemble, and not only one that fails."""
        self.run = run
        self.allow_ties = allow_ties
        self.strict = strict and run.recipe.model.dtype == "float64"
        self.conventions = Conventions(run, strict)
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.search = CauseSearch(run, self._judge, list(self.conventions.questions()), thorough)
        self.searches_left = thresholds.FRUITLESS_SEARCHES
        self.has_passed = False
        # What the server has kept from the earlier rounds, and the errors in it.
        self.state: State | None = None
        self.earlier_errors: Sizes = {}
        self.history = ServerHistory()
        self.bound_doubt = (1.0, 1.0)
        self.audits: dict[int, Audit] = {}  # by round

    @property
    def noise(self) -> RunNoise | None:
        return self._noise_of(self.audits) if self.audits else None

    def _noise_of(self, audits: dict[int, Audit]) -> RunNoise:
        settings = innermost(self.run.recipe.aggregator)
        assert isinstance(settings, GaussianDP | Quantized)
        return RunNoise(settings, audits)

    def examine(self, index: int) -> Outcome:
        """Rounds must come in order."""
        outcome = self._examine_arrays(self.conventions.apply(self.run.variant(index, self.state)))
        self.has_passed |= outcome.judgement.ok
        closest = outcome.closest
        own = outcome.judgement.replay
        if closest.delta is not None:
            round = own.variant.round
            rate = closest.result.server_learning_rate
            past = PastRound(
                round.state.server_optimizer, round.broadcast.weights, closest.delta, rate
            )
            self.run.past.append(past)
        right = outcome.judgement.verdict != "mismatch" or outcome.explained is not None
        if not _has_the_same_parts(closest.result.state, own.result.state):
            closest, right = own, False
        self.state = state_after(closest, follow=right)
        if audit := outcome.judgement.audit:
            self.audits[own.variant.state.round] = audit
            if audit.next_range:
                low, high = audit.next_range
                estimates = {**self.state.estimates, GaussianDP.name: (low * high) ** 0.5}
                self.state = replace(self.state, estimates=estimates)
                self.bound_doubt = (low / high) ** 0.5, (high / low) ** 0.5
        if self.run.has_server_state:
            self.earlier_errors = closest.mean_errors
            self.history.add(closest, follow=right)
        return self._with_counts(self._with_figures(outcome, index))

    def _judge(self, replay: Replay, same_masks: bool = False) -> Judgement:
        if replay.target.fixed and not has_noise(replay):
            return judge_exactly(replay)
        state, fresh = replay.variant.state, self.run.fresh
        # A mistake may give the optimizer more arrays than the earlier rounds had slots for.
        fits = _has_the_same_parts(state, fresh) and all(
            len(slot) == len(fresh.server_optimizer.slots[name])
            for name, slot in state.server_optimizer.slots.items()
        )
        return judge(replay, same_masks=same_masks, history=self.history if fits else None)

    def _examine_arrays(self, variant: Variant) -> Outcome:
        index = self.run.index_of(variant)
        # After a finding the deltas will probably be needed, so they are not made twice.
        keeps = self.run.has_deltas(index) or self.findings or is_noisy(variant.recipe.aggregator)
        uploads = list(variant.uploads()) if keeps else None
        observed = self.run.arrays(
            variant, uploads if uploads and self.run.has_deltas(index) else ()
        )
        target = Target(
            observed,
            self.strict,
            earlier_errors=self.earlier_errors,
            clues=self.run.clues(index),
            bound_doubt=self.bound_doubt,
            allow_ties=self.allow_ties,
        )
        replay = run_replay(variant, target, uploads)
        if not has_noise(replay) and replay.matches:
            return Outcome(judge_exactly(replay))
        if cause := direct.non_finite(observed.weights) or direct.not_moving(self.run, replay):
            return Outcome(judge_exactly(replay), (cause,))
        if cause := direct.statistics_left_behind(replay):
            rest = self._examine_arrays(variant.with_recipe(statistics="frozen"))
            explained = rest.closest if rest.judgement.ok else rest.explained
            if not explained:
                cause = replace(cause, evidence=f"{cause.evidence} {_MAYBE_INFERENCE}")
            return Outcome(judge_exactly(replay), (cause, *rest.causes), explained, rest.halves)

        replay = replay.with_uploads()
        # An earlier finding that reproduces this round too saves the cost of an ensemble.
        if outcome := self._repeat_exactly(replay):
            return outcome
        audited = self._judge(replay) if has_noise(replay) else None
        if audited and (audited.verdict != "mismatch" or self._is_a_fault_of_the_noise(audited)):
            return Outcome(audited)
        judgement = self._judge_with_conventions(replay, audited)
        if judgement.verdict == "mismatch" and not judgement.weights_differ:
            # An upload is no mere record: it is what the client did.
            return Outcome(
                judgement, () if self.run.half else (direct.deltas_misrecorded(judgement),)
            )
        if judgement.verdict == "mismatch" or judgement.suspicious:
            return self._explain(judgement)
        if found := self.search.try_other_rates(judgement):
            return self._record(judgement, found)
        self.searches_left = thresholds.FRUITLESS_SEARCHES
        return Outcome(judgement)

    def _is_a_fault_of_the_noise(self, judgement: Judgement) -> bool:
        """Such a fault is named at the end, from all the rounds together."""
        if not (judgement.audit and judgement.audit.failures):
            return False
        number = judgement.replay.variant.state.round
        before = {number - 1: self.audits[number - 1]} if number - 1 in self.audits else {}
        latest = self._noise_of(before | {number: judgement.audit})
        causes, notes = name_noise_faults(latest, judgement.replay.variant.trains)
        return bool(causes or notes or judgement.replay.matches or judgement.audit.doubt != (1, 1))

    def _judge_with_conventions(self, replay: Replay, own: Judgement | None) -> Judgement:
        """One is adopted if the round passes with it, and if that is more than chance."""
        closer, conventions = (
            self.conventions.closer(replay) if self.searches_left else (replay, [])
        )
        if not conventions:
            return own or self._judge(replay)
        if not closer.matches and any(each.steers for each in conventions):
            own = own or self._judge(replay)
        if own and not own.weights_differ:
            return own
        if (judgement := self._judge(closer)).weights_differ:
            return own or self._judge(replay)
        self.conventions.adopt(conventions)
        return judgement

    def _repeat_exactly(self, replay: Replay) -> Outcome | None:
        if not self.findings or not (latest := self.findings[-1]).explanations[0].exact:
            return None
        judgement = judge_exactly(replay)
        if replay.weights_match or has_noise(replay):
            return None
        found = self.search.repeat(self.search.root(judgement), latest.explanations, exactly=True)
        return self._record(judgement, found, continues=latest) if found else None

    def _explain(self, judgement: Judgement) -> Outcome:
        root = self.search.root(judgement)
        if root.replay.matches:
            self.notes.append(_FLOAT32_SIZED)
            return Outcome(judgement)
        for latest in self.findings[-1:]:
            if found := self.search.repeat(root, latest.explanations):
                return self._record(judgement, found, continues=latest)
        earlier = self.findings[-1].explanations[0] if self.findings else None
        if self.searches_left and (found := self.search.explain(root, earlier)):
            if found[0].causes:
                return self._record_new(judgement, root, found)
            if (again := self._judge(self._with_own_target(found[0], judgement))).ok:
                self.conventions.adopt(found[0].conventions)
                return Outcome(again)
        if judgement.verdict != "mismatch":
            return Outcome(judgement)
        if self.searches_left == thresholds.FRUITLESS_SEARCHES:
            # Other masks keep the search from asking about the clients, so each is judged anew.
            options = self.conventions.on_clients(judgement.replay) if root.other_masks else ()
            for convention, variant in options:
                if (again := self._judge(run_replay(variant, judgement.replay.target))).ok:
                    self.conventions.adopt([convention])
                    return Outcome(again)
            self.notes += hints.for_unexplained(judgement, not self.has_passed)
            self.notes += [_CUT_SHORT] if self.search.cut_short else []
        self.searches_left = max(self.searches_left - 1, 0)
        cause = direct.frozen_arrays_moved(judgement.replay)
        return Outcome(judgement, (cause,) if cause else ())

    def _record_new(self, judgement: Judgement, root: Root, found: list[Explanation]) -> Outcome:
        """A cause that reproduces the last finding's one round too takes that finding's place."""
        earlier = self.findings[-1] if self.findings else None
        outcome = self._record(judgement, found)
        if earlier and earlier.root and found[0].exact:
            is_as_simple = len(found[0].causes) <= len(earlier.explanations[0].causes)
            is_as_simple &= not found[0].numbers  # a fitted number can imitate a plain cause
            if is_as_simple and self.search.repeat(earlier.root, found[:1], exactly=True):
                self.findings.remove(earlier)
                self.findings[-1].rounds[:0] = earlier.rounds
        if earlier:
            earlier.root = None
        if found[0].exact and not self.search.budget.is_huge:
            self.findings[-1].root = root
        return outcome

    @staticmethod
    def _with_own_target(explanation: Explanation, judgement: Judgement) -> Replay:
        variant = replace(explanation.replay.variant, slack=0.0, kept={})
        return run_replay(variant, judgement.replay.target, list(variant.uploads()))

    def _record(
        self, judgement: Judgement, found: Sequence[Explanation], continues: Finding | None = None
    ) -> Outcome:
        """A finding that goes on keeps the words of its first round."""
        number = judgement.replay.variant.state.round
        said = (
            {each.signature: each.guesses for each in continues.explanations} if continues else {}
        )
        if continues and all(each.signature in said for each in found):
            first, now = continues.explanations[0], found[0]
            if not continues.later and first.numbers == 1 and first.causes != now.causes:
                continues.later = f"In round {number}: {now.causes[-1].evidence}"
            continues.explanations = [each.worded_as(said[each.signature]) for each in found]
            continues.rounds.append(number)
            continues.root = None
        else:
            self.findings.append(Finding(list(found), [number]))
        for finding in self.findings[-2:]:
            finding.explanations = [each.without_deltas() for each in finding.explanations]
        certain = {each.halves for each in found}
        halves = certain.pop() if len(certain) == 1 and not found[0].either_half else frozenset()
        return Outcome(judgement.as_mismatch(), explained=found[0].replay, halves=halves)

    def _with_figures(self, outcome: Outcome, index: int) -> Outcome:
        """The recorded rates and counts must be those of the round that the weights show."""
        target = Target(self.run.figures(index), rate_tolerance=tolerances.FLOAT32_RATES)
        if not (wrong := list(replace(outcome.closest, target=target).contradictions.values())):
            return outcome
        judgement = outcome.judgement.as_mismatch(wrong)
        if outcome.judgement.ok:
            return replace(
                outcome, judgement=judgement, causes=(direct.figures_misrecorded(wrong),)
            )
        return replace(outcome, judgement=judgement)

    def _with_counts(self, outcome: Outcome) -> Outcome:
        found = judge_counts(self.run, [outcome.judgement.replay, outcome.closest])
        if not isinstance(found, Cause):
            self.notes += [found] if found else []
            return outcome
        judgement = outcome.judgement.as_mismatch(["the counts that the clients sent differ"])
        return replace(outcome, judgement=judgement, causes=(*outcome.causes, found))


def _has_the_same_parts(first: State, second: State) -> bool:
    return (
        first.server_optimizer.slots.keys() == second.server_optimizer.slots.keys()
        and first.estimates.keys() == second.estimates.keys()
    )
