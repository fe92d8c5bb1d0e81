"""`check` on float32 runs whose arithmetic is all JAX's, Keras's or TFF's, on real writers."""

import pytest

import refimpl as ri
from parity_tests import foreign
from parity_tests.checking.foreign_survey import plan_for

pytestmark = [pytest.mark.tff, pytest.mark.real_data]


@pytest.mark.parametrize("dropout", ["none", "seeded", "unseeded"])
@pytest.mark.parametrize("framework", ["jax", "keras", "tff_reduce", "tff_iterator"])
def test_a_correct_batch_norm_cnn_passes(framework, dropout, data_folder):
    pins = {"framework": framework, "dropout": dropout, "model": "bn8", "dropout_rate": 0.2}
    report = ri.check(foreign.make_run(2, data_folder, **pins))
    assert report.ok and not report.causes, str(report)


@pytest.mark.parametrize(
    ("job", "seed"), [*(("small", n) for n in range(5)), *(("dropout", n) for n in range(3))]
)
def test_a_planted_bug_is_a_mismatch(job, seed, data_folder):
    report = ri.check(foreign.run(plan_for(job, seed), data_folder))
    assert report.verdict == "mismatch", str(report)


def test_a_flipped_sign_is_named_through_dropouts_noise(data_folder):
    report = ri.check(foreign.run(plan_for("dropout", 420000), data_folder))
    # Round 2's masks lean towards a plain mean by chance, and there no factor is believed.
    assert [cause.where[:2] for cause in report.causes] == [("round 0", "round 1")]
    assert "The sign is wrong" in report.causes[0].fix
