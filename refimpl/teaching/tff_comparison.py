"""The worked rounds again on another backend: number against number, with the judge's verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.backend import Backend
from refimpl.checking.judge.allowances import fixed_allowance
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.verdict import PASSING, Verdict, judge_round
from refimpl.descriptions.recipes import Recipe
from refimpl.teaching.worked_round import Numbers, WorkedRound, flat, state_at


@dataclass(frozen=True)
class Compared:
    quantity: str
    ours: Numbers
    theirs: Numbers
    gap: float
    allowance: float


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict  # on the worst round as a whole, of which the rows are a part
    differences: tuple[str, ...]
    rows: list[Compared]


def _compare(recipe: Recipe, quantity: str, ours: Numbers, theirs: Numbers) -> Compared:
    gap = float(np.abs(np.subtract(ours, theirs)).max())
    allowance = fixed_allowance(recipe, Quantity("weights", quantity), np.array(ours))
    return Compared(quantity, ours, theirs, gap, allowance)


def compare_with(backend: Backend, rounds: Sequence[WorkedRound]) -> Comparison:
    """Shows each client's delta and weight in the first round, and the new weights of each."""
    first, *later = comparisons = [_compare_round(backend, worked) for worked in rounds]
    rows = first.rows + [
        replace(each.rows[-1], quantity=f"W after round {number}")
        for number, each in enumerate(later, 1)
    ]
    worst = min(comparisons, key=lambda each: (each.verdict in PASSING, each.verdict == "match"))
    return replace(worst, rows=rows)


def _compare_round(backend: Backend, worked: WorkedRound) -> Comparison:
    recipe = worked.problem.recipe
    cohort = worked.problem.cohort
    state = state_at(backend, worked.start)
    updates = list(backend.client_updates(state, cohort))
    result = backend.next(state, cohort)
    rows = []
    for ours, theirs in zip(worked.clients, updates, strict=True):
        rows.append(_compare(recipe, f"{ours.client}'s Δ", ours.delta, flat(*theirs.delta)))
        rows.append(_compare(recipe, f"{ours.client}'s n", [ours.weight], [float(theirs.weight)]))
    rows.append(_compare(recipe, "new W", worked.new_weights, flat(*result.state.weights)))
    judgement = judge_round(recipe, state, cohort, Observation.of(result, updates), fixed=True)
    return Comparison(judgement.verdict, judgement.differences, rows)
