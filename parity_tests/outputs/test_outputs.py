"""Right ports pass, wrong ones do not, and a setting that is named is the true one.

pytorch_cnn.npz holds what PyTorch 2.13 gave for this Sequential, with random weights:
stem Conv2d(3, 4, 3, 2, 1), bn BatchNorm2d(4), act LeakyReLU(), max MaxPool2d(3, 2, 1),
mean AvgPool2d(3, 1, 1), flat Flatten(), drop Dropout(0.25), fc Linear(16, 5).
"""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.files.samples import BRANCHES, EVERY_IMAGE_LAYER, RECURRENT, weights_of
from refimpl.checking.outputs import thresholds
from refimpl.cli.main import main

RECORDED = dict(np.load(Path(__file__).with_name("pytorch_cnn.npz")))
X = RECORDED["x"]
RIGHT = {
    "conv": [ri.ZeroPadding2D(1), ri.Conv2D(4, 3, 2)],
    "norm": [ri.BatchNormalization(epsilon=1e-5)],
    "leaky": [ri.LeakyReLU(0.01)],
    "max": [ri.MaxPooling2D(3, 1, "same"), ri.MaxPooling2D(1, 2)],
    "mean": [ri.ZeroPadding2D(1), ri.AveragePooling2D(3, 1)],
    "head": [ri.Flatten(), ri.Dropout(0.25), ri.Dense(5)],
}
NAIVE = {
    "conv": [ri.Conv2D(4, 3, 2, "same")],
    "norm": [ri.BatchNormalization()],
    "leaky": [ri.LeakyReLU()],
    "max": [ri.MaxPooling2D(3, 2, "same")],
    "mean": [ri.AveragePooling2D(3, 1, "same")],
}


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(thresholds, "MOST_PASSES", 400)


def under(prefix):
    return {n.partition("/")[2]: it for n, it in RECORDED.items() if n.startswith(f"{prefix}/")}


def port(**changes):
    return ri.Model([it for part in (RIGHT | changes).values() for it in part], (8, 8, 3))


def keras_weights():
    kernel, *middle, _, last, bias = under("state").values()
    last = last.reshape(5, 4, 2, 2).transpose(2, 3, 1, 0).reshape(16, 5)
    return [kernel.transpose(2, 3, 1, 0), *middle, last, bias]


def compare(model, case="eval", layers=None, **options):
    return ri.compare_outputs(model, keras_weights(), X, RECORDED[case], layers, **options)


def test_the_right_port_is_the_same_in_every_layer():
    report = compare(port(), layers=under("eval"))
    assert (report.verdict, report.causes, report.first_layer) == ("same", (), None)
    assert [row.name for row in report.layers] == [*under("eval"), "output"]
    assert ri.compare_outputs(port(), under("state"), X, RECORDED["eval"], layout="pytorch").ok


@pytest.mark.parametrize(
    ("changes", "kind", "words", "theirs", "ours"),
    [
        ({"conv": NAIVE["conv"]}, "padding-side", "both sides", "stem", "conv2d"),
        ({"norm": NAIVE["norm"]}, "epsilon", "=1e-05 in", "bn", "batch_normalization"),
        ({"leaky": NAIVE["leaky"]}, "leaky-slope", "=0.01 in", "act", "leaky_re_lu"),
        ({"max": NAIVE["max"]}, "padding-side", "both sides", "max", "max_pooling2d"),
        ({"mean": NAIVE["mean"]}, "padding-side", "counted", "mean", "average_pooling2d"),
        (
            {"max": [ri.ZeroPadding2D(1, name="zeros"), ri.MaxPooling2D(3, 2)]},
            *("padding-side", "leaves out", "max", "zeros"),
        ),
    ],
)
def test_one_wrong_setting_is_named_with_its_layer(changes, kind, words, theirs, ours):
    for layers, first in ((None, ours), (under("eval"), theirs)):
        report = compare(port(**changes), layers=layers)
        assert (report.verdict, report.first_layer, report.explained) == ("different", first, True)
        (cause,) = report.causes
        assert (cause.kind, cause.where[0]) == (kind, ours)
        assert words in cause.evidence


