"""The proof can fail: small faults are caught, and neither ties nor rounding excuse them."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests import strategies
from parity_tests.live import agreement
from parity_tests.small import digits_cohort


def transposing(step):
    def function(x, kernel):
        return step.function(x, kernel.T)

    is_square_kernel = step.weights == ("dense/kernel",)
    return dataclasses.replace(step, function=function) if is_square_kernel else step


def faulty(recipe, fault):
    changes = {
        "rate": {"client_optimizer": ri.SGD(recipe.client_optimizer.learning_rate * 1.001)},
        "weighting": {"weighting": "uniform"},
    }
    backend = ri.NumpyBackend(dataclasses.replace(recipe, **changes.get(fault, {})))
    if fault == "transposed":
        steps = [transposing(step) for step in backend.objective.steps]
        backend.objective = dataclasses.replace(backend.objective, steps=steps)
    return backend


def example_of(recipe, sizes, seed=0, rounds=1):
    rng = np.random.default_rng(seed)
    cohorts = [strategies.random_cohort(recipe, sizes, rng) for _ in range(rounds)]
    return agreement.Example(recipe, strategies.random_weights(recipe.model, rng), cohorts)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("fault", ["rate", "weighting", "transposed", None])
def test_a_planted_fault_is_caught_in_the_weights(fault, dtype):
    model = ri.Model([ri.Dense(4, "relu"), ri.Dense(3, "softmax")], (4,), dtype)
    example = example_of(ri.FedAvg(model, ri.SGD(0.2)), [[4, 4, 1], [3]])
    found = agreement.compare(example, faulty(example.recipe, fault))
    assert found.verdict == ("mismatch" if fault else "match")
    assert found.largest_gap > 1e-5 if fault else found.largest_gap == 0


class HidesItsWeighting(ri.NumpyBackend):
    """Reports the right weight for each client, so only the new weights can give it away."""

    def next(self, state, cohort):
        return faulty(self.recipe, "weighting").next(state, cohort)


@pytest.mark.parametrize("make", [lambda recipe: faulty(recipe, "weighting"), HidesItsWeighting])
def test_near_ties_never_excuse_a_wrong_weighting(make):
    """About one in six of these examples has a ReLU or a pooling window within 1e-5 of a tie."""
    layers = [ri.Conv2D(4, 3, padding="same", activation="relu"), ri.MaxPooling2D(2), ri.Flatten()]
    recipe = ri.FedAvg(ri.Model([*layers, ri.Dense(3, "softmax")], (9, 9, 3)), ri.SGD(0.1))
    examples = (example_of(recipe, [[6, 5], [3], [4, 4]], seed, rounds=3) for seed in range(60))
    assert {agreement.compare(each, make(recipe)).verdict for each in examples} == {"mismatch"}


class MiscountsByOne(ri.NumpyBackend):
    def client_updates(self, state, cohort):
        updates = super().client_updates(state, cohort)
        return (dataclasses.replace(update, weight=update.weight + 1) for update in updates)


def ill_conditioned():
    """A softmax over one unit is constant, so the normalization after it sees equal values."""
    layers = [ri.Dense(1, "softmax"), ri.Dense(5, "softmax", False), ri.GroupNormalization(5)]
    layers += [ri.GlobalAveragePooling1D(), ri.Dense(4, "softmax")]
    model = ri.Model(layers, (5, 2), "float64")
    return example_of(ri.FedAvg(model, ri.Adam(0.05), ri.Adam(0.05, epsilon=1e-3)), [[1]], rounds=3)


def test_no_sensitivity_excuses_a_clients_weight():
    example = ill_conditioned()
    found = agreement.compare(example, MiscountsByOne(example.recipe))
    assert found.verdict == "mismatch" and "weight is 2.0, and should be 1.0" in found.remarks[0]


@pytest.mark.tff
def test_rounding_that_adam_magnifies_from_a_gradient_of_zero_is_consistent():
    import tff_backend as tb

    example = ill_conditioned()
    assert agreement.compare(example, tb.TffBackend(example.recipe)).verdict == "consistent"


@pytest.mark.tff
def test_tffs_float32_clipping_norm_is_consistent_where_it_exceeds_the_tolerance():
    import tff_backend as tb

    model = ri.Model([ri.Dense(3)], (4,), "float64")
    recipe = ri.FedSGD(model, ri.SGD(1.0), loss=ri.MeanSquaredError(), aggregator=ri.Clipping(0.9))
    examples = (example_of(recipe, [[4], [3]], seed) for seed in range(12))
    verdicts = {agreement.compare(each, tb.TffBackend(recipe)).verdict for each in examples}
    assert "consistent" in verdicts and verdicts <= {"match", "consistent"}


@pytest.mark.tff
def test_rmsprop_magnifies_the_float32_rounding_of_a_gradient_that_nearly_cancels():
    """Its first step is η·g/(√0.1·|g| + ε). Where |g| is near ε, an error in g grows by η/ε."""
    import tff_backend as tb

    model = ri.Model([ri.Dense(1)], (1,))
    recipe = ri.FedAvg(model, ri.RMSprop(0.05), loss=ri.MeanSquaredError())
    found = []
    for seed in range(8):
        y = np.random.default_rng(seed).normal(size=11)
        cohort = [[(np.ones((11, 1)), y - y.mean() + 1e-6)]]
        example = agreement.Example(recipe, [[[0.0]], [0.0]], [cohort])
        found.append(agreement.compare(example, tb.TffBackend(recipe)))
    assert max(each.largest_gap for each in found) > 1e-5
    assert "mismatch" not in {each.verdict for each in found}


@pytest.mark.tff
def test_keras_normalizes_a_lone_value_to_rounding_and_not_to_zero():
    import tff_backend as tb

    layers = [ri.Conv2D(1, 3), ri.LayerNormalization(epsilon=1e-6), ri.Flatten()]
    recipe = ri.FedAvg(ri.Model([*layers, ri.Dense(10, "softmax")], (8, 8, 1)), ri.SGD(0.1))
    backend = tb.TffBackend(recipe)
    state = backend.initialize()
    trace = ri.Trace(state.weights, recipe)
    cohort = digits_cohort((40, 13, 25), 8)
    for _ in range(3):
        state = backend.next(state, cohort).state
        trace.add(cohort, state.weights)
    assert ri.check(trace).verdict == "consistent"
    faster = dataclasses.replace(recipe, client_optimizer=ri.SGD(0.101))
    assert ri.check(trace, faster).verdict == "mismatch"
