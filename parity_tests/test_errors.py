"""Bad input gets an error that says where, what was expected and found, and what to try."""

import dataclasses
import math

import numpy as np
import pytest

import refimpl as ri

MODEL = ri.Model([ri.Dense(3, "softmax")], (2,))
X, Y = np.zeros((4, 2)), np.array([0, 1, 2, 0])
KERNEL, BIAS = np.zeros((2, 3)), np.zeros(3)


def assert_refused(call, *parts):
    with pytest.raises(ri.InputError) as caught:
        call()
    error = caught.value
    assert all([error.where, error.expected, error.found, error.hint])
    # A part that ends in a colon is the place, with which the message starts.
    missing = [
        p for p in parts if not (str(error).startswith(p) if p.endswith(": ") else p in str(error))
    ]
    assert missing == [], str(error)


@pytest.mark.parametrize(
    ("client", "parts"),
    [
        ([(X, Y), (X[:, :1], Y)], ["client 'b', batch 1, x", "(n, 2)", "(4, 1)"]),
        ([(X, Y[:3])], ["batch 0, y", "(4,)", "(3,)"]),
        ([(X, np.eye(3)[Y])], ["SparseCategoricalCrossentropy", "(4, 3)"]),
        ([(X, Y + 1)], ["0 to 2", "3 in row 2"]),
        ([(X, Y - 1)], ["0 to 2", "-1 in row 0"]),
        ([(X, Y + 0.5)], ["whole numbers", "0.5"]),
        ([(X, Y * math.nan)], ["whole numbers", "nan"]),
        ([(X, list("abca"))], ["numbers", "<U1"]),
        ([([[1, 2], [3]], [0, 0])], ["unequal length"]),
        ((X, Y), ["a pair (x, y)", "list of batches"]),
        (ri.Examples(X, Y), ["a list of batches", "Examples"]),
    ],
)
def test_bad_batches(make_backend, client, parts):
    backend = make_backend(ri.FedAvg(MODEL))
    state, cohort = backend.initialize(), {"a": [], "b": client}
    assert_refused(lambda: backend.next(state, cohort), *parts)
    assert_refused(lambda: list(backend.client_updates(state, cohort)), *parts)
    assert_refused(lambda: backend.evaluate(state, cohort), *parts)


@pytest.mark.parametrize(
    ("weights", "parts"),
    [
        ([KERNEL.T, BIAS], ["dense/kernel", "(2, 3)", "(3, 2)", "transpose"]),
        ([BIAS, KERNEL], ["dense/kernel", "order"]),
        ([KERNEL], ["2 arrays", "dense/bias", "got 1"]),
        ([KERNEL, BIAS + math.inf], ["dense/bias", "3 NaN or Inf"]),
        ({"dense/kernel": KERNEL, "bias": BIAS}, ["names", "'bias'"]),
        ("net.keras", ["no such file", "net.keras"]),
    ],
)
def test_bad_weights(make_backend, weights, parts):
    assert_refused(lambda: make_backend(ri.FedAvg(MODEL)).initialize(weights), *parts)


@pytest.mark.parametrize("rate", [-0.1, math.nan, "0.1"])
def test_bad_rates(make_backend, rate):
    assert_refused(lambda: ri.SGD(rate), "SGD(learning_rate)", "at least 0", str(rate))
    for side in ("client_optimizer", "server_optimizer"):
        backend = make_backend(ri.FedAvg(MODEL, **{side: ri.SGD(lambda step: rate)}))
        assert_refused(lambda b=backend: b.next(b.initialize(), [[(X, Y)]]), "step 0", str(rate))


def test_bad_states_and_updates(make_backend):
    backend = make_backend(ri.FedAvg(MODEL))
    state = backend.initialize()
    other = make_backend(ri.FedAvg(MODEL, server_optimizer=ri.Adam(0.1))).initialize()
    (update,) = ri.NumpyBackend(backend.recipe).client_updates(state, [[(X, Y)]])
    assert_refused(lambda: backend.next(state.weights, []), "State", "Weights")
    assert_refused(lambda: backend.next(other, []), "accumulator", "another recipe")
    assert_refused(lambda: backend.next(state, 3), "cohort")
    assert_refused(lambda: backend.server_update(state, [update.delta]), "ClientUpdate")
    for change, part in [({"weight": -1}, "weight"), ({"delta": [KERNEL]}, "2 arrays")]:
        edited = dataclasses.replace(update, **change)
        assert_refused(lambda u=edited: backend.server_update(state, [u]), "client 0", part)
    with_rule = make_backend(ri.FedAvg(MODEL, aggregator=lambda deltas, weights: [KERNEL]))
    assert_refused(
        lambda: with_rule.next(state, [[(X, Y)]]), "the aggregator's result: ", "2 arrays"
    )
    assert_refused(lambda: make_backend(MODEL), "FedAvg", "Model")