@pytest.mark.parametrize(
    ("case", "kind", "words"),
    [
        ("bgr", "channel-order", "BGR"),
        ("imagenet", "input-scaling", "(x - mean) / std"),
        ("standardized", "input-scaling", "x * 3.245"),
        ("batch_statistics", "training-mode", "batch's own"),
        ("log_softmax", "last-activation", "log_softmax in place of logits"),
    ],
)
def test_what_the_source_did_is_named_alone_and_beside_keras_defaults(case, kind, words):
    (cause,) = compare(port(), case).causes
    assert (cause.kind, words in cause.evidence) == (kind, True)
    report = compare(port(**NAIVE), case)
    assert set(report.kinds) == {kind, "padding-side", "epsilon", "leaky-slope"}
    assert report.explained


def test_dropout_shows_in_the_layers_though_it_cannot_be_replayed():
    report = compare(port(), "train", under("train"))
    assert (report.kinds, report.first_layer, report.explained) == (["training-mode"], "bn", False)
    assert "rate of 0.25" in report.causes[1].evidence
    assert compare(port(), "train").causes == ()


def test_a_fault_that_is_no_setting_gets_a_layer_and_no_cause():
    report = compare(port(leaky=[ri.Activation("gelu")]), layers=under("eval"))
    assert (report.verdict, report.causes, report.first_layer) == ("different", (), "act")
    weights = keras_weights()
    weights[-1] = weights[-1] + np.float32([0, 0, 1e-4, 0, 0])
    report = ri.compare_outputs(port(), weights, X, RECORDED["eval"])
    assert (report.verdict, report.causes) == ("different", ())


def test_one_wrong_value_in_a_layer_counts_and_an_unrelated_array_does_not():
    layers = under("eval") | {"other": X[:, :, :4, :4] + 5, "larger": X + 5}
    report = compare(port(), layers=layers)
    assert report.ok
    assert "other, larger" in report.notes[0]
    layers["bn"] = layers["bn"].copy()
    layers["bn"][2, 3, 3, 3] += 0.01
    assert compare(port(), layers=layers).first_layer == "bn"


def test_a_source_that_pads_as_keras_does_is_named_too():
    x = np.moveaxis(X, 1, -1)
    outputs = ri.predict(port(conv=NAIVE["conv"]), keras_weights(), x)
    (cause,) = ri.compare_outputs(port(), keras_weights(), x, outputs).causes
    assert "Keras's padding='same'" in cause.evidence


def test_a_sequence_of_open_length_is_padded_by_its_own():
    model = ri.Model([ri.Conv1D(2, 3, 2, "same")], (None, 1))
    kernel, bias = weights_of(model)
    x = np.random.default_rng(0).normal(size=(2, 6, 1))
    padded = np.pad(x[..., 0], [(0, 0), (1, 1)])
    outputs = np.stack([padded[:, at : at + 3] @ kernel[:, 0] + bias for at in (0, 2, 4)], axis=-1)
    assert ri.compare_outputs(model, [kernel, bias], x, outputs).kinds == ["padding-side"]


def test_a_confident_softmax_hides_no_gap():
    model, x = ri.Model([ri.Dense(2, "softmax", use_bias=False)], (1,)), [[1.0], [-1.0]]
    outputs = ri.predict(model, [[[0.0, 30.0]]], x)
    assert ri.compare_outputs(model, [[[0.0, 30.0]]], x, outputs).ok
    assert not ri.compare_outputs(model, [[[0.0, 31.0]]], x, outputs).ok


def test_a_batch_that_could_show_nothing_is_inconclusive():
    zeros = np.zeros((2, 8, 8, 3))
    outputs = ri.predict(port(), keras_weights(), zeros)
    report = ri.compare_outputs(port(conv=NAIVE["conv"]), keras_weights(), zeros, outputs)
    assert (report.verdict, report.ok) == ("inconclusive", False)


def test_a_dead_output_excuses_no_layer():
    weights = keras_weights()
    weights[-2] = 0 * weights[-2]
    wrong = port(leaky=[ri.Activation("sigmoid")])
    report = ri.compare_outputs(wrong, weights, X, np.tile(weights[-1], (3, 1)), under("eval"))
    assert report.verdict == "inconclusive"


def test_a_gap_just_over_the_tolerance_is_blamed_on_no_setting():
    noisy = RECORDED["eval"] + np.random.default_rng(0).normal(0, 1e-3, (3, 5))
    gap = ri.compare_outputs(port(), keras_weights(), X, noisy, tolerance=0.05).layers[-1].gap
    report = ri.compare_outputs(port(), keras_weights(), X, noisy, tolerance=0.95 * gap)
    assert (report.verdict, report.causes) == ("different", ())


