"""`diff` and `doctor` on live Keras and TFF, with the stories' mistakes made for real."""

import importlib

import numpy as np
import pytest

import refimpl as ri

pytestmark = pytest.mark.tff


def keras_settings(loss):
    return {"from_logits": loss.from_logits} if loss.has_accuracy else {}


@pytest.fixture(scope="module")
def live():
    stories = importlib.import_module("parity_tests.doctor.stories")
    with stories.tb.safe_runtime():
        yield stories


def test_story_000_weights_set_in_model_fn_never_arrive(live):
    pretrained = live.cnn_000()
    pretrained.compile("sgd", "sparse_categorical_crossentropy")
    pretrained.train_on_batch(*live.cohort()[0][0].values())
    arrays = pretrained.get_weights()
    model_fn = live.setting_weights(lambda: arrays)

    (cause,) = live.tb.doctor(model_fn, live.cohort()).causes
    assert cause.kind == "start-weights-lost" and "set_model_weights" in cause.fix
    assert all(map(np.array_equal, pretrained.get_weights(), arrays))  # Keras still works

    process = live.fed_avg(model_fn)
    state = process.initialize()
    assert ri.diff(pretrained, state).kinds == ["reinitialized"]
    assert ri.diff(pretrained, state, ri.zoo.story000()).kinds == ["reinitialized"]
    weights = live.tff.learning.models.ModelWeights.from_model(pretrained)
    assert ri.diff(pretrained, process.set_model_weights(state, weights)).verdict == "same"
    assert live.tb.doctor(pretrained, live.cohort()).verdict == "healthy"


def test_story_000_as_first_written_crashes_in_tff(live):
    pretrained = live.cnn_000()
    (cause,) = live.tb.doctor(live.setting_weights(pretrained.get_weights)).causes
    assert cause.kind == "start-weights-lost" and "inside TFF it fails" in cause.evidence


def test_story_003_trains_nothing_and_both_faults_are_named(live):
    process = live.fed_avg(live.Model003)
    state = process.initialize()
    assert ri.diff(state, process.next(state, live.cohort()).state).verdict == "same"

    report = live.tb.doctor(live.Model003, live.cohort())
    assert report.kinds == ["disconnected-variables", "zero-kernel"]
    assert "cnn/conv2d/kernel:0 for cnn_conv2d_kernel:0" in report.causes[0].evidence
    assert live.tb.doctor(live.Model003(repaired=True), live.cohort()).verdict == "healthy"


def flat(live, *layers):
    keras = live.tf.keras
    return keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten(), *layers])


def test_a_model_made_outside_model_fn_is_named(live):
    model = flat(live, live.layers.Dense(10, "softmax"))
    assert live.tb.doctor(lambda: live.wrapped(model)).kinds == ["model-made-outside"]


def test_variables_that_tff_is_not_told_of_are_named(live):
    model = live.Model003(repaired=True)
    model.listed = model.listed[:-2]
    (cause,) = live.tb.doctor(model).causes
    assert (cause.kind, len(cause.where)) == ("unlisted-variables", 2)


SPARSE, LOGITS = ri.SparseCategoricalCrossentropy(), ri.SparseCategoricalCrossentropy(True)
ZEROS = {"kernel_initializer": "zeros"}


@pytest.mark.parametrize(
    ("layers", "loss", "scale", "kinds"),
    [
        ([ri.Dense(10, **ZEROS), ri.Softmax()], SPARSE, 1, []),
        ([ri.Dense(10, "softmax", **ZEROS)], LOGITS, 1, ["from-logits-on-probabilities"]),
        ([ri.Dense(10, "softmax"), ri.Softmax()], SPARSE, 1, ["softmax-twice"]),
        ([ri.Dense(10)], SPARSE, 1, ["logits-as-probabilities"]),
        ([ri.Dense(4, "relu", **ZEROS), ri.Dense(10)], LOGITS, 1, ["zero-kernel", "no-gradient"]),
        ([ri.Dense(5)], LOGITS, 1, ["labels-out-of-range"]),
        ([ri.Dense(10, "softmax")], ri.CategoricalCrossentropy(), 1, ["label-form"]),
        ([ri.Dense(10, "softmax")], SPARSE, 255, ["unscaled-pixels", "clipped-gradient"]),
        ([ri.Rescaling(1 / 255), ri.Dense(10, kernel_regularizer="l2")], LOGITS, 255, []),
        ([ri.Dense(1)], ri.MeanSquaredError(), 1e18, ["non-finite", "unscaled-features"]),
    ],
)
def test_both_doctors_agree(live, layers, loss, scale, kinds):
    model = ri.Model([ri.Flatten(), *layers], (28, 28, 1))
    clients = [[(b["x"] * scale, b["y"]) for b in client] for client in live.cohort()]
    assert ri.doctor(ri.FedAvg(model, loss=loss), clients).kinds == kinds

    sparse = isinstance(loss, ri.SparseCategoricalCrossentropy)
    y_spec = live.SPEC["y"] if sparse else live.tf.TensorSpec([None, *model.output_shape])
    keras_loss = getattr(live.tf.keras.losses, type(loss).__name__)(**keras_settings(loss))
    report = live.tb.doctor(
        lambda: live.wrapped(live.tb.to_keras(model), keras_loss, (live.SPEC["x"], y_spec)), clients
    )
    assert report.kinds == kinds


