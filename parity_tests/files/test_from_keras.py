"""Live Keras models and optimizers turned into descriptions."""

from dataclasses import replace

import numpy as np
import pytest

import refimpl as ri
from parity_tests import small
from parity_tests.files.samples import (
    BRANCHES,
    EVERY_IMAGE_LAYER,
    FINE_TUNED,
    RECURRENT,
    assert_trains_like,
    same_arrays,
    weights_of,
)

pytestmark = pytest.mark.tff


@pytest.fixture(scope="module")
def keras(tb):
    import tensorflow as tf

    return tf.keras


@pytest.mark.parametrize(
    "name",
    [
        *("every_image_layer", "nested", "tokens", "built_late", "one_relu_twice"),
        *("residual", "towers", "masked", "signal", "namesakes", "shared_core"),
    ],
)
def test_a_live_model_predicts_the_same(tb, name):
    from parity_tests.files import keras_side

    live = keras_side.randomized(getattr(keras_side, name)())
    x = keras_side.inputs_for(live)
    model, weights = tb.from_keras(live)
    theirs = keras_side.predictions(live, x)
    np.testing.assert_allclose(ri.predict(model, weights, x), theirs, rtol=0, atol=1e-5)
    assert same_arrays(weights, live.get_weights())
    assert ri.diff(live, live).verdict == ri.diff(weights, live).verdict == "same"


@pytest.mark.parametrize("model", [BRANCHES, RECURRENT], ids=["branches", "recurrent"])
def test_weights_cross_between_two_orders_of_a_graph_by_name(tb, model, tmp_path):
    from parity_tests.files import keras_side

    weights, live = weights_of(model), tb.to_keras(model, weights_of(model).map(np.ones_like))
    tb.set_keras_weights(live, weights)
    assert not same_arrays(live.get_weights(), weights)  # Keras's order is another
    x = keras_side.inputs_for(live)
    ours = ri.predict(model, weights, x)
    np.testing.assert_allclose(keras_side.predictions(live, x), ours, rtol=0, atol=1e-5)
    assert ri.load_weights(live, model) == weights
    assert ri.diff(weights, live).verdict == "same"
    for name in ("net.keras", "net.h5", "net.weights.h5"):
        (live.save_weights if "weights" in name else live.save)(tmp_path / name)
        assert ri.load_weights(tmp_path / name, model) == weights


def test_alike_branches_go_by_position_only_if_their_numbers_agree(tb):
    def model(short, long):
        layers = [ri.Dense(2, name=short), ri.Activation("tanh", name="bent", inputs=["x"])]
        layers += [ri.Dense(2, name=long), ri.Add(inputs=[long, short])]
        return ri.Model([ri.Input((2,), name="x"), *layers])

    live = tb.to_keras(model("dense_9", "dense_10"))  # which lists dense_10 first
    for names in [("dense", "dense_1"), ("one", "two")]:
        with pytest.raises(ri.InputError, match="tell layers apart"):
            tb.set_keras_weights(live, weights_of(model(*names)))
        with pytest.raises(ri.InputError, match="tell layers apart"):
            ri.load_weights(live, model(*names))
    built_again = tb.to_keras(model("dense", "dense_1"), seed=1)
    tb.set_keras_weights(live, tb.from_keras(built_again)[1])
    assert same_arrays(live.get_weights(), built_again.get_weights())


def test_probe_gives_a_graphs_outputs_by_name_and_gradients_in_the_weights_order(tb):
    layers = [replace(layer, shares=None) for layer in BRANCHES.layers]
    model, rng = ri.Model(layers), np.random.default_rng(0)
    weights, y = weights_of(model), rng.normal(size=(5, 6)).astype("float32")
    x = {name: rng.normal(size=(5, 3)).astype("float32") for name in ("left", "right")}
    probe = tb.probe(tb.to_keras(model, weights.map(np.ones_like)), "mean_squared_error")
    outputs, gradients = probe(weights, x, y, True)
    assert outputs.keys() == {node.name for node in model.nodes if node.sources}
    short = x["left"] @ weights["short/kernel"] + weights["short/bias"]
    np.testing.assert_allclose(outputs["short"], short, rtol=0, atol=1e-5)
    backend = ri.NumpyBackend(ri.FedSGD(model, ri.SGD(1.0), loss=ri.MeanSquaredError()))
    after = backend.next(backend.initialize(weights), [[(x, y)]]).state.weights
    for parameter, gradient in zip(model.with_role("trainable"), gradients, strict=True):
        step = weights[parameter.name] - after[parameter.name]
        np.testing.assert_allclose(gradient, step, rtol=0, atol=1e-5)