def test_settings_that_the_batch_cannot_tell_apart_are_both_given():
    model = ri.Model([ri.LayerNormalization()], (4,))
    x = np.random.default_rng(0).normal(size=(5, 4))
    outputs = ri.predict(model, weights_of(model), x / 255)
    (cause,) = ri.compare_outputs(model, weights_of(model), x, outputs).causes
    assert "x / 255" in cause.evidence
    assert "cannot tell that from LayerNormalization with epsilon=65" in cause.evidence


def test_a_number_that_the_batch_does_not_settle_is_given_with_a_doubt():
    model = ri.Model([ri.LayerNormalization(epsilon=1e-12), ri.GlobalAveragePooling1D()], (2, 3))
    x = np.random.default_rng(0).normal(size=(9, 2, 3))
    outputs = ri.predict(model, weights_of(model), x * [3.0, 3.5, 4.0])
    (cause,) = ri.compare_outputs(model, weights_of(model), x, outputs).causes
    assert (cause.kind, "cannot tell that from the input" in cause.evidence) == (
        "input-scaling",
        True,
    )


def test_pytorchs_own_weights_are_taken_even_by_a_port_that_pads_wrongly():
    outputs = RECORDED["eval"]
    report = ri.compare_outputs(port(**NAIVE), under("state"), X, outputs, layout="pytorch")
    assert set(report.kinds) == {"padding-side", "epsilon", "leaky-slope"}


def test_a_tolerance_admits_16_bits_and_still_no_wrong_port():
    outputs = RECORDED["eval"].astype(np.float16)
    strict = ri.compare_outputs(port(), keras_weights(), X, outputs)
    assert (strict.ok, strict.causes, "tolerance" in strict.notes[-1]) == (False, (), True)
    assert ri.compare_outputs(port(), keras_weights(), X, outputs, tolerance=2e-3).ok
    wrong = port(conv=NAIVE["conv"])
    report = ri.compare_outputs(wrong, keras_weights(), X, outputs, tolerance=2e-3)
    assert report.kinds == ["padding-side"]


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (EVERY_IMAGE_LAYER, np.random.default_rng(0).normal(size=(4, 9, 8, 2))),
        (BRANCHES, {"left": X[0, 0, :, :3], "right": X[1, 0, :, :3]}),
        (RECURRENT, np.array([[1, 2, 3, 6, 0], [4, 4, 5, 0, 0]])),
    ],
)
def test_any_model_agrees_with_itself_and_not_with_other_weights(model, x):
    weights = weights_of(model)
    assert ri.compare_outputs(model, weights, x, ri.predict(model, weights, x)).ok
    others = weights.map(lambda array: 1.01 * array)
    report = ri.compare_outputs(model, weights, x, ri.predict(model, others, x))
    assert (report.verdict, report.causes) == ("different", ())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"outputs": RECORDED["eval"].T}, r"outputs: expected shape \(3, 5\)"),
        ({"outputs": RECORDED["eval"] * np.nan}, "outputs: expected finite"),
        ({"x": X[:0]}, "no rows"),
        ({"x": X * np.inf}, "NaN or Inf"),
        ({"layers": [X]}, "a mapping"),
        ({"layers": {"bn": "text"}}, r"layers\['bn'\]"),
        ({"tolerance": 5}, "tolerance"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises(ri.InputError, match=words):
        ri.compare_outputs(
            port(), keras_weights(), **{"x": X, "outputs": RECORDED["eval"]} | change
        )


def test_the_command_reads_a_batch_and_exits_by_the_verdict(tmp_path, monkeypatch):
    def run(model):
        ri.save_model("port.keras", model, keras_weights())
        return CliRunner().invoke(main, ["outputs", "port.keras", "batch.npz", "--json"])

    monkeypatch.chdir(tmp_path)
    np.savez("batch.npz", x=X, outputs=RECORDED["eval"], **under("eval"))
    assert run(port()).exit_code == 0
    result = run(port(leaky=NAIVE["leaky"]))
    assert (result.exit_code, json.loads(result.stdout)["first_layer"]) == (1, "act")
    np.savez("state.npz", **under("state"))
    line = "outputs port.keras batch.npz --weights state.npz --layout pytorch"
    assert "leaky-slope" in CliRunner().invoke(main, line.split()).output
    np.savez("batch.npz", x=X)
    result = run(port())
    assert (result.exit_code, "the arrays x and outputs" in result.output) == (2, True)
