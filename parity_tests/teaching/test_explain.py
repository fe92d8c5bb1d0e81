import json
import pkgutil
import sys
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, strategies as st

import refimpl as ri
from refimpl.cli.main import main
from refimpl.teaching.tff_comparison import compare_with
from refimpl.teaching.worked_round import Problem, flat, state_at, work_round, work_rounds

pairs = st.tuples(st.floats(-2, 2), st.floats(-2, 2))
problems = st.builds(
    Problem,
    weighting=st.sampled_from(["examples", "uniform"]),
    epochs=st.integers(1, 4),
    rate=st.floats(0.001, 0.5),
    server_rate=st.sampled_from([1.0, 0.3]),
    bad_client=st.sampled_from([None, "missing", "wild"]),
    rounds=st.integers(1, 3),
    batch_size=st.integers(1, 3),
    start=pairs,
    points=st.lists(st.lists(pairs, min_size=1, max_size=4), min_size=1, max_size=3),
)


def explain(*options, status=0):
    result = CliRunner().invoke(main, ["explain", *options], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@given(problems)
def test_the_worked_rounds_are_the_engines_to_the_bit(problem):
    backend = ri.NumpyBackend(problem.recipe)
    state = state_at(backend, problem.start)
    rounds = work_rounds(problem)
    assert len(rounds) == problem.rounds
    for worked in rounds:
        state = backend.next(state, problem.cohort).state
        assert worked.new_weights == flat(*state.weights)


@given(problems)
def test_every_step_obeys_the_formulas_on_screen(problem):
    worked = work_round(problem)
    for client in worked.clients:
        w, b = worked.start
        for step in client.steps:
            x, error = np.array(step.x), w * np.array(step.x) + b - step.y
            gradient = np.array([np.mean(2 * error * x), np.mean(2 * error)])
            shown = [*step.before, *step.prediction, step.loss, *step.gradient, *step.after]
            after = np.array([w, b]) - problem.rate * gradient
            by_hand = [w, b, *(w * x + b), np.mean(error**2), *gradient, *after]
            np.testing.assert_allclose(shown, by_hand, rtol=1e-9, atol=1e-9)
            w, b = step.after
    stepped = np.subtract(worked.start, problem.server_rate * np.array(worked.mean_delta))
    assert worked.rejected == (problem.bad_client == "missing" and len(problem.points) == 1)
    expected = worked.start if worked.rejected else stepped
    np.testing.assert_allclose(worked.new_weights, expected, atol=1e-12)
    x, y = np.concatenate(problem.points).T
    by_hand = [np.mean((w * x + b - y) ** 2) for w, b in (worked.start, worked.new_weights)]
    np.testing.assert_allclose([worked.loss_before, worked.loss_after], by_hand, 1e-9, 1e-9)


def test_full_batches_reach_the_best_line_and_several_steps_do_not():
    for batch_size, reaches in [(4, True), (2, False)]:
        problem = Problem(rounds=150, batch_size=batch_size)
        assert np.allclose(work_rounds(problem)[-1].new_weights, problem.best_line) == reaches


@pytest.mark.parametrize(
    "text", ["-1,3 2.5,5", "(−1, 3) (2.5, 5)", "(-1,3), (2.5,5)", "-1,3;2.5,5"]
)
def test_own_points_may_be_written_in_the_usual_ways(text):
    said = explain("--points", text, "--points", "0,1", "--start", "(0, 1)", "--rounds", "2")
    assert "A holds (-1, 3) (2.5, 5) B holds (0, 1) 1. The server" in " ".join(said.split())
    assert "W = (w, b) = (0, 1)" in said


def test_each_named_function_exists_and_runs_in_a_real_round():
    called = set()
    backend = ri.NumpyBackend(Problem().recipe, threads=1)
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        backend.next(state_at(backend, Problem.start), Problem().cohort)
    finally:
        sys.setprofile(None)
    names = [line.split()[1] for line in explain().splitlines() if line.strip().startswith("→")]
    assert len(names) >= 5
    for name in names:
        assert pkgutil.resolve_name(name).__code__ in called, name


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ("", "4/8·(-0.77, -0.58)"),
        ("", "Yes: the gap"),
        ("--rounds 2", "1      (1.605, 0.45)"),
        ("--server-rate 0.5", "No: the gap"),
        ("--weighting uniform", "1/3·(-0.77, -0.58)"),
        ("--epochs 2", "8/16·"),
        ("--rate 0.5", "(1, 0) − 0.5·(-8, -5) = (5, 2.5)"),
        ("--bad-client missing", "C's delta is not finite"),
        ("--bad-client wild", "1/8·(200.2, 200.2)"),
        ("--rate 1e308", "The round is rejected"),
    ],
)
def test_each_option_shows(options, shown):
    assert shown in explain(*options.split())


def test_the_default_fits_a_narrow_terminal():
    assert max(map(len, explain().splitlines())) <= 80


def test_json_is_strict_even_with_a_nan_client():
    worked = json.loads(explain("--json", "--bad-client", "missing"), parse_constant=pytest.fail)
    assert worked["loss_before"] > 0
    assert [client["weight"] for client in worked["clients"]] == [4, 3, 0]


@pytest.mark.parametrize(
    "options",
    [
        *("--rate -1", "--rate nan", "--server-rate inf", "--epochs 0", "--rounds 0", "--start 1"),
        *("--points 1", "--points 1,5,3", "--points a,b", "--points 1,nan", "--points ()"),
        "--points 1,1 " * 27,
        "--rounds 1000 --epochs 100",
    ],
)
def test_bad_options_are_named(options):
    assert options.split()[0] in explain(*options.split(), status=2)


def test_the_comparison_with_another_backend_can_fail():
    other = ri.NumpyBackend(replace(Problem(), weighting="uniform").recipe)
    comparison = compare_with(other, work_rounds(Problem()))
    assert comparison.verdict == "mismatch"
    assert "client A's weight is 1.0, and should be 4.0" in comparison.differences
    wrong = [row.quantity for row in comparison.rows if row.gap > row.allowance]
    assert wrong == ["A's n", "B's n", "new W"]


def test_a_difference_in_a_later_round_fails_the_comparison():
    class Late(ri.NumpyBackend):
        def next(self, state, cohort):
            is_first = flat(*state.weights) == [1, 0]
            return super().next(state, cohort if is_first else {"A": cohort["A"]})

    comparison = compare_with(Late(Problem().recipe), work_rounds(Problem(rounds=2)))
    assert comparison.verdict == "mismatch"
    assert [row.quantity for row in comparison.rows if row.gap > 0] == ["W after round 1"]


@pytest.mark.tff
def test_tff_agrees_on_every_number():
    options = ["--tff", "--epochs", "2", "--bad-client", "missing", "--server-rate", "0.7"]
    assert "MATCH: every number agrees" in explain(*options, "--rounds", "2")
