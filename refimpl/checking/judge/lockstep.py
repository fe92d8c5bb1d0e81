"""Two backends run side by side, with a verdict on every round."""

import math
import time
from dataclasses import dataclass
from typing import Any

from refimpl.backend import Backend, Cohort, RoundResult, State
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.comparison import TensorGap, compare_update, worst_of
from refimpl.checking.judge.replay import judge_round
from refimpl.descriptions.aggregators import clips


@dataclass(frozen=True)
class PairedRound:
    start: State  # the reference's
    expected: RoundResult
    observed: RoundResult
    seconds: tuple[float, float]  # (the reference's, the other's)
    verdict: str
    tensors: tuple[TensorGap, ...]
    differences: tuple[str, ...]  # sentences on whatever did not simply agree

    @property
    def worst(self) -> TensorGap:
        return worst_of(self.tensors)


class Lockstep:
    """In float64 each backend runs on from its own state, so that any gap can only grow.

    Where TFF computes in float32, the reference starts each round from the other's state.
    """

    def __init__(self, reference: Backend, other: Backend, weights: Any = None) -> None:
        self.backends, self.recipe = (reference, other), reference.recipe
        start = reference.initialize(weights)
        self.states = start, other.initialize(start.weights)
        self.free_running = self.recipe.model.dtype == "float64" and not clips(
            self.recipe.aggregator
        )

    def next(self, cohort: Cohort) -> PairedRound:
        """`cohort` must be one that can be read more than once."""
        own, theirs = self.states
        start = own if self.free_running else theirs
        expected, reference_seconds = _timed(self.backends[0], start, cohort)
        observed, other_seconds = _timed(self.backends[1], theirs, cohort)
        self.states = expected.state, observed.state

        verdict, notes, after = "match", [], observed.state.weights
        tensors = compare_update(self.recipe, start.weights, expected.state.weights, after)
        if not (self.free_running and worst_of(tensors).ok):
            if self.free_running:
                gap = f"{worst_of(tensors).gap:.1e}"
                notes.append(f"the free runs are {gap} apart; judging from the other's state")
                self.states = observed.state, observed.state
            judged = judge_round(self.recipe, theirs, cohort, after, strict=False)
            verdict, tensors, expected = judged.verdict, judged.tensors, judged.result
            notes += [judged.reason] if judged.reason else []
            notes += [f"{judged.worst.name} differs"] * (verdict == "mismatch")
        if verdict == "match" and (unequal := _unequal_reports(expected, observed)):
            verdict, notes = "mismatch", notes + unequal
        seconds = reference_seconds, other_seconds
        return PairedRound(start, expected, observed, seconds, verdict, tensors, tuple(notes))


def _timed(backend: Backend, state: State, cohort: Cohort) -> tuple[RoundResult, float]:
    began = time.perf_counter()
    return backend.next(state, cohort), time.perf_counter() - began


def _unequal_reports(expected: RoundResult, observed: RoundResult) -> list[str]:
    """Accuracy is left out: on two all but equal outputs, rounding decides it."""

    def reports(result: RoundResult) -> dict[str, Any]:
        events = {name: getattr(result, name) for name in ("dropped", "empty", "rejected")}
        rates = {name: getattr(result, f"{name}_learning_rate") for name in ("client", "server")}
        return {**result.metrics, **events, **{f"{name} rate": r for name, r in rates.items()}}

    def agree(name: str, first: Any, second: Any) -> bool:
        if not isinstance(first, float):
            return bool(first == second)
        if name.endswith("rate"):
            return math.isclose(first, second, rel_tol=tolerances.RATES, abs_tol=1e-15)
        return math.isclose(first, second, rel_tol=tolerances.METRICS, abs_tol=tolerances.METRICS)

    found = reports(observed)
    return [
        f"{name}: expected {value}, got {found[name]}"
        for name, value in reports(expected).items()
        if name != "accuracy" and not agree(name, value, found[name])
    ]
