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
from refimpl.teaching.worked_round import START, Problem, flat, work_round

problems = st.builds(
    Problem,
    weighting=st.sampled_from(["examples", "uniform"]),
    epochs=st.integers(1, 4),
    rate=st.floats(0.001, 0.5),
    server_rate=st.sampled_from([1.0, 0.3]),
    bad_client=st.sampled_from([None, "missing", "wild"]),
)


def explain(*options, status=0):
    result = CliRunner().invoke(main, ["explain", *options], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@given(problems)
def test_the_worked_round_is_the_engines_round_to_the_bit(problem):
    backend = ri.NumpyBackend(problem.recipe)
    result = backend.next(backend.initialize(START), problem.cohort)
    assert work_round(problem).new_weights == flat(*result.state.weights)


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
    np.testing.assert_allclose(worked.new_weights, stepped, atol=1e-12)


def test_each_named_function_exists_and_runs_in_a_real_round():
    called = set()
    backend = ri.NumpyBackend(Problem().recipe, threads=1)
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        backend.next(backend.initialize(START), Problem().cohort)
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
    assert [client["weight"] for client in worked["clients"]] == [4, 3, 0]


@pytest.mark.parametrize("options", ["--rate -1", "--rate nan", "--server-rate inf", "--epochs 0"])
def test_bad_options_are_named(options):
    assert options.split()[0] in explain(*options.split(), status=2)


def test_the_comparison_with_another_backend_can_fail():
    other = ri.NumpyBackend(replace(Problem(), weighting="uniform").recipe)
    comparison = compare_with(other, work_round(Problem()))
    assert comparison.verdict == "mismatch"
    assert "client A's weight is 1.0, and should be 4.0" in comparison.differences
    wrong = [row.quantity for row in comparison.rows if row.gap > row.allowance]
    assert wrong == ["A's n", "B's n", "new W"]


@pytest.mark.tff
def test_tff_agrees_on_every_number():
    options = ["--tff", "--epochs", "2", "--bad-client", "missing", "--server-rate", "0.7"]
    assert "MATCH: every number agrees" in explain(*options)
