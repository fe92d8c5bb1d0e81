"""Every known mistake is named, and no correct run is called wrong."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings, strategies as st

import refimpl as ri
from parity_tests import strategies
from parity_tests.checking.cases import SETTINGS, cases, load_writers
from refimpl.batch_checks import take_rows

RUNS = settings().max_examples


def assert_always_named(kind, runs, writers=None):
    """Hypothesis begins with its simplest example, a dense model, so `runs` come after that."""

    @settings(max_examples=1 + runs, phases=[Phase.generate])  # a check is too slow to shrink
    @given(cases(kind, writers))
    def one(case):
        report = ri.check(case.trace())
        assert (report.verdict, report.kinds) == ("mismatch", [kind]), str(report)

    one()


@pytest.mark.parametrize("kind", SETTINGS)
def test_a_planted_mistake_never_passes_and_is_named(kind):
    assert_always_named(kind, RUNS // 6)


@pytest.mark.real_data
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_mistake_is_named_on_real_writers(kind, data_folder):
    assert_always_named(kind, RUNS // 30, load_writers(data_folder))


@given(cases())
def test_a_correct_run_raises_no_alarm(case):
    report = ri.check(case.trace())
    assert report.ok and not report.causes, str(report)


@given(
    strategies.recipes("float32").flatmap(strategies.with_rates),
    st.lists(strategies.cohort_sizes, min_size=2, max_size=2),
    strategies.seeds,
)
def test_other_rounding_raises_no_alarm_under_any_recipe(recipe, sizes, seed):
    layers = [
        dataclasses.replace(layer, rate=0) if isinstance(layer, ri.Dropout) else layer
        for layer in recipe.model.layers
    ]
    recipe = dataclasses.replace(recipe, model=dataclasses.replace(recipe.model, layers=layers))
    rng, backend = np.random.default_rng(seed), ri.NumpyBackend(recipe)
    state = backend.initialize(strategies.random_weights(recipe.model, rng))
    trace = ri.Trace(state, recipe)
    for each in sizes:
        cohort = strategies.random_cohort(recipe, each, rng)
        backwards = [[take_rows(batch, np.s_[::-1]) for batch in client] for client in cohort]
        trace.add(cohort, state := backend.next(state, backwards).state)
    report = ri.check(trace)
    trains = any(gap.update > gap.allowance for each in report.rounds for gap in each.tensors)
    assert report.ok if trains else report.verdict == "inconclusive", str(report)


@settings(max_examples=RUNS // 10)
@given(cases(), st.sampled_from(["labels", "order", "weight"]))
def test_an_unknown_mistake_is_located_and_given_no_cause(case, what):
    case.cohorts = case.cohorts[:1]
    (cohort,) = case.cohorts
    changed = {
        "labels": {c: [(x, np.roll(y, 1)) for x, y in batches] for c, batches in cohort.items()},
        "order": {client: list(batches)[::-1] for client, batches in cohort.items()},
    }
    other = dataclasses.replace(case, cohorts=[changed.get(what, cohort)])
    after = other.trace().rounds[0].weights.to_list()
    after[-1][0] += 1e-4 * (what == "weight")
    trace = ri.Trace(case.weights)
    trace.add(cohort, after)
    report = ri.check(trace, case.recipe)
    assert (report.verdict, report.kinds, report.first.round) == ("mismatch", [], 0)
    assert "No known cause" in report.headline()


@settings(max_examples=RUNS // 3, phases=[Phase.generate])
@given(
    strategies.recipes("float32").flatmap(strategies.with_rates),
    st.lists(strategies.cohort_sizes, min_size=2, max_size=2),
    strategies.seeds,
    st.booleans(),
)
def test_any_recipe_gets_a_report_whether_its_run_is_right_or_noise(recipe, sizes, seed, uploads):
    rng, backend = np.random.default_rng(seed), ri.NumpyBackend(recipe)
    uploads = uploads and not isinstance(recipe, ri.FedSGD)
    for noise in (0, 0.1):
        state = backend.initialize(strategies.random_weights(recipe.model, rng))
        trace = ri.Trace(state, recipe)

        def noisy(array, noise=noise):
            return array * (1 + noise * rng.random(array.shape, np.float32))

        for each in sizes:
            cohort = strategies.random_cohort(recipe, each, rng)
            updates = list(backend.client_updates(state, cohort))
            trained = [
                [noisy(w - u.delta[n] if n in u.delta else w) for n, w in state.weights.items()]
                for u in updates
            ]
            state = backend.server_update(state, updates).state
            state = dataclasses.replace(state, weights=state.weights.map(noisy))
            if uploads:
                counts = [update.metrics["num_examples"] for update in updates]
                trace.add_uploads(trained, counts, state, cohort=cohort)
            else:
                trace.add(cohort, state)
        report = ri.check(trace)
        assert (report.verdict == "mismatch") == bool(noise), str(report)