class Attention: ...


@pytest.mark.parametrize(
    ("call", "parts"),
    [
        (lambda: ri.Model([ri.Dense(2), Attention()], (2,)), ["layer 1", "Attention", "Conv2D"]),
        (lambda: ri.Model([ri.Flatten], (2,)), ["layer 0", "the class"]),
        (lambda: ri.Model([], (2,)), ["1 to 5000 layers"]),
        (lambda: ri.Model([ri.Dense(1)], 784), ["input_shape", "(784,)"]),
        (lambda: ri.Model([ri.Dense(1)], (2,), "float16"), ["float32", "float16"]),
        (lambda: ri.Model([ri.Conv2D(1, 3)], (784,)), ["conv2d", "height, width", "(784,)"]),
        (lambda: ri.Model([ri.Conv2D(1, 5)], (4, 9, 1)), ["(5, 5)", "(4, 9)", "same"]),
        (lambda: ri.Model([ri.Reshape((5,))], (2, 3)), ["6 values", "(5,)"]),
        (lambda: ri.Model([ri.GroupNormalization(4)], (6,)), ["6 channels", "4"]),
        (lambda: ri.Model([ri.Dense(1, name="a"), ri.ReLU(name="a")], (2,)), ["'a' twice"]),
        (lambda: ri.Model([ri.Dense(1), ri.Embedding(2, 2)], (2,)), ["on an input"]),
        (lambda: ri.Model([ri.Dense(10**6)], (10**6,)), ["at most 1,000,000,000"]),
        (lambda: ri.Dense(0), ["Dense(units)", "at least 1"]),
        (lambda: ri.Dense(2, "mish"), ["activation", "'relu'", "'mish'"]),
        (lambda: ri.Dense(2, kernel_initializer="identity"), ["'identity'"]),
        (lambda: ri.Conv2D(1, 3, 2, dilation_rate=2), ["strides or dilation"]),
        (lambda: ri.Dropout(1.0), ["below 1"]),
        (lambda: ri.Adam(0.1, epsilon=-1e-7), ["at least 0"]),
        (lambda: ri.PiecewiseConstantDecay([2, 1], [1, 2, 3]), ["rising"]),
        (lambda: ri.PerBatch(lambda step: 0.1), ["Python function"]),
        (lambda: ri.Clipping(1.0, ri.Clipping(2.0)), ["one Clipping"]),
        (lambda: ri.FedAvg(MODEL, 0.1), ["client_optimizer", "SGD", "float"]),
        (lambda: ri.FedAvg(MODEL, weighting="batches"), ["'examples'", "'batches'"]),
        (lambda: ri.FedAvg(MODEL, loss="mse"), ["MeanSquaredError", "str"]),
        (lambda: ri.FedSGD(MODEL, ri.SGD(ri.PerBatch(ri.CosineDecay(1, 1)))), ["counts rounds"]),
        (lambda: ri.Model([ri.Flatten()], (None, 2)), ["fixed shape", "pool over the steps"]),
        (lambda: ri.FedAvg(ri.Model([ri.ReLU()], (2,))), ["trainable weights"]),
        (lambda: ri.predict(ri.Model([ri.Embedding(3, 1)], (1,)), [[[0]] * 3], [[3]]), ["0 to 2"]),
        (lambda: ri.Examples(X, Y[:2]), ["one label for each row"]),
        (lambda: ri.sample_cohort({"a": ri.Examples(X, Y)}, size=2), ["at most 1"]),
        (lambda: ri.NumpyBackend(ri.FedAvg(MODEL), threads=0), ["threads: "]),
        (lambda: ri.initial_weights(MODEL, -1), ["seed: "]),
        (lambda: ri.predict([KERNEL, BIAS], MODEL, X), ["predict(model): ", "(model, weights, x)"]),
        (lambda: ri.predict(MODEL, [KERNEL, BIAS], X.T), ["x: ", "(n, 2)"]),
        (lambda: ri.tf_shuffle(-1, 1, 0), ["tf_shuffle(count): "]),
        (lambda: ri.tf_shuffle(1, 0, 0), ["tf_shuffle(buffer_size): "]),
        (lambda: ri.tf_shuffle(1, 1, -1), ["tf_shuffle(seed): "]),
        (lambda: ri.tf_shuffle(1, 1, 0, repeat=0), ["tf_shuffle(repeat): "]),
    ],
)
def test_bad_descriptions(call, parts):
    assert_refused(call, *parts)
