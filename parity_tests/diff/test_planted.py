import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

import refimpl as ri
from parity_tests import strategies
from parity_tests.diff.planting import FORMS, PLANTERS, plant
from parity_tests.diff.survey import (
    networks,
    random_models,
    tally,
    trained_on_writers,
    verdicts_on_copies,
    verdicts_on_training,
)

LAYOUTS = ["transposed", "reshaped", "flatten-order", "flipped-kernel"]
EXAMPLES = settings().max_examples // 2
forms = st.sampled_from(list(FORMS))


def assert_named(kind, models):
    def repair_is_right(report, arrays):
        if report.repaired is not None:
            assert ri.diff(list(arrays.values()), report.repaired.to_list()).ok
        elif report.kinds == [kind]:
            assert kind not in [*LAYOUTS, "reordered", "extra-arrays"]

    counts = tally(kind, models, EXAMPLES, repair_is_right)
    assert not counts["passed"]
    assert counts["named"] + counts["named, with another"] >= 0.95 * counts.total()
    assert counts["named"] >= 0.8 * counts.total()


@pytest.mark.parametrize("kind", PLANTERS)
def test_each_fault_is_named_in_random_models(kind):
    assert_named(kind, random_models())


@pytest.fixture(scope="module")
def trained(data_folder):
    return trained_on_writers(data_folder)


@pytest.mark.real_data
@pytest.mark.parametrize("kind", PLANTERS)
def test_each_fault_is_named_in_a_cnn_trained_on_real_writers(kind, trained):
    assert_named(kind, st.just(trained))


@given(
    networks(),
    st.sampled_from(["flatten-order", "flipped-kernel", "statistics-left-behind"]),
    st.sampled_from(["transposed", "scaled"]),
    st.sampled_from(["missing-arrays", "extra-arrays", "non-finite", "reordered", None]),
    forms,
    strategies.seeds,
)
def test_faults_that_come_together_are_each_named(model, first, second, third, form, seed):
    rng = np.random.default_rng(seed)
    names = [parameter.name for parameter in model.parameters]
    arrays = observed = dict(zip(names, strategies.random_weights(model, rng), strict=True))
    kinds = [first, second, *([third] if third else [])]
    # These later faults would wipe out all trace of the statistics.
    assume(first != "statistics-left-behind" or kinds[1:] in (["transposed"],))
    assume(third not in ("non-finite", "missing-arrays") or any("moving" in n for n in names))
    for kind in kinds:
        if kind == "non-finite":
            spoilt = observed[names[0]].copy()
            spoilt.flat[0] = np.nan
            pairs = list((observed | {names[0]: spoilt}).items())
        else:
            pairs = plant(kind, model, observed, rng)
        assume(pairs is not None)
        observed = dict(pairs)
    report = ri.diff(*FORMS[form](model, arrays, pairs))
    # A square kernel that is transposed and reordered has more than one true description.
    assert report.verdict == "different"
    assert not any(tensor.unexplained for tensor in report.tensors)
    assert set(kinds) - set(LAYOUTS) <= set(report.kinds) <= {*kinds, *LAYOUTS}


def test_a_copy_is_the_same_and_a_few_steps_are_rounding():
    counts = verdicts_on_copies(EXAMPLES)
    assert set(counts) == {(0, "same"), (1, "rounding"), (3, "rounding")}


def test_a_round_of_training_is_given_no_cause():
    assert set(verdicts_on_training(EXAMPLES)) == {("different",)}
