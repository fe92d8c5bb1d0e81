"""The worked round again on another backend: number against number, with the judge's verdict."""

from dataclasses import dataclass

import numpy as np

from refimpl.backend import Backend
from refimpl.checking.judge.allowances import fixed_allowance
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.verdict import Verdict, judge_round
from refimpl.descriptions.recipes import Recipe
from refimpl.teaching.worked_round import START, Numbers, WorkedRound, flat


@dataclass(frozen=True)
class Compared:
    quantity: str
    ours: Numbers
    theirs: Numbers
    gap: float
    allowance: float


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict  # on the whole round, of which the rows are a part
    differences: tuple[str, ...]
    rows: list[Compared]


def compare(recipe: Recipe, quantity: str, ours: Numbers, theirs: Numbers) -> Compared:
    gap = float(np.abs(np.subtract(ours, theirs)).max())
    allowance = fixed_allowance(recipe, Quantity("weights", quantity), np.array(ours))
    return Compared(quantity, ours, theirs, gap, allowance)


def compare_with(backend: Backend, worked: WorkedRound) -> Comparison:
    """Shows each client's delta and weight, and the new weights of a whole round."""
    recipe = worked.problem.recipe
    cohort = worked.problem.cohort
    state = backend.initialize(START)
    updates = list(backend.client_updates(state, cohort))
    result = backend.next(state, cohort)
    rows = []
    for ours, theirs in zip(worked.clients, updates, strict=True):
        rows.append(compare(recipe, f"{ours.client}'s Δ", ours.delta, flat(*theirs.delta)))
        rows.append(compare(recipe, f"{ours.client}'s n", [ours.weight], [float(theirs.weight)]))
    rows.append(compare(recipe, "new W", worked.new_weights, flat(*result.state.weights)))
    judgement = judge_round(recipe, state, cohort, Observation.of(result, updates), fixed=True)
    return Comparison(judgement.verdict, judgement.differences, rows)
