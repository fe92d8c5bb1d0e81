"""Layers and losses against plain loops, finite differences and TensorFlow's rules for ties."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import refimpl as ri
from parity_tests import oracles, strategies
from parity_tests.small import MSE, gradient
from refimpl.descriptions.regularizers import L1L2
from refimpl.engine.primitives import patches, products

many = settings(max_examples=3 * settings().max_examples)

EACH_LAYER = [
    ri.Conv2D(3, (3, 2), (2, 1), "same", activation="relu", kernel_regularizer=L1L2(0.1, 0.2)),
    ri.Conv2D(2, (2, 3), (1, 2), use_bias=False),
    ri.Conv2D(2, (2, 4), padding="same", dilation_rate=(2, 3), trainable=False),
    ri.Conv2D(2, (13, 1), padding="same"),  # the window's ends never touch the image
    ri.MaxPooling2D(2),
    ri.MaxPooling2D((3, 2), (2, 3), "same"),
    ri.AveragePooling2D((2, 3), (1, 2), "same"),
    ri.GlobalAveragePooling2D(),
    ri.Reshape((-1, 3)),
    *(ri.Activation(name) for name in ("linear", "tanh", "sigmoid")),
    ri.Softmax(),
    ri.ReLU(0.8, 0.3, 0.2),
    ri.ReLU(threshold=1),
    ri.LeakyReLU(1),
    ri.Rescaling(0.3, 0.7),
    ri.Dropout(0.3),
    ri.BatchNormalization(),
    ri.BatchNormalization(trainable=False),
    ri.LayerNormalization(center=False),
    ri.GroupNormalization(2, scale=False),
    ri.GroupNormalization(-1),
    *(ri.Activation(name) for name in ("gelu", "elu", "swish")),
    ri.DepthwiseConv2D((3, 2), 2, "same", 2),
    ri.DepthwiseConv2D(2, dilation_rate=(2, 3), use_bias=False),
    ri.ZeroPadding2D(((0, 2), (1, 0))),
    ri.GlobalMaxPooling2D(keepdims=True),
    ri.BatchNormalization(training=False),
    ri.Normalization(),
    ri.Normalization(mean=0.3, variance=(1, 2, 3, 4)),
]
_CELLS = ri.LSTM, ri.GRU, functools.partial(ri.GRU, reset_after=False)
EACH_SEQUENCE_LAYER = [
    ri.Conv1D(2, 3, padding="causal", dilation_rate=2),
    ri.Conv1D(2, 3, 2, "causal"),
    ri.Conv1D(2, 2, 3, "same"),
    ri.MaxPooling1D(3, 2, "same"),
    ri.AveragePooling1D(3, 2, "same"),
    ri.GlobalAveragePooling1D(),
    ri.GlobalMaxPooling1D(keepdims=True),
    *(
        cell(3, return_sequences=each_step, go_backwards=backwards)
        for cell, each_step, backwards in itertools.product(_CELLS, (False, True), (False, True))
    ),
    *(
        ri.Bidirectional(ri.GRU(2, return_sequences=each_step, go_backwards=mode == "sum"), mode)
        for mode, each_step in itertools.product(("concat", "sum", "mul", "ave"), (False, True))
    ),
]
EACH_LOSS = [
    MSE,
    *(
        kind(logits)
        for kind in (
            ri.SparseCategoricalCrossentropy,
            ri.CategoricalCrossentropy,
            ri.BinaryCrossentropy,
        )
        for logits in (False, True)
    ),
]
EACH_LOSS_OPTION = [
    ri.MeanAbsoluteError(reduction="sum"),
    ri.SparseCategoricalCrossentropy(True, -1, class_weight={1: 3}),
    ri.SparseCategoricalCrossentropy(False, 0, masked_tokens=[1], reduction="sum"),
    ri.CategoricalCrossentropy(True, 0.2, class_weight=[0.5, 2]),
    ri.BinaryCrossentropy(False, 0.2),
]


@st.composite
def problems(draw, dtype="float64"):
    loss, rng = draw(strategies.losses), np.random.default_rng(draw(strategies.seeds))
    recipe = ri.FedSGD(draw(strategies.models(loss, dtype)), loss=loss)
    batch = strategies.random_batch(recipe, draw(st.sampled_from([4, 3, 5, 1])), rng)
    if draw(strategies.rarely):
        batch = strategies.with_sample_weights(batch, recipe.model, rng)
    return recipe, strategies.random_weights(recipe.model, rng), batch


def for_each_layer(dtype="float64"):
    """Adds a fixed example for every kind of layer, between two that learn, to the drawn ones."""
    on_images = [([ri.Dense(4), layer, ri.Flatten()], (5, 6, 2)) for layer in EACH_LAYER]
    on_tokens = [([ri.Embedding(3, 4, mask_zero=True), it], (None,)) for it in EACH_SEQUENCE_LAYER]

    def add_examples(test):
        rng, losses = np.random.default_rng(0), itertools.cycle(EACH_LOSS + EACH_LOSS_OPTION)
        for (layers, shape), loss in zip(on_images + on_tokens, losses, strict=False):
            squash = None if loss.from_logits or not loss.has_accuracy else "sigmoid"
            recipe = ri.FedSGD(ri.Model([*layers, ri.Dense(3, squash)], shape, dtype), loss=loss)
            closed = dataclasses.replace(recipe, model=recipe.model.with_length(6))
            batch = strategies.random_batch(closed, 3, rng)
            test = example((recipe, strategies.random_weights(recipe.model, rng), batch))(test)
        return test

    return add_examples


def update_from(recipe, weights, batch):
    backend = ri.NumpyBackend(recipe)
    return next(backend.client_updates(backend.initialize(weights), [[batch]]))


def expected_metrics(recipe, outputs, batch):
    scores = oracles.batch_scores(recipe.loss, outputs, *batch[1:])
    return pytest.approx({name: scores[name] for name in recipe.metric_names}, 1e-9)


@many
@for_each_layer()
@given(problems())
def test_predictions_and_scores_equal_plain_loops(problem):
    recipe, weights, batch = problem
    expected = oracles.forward(recipe.model, weights, batch[0])
    assert_allclose(ri.predict(recipe.model, weights, batch[0]), expected, rtol=0, atol=1e-12)
    scores = ri.NumpyBackend(recipe).evaluate(weights, [[batch]]).pooled
    assert scores == expected_metrics(recipe, expected, batch)


@many
@for_each_layer()
@given(problems())
def test_training_scores_and_statistics_equal_plain_loops(problem):
    recipe, weights, batch = problem
    layers = [
        dataclasses.replace(layer, rate=0) if isinstance(layer, ri.Dropout) else layer
        for layer in recipe.model.layers
    ]
    model = dataclasses.replace(recipe.model, layers=layers)
    update = update_from(dataclasses.replace(recipe, model=model), weights, batch)
    outputs = oracles.forward(model, weights, batch[0], training=True)
    assert update.metrics == expected_metrics(recipe, outputs, batch)
    moved = oracles.moved_statistics(model, weights, batch[0])
    for parameter, before in zip(model.parameters, weights, strict=True):
        if parameter.role == "statistic":
            after = before - update.delta[parameter.name]
            assert_allclose(after, moved[parameter.name], rtol=0, atol=1e-12)


@many
@for_each_layer()
@given(problems())
def test_gradients_equal_finite_differences(problem):
    recipe, weights, batch = problem
    model, rng = recipe.model, np.random.default_rng(0)
    found = update_from(recipe, weights, batch).delta

    def objective(index, move):
        moved = [w + move if i == index else w for i, w in enumerate(weights)]
        return update_from(recipe, moved, batch).metrics["loss"] + oracles.penalty(model, moved)

    for index, parameter in enumerate(model.parameters):
        if parameter.role == "trainable":
            direction = rng.normal(size=parameter.shape)
            slope = (
                objective(index, 1e-8 * direction) - objective(index, -1e-8 * direction)
            ) / 2e-8
            expected = pytest.approx(slope, rel=1e-5, abs=1e-6 * max(1, objective(0, 0)))
            assert (found[parameter.name] * direction).sum() == expected, parameter.name


@for_each_layer("float32")
@given(problems("float32"))
def test_float32_stays_float32(problem):
    recipe, weights, batch = problem
    backend, seen = ri.NumpyBackend(recipe), set()

    def note(value):
        """Tokens are whole numbers, a merge reads a list, and a branch's end gets no gradient."""
        arrays = [] if value is None else value if isinstance(value, list) else [value]
        seen.update(array.dtype.name for array in arrays if array.dtype.kind == "f")

    def watch(step):
        def function(*arguments, **options):
            y, backward, learn = step.function(*arguments, **options)
            note(y)
            return y, lambda dy: note(dy) or backward(dy), learn

        return dataclasses.replace(step, function=function)

    steps = [watch(step) for step in backend.objective.steps]
    backend.objective = dataclasses.replace(backend.objective, steps=steps)
    state = backend.next(backend.initialize(weights), [[batch]]).state
    arrays = [*state.weights, ri.predict(recipe.model, weights, batch[0])]
    assert seen | {array.dtype.name for array in arrays} == {"float32"}


