"""What FedAvg must satisfy whatever TFF does."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from numpy.testing import assert_allclose

import refimpl as ri
from parity_tests import oracles, strategies
from parity_tests.small import MSE, digits_cohort, gradient, line, rows, start
from refimpl.descriptions.aggregators import innermost, with_innermost

CNN = dataclasses.replace(ri.zoo.cnn((8, 8, 1)), dtype="float64")


def assert_same(first, second, tolerance=1e-13):
    for a, b in zip(first, second, strict=True):
        assert_allclose(a, b, rtol=0, atol=tolerance)


def one_round(recipe, cohort):
    backend = ri.NumpyBackend(recipe)
    return backend.next(backend.initialize(), cohort).state.weights


def descend(weights, x, y, rate):
    return [w - rate * g for w, g in zip(weights, gradient(CNN, weights, x, y).delta, strict=True)]


def test_one_client_equals_plain_sgd():
    batches, weights = digits_cohort()[0], ri.initial_weights(CNN)
    for x, y in batches:
        weights = descend(weights, x, y, 0.1)
    assert_same(one_round(ri.FedAvg(CNN, ri.SGD(0.1)), [batches]), weights)


@pytest.mark.parametrize("recipe", [ri.FedAvg(CNN, ri.SGD(0.1)), ri.FedSGD(CNN)])
def test_one_full_batch_each_equals_central_descent(recipe):
    pooled = ri.load_digits()[:87]
    expected = descend(ri.initial_weights(CNN), pooled.x, pooled.y, 0.1)
    assert_same(one_round(recipe, digits_cohort(batch_size=None)), expected)


def test_the_mean_delta_at_rate_one_is_the_average_of_the_clients_weights():
    recipe, cohort = ri.FedAvg(CNN, ri.SGD(0.1)), digits_cohort()
    local = [one_round(recipe, [client]) for client in cohort]
    expected = [np.average(arrays, 0, (30, 50, 7)) for arrays in zip(*local, strict=True)]
    assert_same(one_round(recipe, cohort), expected)
    assert_same(one_round(recipe, cohort[::-1]), expected)


def test_fedprox_without_strength_and_mime_without_state_are_fedavg():
    recipes = ri.FedProx(CNN, ri.SGD(0.1), proximal_strength=0), ri.MimeLite(CNN, ri.SGD(0.1))
    expected = one_round(ri.FedAvg(CNN, ri.SGD(0.1)), digits_cohort())
    assert all(one_round(recipe, digits_cohort()) == expected for recipe in recipes)


def with_repeatable_noise(recipe):
    if not isinstance(last := innermost(recipe.aggregator), ri.GaussianDP):
        return recipe
    seeded = with_innermost(recipe.aggregator, dataclasses.replace(last, seed=recipe.seed))
    return dataclasses.replace(recipe, aggregator=seeded)


@st.composite
def runs(draw, recipes):
    recipe, rng = (
        with_repeatable_noise(draw(recipes.flatmap(strategies.with_rates))),
        np.random.default_rng(draw(strategies.seeds)),
    )
    sizes = draw(st.lists(strategies.cohort_sizes, min_size=3, max_size=4))
    cohorts = [strategies.random_cohort(recipe, [[3, 0, 2], *each], rng) for each in sizes]
    return recipe, strategies.random_weights(recipe.model, rng), cohorts


_linear = strategies.recipes().map(lambda r: dataclasses.replace(r, model=line(inputs=3), loss=MSE))


def for_each_option(test):
    """Adds a fixed example for every optimizer, guard and algorithm to the drawn ones."""
    model, rng, step = line(inputs=3), np.random.default_rng(0), ri.SGD(0.1)
    adaptive = ri.AdaptiveNorm(0.3, 0.6, 0.5, 1.2, 0.05)
    guards = [ri.Clipping(0.2), ri.Zeroing(adaptive, ri.Clipping(adaptive, strategies.median))]
    guards += [ri.Zeroing(0.4, norm_order=order) for order in (1, 2, np.inf)]
    guards += [ri.SecureMean(0.5), ri.SecureMean(adaptive)]
    guards += [ri.Quantized(2, 0), ri.Quantized(2, 0, stochastic=False), ri.Quantized(2, 3)]
    private = [
        ri.GaussianDP(0.2, 3, clip, seed=1) for clip in (0.2, ri.AdaptiveNorm(0.3, 0.6, 0.5))
    ]
    optimizers = [
        ri.SGD(0.1, 0.5),
        *(kind(0.1) for kind in (ri.Adam, ri.AdamW, ri.Yogi, ri.Adagrad, ri.RMSprop)),
    ]
    for recipe in [
        *(ri.FedAvg(model, step, loss=MSE, aggregator=guard) for guard in guards),
        *(ri.FedAvg(model, step, loss=MSE, aggregator=it, weighting="uniform") for it in private),
        *(ri.FedAvg(model, each, each, loss=MSE) for each in optimizers),
        *(
            ri.MimeLite(model, optimizers[1], loss=MSE, weighting=w)
            for w in ("examples", "unweighted")
        ),
        ri.MimeLite(model, ri.SGD(0.1, 0.5, weight_decay=0.1), loss=MSE),
        ri.FedAvg(model, ri.SGD(ri.PerBatch(ri.CosineDecay(0.1, 3))), loss=MSE),
        ri.FedProx(model, step, loss=MSE, proximal_strength=0.7, gradient_clip_norm=2),
    ]:
        cohorts = [
            strategies.random_cohort(recipe, [[3, 0, 2], [4], [], [1, 1]], rng) for _ in range(3)
        ]
        test = example((recipe, strategies.random_weights(model, rng), cohorts))(test)
    return test


@settings(max_examples=2 * settings().max_examples)
@for_each_option
@given(runs(_linear))
def test_every_algorithm_equals_plain_loops(run):
    recipe, weights, cohorts = run
    backend, oracle = ri.NumpyBackend(recipe), oracles.LinearRun(recipe, weights[0])
    state = backend.initialize(weights)
    for number, cohort in enumerate(cohorts):
        result = backend.next(state, cohort)
        oracle.next(cohort)
        state = result.state
        assert_allclose(state.weights[0], oracle.w, rtol=1e-9, atol=1e-11)
        assert result.measurements == pytest.approx(oracle.aggregation.measurements, 1e-9)
        assert state.estimates == pytest.approx(oracle.aggregation.estimates, 1e-9)
        server_rate = oracles.rate(recipe.server_optimizer.learning_rate, number)
        assert result.server_learning_rate == pytest.approx(server_rate, 1e-12, 1e-15)


@given(runs(strategies.recipes("float32")), st.integers(2, 5))
def test_halves_threads_and_executors_give_the_same_bits_and_change_no_input(run, threads):
    recipe, weights, (first, cohort, *_) = run
    plain = ri.NumpyBackend(recipe, threads=1)
    state = plain.next(plain.initialize(weights), first).state
    saved_state, saved_cohort = copy.deepcopy((state, cohort))

    expected = plain.next(state, cohort)
    assert ri.NumpyBackend(recipe, threads=threads).next(state, cohort) == expected
    with ThreadPoolExecutor(threads) as executor:
        assert ri.NumpyBackend(recipe, executor=executor).next(state, cohort) == expected
    updates = list(plain.client_updates(state, cohort))
    saved_updates = copy.deepcopy(updates)
    assert plain.server_update(state, updates) == expected

    slots = [a for slot in expected.state.server_optimizer.slots.values() for a in slot]
    assert {array.dtype.name for array in (*expected.state.weights, *slots)} == {"float32"}
    assert (state, updates) == (saved_state, saved_updates)
    np.testing.assert_equal(cohort, saved_cohort)


@given(strategies.schedules(0.01, 0.5), st.integers(0, 40))
def test_schedules_equal_their_formulas(schedule, step):
    def reported(rate):
        backend = ri.NumpyBackend(ri.FedAvg(line(), ri.SGD(rate), loss=MSE))
        state = dataclasses.replace(start(backend), round=step)
        return backend.next(state, [[rows(1)]]).client_learning_rate

    assert reported(schedule) == pytest.approx(oracles.rate(schedule, step), 1e-12, 1e-15)
    assert reported(ri.PerBatch(schedule)) == pytest.approx(oracles.rate(schedule, 0), 1e-12)


@pytest.mark.parametrize("optimizer", [ri.SGD(0.1, 0.5), ri.Adam(0.1)])
def test_a_weight_vector_of_several_blocks_is_stepped_everywhere(optimizer):
    recipe, rng = ri.FedAvg(line(inputs=150_000), optimizer, loss=MSE), np.random.default_rng(0)
    batches = [(rng.normal(size=(2, 150_000)) / 400, rng.normal(size=(2, 1))) for _ in range(2)]
    oracle = oracles.LinearRun(recipe, ri.initial_weights(recipe.model)[0])
    oracle.next([batches])
    assert_same(one_round(recipe, [batches]), [oracle.w], 1e-9)