def test_a_live_models_obstacles_come_together(tb, keras):
    class Mine(keras.layers.Dense): ...

    live = keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2, dropout=0.5), Mine(1)])
    with pytest.raises(ri.InputError, match=r"(?s)subclass Mine.*dropout.*ExternalModel"):
        tb.from_keras(live)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_model_returns_from_keras_as_it_went(tb, dtype):
    def settings(layer):  # to_keras gives each initializer a seed
        return {key: value for key, value in vars(layer).items() if "initializer" not in key}

    model = ri.Model(EVERY_IMAGE_LAYER.layers, EVERY_IMAGE_LAYER.input_shape, dtype)
    back, weights = tb.from_keras(tb.to_keras(model, weights_of(model)))
    assert weights == weights_of(model) and back.dtype == dtype
    assert list(map(settings, back.layers)) == list(map(settings, model.layers))
    assert same_arrays(ri.initial_weights(back), ri.initial_weights(model))


def test_a_sequential_keeps_every_use_of_a_layer(tb):
    from parity_tests.files import keras_side

    live = keras_side.randomized(keras_side.one_relu_twice(keras_side.sequential))
    model, weights = tb.from_keras(live)
    assert sum(isinstance(layer, ri.ReLU) for layer in model.layers) == 4
    x = keras_side.inputs_for(live)
    np.testing.assert_allclose(ri.predict(model, weights, x), live(x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", FINE_TUNED)
def test_a_live_model_set_up_for_fine_tuning_trains_the_same(tb, name):
    from parity_tests.files import keras_side

    live = keras_side.randomized(keras_side.FINE_TUNED[name]())
    model, weights = tb.from_keras(live)
    assert_trains_like(keras_side.training_facts(live), model, weights)
    assert_trains_like(keras_side.training_facts(tb.to_keras(model, weights)), model, weights)


@pytest.mark.parametrize("change", [lambda y: 1.01 * y, lambda y: y[:, :1]])
def test_the_probe_finds_what_no_config_shows(tb, keras, change):
    layer = keras.layers.ReLU()
    layer.call = lambda x: change(keras.activations.relu(x))
    live = keras.Sequential([keras.Input((2,)), keras.layers.Dense(8), layer])
    with pytest.raises(ri.InputError, match="the same outputs from its description"):
        tb.from_keras(live)


def test_converting_leaves_the_model_and_kerass_random_numbers_alone(tb, keras):
    from parity_tests.files import keras_side

    def next_kernel():
        return keras_side.sequential((2,), keras.layers.Dense(2)).get_weights()[0]

    live = keras_side.FINE_TUNED["plain_dropout"]()
    before = live.get_weights()
    keras.utils.set_random_seed(1)
    expected = next_kernel()
    keras.utils.set_random_seed(1)
    tb.from_keras(live)
    assert np.array_equal(next_kernel(), expected)
    assert same_arrays(live.get_weights(), before)


def test_tensorflows_own_activations_are_understood(tb, keras, tmp_path):
    import tensorflow as tf

    layers = [keras.layers.Dense(3, tf.nn.relu), keras.layers.Dense(2, tf.nn.softmax)]
    live = keras.Sequential([keras.Input((2,)), *layers])
    live.save(tmp_path / "net.keras")
    for model, _ in (tb.from_keras(live), ri.load_model(tmp_path / "net.keras")):
        assert [layer.activation for layer in model.layers] == ["relu", "softmax"]


def test_a_model_made_before_a_graph_was_traced_still_converts(tb, keras):
    import tensorflow as tf

    live = tb.to_keras(EVERY_IMAGE_LAYER, weights_of(EVERY_IMAGE_LAYER))
    with tf.Graph().as_default():  # as TFF calls a model_fn
        tb.to_keras(EVERY_IMAGE_LAYER)
    assert tb.from_keras(live)[1] == weights_of(EVERY_IMAGE_LAYER)


def test_an_open_size_can_be_given(tb, keras):
    live = keras.Sequential([keras.layers.Embedding(5, 2), keras.layers.GlobalAveragePooling1D()])
    assert tb.from_keras(live)[0].input_shape == (None,)
    assert tb.from_keras(live, input_shape=(7,))[0].input_shape == (7,)


def test_what_a_config_cannot_show_is_refused(tb, keras):
    class Dense(keras.layers.Dense): ...

    def around(layer):
        return keras.Sequential([keras.Input((2,)), layer])

    def relu(x):
        return x * x

    penalized = around(keras.layers.Dense(1))
    penalized.add_loss(lambda: penalized.weights[0] ** 2)
    for live, words in [
        (around(Dense(1)), "the subclass Dense"),
        (keras.Sequential([keras.layers.Dense(1)]), "a built Keras model"),
        (penalized, "add_loss"),
        (around(keras.layers.Dense(1, relu)), "activation|same outputs"),
        (around(keras.layers.Dense(1, lambda x: x * x)), "activation"),
        (around(keras.layers.Dense(1, kernel_regularizer=lambda w: w[0, 0])), "regularizer"),
    ]:
        with pytest.raises(ri.InputError, match=words):
            tb.from_keras(live)


TARGETS = [1.0, -0.5, 2.0, 0.3, -1.0, 0.7]
# Each takes tf.keras.optimizers. ε is large, so that its place in a formula shows.
TWINS = {
    "nesterov": lambda o: o.SGD(0.1, 0.8, nesterov=True),
    "sgd": lambda o: o.SGD(0.1),
    "momentum": lambda o: o.SGD(0.1, 0.8),
    "adam": lambda o: o.Adam(0.1, 0.8, 0.9, 0.1),
    "adamw": lambda o: o.AdamW(0.1, 0.2, 0.8, 0.9, 0.1),
    "adagrad": lambda o: o.Adagrad(0.1, 0.3, 0.5),
    "legacy momentum": lambda o: o.legacy.SGD(0.1, 0.8),
    "legacy adam": lambda o: o.legacy.Adam(0.1, 0.8, 0.9, 0.1),
    "legacy rmsprop": lambda o: o.legacy.RMSprop(0.1, 0.8, epsilon=0.1),
    "exponential": lambda o: o.SGD(o.schedules.ExponentialDecay(0.2, 2, 0.5, staircase=True)),
    "inverse time": lambda o: o.Adam(o.schedules.InverseTimeDecay(0.2, 2, 0.5), beta_2=0.9),
    "piecewise": lambda o: o.legacy.SGD(o.schedules.PiecewiseConstantDecay([2], [0.2, 0.05])),
    "cosine": lambda o: o.AdamW(o.schedules.CosineDecay(0.2, 4, 0.1), 0.2, beta_2=0.9),
}


def keras_steps(optimizer):
    """The weight of y = w·1 after one step towards each target."""
    import tensorflow as tf

    w = tf.Variable([0.2])
    for target in TARGETS:
        optimizer.apply_gradients([(2 * (w - target), w)])
    return float(w[0])


def our_steps(optimizer, on_server):
    batches = [small.rows(1, target) for target in TARGETS]
    if on_server:
        recipe, cohorts = (
            ri.FedSGD(small.line(), optimizer, loss=small.MSE),
            [[[b]] for b in batches],
        )
    else:
        recipe, cohorts = ri.FedAvg(small.line(), optimizer, loss=small.MSE), [[batches]]
    backend = ri.NumpyBackend(recipe)
    state = small.start(backend, 0.2)
    for cohort in cohorts:
        state = backend.next(state, cohort).state
    return state.weights[0].item()


@pytest.mark.parametrize("on_server", [False, True])
@pytest.mark.parametrize("name", TWINS)
def test_a_translated_optimizer_steps_as_keras_does(tb, keras, name, on_server):
    optimizer = TWINS[name](keras.optimizers)
    twin = tb.from_keras_optimizer(optimizer, on_server=on_server)
    assert our_steps(twin, on_server) == pytest.approx(keras_steps(optimizer), abs=1e-6)
    assert tb.from_keras_optimizer(optimizer, on_server=on_server) == twin  # also once it is used


def test_default_adam_differs_only_by_the_rounding_of_beta_2(tb, keras):
    """Keras rounds β₂ to float32 in the bias correction alone, which scales every step."""
    scale = np.sqrt((1 - float(np.float32(0.999))) / (1 - 0.999))
    twin = tb.from_keras_optimizer(keras.optimizers.Adam(0.1 * scale))
    assert our_steps(twin, False) == pytest.approx(
        keras_steps(keras.optimizers.Adam(0.1)), abs=1e-6
    )


def test_settings_come_back_as_they_were_typed(tb, keras):
    assert tb.from_keras_optimizer(keras.optimizers.SGD(0.02)) == ri.SGD(0.02)
    assert tb.from_keras_optimizer(keras.optimizers.Adam()) == ri.Adam(0.001)


def without_decay_of_biases(o):
    optimizer = o.AdamW()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


HALVING = (0.1, 1, 0.5)
# The words of the refusal, the optimizer, and the look-alike that would have stepped otherwise.
REFUSED = [
    ("Keras's, g/√", lambda o: o.RMSprop(0.1, epsilon=0.1), ri.RMSprop(0.1, epsilon=0.1)),
    ("the legacy one", lambda o: o.legacy.Adagrad(0.1, 0.3, 0.5), ri.Adagrad(0.1, 0.3, 0.5)),
    ("amsgrad", lambda o: o.Adam(0.1, 0.5, 0.5, amsgrad=True), ri.Adam(0.1, 0.5, 0.5)),
    ("no clipnorm", lambda o: o.SGD(0.1, clipnorm=1), ri.SGD(0.1)),
    ("clipvalue", lambda o: o.legacy.SGD(0.1, clipvalue=1), ri.SGD(0.1)),
    ("global_clipnorm", lambda o: o.SGD(0.1, global_clipnorm=1), ri.SGD(0.1)),
    ("no decay", lambda o: o.legacy.SGD(0.1, decay=0.5), ri.SGD(0.1)),
    ("weight_decay", lambda o: o.Adam(0.1, weight_decay=0.5), ri.Adam(0.1)),
    ("centered", lambda o: o.legacy.RMSprop(0.1, centered=True), ri.RMSprop(0.1)),
    ("no momentum", lambda o: o.legacy.RMSprop(0.1, momentum=0.5), ri.RMSprop(0.1)),
    (
        "a constant rate with momentum",
        lambda o: o.SGD(o.schedules.ExponentialDecay(*HALVING), 0.8),
        ri.SGD(ri.ExponentialDecay(*HALVING), 0.8),
    ),
    ("use_ema", lambda o: o.SGD(use_ema=True), None),
    ("exclude_from_weight_decay", without_decay_of_biases, None),
    ("gradient_transformers", lambda o: o.legacy.SGD(gradient_transformers=[list]), None),
    ("got function", lambda o: o.legacy.SGD(lambda: 0.1), None),
    ("PolynomialDecay", lambda o: o.SGD(o.schedules.PolynomialDecay(0.1, 5)), None),
    ("warm-up", lambda o: o.SGD(o.schedules.CosineDecay(0.0, 5, warmup_target=0.1)), None),
    ("Nadam", lambda o: o.Nadam(), None),
    ("not its name", lambda o: "adam", None),
]


@pytest.mark.parametrize(("words", "build", "lookalike"), REFUSED, ids=[r[0] for r in REFUSED])
def test_a_refusal_names_a_real_difference(tb, keras, words, build, lookalike):
    with pytest.raises(ri.InputError, match=words):
        tb.from_keras_optimizer(build(keras.optimizers))
    if lookalike:
        assert abs(our_steps(lookalike, True) - keras_steps(build(keras.optimizers))) > 1e-4