def slopes(layer, x):
    """∂Σ layer(x)/∂x, read from the gradient of a bias of zeros in front of the layer."""
    x = np.array(x, float)
    layers = [ri.Dense(x.size), ri.Reshape(x.shape), layer, ri.Flatten()]
    model, weights = ri.Model(layers, (x.size,), "float64"), [np.eye(x.size), np.zeros(x.size)]
    y = ri.predict(model, weights, x.reshape(1, -1))
    update = gradient(model, weights, x.reshape(1, -1), y - y.size / 2, MSE)
    return update.delta["dense/bias"].tolist()


@pytest.mark.parametrize(
    ("layer", "x", "expected"),
    [
        (ri.ReLU(), [-1, 0, 0.5], [0, 0, 1]),
        (ri.LeakyReLU(0.25), [-1, 0, 0.5], [0.25, 0.25, 1]),
        (ri.ReLU(max_value=6), [0, 5, 6, 7], [0, 1, 0, 0]),
        (ri.ReLU(threshold=0.5), [0.25, 0.5, 1], [0, 0, 1]),
        (ri.MaxPooling2D(2), [[[1], [2]], [[2], [2]]], [0, 1, 0, 0]),
        (ri.MaxPooling2D((1, 2), 1, "same"), [[[-3], [-3], [-4]]], [1, 1, 1]),
        (ri.AveragePooling2D((1, 2), 1, "same"), [[[1], [2]]], [0.5, 1.5]),
        (ri.MaxPooling1D(3), [[1], [2], [2]], [0, 1, 0]),
        (ri.GlobalMaxPooling1D(), [[1], [2], [2]], [0, 0.5, 0.5]),
    ],
)
def test_kinks_ties_and_padding_follow_tensorflow(layer, x, expected):
    assert slopes(layer, x) == expected


