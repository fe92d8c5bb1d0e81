"""Puts one example to the judge: a backend against the engine, at the proof's fixed tolerances."""

import dataclasses

import pytest

import refimpl as ri
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.lockstep import Lockstep
from refimpl.checking.judge.verdict import worst_verdict


@dataclasses.dataclass
class Example:
    recipe: object
    weights: list
    cohorts: list
    evaluates: bool = False  # it costs one more build


@dataclasses.dataclass
class Agreement:
    verdict: str
    remarks: list
    largest_gap: float  # in a weight


def compare(example, backend):
    """Every round's whole state, and the first one's client updates and evaluation."""
    pair = Lockstep(example.recipe, backend, example.weights, fixed=True)
    if example.evaluates:
        assert_same_evaluation(example, backend)
    rounds = [pair.next(cohort, with_updates=not n) for n, cohort in enumerate(example.cohorts)]
    return Agreement(
        worst_verdict(each.judgement.verdict for each in rounds),
        [f"round {n}: {remark}" for n, each in enumerate(rounds) for remark in each.remarks],
        max(tensor.gap for each in rounds for tensor in each.tensors),
    )


def assert_same_evaluation(example, backend):
    ours, theirs = (
        each.evaluate(example.weights, example.cohorts[0])
        for each in (ri.NumpyBackend(example.recipe), backend)
    )
    close = {"rel": tolerances.METRICS, "abs": tolerances.METRICS, "nan_ok": True}
    assert theirs.pooled == pytest.approx(ours.pooled, **close)
    assert theirs.clients == {k: pytest.approx(v, **close) for k, v in ours.clients.items()}
