"""Goes through a run round by round, and carries what each round showed into the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from refimpl.backend import State
from refimpl.checking.check import thresholds
from refimpl.checking.check.causes import direct
from refimpl.checking.check.causes.search import CauseSearch, Explanation
from refimpl.checking.check.conventions import Conventions
from refimpl.checking.check.run import Run
from refimpl.checking.check.server_state import ServerHistory, state_after
from refimpl.checking.findings import Cause
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.allowances import Sizes
from refimpl.checking.judge.replay import Replay, Target, run_replay
from refimpl.checking.judge.variant import Variant
from refimpl.checking.judge.verdict import Judgement, judge, judge_exactly

_FLOAT32_SIZED = (
    "The gap is of the size of float32 rounding, so part of this float64 run may be computed in "
    "float32. Give every Keras layer dtype='float64', Softmax too, and check the inputs."
)


@dataclass(frozen=True)
class Outcome:
    judgement: Judgement  # of the recipe's own round
    causes: tuple[Cause, ...] = ()  # those that needed no search
    explained: Replay | None = None  # the round with its causes put in, if that reproduces it

    @property
    def closest(self) -> Replay:
        return self.explained or self.judgement.replay


@dataclass
class Finding:
    """Rounds that have one explanation. Several may fit, until a later round rules some out."""

    explanations: list[Explanation]  # the simplest first
    rounds: list[int] = field(default_factory=list)


class Examiner:
    def __init__(self, run: Run, strict: bool) -> None:
        self.run = run
        self.strict = strict and run.recipe.model.dtype == "float64"
        self.conventions = Conventions(run.recipe, strict)
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.search = CauseSearch(run, self._judge)
        self.searches_left = thresholds.FRUITLESS_SEARCHES
        # What the server has kept from the earlier rounds, and the errors in it.
        self.state: State | None = None
        self.earlier_errors: Sizes = {}
        self.history = ServerHistory()

    def examine(self, index: int) -> Outcome:
        """Rounds must come in order."""
        outcome = self._examine_arrays(self.conventions.apply(self.run.variant(index, self.state)))
        closest = outcome.closest
        right = outcome.judgement.verdict != "mismatch" or outcome.explained is not None
        self.state = state_after(closest, follow=right)
        if self.run.has_server_state:
            self.earlier_errors = closest.mean_errors
            self.history.add(closest, follow=right)
        return self._with_figures(outcome, index)

    def _judge(self, replay: Replay, same_masks: bool = False) -> Judgement:
        if replay.target.fixed:
            return judge_exactly(replay)
        return judge(replay, same_masks=same_masks, history=self.history)

    def _examine_arrays(self, variant: Variant) -> Outcome:
        index = self.run.index_of(variant)
        uploads = list(variant.uploads()) if self.run.trace.rounds[index].deltas else None
        observed = self.run.arrays(variant, uploads or ())
        target = Target(observed, self.strict, earlier_errors=self.earlier_errors)
        replay = run_replay(variant, target, uploads)
        if replay.matches:
            return Outcome(judge_exactly(replay))
        if cause := direct.non_finite(observed.weights) or direct.not_moving(self.run, replay):
            return Outcome(judge_exactly(replay), (cause,))
        if cause := direct.statistics_left_behind(replay):
            rest = self._examine_arrays(variant.with_recipe(statistics="frozen"))
            explained = rest.closest if rest.judgement.ok else rest.explained
            return Outcome(judge_exactly(replay), (cause, *rest.causes), explained)

        judgement = self._judge(self.conventions.adopt(replay.with_uploads()))
        if judgement.verdict == "mismatch" and not judgement.weights_differ:
            return Outcome(judgement, (direct.deltas_misrecorded(judgement),))
        if judgement.verdict == "mismatch" or judgement.suspicious:
            if explained := self._explain(judgement):
                return Outcome(judgement.as_mismatch(), explained=explained)
        elif found := self.search.try_other_rates(judgement):
            return Outcome(
                judgement.as_mismatch(), explained=self._record(found, variant.state.round)
            )
        else:
            self.searches_left = thresholds.FRUITLESS_SEARCHES
        return Outcome(judgement)

    def _explain(self, judgement: Judgement) -> Replay | None:
        root = self.search.root(judgement)
        if root.replay.matches:
            self.notes.append(_FLOAT32_SIZED)
            return None
        number = root.replay.variant.state.round
        if self.findings:
            latest = self.findings[-1]
            follows = self.run.has_server_state and latest.rounds[-1] == number - 1
            states = [state_after(each.replay) if follows else None for each in latest.explanations]
            if found := self.search.repeat(root, latest.explanations, states):
                return self._record(found, number, continues=latest)
        if self.searches_left and (found := self.search.explain(root)):
            return self._record(found, number)
        self.searches_left = max(self.searches_left - 1, 0)
        return None

    def _record(
        self, found: Sequence[Explanation], number: int, continues: Finding | None = None
    ) -> Replay:
        """A finding that goes on keeps the words of its first round."""
        said = {each.signature: each.causes for each in continues.explanations} if continues else {}
        if continues and all(each.signature in said for each in found):
            continues.explanations = [replace(e, causes=said[e.signature]) for e in found]
            continues.rounds.append(number)
        else:
            for earlier in self.findings[-1:]:  # only its words are still needed
                earlier.explanations = [each.without_deltas() for each in earlier.explanations]
            self.findings.append(Finding(list(found), [number]))
        return found[0].replay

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
