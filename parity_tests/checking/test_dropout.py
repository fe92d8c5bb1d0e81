"""A run may draw Dropout masks of its own. That excuses their variation, and nothing else."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import digits_cohort

COHORT = digits_cohort((20, 160, 60), batch_size=10)


def recipe_with(rate=0.5, seed=None, **settings):
    layers = [ri.Flatten(), ri.Dense(32, "relu"), ri.Dropout(rate, seed=seed)]
    model = ri.Model([*layers, ri.Dense(10, "softmax")], (8, 8, 1))
    return ri.FedAvg(model, **{"client_optimizer": ri.SGD(0.05), **settings})


def check_run(meant, run, cohort=COHORT, rounds=2):
    backend = ri.NumpyBackend(run)
    trace = ri.Trace(state := backend.initialize(ri.initial_weights(meant.model)), meant)
    for _ in range(rounds):
        trace.add(cohort, state := backend.next(state, cohort).state)
    return ri.check(trace)


def other_masks(recipe):
    return dataclasses.replace(recipe, seed=99)


def test_the_references_own_masks_are_a_match():
    assert check_run(recipe_with(), recipe_with()).verdict == "match"


@pytest.mark.parametrize("server", [ri.SGD(1.0), ri.SGD(1.0, 0.9), ri.Adam(0.01)])
@pytest.mark.parametrize(("meant", "drawn"), [(None, None), (3, 4), (3, None), (None, 3)])
def test_other_masks_are_consistent_whatever_the_seeds(meant, drawn, server):
    run = other_masks(recipe_with(seed=drawn, server_optimizer=server))
    report = check_run(recipe_with(seed=meant, server_optimizer=server), run, rounds=3)
    assert (report.verdict, report.ok, report.kinds) == ("consistent", True, [])
    assert "Dropout's masks" in report.headline()


@pytest.mark.parametrize(
    ("bug", "kinds"),
    [
        ({"server_optimizer": ri.SGD(0.5)}, ["update-scaled"]),
        ({"server_optimizer": ri.SGD(2.0)}, ["update-scaled"]),
        ({"weighting": "uniform"}, ["unweighted-mean"]),
        ({"rate": 0.0}, ["dropout-off"]),
    ],
)
def test_masks_hide_no_gross_mistake(bug, kinds):
    report = check_run(recipe_with(), other_masks(recipe_with(**bug)))
    assert (report.verdict, report.kinds) == ("mismatch", kinds)


def test_the_error_that_a_report_says_it_would_catch_is_caught():
    error = check_run(recipe_with(), other_masks(recipe_with()), rounds=1).rounds[0].smallest_error
    for factor in (1 - error, 1 + error):
        run = other_masks(recipe_with(server_optimizer=ri.SGD(factor)))
        assert check_run(recipe_with(), run, rounds=1).verdict == "mismatch"


def test_under_the_references_own_masks_a_small_mistake_is_still_named():
    report = check_run(recipe_with(seed=3), recipe_with(seed=3, client_optimizer=ri.SGD(0.0505)))
    assert (report.verdict, report.kinds) == ("mismatch", ["update-scaled"])
    assert "rate 0.0505" in report.causes[0].evidence


def test_where_masks_decide_the_whole_update_there_is_no_conclusion():
    recipe = recipe_with(rate=0.9)
    report = check_run(recipe, other_masks(recipe), digits_cohort((1,)), rounds=1)
    assert (report.verdict, report.ok) == ("inconclusive", False)
    assert "Record more examples" in str(report)


def test_one_round_without_a_conclusion_is_named_and_does_not_fail_the_run():
    recipe = recipe_with(rate=0.7)
    backend = ri.NumpyBackend(other_masks(recipe))
    trace = ri.Trace(state := backend.initialize(), recipe)
    for cohort in (COHORT, digits_cohort((1,)), COHORT):
        trace.add(cohort, state := backend.next(state, cohort).state)
    report = ri.check(trace)
    assert [each.verdict for each in report.rounds] == ["consistent", "inconclusive", "consistent"]
    assert report.ok and "round 1 varies too much" in report.headline()


def test_a_recorded_rate_that_masks_could_hide_is_believed_and_named():
    meant = recipe_with()
    backend = ri.NumpyBackend(other_masks(recipe_with(client_optimizer=ri.SGD(0.0505))))
    trace = ri.Trace(state := backend.initialize(), meant)
    trace.add(COHORT, backend.next(state, COHORT), client_rate=0.0505)
    report = ri.check(trace)
    assert (report.verdict, report.kinds) == ("mismatch", ["update-scaled"])


def test_a_first_round_that_varies_widely_is_not_taken_for_another_start():
    recipe = recipe_with(rate=0.9, client_optimizer=ri.SGD(2.0))
    backend = ri.NumpyBackend(other_masks(recipe))
    trace = ri.Trace(state := backend.initialize(), recipe)
    for cohort in (digits_cohort((2,), batch_size=1), []):
        trace.add(cohort, state := backend.next(state, cohort).state)
    report = ri.check(trace)
    assert (report.verdict, report.kinds) == ("inconclusive", [])


def test_a_slight_lean_to_the_plain_mean_is_a_mismatch_once_it_keeps_coming_back():
    cohort = digits_cohort((50, 90, 60), batch_size=10)
    run = other_masks(recipe_with(weighting="uniform"))
    assert check_run(recipe_with(), run, cohort, rounds=1).verdict == "consistent"
    report = check_run(recipe_with(), run, cohort, rounds=4)
    assert report.verdict == "mismatch" and "nearer to the plain mean" in report.headline()


@pytest.mark.parametrize(("odd", "verdict"), [({1}, "inconclusive"), ({0, 2}, "mismatch")])
def test_a_lone_round_that_a_rare_mask_could_explain_neither_passes_nor_accuses(odd, verdict):
    recipe = recipe_with()
    backend = ri.NumpyBackend(other_masks(recipe))
    trace = ri.Trace(state := backend.initialize(), recipe)
    rng = np.random.default_rng(0)
    for round in range(3):
        state = backend.next(state, COHORT).state
        if round in odd:
            kernel = state.weights["dense_1/kernel"]
            kernel += rng.normal(0, 0.01, kernel.shape).astype("float32")
        trace.add(COHORT, state)
    report = ri.check(trace)
    assert (report.verdict, report.kinds) == (verdict, [])
    assert ("Record the run again" in str(report.rounds[1].reason)) == (odd == {1})
