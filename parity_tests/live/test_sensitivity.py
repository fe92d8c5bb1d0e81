"""The comparison can fail: small faults are caught, and are not excused as rounding."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests import strategies
from parity_tests.live import agreement
from refimpl.checking.judge.lockstep import Lockstep

pytestmark = pytest.mark.tff


def _transposing(step):
    def function(x, kernel):
        return step.function(x, kernel.T)

    return (
        dataclasses.replace(step, function=function) if step.weights == ("dense/kernel",) else step
    )


def test_rounding_that_adam_magnifies_from_a_gradient_of_zero_is_excused():
    """A softmax over one unit is constant, so the normalization after it sees equal values."""
    import tff_backend as tb

    layers = [ri.Dense(1, "softmax"), ri.Dense(5, "softmax", False), ri.GroupNormalization(5)]
    layers += [ri.GlobalAveragePooling1D(), ri.Dense(4, "softmax")]
    recipe = ri.FedAvg(
        ri.Model(layers, (5, 2), "float64"), ri.Adam(0.05), ri.Adam(0.05, epsilon=1e-3)
    )
    rng = np.random.default_rng(0)
    cohort = strategies.random_cohort(recipe, [[1]], rng)
    example = agreement.Example(recipe, strategies.random_weights(recipe.model, rng), [cohort] * 3)
    observed = agreement.run(tb.TffBackend(recipe), example)
    found = agreement.differences(example, agreement.run_reference(example, observed), observed)
    assert found
    assert agreement.excuse(example, observed, found) == "ill-conditioned"


def faulty(recipe, fault):
    changes = {
        "rate": {"client_optimizer": ri.SGD(0.2 * 1.001)},
        "weighting": {"weighting": "uniform"},
    }
    backend = ri.NumpyBackend(dataclasses.replace(recipe, **changes.get(fault, {})))
    if fault == "transposed":
        backend.steps = list(map(_transposing, backend.steps))
    return backend


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("fault", ["rate", "weighting", "transposed", None])
def test_a_planted_fault_is_caught_in_the_weights(fault, dtype):
    import tff_backend as tb

    model = ri.Model([ri.Dense(4, "relu"), ri.Dense(3, "softmax")], (4,), dtype)
    recipe, rng = ri.FedAvg(model, ri.SGD(0.2)), np.random.default_rng(0)
    cohort = strategies.random_cohort(recipe, [[4, 4, 1], [3]], rng)
    example = agreement.Example(recipe, strategies.random_weights(model, rng), [cohort])

    observed = agreement.run(tb.TffBackend(recipe), example)
    expected = agreement.run_reference(example, observed, faulty(recipe, fault))
    found = agreement.differences(example, expected, observed)
    in_weights = {name: gap for name, gap in found.items() if " weights " in name}
    assert bool(in_weights) == bool(fault)
    assert not fault or agreement.excuse(example, observed, in_weights) is None

    paired = Lockstep(ri.NumpyBackend(recipe), faulty(recipe, fault), example.weights).next(cohort)
    assert (paired.verdict, paired.worst.ok) == (("mismatch", False) if fault else ("match", True))