@pytest.mark.parametrize(
    ("loss", "activation", "y"),
    [
        (ri.SparseCategoricalCrossentropy(), "softmax", [0]),
        (ri.CategoricalCrossentropy(), "softmax", [[1, 0]]),
        (ri.BinaryCrossentropy(), "sigmoid", [[1, 0]]),
    ],
)
def test_a_clipped_probability_passes_no_gradient(loss, activation, y):
    model, kernel = ri.Model([ri.Dense(2, activation, False)], (1,), "float64"), [[-20.0, 20.0]]
    update = gradient(model, [kernel], [[1.0]], y, loss)
    assert not update.delta[0].any()
    output = oracles.forward(model, [np.array(kernel)], np.ones((1, 1)))[0]
    assert update.metrics["loss"] == pytest.approx(
        oracles.row_scores(loss, output, np.array(y[0]))[0], 1e-9
    )


@pytest.mark.parametrize("loss", [ri.SparseCategoricalCrossentropy(), ri.CategoricalCrossentropy()])
def test_outputs_that_do_not_sum_to_one_are_normalized(loss):
    model, p = ri.Model([ri.Dense(2, use_bias=False)], (1,), "float64"), [[0.1, 0.3]]
    update = gradient(
        model, [p], [[1.0]], [[1, 0]] if isinstance(loss, ri.CategoricalCrossentropy) else [0], loss
    )
    assert update.metrics["loss"] == pytest.approx(np.log(4))
    assert_allclose(update.delta[0], [[1 / 0.4 - 1 / 0.1, 1 / 0.4]])


