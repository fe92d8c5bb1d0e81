"""Models that branch: what they compute, where they travel, and the errors of bad wiring."""

import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import numpy as np
import pytest
from numpy.testing import assert_allclose

import refimpl as ri
from parity_tests import oracles, strategies
from parity_tests.small import MSE, gradient
from refimpl.files.descriptions import from_json, to_json

TOKENS = ri.Embedding(6, 3, mask_zero=True, name="words", inputs=["question"])
TWO_TEXTS = ri.Model(
    [
        ri.Input((None,), name="question"),
        ri.Input((None,), name="answer"),
        TOKENS,
        ri.LSTM(4, name="asked"),
        replace(TOKENS, name="same_words", inputs=["answer"], shares="words"),
        ri.Bidirectional(ri.GRU(2, reset_after=False)),
        ri.Model([ri.Dropout(0.2), ri.BatchNormalization(training=False)], (4,)),
        ri.Normalization(mean=0.5, variance=(1, 2, 3, 4), name="answered"),
        ri.Concatenate(inputs=["asked", "answered"]),
        ri.Dense(3),
    ]
)
LOSS = ri.SparseCategoricalCrossentropy(True, -1, class_weight={1: 2}, masked_tokens=[0])
RECIPE = ri.FedAvg(TWO_TEXTS, ri.SGD(0.1), ri.Adam(0.01), loss=LOSS)


def text_cohort():
    rng = np.random.default_rng(0)
    cohort = strategies.random_cohort(RECIPE, [[3, 2], [4], [1, 5]], rng)
    cohort[0][0] = strategies.with_sample_weights(cohort[0][0], TWO_TEXTS, rng)
    return cohort


@pytest.mark.parametrize("skipped_from", ["conv2d", "re_lu"])
def test_pooling_ahead_of_a_relu_leaves_a_skip_connection_whole(skipped_from):
    """The pool keeps the image's size, so a skip that read pooled pixels would still fit."""
    layers = [ri.Conv2D(2, 2), ri.ReLU(), ri.MaxPooling2D(2, 1, "same")]
    layers += [ri.Add(inputs=[skipped_from, "max_pooling2d"]), ri.Flatten()]
    model, rng = ri.Model(layers, (4, 4, 1), "float64"), np.random.default_rng(0)
    (kernel, bias), x = strategies.random_weights(model, rng), rng.normal(size=(3, 4, 4, 1))
    expected = oracles.forward(model, [kernel, bias], x)
    assert_allclose(ri.predict(model, [kernel, bias], x), expected, rtol=0, atol=1e-14)

    def loss(move):
        return np.mean(oracles.forward(model, [kernel, bias + move], x) ** 2)

    slopes = [(loss(move) - loss(-move)) / 2e-6 for move in 1e-6 * np.eye(2)]
    assert_allclose(gradient(model, [kernel, bias], x, 0 * expected, MSE).delta[1], slopes, 1e-7)


def test_a_pool_on_a_branch_does_not_move_ahead_of_another_branchs_relu():
    layers = [ri.Input((4, 4, 1), name="x"), ri.Conv2D(1, 1, activation="relu")]
    layers += [ri.MaxPooling2D(2, 1, "same", inputs=["x"])]
    layers += [ri.Multiply(inputs=["conv2d", "max_pooling2d"])]
    model, rng = ri.Model(layers, dtype="float64"), np.random.default_rng(0)
    weights, x = strategies.random_weights(model, rng), rng.normal(size=(3, 4, 4, 1))
    assert_allclose(ri.predict(model, weights, x), oracles.forward(model, weights, x), atol=1e-14)


def test_padding_anywhere_changes_nothing_that_a_masked_model_predicts():
    layers = [ri.Embedding(5, 3, mask_zero=True), ri.LSTM(3, return_sequences=True)]
    layers += [ri.Bidirectional(ri.GRU(2, return_sequences=True)), ri.GlobalAveragePooling1D()]
    model = ri.Model(layers, (None,), "float64")
    weights = strategies.random_weights(model, np.random.default_rng(0))
    padded = [[0, 0, 1, 4, 2], [1, 0, 4, 0, 2], [1, 4, 2, 0, 0]]
    plain = ri.predict(model, weights, [[1, 4, 2]] * 3)
    assert_allclose(ri.predict(model, weights, padded), plain, rtol=0, atol=1e-15)


def test_a_batch_whose_labels_are_all_ignored_has_no_loss_and_no_gradient():
    x, y = strategies.random_batch(RECIPE, 3, np.random.default_rng(0))
    update = gradient(TWO_TEXTS, ri.initial_weights(TWO_TEXTS), x, np.full_like(y, -1), LOSS)
    assert not update.dropped and not any(array.any() for array in update.delta)
    assert [update.metrics[name] for name in ("loss", "num_tokens", "num_examples")] == [0, 0, 3]


