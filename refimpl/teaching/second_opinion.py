"""The worked round again on another backend, number against number."""

from dataclasses import dataclass

import numpy as np

from refimpl.backend import Backend
from refimpl.checking.judge import tolerances
from refimpl.teaching.worked_round import START, Numbers, WorkedRound, flat


@dataclass(frozen=True)
class Compared:
    quantity: str
    ours: Numbers
    theirs: Numbers
    gap: float
    allowance: float

    @property
    def ok(self) -> bool:
        return self.gap <= self.allowance  # false for NaN


def compare(quantity: str, ours: Numbers, theirs: Numbers) -> Compared:
    gap = float(np.abs(np.subtract(ours, theirs)).max())
    return Compared(
        quantity, ours, theirs, gap, tolerances.WEIGHTS["float64"] * max(1, *map(abs, ours))
    )


def second_opinion(worked: WorkedRound, backend: Backend) -> list[Compared]:
    """Each client's delta and weight, and the new weights from the backend's own whole round."""
    state, cohort = backend.initialize(START), worked.problem.cohort
    rows = []
    for ours, theirs in zip(worked.clients, backend.client_updates(state, cohort), strict=True):
        rows.append(compare(f"{ours.client}'s Δ", ours.delta, flat(*theirs.delta)))
        rows.append(compare(f"{ours.client}'s n", [ours.weight], [float(theirs.weight)]))
    new = backend.next(state, cohort).state.weights
    return [*rows, compare("new W", worked.new_weights, flat(*new))]
