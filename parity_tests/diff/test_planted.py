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
from parity_tests.files.samples import same_arrays

LAYOUTS = ["transposed", "reshaped", "flatten-order", "flipped-kernel"]
LOSSLESS = [*LAYOUTS, "reordered", "extra-arrays"]
EXAMPLES = settings().max_examples // 2
forms = st.sampled_from(list(FORMS))


def assert_named(kind, models):
    def check(report, arrays):
        # Weights cast to integers may be all zero, like new variables; then both are named.
        allowed = {kind, "reinitialized"} if kind == "precision-loss" else {kind}
        assert report.verdict == "different" and set(report.kinds) <= allowed
        if kind in LOSSLESS:
            assert same_arrays(report.repaired, list(arrays.values()))
        elif kind == "scaled":
            for repaired, original in zip(report.repaired, arrays.values(), strict=True):
                np.testing.assert_allclose(repaired, original, rtol=1e-6)
        else:
            assert report.repaired is None

    counts = tally(kind, models, EXAMPLES, check)
    assert not counts["wrong cause"]
    assert counts["no cause"] <= (1 if kind == "partial-load" else 0)  # 1 in 200 in the survey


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


def is_ambiguous(array):
    """A square kernel that is transposed and reordered has more than one true description."""
    return array.ndim == 2 and array.shape[0] == array.shape[1]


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
        if third == "missing-arrays" and kind == "scaled":  # not only the arrays that get lost
            assume(any("moving" not in n and array is not observed[n] for n, array in pairs))
        observed = dict(pairs)
    report = ri.diff(*FORMS[form](model, arrays, pairs))
    assert report.verdict == "different"
    assert not any(tensor.unexplained for tensor in report.tensors)
    if any(map(is_ambiguous, arrays.values())):
        assert set(kinds) - set(LAYOUTS) <= set(report.kinds) <= {*kinds, *LAYOUTS}
    else:
        assert set(report.kinds) == set(kinds)


def test_a_copy_is_the_same_and_a_few_steps_are_rounding():
    counts = verdicts_on_copies(EXAMPLES)
    assert set(counts) == {(0, "same"), (1, "rounding"), (3, "rounding")}


def test_a_round_of_training_is_given_no_cause():
    assert set(verdicts_on_training(EXAMPLES)) == {("different",)}
