"""`record` and `check` on processes that real TFF runs."""

import dataclasses
import importlib

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import digits_cohort
from refimpl import zoo

pytestmark = pytest.mark.tff

DIGITS = (8, 8, 1)
CNN, SOFTMAX = zoo.cnn(DIGITS), zoo.softmax(DIGITS)
COHORTS = [digits_cohort()] * 3


@pytest.fixture(scope="module")
def runs():
    return importlib.import_module("parity_tests.checking.tff_runs")


@pytest.fixture(scope="module")
def stock_cnn(runs):
    return runs.stock(CNN)


def test_a_stock_process_needs_no_further_arguments(runs, stock_cnn):
    report = ri.check(runs.tb.record(stock_cnn, COHORTS), ri.FedAvg(CNN, ri.SGD(0.02)))
    report.assert_ok()
    first = report.rounds[0]
    assert first.recorded["client_rate"] == pytest.approx(0.02)
    assert first.recorded["loss"] == pytest.approx(first.expected["loss"], rel=1e-5)


def test_an_unseeded_shuffle_is_read_once(runs, stock_cnn):
    digits = ri.load_digits()
    datasets = {
        name: runs.tf.data.Dataset.from_tensor_slices({"x": part.x, "y": part.y[:, None]})
        .shuffle(50)
        .batch(8)
        .repeat(2)  # a short batch in the middle
        for name, part in {"a": digits[:30], "b": digits[30:75]}.items()
    }
    trace = runs.tb.record(stock_cnn, [datasets | {"empty": []}] * 2, ri.FedAvg(CNN, ri.SGD(0.02)))
    assert not np.array_equal(*(recorded.cohort["a"][0][1] for recorded in trace.rounds))
    ri.check(trace).assert_ok()


def test_bad_input_to_record_is_explained(runs, stock_cnn):
    dataset = runs.tf.data.Dataset.from_tensor_slices(COHORTS[0][0][0]).batch(4)
    with pytest.raises(ri.InputError, match="one cohort for each round"):
        runs.tb.record(stock_cnn, [dataset, dataset])
    with pytest.raises(ri.InputError, match="endless"):
        runs.tb.record(stock_cnn, [[dataset.repeat()]])
    with pytest.raises(ri.InputError, match="a TFF process"):
        runs.tb.record(stock_cnn.next, COHORTS)


def test_stock_fedprox_has_the_wrong_sign(runs):
    client = runs.optimizers.build_sgdm(0.1)
    process = runs.algorithms.build_weighted_fed_prox(runs.model_fn_for(SOFTMAX), 0.1, client)
    recipe = ri.FedProx(SOFTMAX, ri.SGD(0.1), proximal_strength=0.1)
    assert ri.check(runs.tb.record(process, COHORTS), recipe).kinds == ["proximal-sign"]


def test_stock_batch_norm_leaves_its_statistics_behind(runs):
    def make():
        layers = runs.keras.layers
        features = [layers.Conv2D(4, 3, input_shape=DIGITS), layers.BatchNormalization()]
        head = [layers.ReLU(), layers.Flatten(), layers.Dense(10, "softmax")]
        return runs.keras.Sequential([*features, *head])

    model, _ = runs.tb.from_keras(make())
    with pytest.warns(UserWarning, match="Batch Normalization"):
        trace = runs.tb.record(runs.stock(model, make=make), COHORTS)
    assert ri.check(trace, ri.FedAvg(model, ri.SGD(0.02))).kinds == ["statistics-left-behind"]
    ri.check(trace, ri.FedAvg(model, ri.SGD(0.02), statistics="frozen")).assert_ok()

    # Plain Keras does move the statistics, and its fused kernel tracks the unbiased variance.
    live, client = make(), COHORTS[0][0]
    live.compile(
        runs.keras.optimizers.SGD(0.02), "sparse_categorical_crossentropy", run_eagerly=True
    )
    trace = ri.Trace(live.get_weights())
    for batch in client:
        live.train_on_batch(*batch)
    trace.add([client], live.get_weights())
    ri.check(trace, ri.FedAvg(model, ri.SGD(0.02))).assert_ok()


def test_python_floats_in_a_float64_process_are_no_alarm(runs):
    model = dataclasses.replace(CNN, dtype="float64")
    process = runs.stock(model, runs.optimizers.build_adam(0.003), runs.optimizers.build_adam(0.01))
    trace, recipe = (
        runs.tb.record(process, COHORTS),
        ri.FedAvg(model, ri.Adam(0.003), ri.Adam(0.01)),
    )
    report = ri.check(trace, recipe)
    report.assert_ok()
    assert "rounded to float32" in report.notes[0]
    assert max(tensor.gap for each in report.rounds for tensor in each.tensors) < 1e-12
    assert ri.check(trace, recipe, strict=True).verdict == "mismatch"


