"""Goes through a run round by round, and carries what each round showed into the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from refimpl.backend import State
from refimpl.checking.check.causes import evident, search
from refimpl.checking.check.causes.search import Explanation
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.attempt import Attempt, Target, attempt
from refimpl.checking.judge.comparison import Sizes, is_adaptive, worst_of
from refimpl.checking.judge.conventions import Convention, conventions
from refimpl.checking.judge.rounding import settle
from refimpl.descriptions.layers import Dropout

_FRUITLESS_SEARCHES = 2  # in a row; a search costs some tens of rounds
_FAR = 1000  # allowances: beyond this, an explanation that fits needs no search for ties first

MASKS = (
    "The model has Dropout without a seed, whose masks cannot be replayed, and the gap is no "
    "larger than other masks cause. Give each Dropout a seed on both sides, or a rate of 0."
)
INHERITED = (
    "The server's state is carried over from an earlier round that could not be reproduced, so "
    "this gap may be that one's."
)
_FLOAT32_SIZED = (
    "The gap is of the size of float32 rounding, so part of this float64 run may be computed in "
    "float32. Give every Keras layer dtype='float64', Softmax too, and check the inputs."
)


@dataclass(frozen=True)
class Outcome:
    replay: Attempt  # of the recipe
    doubt: str | None = None
    causes: tuple[Cause, ...] = ()
    explained: Attempt | None = None  # with the causes put in


@dataclass
class Episode:
    """Rounds with one explanation. Rivals fit as well so far, and later rounds weed them out."""

    rivals: list[tuple[search.Suspects, tuple[Cause, ...], State]]
    rounds: list[int] = field(default_factory=list)


class Investigation:
    def __init__(self, run: Run, strict: bool) -> None:
        self.run, self.strict = run, strict
        self.carried: State | None = None
        self.drift: Sizes = {}
        self.conventions = [] if strict else list(conventions(run.recipe))
        self.convention: Convention | None = None
        self.episodes: list[Episode] = []
        self.notes: list[str] = []
        self.searches_left, self.state_in_doubt = _FRUITLESS_SEARCHES, False

    def examine(self, index: int) -> Outcome:
        """Rounds must come in order."""
        outcome = self._outcome(index)
        if outcome.replay.fits:
            self.searches_left = _FRUITLESS_SEARCHES
        last = outcome.explained or outcome.replay
        self.carried = _carry(outcome.replay, last)
        if self.run.remembers:
            self.drift = last.noise
            self.state_in_doubt |= bool(outcome.doubt)
        return outcome

    def _outcome(self, index: int) -> Outcome:
        target = Target(self.run.weights[index + 1], self.strict, self.drift)
        variant = self.run.variant(index, self.carried)
        first = attempt(self.convention[1](variant) if self.convention else variant, target)
        if first.fits:
            return Outcome(first)
        if cause := evident.non_finite(target.observed) or evident.not_moving(self.run, index):
            return Outcome(first, None, (cause,))
        if cause := evident.statistics_left_behind(first):
            rest = self._unfit(attempt(variant.with_recipe(statistics="frozen"), target))
            return Outcome(first, None, (cause, *rest.causes), rest.explained or rest.replay)
        return self._unfit(attempt(variant, target) if self.convention else first)

    def _unfit(self, plain: Attempt) -> Outcome:
        if self.episodes and worst_of(plain.gaps).excess > _FAR:
            lenient = _lenient(plain)
            if not lenient.fits and (explained := self._as_before(lenient)):
                return Outcome(plain, explained=explained)
        replay, doubt = settle(plain)
        if not replay.fits and (usual := self._by_convention(replay)):
            return Outcome(usual)
        if replay.fits and not doubt:
            return Outcome(replay)
        replay = plain if replay.fits else replay  # swamped: that allowance would let anything pass
        if (lenient := _lenient(replay)).fits:
            self.notes.append(_FLOAT32_SIZED)
        elif explained := self._as_before(lenient) or self._afresh(lenient):
            return Outcome(replay, explained=explained)
        doubt = doubt or (MASKS if _may_be_masks(replay) else None)
        return Outcome(replay, doubt or (INHERITED if self.state_in_doubt else None))

    def _by_convention(self, root: Attempt) -> Attempt | None:
        """The replay under a convention that removes the gap, which later rounds then try first."""
        if max(gap.gap for gap in root.gaps) > max(gap.update for gap in root.gaps) / 2:
            return None
        best, chosen = root, None
        for convention in self.conventions:
            replay = attempt(convention[1](root.variant), root.target)
            if replay.fits or root.distance(replay.result) < 0.9 * root.distance(best.result):
                best, chosen = replay, convention
            if replay.fits:
                break
        if not chosen:
            return None
        best, doubt = settle(best)
        if doubt or not best.fits:
            return None
        self.convention = chosen
        self.notes.append(chosen[0])
        return best

    def _as_before(self, root: Attempt) -> Attempt | None:
        """Tries the latest explanation, and its rivals, each with the server state it implies."""
        if not self.episodes:
            return None
        episode, candidates = self.episodes[-1], []
        for suspects, _, carried in episode.rivals:
            now = root.variant.state
            state = replace(carried, weights=now.weights, round=now.round)
            if self.run.remembers and episode.rounds[-1] == now.round - 1:
                own = attempt(replace(root.variant, state=state), root.target, root.uploads)
                candidates.append(search.repeat(replace(own, flips=root.flips), suspects, self.run))
            else:
                candidates.append(search.repeat(root, suspects, self.run))
        if not (found := search.confirm(root, [it for it in candidates if it], self.run)):
            return None
        said = {suspects: causes for suspects, causes, _ in episode.rivals}
        if all(
            it.suspects in said and _kinds(said[it.suspects]) == _kinds(it.causes) for it in found
        ):
            episode.rivals = [
                (it.suspects, said[it.suspects], _carry(root, it.replay)) for it in found
            ]
            episode.rounds.append(root.variant.state.round)
            return found[0].replay
        return self._open_episode(root, found)

    def _afresh(self, root: Attempt) -> Attempt | None:
        if self.searches_left and (found := search.explain(root, self.run)):
            return self._open_episode(root, found)
        self.searches_left = max(self.searches_left - 1, 0)
        return None

    def _open_episode(self, root: Attempt, found: Sequence[Explanation]) -> Attempt:
        rivals = [(it.suspects, it.causes, _carry(root, it.replay)) for it in found]
        self.episodes.append(Episode(rivals, [root.variant.state.round]))
        return found[0].replay


def _kinds(causes: Sequence[Cause]) -> list[str]:
    return [cause.kind for cause in causes]


def _carry(root: Attempt, last: Attempt) -> State:
    """The optimizers as `last` left them, but with the steps counted as the recipe counts."""
    state, steps = last.result.state, root.result.state.server_optimizer.steps
    return replace(state, server_optimizer=replace(state.server_optimizer, steps=steps))


def _lenient(replay: Attempt) -> Attempt:
    """With deltas at hand and, in float64, room for float32 settings beside any mistake."""
    variant, recipe = replay.variant, replay.variant.recipe
    uploads = replay.uploads or list(variant.uploads())
    if recipe.model.dtype == "float32":
        return replace(replay, uploads=uploads)
    adaptive = is_adaptive(recipe.client_optimizer) or is_adaptive(recipe.server_optimizer)
    slack = tolerances.FLOAT32_SETTINGS_ADAPTIVE if adaptive else tolerances.FLOAT32_SETTINGS
    return attempt(replace(variant, slack=slack), replace(replay.target, strict=False), uploads)


def _may_be_masks(replay: Attempt) -> bool:
    variant, recipe = replay.variant, replay.variant.recipe
    if not any(isinstance(x, Dropout) and x.rate and x.seed is None for x in recipe.model.layers):
        return False
    others = (attempt(variant.with_recipe(seed=recipe.seed + n), replay.target) for n in (1, 2, 3))
    weights = replay.result.state.weights
    spread = max(
        np.linalg.norm(replay.in_allowances(other.result.state.weights, weights))
        for other in others
    )
    return bool(replay.distance() <= tolerances.MASK_MULTIPLE * spread)