def test_a_live_model_keeps_its_weights_and_takes_datasets(live):
    model = flat(live, live.layers.BatchNormalization(), live.layers.Dense(10, "softmax"))
    before = model.get_weights()
    dataset = live.tf.data.Dataset.from_tensor_slices(live.cohort()[0][0])
    assert live.tb.doctor(model, {"a": dataset.batch(3)}).kinds == ["statistics-left-behind"]
    assert "Batch the examples first" in str(live.tb.doctor(model, [dataset]))
    assert all(map(np.array_equal, model.get_weights(), before))


def test_starting_weights_are_examined_and_not_kept(live):
    model, sure = (flat(live, live.layers.Dense(10, "softmax")) for _ in range(2))
    sure.layers[-1].bias.assign(40 * np.eye(10)[0])
    assert live.tb.doctor(model, live.cohort(), sure).kinds == ["clipped-gradient", "no-gradient"]
    assert not model.get_weights()[-1].any()
    with pytest.raises(ri.InputError, match=r"expected shape \(784, 10\)"):
        live.tb.doctor(model, weights=flat(live, live.layers.Dense(9)))


def test_a_model_that_predicts_class_numbers_is_examined_without_its_loss(live):
    class Numbering(live.Model003):
        def forward_pass(self, batch, training=True):
            output = super().forward_pass(batch, training)
            return output._replace(predictions=live.tf.argmax(output.predictions, 1))

    good, bad = live.cohort()
    bad[0]["y"][3] = 12
    report = live.tb.doctor(Numbering(repaired=True), [good, bad])
    (cause,) = report.causes
    assert (cause.kind, cause.where) == ("forward-pass-fails", ("client 1",))
    assert "label value of 12" in cause.evidence and "not recognized" in str(report)


def test_other_keras_models(live):
    keras, tokens = live.tf.keras, np.arange(12).reshape(4, 3)
    text = [keras.Input(3), keras.layers.Embedding(9, 2), keras.layers.Flatten()]
    model = keras.Sequential([*text, keras.layers.Dense(1, "sigmoid")])
    model.compile(loss="binary_crossentropy")
    assert live.tb.doctor(model, [[(tokens, np.arange(4) % 2)]]).kinds == ["tokens-out-of-range"]
    assert live.tb.doctor(model, loss=SPARSE).kinds == ["one-output-softmax"]
    assert "labels are not checked" in str(live.tb.doctor(model, loss="hinge"))
    with pytest.raises(ri.InputError, match="TFF's optimizers"):
        live.tb.doctor(model, client_optimizer=keras.optimizers.SGD())
    with pytest.raises(ri.InputError, match=r"refimpl\.doctor"):
        live.tb.doctor(ri.zoo.mlp())


def test_diff_reads_keras_and_tff_and_names_stock_tffs_statistics(live):
    layers = [ri.Conv2D(2, 5, 4), ri.BatchNormalization(), ri.Flatten(), ri.Dense(10, "softmax")]
    model = ri.Model(layers, (28, 28, 1))
    with pytest.warns(UserWarning, match="Batch Normalization"):
        process = live.fed_avg(lambda: live.wrapped(live.tb.to_keras(model)))
    start, backend = process.initialize(), ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.02)))
    assert ri.diff(live.tb.to_keras(model), start).verdict == "same"

    ours = backend.next(backend.initialize(), live.cohort()).state
    report = ri.diff(ours, process.next(start, live.cohort()).state)
    assert report.kinds == ["statistics-left-behind"]
    assert [tensor.verdict for tensor in report.tensors].count("different") == 2


def statistics_model(trainable=True):
    layers = [ri.Flatten(), ri.Dense(4), ri.BatchNormalization(trainable=trainable), ri.Dense(10)]
    return ri.Model([*layers, ri.Softmax()], (28, 28, 1))


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("moving_variance", -0.026, "negative-variance"),
        ("moving_variance", np.inf, "non-finite"),
        ("moving_mean", np.nan, "non-finite"),
        ("moving_mean", -0.026, None),
        ("moving_variance", 0.0, None),
    ],
)
def test_both_doctors_name_a_statistic_that_cannot_be(live, trainable, name, value, kind):
    model = statistics_model(trainable)
    weights = ri.initial_weights(model)
    weights[f"batch_normalization/{name}"][1] = value
    keras_model = live.tb.to_keras(model)
    keras_model.set_weights(weights.to_list())
    for report in (
        ri.doctor(ri.FedAvg(model, ri.SGD(1e-6)), live.cohort() if kind else None, weights),
        live.tb.doctor(keras_model),
    ):
        named = [(cause.kind, place) for cause in report.faults for place in cause.where]
        assert [found for found, _ in named] == ([kind] if kind else [])
        assert all(f"batch_normalization/{name}" in place for _, place in named)


