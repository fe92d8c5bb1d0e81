"""Today's engine computes what 0.1.0 computed, and the files that 0.1.0 wrote open whole."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import refimpl as ri
from parity_tests.released import runs
from parity_tests.released.runs import FILES, RECIPES, SETTINGS, TRACES

BASELINE = json.loads((FILES / "baseline.json").read_text(encoding="utf-8"))


def assert_same_numbers(found, expected):
    """`found` may have more names: a later version is free to report more."""
    for name, numbers in expected.items():
        assert np.shape(found[name]) == np.shape(numbers), name
        np.testing.assert_allclose(found[name], numbers, rtol=0, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_gives_the_same_state_rates_and_metrics(name):
    results = runs.train(RECIPES[name])
    assert_same_numbers(runs.state_numbers(results[-1].state), BASELINE[name]["state"])
    assert_same_numbers(runs.round_numbers(RECIPES[name], results), BASELINE[name]["rounds"])


def test_a_rate_that_is_off_by_a_billionth_does_not():
    results = runs.train(replace(RECIPES["defaults"], client_optimizer=ri.SGD(0.01 + 1e-11)))
    with pytest.raises(AssertionError, match="weights/dense"):
        assert_same_numbers(runs.state_numbers(results[-1].state), BASELINE["defaults"]["state"])


@pytest.mark.parametrize("name", RECIPES)
def test_a_checkpoint_opens_whole_as_that_of_its_recipe(name):
    saved = ri.load_checkpoint(FILES / f"{name}.npz", RECIPES[name], SETTINGS)
    assert runs.state_numbers(saved.state) == BASELINE[name]["state"]
    assert saved.settings == SETTINGS


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "functions"])
def test_a_checkpoint_holds_its_recipe(name):
    assert ri.load_checkpoint(FILES / f"{name}.npz").recipe == RECIPES[name]


def test_a_function_is_held_by_name_only():
    saved = ri.load_checkpoint(FILES / "functions.npz")
    with pytest.raises(ri.InputError, match="halving"):
        ri.NumpyBackend(saved.recipe).next(saved.state, runs.cohort_for(saved.recipe))
    with pytest.raises(ri.InputError, match="halving"):
        ri.check(ri.Trace.load(FILES / "late.trace"))


def contents(trace, path):
    """The header and the arrays that today's code writes for a trace."""
    trace.save(path)
    with zipfile.ZipFile(path) as archive, np.load(path) as arrays:
        header = json.loads(archive.read("refimpl.json"))
        return header, {name: arrays[name] for name in arrays if name != "refimpl.json"}


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_opens_as_the_one_that_the_same_calls_make_today(name, tmp_path):
    trace, recipe = TRACES[name]()
    loaded = ri.Trace.load(FILES / f"{name}.trace")
    header, arrays = contents(loaded, tmp_path / "old.trace")
    expected_header, expected_arrays = contents(trace, tmp_path / "new.trace")
    assert header == expected_header
    assert_same_numbers(arrays, expected_arrays)
    report = ri.check(loaded, recipe)
    assert all(gap.ok for each in report.rounds for gap in each.tensors)
    assert report.kinds == (["misrecorded"] if name == "late" else [])


def test_the_figures_of_a_trace_reach_the_report():
    _, recipe = runs.late_trace()
    report = json.dumps(ri.check(ri.Trace.load(FILES / "late.trace"), recipe).to_dict())
    assert [figure for figure in ("0.4321", "0.6789", "9.8765") if figure not in report] == []
