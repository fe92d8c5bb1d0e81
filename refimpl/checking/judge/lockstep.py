"""Two backends run side by side, with a verdict on every round."""

import time
from dataclasses import dataclass, replace

from refimpl.backend import Backend, Cohort, RoundResult, State
from refimpl.checking.judge.allowances import fixed_allowance, partly_float32
from refimpl.checking.judge.gaps import TensorGap, tensor_gap
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.verdict import Judgement, judge_round
from refimpl.descriptions.aggregators import is_noisy
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.text import listing
from refimpl.weights import WeightsLike


@dataclass(frozen=True)
class PairedRound:
    start: State  # the reference's own
    expected: RoundResult  # from there
    observed: RoundResult
    reference_seconds: float
    other_seconds: float
    judgement: Judgement
    tensors: tuple[TensorGap, ...]  # of the free runs, if they must agree; else of the replay
    free_gap: float  # the largest in any weight, between the two runs each on its own

    @property
    def remarks(self) -> list[str]:
        """Sentences on whatever did not simply agree."""
        judgement = self.judgement
        if judgement.verdict == "match":
            return []
        if judgement.verdict == "mismatch":
            return [listing(judgement.differences, 3)]
        if judgement.reason:
            return [judgement.reason.rstrip(".")]
        if judgement.varies:
            return [f"not exactly the replay, but consistent with {judgement.varies}"]
        return ["the round alone matches, but the free runs have drifted beyond the allowance"]


class Lockstep:
    """Each backend runs on from its own state, so a gap between them can only grow.

    The judge also replays each of the other's rounds from the state that it began with. It compares
    the whole next state, so no round begins from a state that has not itself been judged.

    Where all is float64, a match needs the free runs to agree as well. In float32 two correct runs
    drift apart, as they do under a noisy aggregator, so there that gap is only reported.
    """

    def __init__(
        self,
        recipe: Recipe,
        other: Backend,
        weights: WeightsLike | None = None,
        *,
        fixed: bool = False,
    ) -> None:
        self.recipe = recipe
        self.reference = NumpyBackend(self.recipe)
        self.other = other
        self.free_running = not (partly_float32(recipe) or is_noisy(recipe.aggregator))
        self.fixed = fixed or self.free_running
        self.own_state = self.reference.initialize(weights)
        self.other_state = other.initialize(self.own_state.weights)
        self.judged_state = self.own_state  # so a fault in `initialize` shows in the first round

    def next(self, cohort: Cohort, *, with_updates: bool = False) -> PairedRound:
        """`cohort` must be one that can be read more than once."""
        start = self.own_state
        expected, reference_seconds = _timed(self.reference, start, cohort)
        observed, other_seconds = _timed(self.other, self.other_state, cohort)
        updates = self.other.client_updates(self.other_state, cohort) if with_updates else ()
        seen = Observation.of(observed, updates)
        judgement = judge_round(self.recipe, self.judged_state, cohort, seen, fixed=self.fixed)

        free_gaps = self._gaps(Observation.of(expected), seen)
        drifted = self.free_running and not all(gap.ok for gap in free_gaps.values())
        if judgement.verdict == "match" and drifted:
            judgement = replace(judgement, verdict="consistent")
        free = tuple(gap for quantity, gap in free_gaps.items() if quantity.kind == "weights")
        tensors = free if self.free_running else judgement.replay.weight_gaps
        self.own_state = expected.state
        self.other_state = observed.state
        # After a mismatch the other's state may not even fit the recipe.
        self.judged_state = expected.state if judgement.verdict == "mismatch" else observed.state
        return PairedRound(
            start,
            expected,
            observed,
            reference_seconds,
            other_seconds,
            judgement,
            tensors,
            max(gap.gap for gap in free),
        )

    def _gaps(self, expected: Observation, seen: Observation) -> dict[Quantity, TensorGap]:
        return {
            q: tensor_gap(q.name, value, seen.values[q], fixed_allowance(self.recipe, q, value))
            for q, value in expected.values.items()
            if q in seen.values and seen.values[q].shape == value.shape
        }


def _timed(backend: Backend, state: State, cohort: Cohort) -> tuple[RoundResult, float]:
    began = time.perf_counter()
    return backend.next(state, cohort), time.perf_counter() - began