def test_each_row_is_normalized_on_its_own():
    """It shows only where one row has a clipped probability, which breaks the symmetry."""
    model, x = ri.Model([ri.Dense(2, use_bias=False)], (2,), "float64"), np.eye(2)
    p, y, loss = [[1e-9, 1.0], [0.1, 0.3]], [[1, 0], [1, 0]], ri.CategoricalCrossentropy()
    assert_allclose(gradient(model, [p], x, y, loss).delta[0], [[0, 0], [-7.5 / 2, 2.5 / 2]])


@pytest.mark.filterwarnings("error")
def test_huge_logits_do_not_overflow():
    x, kernel = [[1.0]], [[-1000.0, 1000.0]]
    for activation in ("softmax", "sigmoid"):
        model = ri.Model([ri.Dense(2, activation, False)], (1,))
        assert ri.predict(model, [kernel], [*x, [0.0]]).tolist() == [[0, 1], [0.5, 0.5]]
    model, loss = ri.Model([ri.Dense(2, None, False)], (1,)), ri.SparseCategoricalCrossentropy(True)
    assert gradient(model, [kernel], [[1.0], [0.0]], [0, 0], loss).metrics["loss"] == pytest.approx(
        (2000 + np.log(2)) / 2
    )
    overflowing = ri.NumpyBackend(ri.FedSGD(model, loss=MSE)).evaluate(
        [kernel], [[([[1e30]], [[0, 0]])]]
    )
    assert overflowing.pooled["loss"] == np.inf


@pytest.mark.parametrize(("from_logits", "undecided"), [(False, 0.5), (True, 0.0)])
def test_an_undecided_binary_output_counts_as_no(from_logits, undecided):
    model, loss = ri.Model([ri.Dense(1, use_bias=False)], (1,)), ri.BinaryCrossentropy(from_logits)
    assert gradient(model, [[[undecided]]], [[1.0]], [0], loss).metrics["accuracy"] == 1


def test_many_rows_are_predicted_in_pieces_with_the_same_result():
    model = ri.Model([ri.Dense(3000), ri.Dense(2)], (2,), "float64")
    weights, x = ri.initial_weights(model), np.random.default_rng(0).normal(size=(800, 2))
    assert_allclose(ri.predict(model, weights, x), oracles.forward(model, weights, x), atol=1e-12)
    assert ri.predict(model, weights, x[:0]).shape == (0, 2)


@pytest.mark.parametrize("statistics", ["averaged", "frozen"])
def test_batch_norm_statistics_are_averaged_unless_frozen(statistics):
    model = ri.Model([ri.BatchNormalization(momentum=0.75), ri.Dense(1)], (1,), "float64")
    recipe = ri.FedAvg(model, ri.SGD(0.1), ri.Adam(0.1), loss=MSE, statistics=statistics)
    backend = ri.NumpyBackend(recipe)
    cohort = [[([[0.0], [4.0]], [0, 0])], [([[8.0]] * 6, [0] * 6)]]
    after = backend.next(backend.initialize(), cohort).state.weights
    # Means 2 and 8, variances 4 and 0, weighted 2:6, and a quarter of the way there from (0, 1).
    expected = [6.5 / 4, 1.0] if statistics == "averaged" else [0.0, 1.0]
    assert_array_equal(np.ravel(after[2:4]), expected)
    lone = backend.next(backend.initialize(), cohort[:1]).state.weights
    assert lone[3] == (1.75 if statistics == "averaged" else 1.0)


