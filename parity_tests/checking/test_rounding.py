"""What rounding may and may not excuse."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import MSE, digits_cohort
from refimpl import zoo
from refimpl.checking.judge.comparison import compare_update
from refimpl.checking.judge.replay import judge_round

COHORT = digits_cohort()
CNN = zoo.cnn((8, 8, 1))


def after(recipe, state, cohort=COHORT):
    return ri.NumpyBackend(recipe).next(state, cohort).state.weights


def start(recipe, weights=None):
    return ri.NumpyBackend(recipe).initialize(weights)


@pytest.mark.parametrize("side", ["client_optimizer", "server_optimizer"])
@pytest.mark.parametrize(
    "optimizer", [ri.SGD(0.05), ri.SGD(0.05, 0.9), ri.Adam(0.01), ri.Yogi(0.01)]
)
def test_a_rate_off_by_a_thousandth_is_caught(side, optimizer):
    recipe = ri.FedAvg(CNN, **{"client_optimizer": ri.SGD(0.05), side: optimizer})
    faster = dataclasses.replace(optimizer, learning_rate=optimizer.learning_rate * 1.001)
    observed = after(dataclasses.replace(recipe, **{side: faster}), state := start(recipe))
    trace = ri.Trace(state, recipe)
    trace.add(COHORT, observed)
    report = ri.check(trace)
    assert (report.verdict, report.kinds) == ("mismatch", ["update-scaled"])
    assert judge_round(recipe, state, COHORT, after(recipe, state)).verdict == "match"


@pytest.mark.parametrize(
    ("error", "verdict"), [(5e-13, "match"), (3e-12, "mismatch"), (np.nan, "mismatch")]
)
def test_float64_is_held_to_1e_12(error, verdict):
    recipe = ri.FedAvg(dataclasses.replace(CNN, dtype="float64"), ri.SGD(0.05))
    expected = after(recipe, state := start(recipe))
    observed = expected.map(np.copy)
    observed["dense/bias"][3] += error
    judgement = judge_round(recipe, state, COHORT, observed)
    assert (judgement.verdict, judgement.worst.name, judgement.worst.index) == (
        verdict,
        "dense/bias",
        (3,),
    )
    gaps = compare_update(recipe, state.weights, expected, observed)
    assert all(gap.ok for gap in gaps) == (verdict == "match")


def test_adam_on_a_gradient_that_is_zero_on_paper_is_no_alarm():
    layers = [ri.Flatten(), ri.Dense(8), ri.BatchNormalization(), ri.Dense(10, "softmax")]
    recipe = ri.FedAvg(ri.Model(layers, (8, 8, 1)), ri.Adam(0.01))
    backwards = [[(x[::-1], y[::-1]) for x, y in client] for client in COHORT]
    observed = after(recipe, state := start(recipe), backwards)
    judgement = judge_round(recipe, state, COHORT, observed)
    bias = next(gap for gap in judgement.tensors if gap.name == "dense/bias")
    assert judgement.verdict == "match" and bias.gap > bias.update / 10


def tied(kind):
    """A recipe, weights, and two cohorts that differ by one float32 step across a tie."""
    x = np.random.default_rng(0).uniform(0.1, 0.4, (4, 2, 2, 1)).astype(np.float32)
    x[0, 0, 0], x[0, 1, 1] = 0.5, 0.5
    x[0, 0, 1], x[0, 1, 0] = 0.1, 0.2
    below, above = x.copy(), x.copy()
    below[0, 0, 0], above[0, 0, 0] = (
        np.nextafter(x[0, 0, 0], 0 * x[0, 0, 0]),
        np.nextafter(x[0, 0, 0], 9 * x[0, 0, 0]),
    )
    picks = [ri.Flatten(), ri.Dense(2), ri.Reshape((1, 2, 1))]
    decides = ri.MaxPooling2D((1, 2)) if kind == "pool" else ri.ReLU()
    model = ri.Model([*picks, decides, ri.Flatten(), ri.Dense(1)], (2, 2, 1))
    kernel = [[1, 0], [0, 0], [0, 0], [0, 1]]
    bias, top = ([0, 0], [[1]]) if kind == "pool" else ([-0.5, 0], [[1], [1]])
    recipe = ri.FedAvg(model, ri.SGD(0.1), loss=MSE)
    cohorts = [[[(inputs, np.ones(4))]] for inputs in (below, above)]
    return recipe, start(recipe, [kernel, bias, top, [0]]), *cohorts


@pytest.mark.parametrize("kind", ["relu", "pool"])
def test_a_turned_tie_is_replayed_and_hides_no_mistake(kind):
    recipe, state, ours, theirs = tied(kind)
    observed = after(recipe, state, theirs)
    assert np.abs(observed[0] - after(recipe, state, ours)[0]).max() > 1e-3
    judgement = judge_round(recipe, state, ours, observed)
    assert (judgement.verdict, judgement.flips) == ("match", 1)

    trace = ri.Trace(state, recipe)
    faster = dataclasses.replace(recipe, server_optimizer=ri.SGD(1.001))
    trace.add(ours, after(faster, state, theirs))
    report = ri.check(trace)
    assert (report.verdict, report.kinds) == ("mismatch", ["update-scaled"])


def test_a_tie_that_only_narrows_the_gap_is_inconclusive():
    recipe, state, ours, theirs = tied("relu")
    observed = after(recipe, state, theirs)
    observed[0][1, 1] += 1e-4
    judgement = judge_round(recipe, state, ours, observed)
    assert judgement.verdict == "inconclusive" and "float64" in judgement.reason


def test_a_tie_that_explains_nothing_excuses_nothing():
    recipe, state, ours, _ = tied("relu")
    observed = after(recipe, state, ours)
    observed[0][1, 1] += 1e-4
    assert judge_round(recipe, state, ours, observed).verdict == "mismatch"


def test_a_chaotic_round_proves_nothing_either_way():
    layers = [ri.Flatten(), ri.Dense(16, "tanh"), ri.Dense(16, "tanh"), ri.Dense(10)]
    logits = ri.SparseCategoricalCrossentropy(from_logits=True)
    recipe = ri.FedAvg(ri.Model(layers, (8, 8, 1)), ri.SGD(2.0), loss=logits)
    cohort = digits_cohort((400,), batch_size=4)
    backwards = [[(x[::-1], y[::-1]) for x, y in client] for client in cohort]
    trace = ri.Trace(state := start(recipe), recipe)
    trace.add(cohort, after(recipe, state, backwards))
    report = ri.check(trace)
    assert (report.verdict, report.kinds) == ("inconclusive", [])
    assert "so sensitive" in report.rounds[0].reason


def test_noise_in_float64_is_not_taken_for_rounded_hyperparameters():
    layers = [ri.Flatten(), ri.Dense(8), ri.BatchNormalization(), ri.Dense(10, "softmax")]
    recipe = ri.FedAvg(ri.Model(layers, (8, 8, 1), "float64"), ri.Adam(0.005), ri.Adam(0.005))
    backend, backwards = (
        ri.NumpyBackend(recipe),
        [[(x[::-1], y[::-1]) for x, y in c] for c in COHORT],
    )
    trace = ri.Trace(state := backend.initialize(), recipe)
    for _ in range(3):
        trace.add(COHORT, state := backend.next(state, backwards).state)
    report = ri.check(trace)
    assert report.ok and not report.notes