def test_a_recurrent_graph_gives_the_same_bits_in_other_processes():
    state = ri.NumpyBackend(RECIPE).initialize()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        result = ri.NumpyBackend(RECIPE, executor=pool).next(state, text_cohort())
    assert result == ri.NumpyBackend(RECIPE).next(state, text_cohort())
    assert result.state.weights != state.weights


def test_a_graph_survives_json():
    assert from_json(json.loads(json.dumps(to_json(RECIPE)))) == RECIPE


def test_a_graph_resumes_from_a_checkpoint_alone(tmp_path):
    backend = ri.NumpyBackend(RECIPE)
    state = backend.next(backend.initialize(), text_cohort()).state
    ri.save_checkpoint(tmp_path / "run", state, RECIPE)
    saved = ri.load_checkpoint(tmp_path / "run")
    resumed = ri.NumpyBackend(saved.recipe).next(saved.state, text_cohort())
    assert resumed == backend.next(state, text_cohort())


A, B = ri.Dense(3, name="a"), ri.Dense(2, name="b")
MASKING = ri.Embedding(5, 3, mask_zero=True, name="a")


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([A, ri.Dense(1, inputs=["b"]), B], "dense: expected the names of earlier layers, got 'b'"),
        ([A, ri.Dense(1, name="b", inputs=["b"])], "earlier layers, got 'b'"),
        ([A, B, ri.Dense(1, inputs=["a"])], "b: expected a path to the output"),
        ([A, A], "distinct names, got 'a' twice"),
        ([A, ri.Add()], "add: expected two or more inputs, got 1"),
        ([A, B, ri.Dense(1, inputs=["a", "b"])], "expected one input, got 2"),
        ([A, B, ri.Add(inputs=["a", "b"])], r"the same size.*got \(3,\) and \(2,\)"),
        ([A, B, ri.Concatenate(0, inputs=["a", "b"])], "but for axis 0"),
        ([A, ri.Input((3,))], "an Input before all other layers"),
        ([ri.Input((4,)), A], r"the Input's shape \(4,\)"),
        ([A, ri.Embedding(4, 2)], "Embedding on an input, got it after a"),
        ([A, ri.Dense(3, shares="c")], "an earlier layer to share with, got 'c'"),
        ([A, ri.Dense(3, "relu", shares="a")], "the settings and sizes of a"),
        ([B, ri.Dense(2, shares="b")], "the settings and sizes of b"),
        (
            [ri.BatchNormalization(name="a"), ri.BatchNormalization(shares="a", training=False)],
            "training=False only if a has it",
        ),
        ([ri.Input((3,), name="sample_weight"), A], "another name"),
        ([TWO_TEXTS], "a model with one input"),
        ([MASKING, ri.BatchNormalization()], "expected no mask, got that of a"),
        ([MASKING, B, ri.Dense(3), ri.Concatenate(1, inputs=["a", "dense"])], "no mask"),
        ([MASKING, ri.GRU(3), ri.Add(inputs=["a", "gru"])], "no mask"),
    ],
)
def test_bad_wiring_is_refused_by_name(layers, words):
    with pytest.raises(ri.InputError, match=words):
        ri.Model(layers, (3,))


def _two_sequences(merge):
    inputs = [ri.Input((None, 1), name=name) for name in "ab"]
    return ri.Model([*inputs, merge(inputs=["a", "b"]), ri.Conv1D(1, 3)])


@pytest.mark.parametrize(
    ("model", "steps", "words"),
    [
        (_two_sequences(ri.Add), (2, 2), "conv1d: expected a sequence of at least 3 steps, got 2"),
        (_two_sequences(ri.Add), (4, 5), r"add: .*got \(4, 1\) and \(5, 1\)"),
        (_two_sequences(ri.Concatenate), (4, 5), r"concatenate: .*got \(4, 1\) and \(5, 1\)"),
        (_two_sequences(ri.Add), (3, 3, 2), r"batch 0, y: expected shape \(2, 1\)"),
    ],
)
def test_open_lengths_that_do_not_fit_are_refused_by_name(model, steps, words, make_backend):
    a, b, *y = (np.ones((2, count, 1)) for count in steps)
    backend = make_backend(ri.FedAvg(model, loss=MSE))
    with pytest.raises(ri.InputError, match=words):
        backend.next(backend.initialize(), [[({"a": a, "b": b}, y[0] if y else a)]])