def test_story_000_weights_set_inside_model_fn_never_arrive(runs):
    mine = ri.initial_weights(CNN, seed=7).to_list()

    def make():
        keras_model = runs.tb.to_keras(CNN, seed=1)
        keras_model.set_weights(mine)
        return keras_model

    process, recipe = runs.stock(CNN, make=make), ri.FedAvg(CNN, ri.SGD(0.02))
    report = ri.check(runs.tb.record(process, COHORTS[:1]), recipe, start_weights=mine)
    assert report.kinds == ["start-weights-lost"]
    assert "set_model_weights" in report.causes[0].fix

    with runs.tb.safe_runtime():
        weights = runs.tff.learning.models.ModelWeights(mine, [])
        state = process.set_model_weights(process.initialize(), weights)
    trace = runs.tb.record(process, COHORTS[:1], state=state)
    ri.check(trace, recipe, start_weights=mine).assert_ok()


def test_story_001_a_mean_without_the_example_counts(runs):
    process = runs.simple_fedavg(SOFTMAX, ri.initial_weights(SOFTMAX))
    with pytest.raises(ri.InputError, match="weights=lambda"):
        runs.tb.record(process, COHORTS)
    trace = runs.tb.record(
        process, COHORTS, weights=lambda s: s["model"], deltas=lambda out: out[1]
    )
    report = ri.check(trace, ri.FedAvg(SOFTMAX, ri.SGD(0.02)))
    assert report.kinds == ["unweighted-mean"]
    assert all(client.gap.ok for client in report.rounds[0].clients)
    ri.check(trace, ri.FedAvg(SOFTMAX, ri.SGD(0.02), weighting="uniform")).assert_ok()


def test_story_002_the_schedule_runs_one_round_early(runs):
    accessors = {"weights": lambda state: state[0], "rate": lambda state: state[1]}
    trace = runs.tb.record(runs.decaying(SOFTMAX), COHORTS * 5, **accessors)

    def recipe(before_use, weighting="uniform"):
        rate = ri.LinearDecay(0.01, 0.0005, 0.005, before_use=before_use)
        return ri.FedAvg(SOFTMAX, ri.SGD(rate), weighting=weighting, gradient_clip_norm=5)

    ri.check(trace, recipe(before_use=True)).assert_ok()
    report = ri.check(trace, recipe(before_use=False))
    assert report.kinds == ["schedule-shifted"]
    assert "runs one round early" in report.causes[0].evidence
    assert report.rounds[0].used["client_rate"] == pytest.approx(0.0095)
    both = ri.check(trace, recipe(before_use=False, weighting="examples"))
    assert sorted(both.kinds) == ["schedule-shifted", "unweighted-mean"]


def test_story_003_disconnected_variables_do_not_move(runs):
    client = runs.optimizers.build_sgdm(0.02)
    process = runs.algorithms.build_weighted_fed_avg(lambda: runs.Disconnected(SOFTMAX), client)
    trace = runs.tb.record(process, COHORTS[:1], ri.FedAvg(SOFTMAX, ri.SGD(0.02)))
    report = ri.check(trace, probe=runs.tb.probe(runs.Disconnected(SOFTMAX)))
    assert report.kinds == ["weights-not-moving"]
    assert report.first.layer.layer == "dense"


def _mlp(activation):
    hidden = [ri.Dense(9, "relu"), ri.Dense(7, activation)]
    return ri.Model([ri.Flatten(), *hidden, ri.Dense(10, "softmax")], DIGITS)


def _trace_of(model, recipe):
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.1)))
    trace = ri.Trace(state := backend.initialize(), recipe)
    trace.add(COHORTS[0], backend.next(state, COHORTS[0]))
    return trace


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_live_model_narrows_the_gap_to_a_layer(runs, wrapped):
    live = runs.tb.to_keras(_mlp("tanh"), seed=5)
    before = live.get_weights()
    model = runs.model_fn_for(_mlp("tanh"), lambda: live)() if wrapped else live
    trace = _trace_of(_mlp("tanh"), ri.FedAvg(_mlp("relu"), ri.SGD(0.1)))
    report = ri.check(trace, probe=runs.tb.probe(model))
    assert (report.first.layer.layer, report.first.layer.quantity) == ("dense_1", "activations")
    assert all(map(np.array_equal, before, live.get_weights()))


def test_a_blocked_gradient_is_found_below_the_block(runs):
    live = runs.tb.to_keras(_mlp("relu"))
    probe = runs.tb.probe(live, "sparse_categorical_crossentropy")
    trace = _trace_of(_mlp("tanh"), ri.FedAvg(_mlp("relu"), ri.SGD(0.1)))
    assert "layers agree" in ri.check(trace, probe=probe).notes[0]
    live.layers[1].activation = lambda x: runs.tf.stop_gradient(runs.tf.nn.relu(x))
    layer = ri.check(trace, probe=probe).first.layer
    assert (layer.layer, layer.quantity) == ("dense", "gradients")