def test_weights_that_fail_only_in_inference_are_found_whatever_their_name(live):
    class Standardize(live.layers.Layer):
        def build(self, shape):
            self.spread = self.add_weight("spread", (), initializer="zeros", trainable=False)

        def call(self, x, training=False):
            return x if training else x / self.spread

    model = flat(live, live.layers.Dense(10), Standardize(), live.layers.Softmax())
    (cause,) = live.tb.doctor(model, live.cohort()).causes
    assert cause.kind == "non-finite" and "inference mode" in cause.evidence


@pytest.mark.filterwarnings("ignore:Batch Normalization")
@pytest.mark.parametrize(("trainable", "kinds"), [(True, ["statistics-left-behind"]), (False, [])])
def test_only_a_batch_norm_that_trains_leaves_statistics_behind(live, trainable, kinds):
    model = statistics_model(trainable)
    assert ri.doctor(ri.FedAvg(model, statistics="frozen"), live.cohort()).kinds == kinds
    report = live.tb.doctor(lambda: live.wrapped(live.tb.to_keras(model)), live.cohort())
    assert report.kinds == kinds

    x = live.tf.keras.Input((28, 28, 1))
    base = live.tb.to_keras(statistics_model())
    in_fixed_mode = live.tf.keras.Model(x, base(x, training=trainable))
    assert live.tb.doctor(in_fixed_mode, live.cohort()).kinds == kinds


@pytest.mark.parametrize("reduction", ["auto", "sum", "none"])
@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize("name", ["CategoricalCrossentropy", "SparseCategoricalCrossentropy"])
def test_labels_that_do_not_fit_the_loss_hide_no_other_fault(live, name, one_hot, reduction):
    loss = getattr(live.tf.keras.losses, name)(from_logits=True, reduction=reduction)
    x, y = live.cohort()[0][0].values()
    y = np.eye(10, dtype="float32")[y[:, 0]] if one_hot else y
    spec = (live.SPEC["x"], live.tf.TensorSpec([None, y.shape[1]], y.dtype))

    def model_fn():
        layers = [live.layers.Dense(4, **ZEROS), live.layers.Dense(10), live.layers.Softmax()]
        return live.wrapped(flat(live, *layers), loss, spec)

    report = live.tb.doctor(model_fn, [[(x, y)]])
    assert set(report.kinds) - {"label-form"} == {"from-logits-on-probabilities", "zero-kernel"}
    places = [cause.where for cause in report.faults if cause.kind == "label-form"]
    fits = one_hot == (name == "CategoricalCrossentropy")
    assert places == ([] if fits else [("input_spec",), ("client 0",)])


@pytest.mark.parametrize("reduction", ["auto", "sum"])
@pytest.mark.parametrize("outputs", [2, 3, 16, 32])
@pytest.mark.parametrize(
    "loss", [ri.MeanSquaredError(), ri.BinaryCrossentropy(True), ri.CategoricalCrossentropy(True)]
)
def test_losses_that_are_linear_in_one_hot_labels_are_told_apart(live, loss, outputs, reduction):
    name = type(loss).__name__
    keras_loss = getattr(live.tf.keras.losses, name)(**keras_settings(loss), reduction=reduction)
    x, y = live.cohort()[0][0].values()
    model = flat(live, live.layers.Dense(outputs))
    (cause,) = live.tb.doctor(model, [[(x, y)]], loss=keras_loss).causes
    assert cause.evidence.startswith(f"{name} takes {outputs} values a row")


def test_a_model_that_cannot_run_on_its_input_spec_gets_a_report(live):
    spec = (live.tf.TensorSpec([None, 784]), live.SPEC["y"])
    report = live.tb.doctor(lambda: live.wrapped(flat(live, live.layers.Dense(10)), spec=spec))
    (cause,) = report.faults
    assert cause.kind == "forward-pass-fails"
    assert "expected shape=(None, 28, 28, 1)" in cause.evidence


@pytest.mark.parametrize("declared_size", [4, None])
def test_a_stateful_model_with_a_fixed_batch_size(live, declared_size):
    tf = live.tf
    rng = np.random.default_rng(0)
    x, y = rng.random((14, 5, 3), "float32"), np.arange(14) % 3
    dataset = tf.data.Dataset.from_tensor_slices((x, y))
    spec = (tf.TensorSpec([declared_size, 5, 3]), tf.TensorSpec([declared_size], tf.int64))

    def network():
        gru = live.layers.GRU(8, stateful=True, batch_input_shape=(4, 5, 3))
        return tf.keras.Sequential([gru, live.layers.Dense(3, "softmax")])

    def model_fn():
        return live.wrapped(network(), spec=spec)

    report = live.tb.doctor(model_fn, [dataset.batch(4, drop_remainder=True)])
    assert report.verdict == "healthy" and "not recognized" not in str(report)
    short_batch = "input-shape" if declared_size else "forward-pass-fails"
    assert live.tb.doctor(model_fn, [dataset.batch(4)]).kinds == [short_batch]

    model = network()
    report = live.tb.doctor(model, ri.Examples(x, y))
    assert (report.verdict, report.examined) == ("healthy", "the model and 12 examples of 1 client")
    assert not model.layers[0].states[0].numpy().any()
