"""`assert_conforms` passes correct programs, and shrinks and names the mistakes of wrong ones."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import refimpl as ri
from parity_tests.testing.own_loop import LOSS, MODEL, gradient, loop, recipe
from refimpl.checking.check.screening import mismatches
from refimpl.teaching import classifier
from refimpl.testing import ConformanceError, assert_conforms, shrinking

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 4)).astype("f"), RNG.integers(3, size=40)
START = ri.initial_weights(MODEL).to_list()


def failure(run, recipe, **options):
    with pytest.raises(ConformanceError) as caught:
        assert_conforms(run, recipe, **options)
    return caught.value


def sizes(cohorts):
    return [[[len(y) for _, y in client] for client in cohort] for cohort in cohorts]


def on_engine(recipe, seen=None):
    def run(start, cohorts):
        if seen is not None:
            seen.append(cohorts)
        backend = ri.NumpyBackend(recipe)
        state = backend.initialize(start)
        for cohort in cohorts:
            state = backend.next(state, cohort).state
            yield state.weights.to_list()

    return run


def drawn_for(recipe, **options):
    seen = []
    assert_conforms(on_engine(recipe, seen), recipe, **options)
    return seen


def clients_in(seen):
    return [client for cohorts in seen for cohort in sizes(cohorts) for client in cohort]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("setup", [{}, {"momentum": 0.9, "server_momentum": 0.5, "decay": 0.75}])
def test_a_correct_loop_passes_though_it_changes_all_that_it_is_given(setup, dtype):
    model = dataclasses.replace(MODEL, dtype=dtype)
    result = assert_conforms(loop(**setup), recipe(model, **setup))
    assert (result.passed, result.inconclusive, result.skipped) == (25, 0, 0)


@pytest.mark.parametrize(("meant", "used"), [("float32", "float64"), ("float64", "float32")])
def test_a_loop_may_compute_in_the_other_precision_and_return_a_list(meant, used):
    def run(start, cohorts):
        cast = [[[(x.astype(used), y) for x, y in client] for client in it] for it in cohorts]
        rounds = loop()([w.astype(used) for w in start], cast)
        return [[w.copy() for w in weights] for weights in rounds]

    assert assert_conforms(run, recipe(dataclasses.replace(MODEL, dtype=meant))).passed == 25


def test_an_empty_client_is_no_part_of_a_plain_mean():
    result = assert_conforms(loop("plain mean"), recipe(weighting="uniform"))
    assert result.passed == 25 and "No client was empty." in result.notes


# The mistake, the recipe's settings, its kind, and the most rounds and clients that are left.
PLANTED = [
    ("plain mean", {}, "unweighted-mean", 1, 3),
    ("by batches", {}, "weighted-by-batches", 1, 3),
    ("summed loss", {}, "summed-loss", 1, 1),
    ("rate doubled", {}, "update-scaled", 1, 1),
    ("clients chained", {}, "clients-chained", 1, 2),
    ("start ignored", {}, "start-weights-lost", 1, 1),
    ("short batch dropped", {}, "local-steps", 1, 1),
    ("momentum kept", {"momentum": 0.9}, "optimizer-state-kept", 2, 2),
    ("server momentum lost", {"server_momentum": 0.9}, "server-state-lost", 2, 1),
    ("schedule early", {"decay": 0.8}, "schedule-shifted", 1, 1),
    ("ten clients at most", {}, "client-dropped", 1, 11),
    ("empty counts as one", {}, "update-scaled", 1, 3),
]


@pytest.mark.parametrize(("bug", "setup", "kind", "rounds", "clients"), PLANTED)
def test_a_mistake_is_named_on_a_small_case_that_repeats_it(bug, setup, kind, rounds, clients):
    error = failure(loop(bug, **setup), recipe(**setup))
    assert error.report.kinds == [kind] and str(error.report) in str(error)
    assert len(error.cohorts) <= rounds and max(map(len, error.cohorts)) <= clients
    assert max(map(sum, clients_in([error.cohorts]))) <= 8

    trace = ri.Trace(error.start_weights)
    cohorts = [[[(x.copy(), y) for x, y in client] for client in it] for it in error.cohorts]
    for cohort, weights in zip(
        error.cohorts, loop(bug, **setup)(error.start_weights, cohorts), strict=True
    ):
        trace.add(cohort, weights)
    assert ri.check(trace, recipe(**setup)).kinds == [kind]
    assert mismatches(trace, recipe(**setup))


def test_a_cause_that_fits_only_a_small_case_is_not_named():
    """On batches of 2, 2 and 1, this mistake equals a doubled rate with the mean taken twice."""
    error = failure(loop("batch of one doubled"), recipe())
    assert not {"loss-scaled", "update-scaled"} & set(error.report.kinds)
    assert any(1 in client for client in clients_in([error.cohorts]))


def test_a_mistake_without_a_known_cause_is_shrunk_in_few_runs():
    calls = []

    def run(start, cohorts):
        calls.append(None)
        return loop("unheard of")(start, cohorts)

    error = failure(run, recipe())
    assert error.report.verdict == "mismatch" and len(clients_in([error.cohorts])) == 1
    assert len(calls) < shrinking.MOST_TRIES


def test_an_exception_is_shrunk_and_kept_as_the_cause():
    run = loop("mean loss of an empty client")
    error = failure(run, recipe())
    assert isinstance(error.__cause__, ZeroDivisionError) and error.report is None
    assert sorted(clients_in([error.cohorts])) == [[], [1]]
    assert all(it in str(error) for it in ["no batches", "ZeroDivisionError", "empty_clients="])
    assert assert_conforms(run, recipe(), empty_clients=False).passed == 25


def test_the_cases_have_what_exposes_mistakes_and_never_a_round_without_examples():
    seen = drawn_for(recipe())
    clients = clients_in(seen)
    assert [] in clients and any(set(client) == {1} for client in clients)
    assert any(len(set(client)) > 1 for client in clients)
    cohorts = [cohort for case in seen for cohort in sizes(case)]
    assert all(any(cohort) for cohort in cohorts) and {1, 2, 3, 4} <= set(map(len, cohorts))
    first, second, _ = seen[0]
    np.testing.assert_equal(first[0], second[0])  # one client stays
    np.testing.assert_equal(first[1], second[2])  # and one moves
    np.testing.assert_equal(first[1][:2], first[1][2:])  # with two epochs


def test_the_seed_decides_the_cases():
    first, again, other = (drawn_for(recipe(), max_examples=6, seed=seed) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert len(first) == 6 and clients_in(first) != clients_in(other)


def test_batch_norm_never_gets_a_single_row_and_a_batch_size_can_be_fixed():
    model = ri.Model([ri.Dense(3), ri.BatchNormalization(), ri.Dense(3)], (4,))
    assert all(1 not in client for client in clients_in(drawn_for(recipe(model))))
    clients = clients_in(drawn_for(recipe(), batch_size=7))
    assert {rows for client in clients for rows in client} == {7}


def test_dropout_with_other_masks_passes_and_a_wrong_rate_does_not():
    meant = recipe(ri.Model([ri.Dense(16, "relu"), ri.Dropout(0.5), ri.Dense(3)], (4,)))
    other = dataclasses.replace(meant, seed=5)
    assert assert_conforms(on_engine(other), meant, max_examples=2).passed
    wrong = dataclasses.replace(other, server_optimizer=ri.SGD(0.25))
    assert failure(on_engine(wrong), meant, max_examples=2).report.verdict == "mismatch"


@pytest.mark.parametrize(
    ("rate", "words"), [(0.0, "no weight moves"), (1e9, "the reference itself diverges")]
)
def test_it_does_not_pass_if_no_case_can_tell(rate, words):
    useless = ri.FedAvg(MODEL, ri.SGD(rate), loss=LOSS)
    error = failure(on_engine(useless), useless, max_examples=3)
    assert "could tell right code from wrong" in str(error) and words in str(error)


def test_an_external_model_keeps_its_nesting_and_draws_from_real_examples():
    names = ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]

    def by_name(weights, x, y):
        if len(y) == 1:
            raise ValueError("Expected more than 1 value per channel when training")
        return gradient(list(weights.values()), x["features"], y)

    def runner(bug):
        def run(start, cohorts):
            plain = [[[(x["features"], y) for x, y in client] for client in it] for it in cohorts]
            for weights in loop(bug)([start[name] for name in names], plain):
                yield dict(zip(names, weights, strict=True))

        return run

    external = recipe(ri.ExternalModel(by_name, dict(zip(names, START, strict=True))))
    examples = {"features": X}, Y
    result = assert_conforms(runner(None), external, examples=examples)
    assert result.passed == 25 and "No batch had a single row." in result.notes
    error = failure(runner("plain mean"), external, examples=examples)
    assert error.report.kinds == ["unweighted-mean"] and list(error.start_weights) == names


@pytest.mark.parametrize(
    "examples", [(X, Y), [X, Y], {"x": X, "y": Y}, ri.Examples(X, Y), ri.Examples(X, Y).batches(20)]
)
def test_examples_come_in_any_form_and_are_the_only_rows(examples):
    (cohorts,) = drawn_for(recipe(), examples=examples, max_examples=1)
    rows = {row.tobytes() for row in X}
    assert all(row.tobytes() in rows for client in cohorts[0] for x, _ in client for row in x)


def test_start_weights_can_be_given():
    error = failure(loop("plain mean"), recipe(), start_weights=START)
    np.testing.assert_equal(error.start_weights, START)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda start, rounds: [next(rounds)], "3 rounds, got those of 1"),
        (lambda start, rounds: ([*start] for _ in iter(int, 1)), "3 rounds, got more"),
        (lambda start, rounds: None, "after each round, got None"),
        (lambda start, rounds: list(rounds)[-1], "all of the model's arrays"),
        (lambda start, rounds: list(rounds), "the same arrays for all"),
        (lambda start, rounds: (weights[:2] for weights in rounds), "round 0.*4 arrays, got 2"),
    ],
)
def test_a_wrong_form_of_result_is_explained(change, words):
    with pytest.raises(ri.InputError, match=words):
        assert_conforms(lambda start, cohorts: change(start, loop()(start, cohorts)), recipe())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"run": recipe()}, "run: expected a function"),
        ({"recipe": MODEL}, "recipe: expected"),
        ({"recipe": recipe(ri.ExternalModel(gradient, START))}, r"examples=\(x, y\)"),
        ({"examples": (X[:, :3], Y)}, r"examples.*shape \(n, 4\)"),
        ({"examples": (X[:1], Y[:1])}, "at least 2 rows"),
        ({"examples": 20}, "max_examples"),
        ({"max_examples": 0}, "max_examples"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_arguments_are_explained(arguments, words):
    with pytest.raises(ri.InputError, match=words):
        assert_conforms(**{"run": loop(), "recipe": recipe()} | arguments)


@settings(max_examples=2, suppress_health_check=[])
@given(st.sampled_from([0.5, 0.9]))
def test_it_runs_inside_another_property_test(momentum):
    assert_conforms(loop(momentum=momentum), recipe(momentum=momentum), max_examples=3)


def python(code, folder):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    ran = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    return ran.stdout + ran.stderr


def test_outside_pytest_it_draws_the_same_cases_and_writes_no_file(tmp_path):
    from refimpl.testing.strategies import draw_cases

    printed = python(
        "import sys, refimpl as ri, refimpl.testing\n"
        "from parity_tests.testing.own_loop import loop, recipe\n"
        "print('hypothesis' in sys.modules, ri.testing.assert_conforms(loop(), recipe()).passed)\n"
        "print(ri.testing.strategies.draw_cases(50, 0))",
        tmp_path,
    )
    assert printed == f"False 25\n{draw_cases(50, 0)}\n" and not list(tmp_path.iterdir())


def test_without_hypothesis_the_error_names_the_extra(tmp_path):
    printed = python(
        "import sys; sys.modules['hypothesis'] = None\n"
        "from refimpl import *\n"
        "from parity_tests.testing.own_loop import loop, recipe\n"
        "testing.assert_conforms(loop(), recipe())",
        tmp_path,
    )
    assert 'pip install ".[testing]"' in printed


@pytest.mark.parametrize(
    ("slip", "kind"),
    [("in place", "clients-chained"), ("last batch", "wrong-counts"), ("from W", "local-steps")],
)
def test_one_slip_gets_one_cause_though_others_fit_a_small_round(slip, kind):
    def fedavg(start_weights, cohorts):
        (server_w,) = start_weights
        for cohort in cohorts:
            ends, sizes = [], []
            for batches in cohort:
                w = server_w if slip == "in place" else server_w.copy()
                for x, y in batches:
                    step = 0.1 * classifier.gradient(w, x, y)
                    w[:] = (server_w if slip == "from W" else w) - step
                ends.append(w)
                sizes.append(len(y) if slip == "last batch" else sum(len(y) for _, y in batches))
            server_w = np.average(ends, axis=0, weights=sizes)
            yield [server_w]

    recipe = ri.FedAvg(classifier.SOFTMAX, ri.SGD(0.1))
    with pytest.raises(AssertionError) as raised:
        ri.testing.assert_conforms(fedavg, recipe, empty_clients=False)
    assert raised.value.report.kinds == [kind]