def test_frozen_layers_stay_and_still_pass_gradients():
    model = ri.Model([ri.Dense(3), ri.Dense(2, trainable=False)], (2,), "float64")
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.AdamW(0.1), ri.AdamW(0.1), loss=MSE))
    before = backend.initialize()
    after = backend.next(before, [[([[1.0, 2.0]], [[3.0, 4.0]])]]).state
    unchanged = [np.array_equal(*pair) for pair in zip(before.weights, after.weights, strict=True)]
    assert unchanged == [False, False, True, True]


@pytest.mark.parametrize("loss", EACH_LOSS[1:], ids=repr)
def test_accuracy_adds_up_over_batches_and_clients(loss):
    recipe, rng = (
        ri.FedSGD(ri.Model([ri.Dense(2, "softmax")], (3,)), loss=loss),
        np.random.default_rng(0),
    )
    weights, backend = ri.initial_weights(recipe.model), ri.NumpyBackend(recipe)
    x, y = strategies.random_batch(recipe, 40, rng)
    pieces = [ri.Examples(x, y)[rows].batches(7) for rows in (slice(25), slice(25, 40))]
    whole = backend.evaluate(weights, [[(x, y)]]).pooled["accuracy"]
    assert backend.evaluate(weights, pieces).pooled["accuracy"] == pytest.approx(whole)
    assert backend.next(backend.initialize(weights), pieces).metrics["accuracy"] == pytest.approx(
        whole
    )


def test_an_l1_penalty_has_no_slope_at_zero():
    model = ri.Model([ri.Dense(1, use_bias=False, kernel_regularizer=L1L2(0.5))], (2,))
    assert gradient(model, [[[0], [-3]]], [[0, 0]], [0], MSE).delta[0].tolist() == [[0], [-0.5]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((120, 300), (300, 100)),
        ((3, 120, 300), (300, 100)),
        ((3, 120, 300), (3, 300, 100)),
        ((19, 780), (780, 200)),
        ((19, 787), (787, 200)),
        ((2, 5, 1), (1, 3)),
    ],
)
@pytest.mark.parametrize("cut", [False, True])
def test_a_product_in_pieces_equals_the_whole(first, second, cut, monkeypatch):
    monkeypatch.setattr(products, "_has_small_kernels", lambda: cut)
    a, b = (np.random.default_rng(0).normal(size=shape) for shape in (first, second))
    out = np.zeros_like(a @ b)
    products.product(a, b, out)
    assert_allclose([products.product(a, b), out], [a @ b] * 2, rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", [(1, 300, 500), (4, 30, 50), (4, 300, 500), (80, 300, 130)])
@pytest.mark.parametrize("cut", [False, True])
def test_a_reused_matrix_multiplies_as_the_plain_one(shape, cut, monkeypatch):
    monkeypatch.setattr(products, "_has_small_kernels", lambda: cut)
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=shape[:2]), rng.normal(size=shape[1:])
    reused = products.ReusedMatrix(b)
    assert_allclose(a @ reused, a @ b, rtol=0, atol=1e-11)
    assert_allclose(a @ b @ reused.T, a @ b @ b.T, rtol=0, atol=1e-9)


@pytest.mark.parametrize("layer", [it for it in EACH_LAYER if type(it) is ri.Conv2D])
def test_a_convolution_by_cells_equals_one_by_strips(layer, monkeypatch):
    layer = dataclasses.replace(layer, trainable=True)
    model = ri.Model([ri.Dense(128), layer, ri.Flatten(), ri.Dense(1)], (5, 6, 2), "float64")
    recipe = ri.FedSGD(model, loss=MSE)
    rng = np.random.default_rng(0)
    problem = recipe, ri.initial_weights(model), strategies.random_batch(recipe, 3, rng)
    with monkeypatch.context() as patched:
        patched.setattr(patches, "Strips", None)
        by_cells = update_from(*problem)
    monkeypatch.setattr(patches, "Cells", patches.Strips)
    for found, wanted in zip(by_cells.delta, update_from(*problem).delta, strict=True):
        assert_allclose(found, wanted, rtol=0, atol=1e-12)
