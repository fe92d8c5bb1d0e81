import json
import re

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings

import refimpl as ri
from parity_tests import small, strategies
from parity_tests.doctor.planting import PLANTERS
from parity_tests.doctor.survey import on_digits, on_writers, tally
from refimpl.cli.main import main

EXAMPLES = settings().max_examples // 6
DIGITS = ri.load_digits()[:60]
CNN = ri.zoo.cnn((8, 8, 1))


# The other causes that a planted fault truly brings with it.
CONSEQUENCES = {
    "zero-kernel": {"no-gradient"},
    "clipped-gradient": {"no-gradient"},
    "unscaled-pixels": {"clipped-gradient"},
}


def assert_named(kind, source, examples):
    def names_it_and_nothing_false(report):
        assert {kind} <= set(report.kinds) <= {kind, *CONSEQUENCES.get(kind, ())}

    assert tally(kind, source, examples, names_it_and_nothing_false).total() == examples


@pytest.mark.parametrize("kind", PLANTERS)
def test_each_fault_is_named_in_random_models(kind):
    assert_named(kind, on_digits(), EXAMPLES)


def test_healthy_problems_raise_no_alarm():
    assert set(tally(None, on_digits(), 4 * EXAMPLES)) == {"healthy"}


@pytest.mark.real_data
def test_each_fault_and_no_false_alarm_on_real_writers(data_folder):
    source = on_writers(data_folder)
    for kind in PLANTERS:
        assert_named(kind, source, EXAMPLES // 3)
    assert set(tally(None, source, EXAMPLES)) == {"healthy"}


@given(strategies.recipes("float32"), strategies.cohort_sizes, strategies.seeds)
def test_any_recipe_gets_a_report_and_stuck_arrays_have_no_gradient(recipe, sizes, seed):
    rng = np.random.default_rng(seed)
    weights = strategies.random_weights(recipe.model, rng)
    cohort = strategies.random_cohort(recipe, sizes, rng)
    report = ri.doctor(recipe, cohort, weights)
    assert not {"label-form", "labels-out-of-range", "input-shape"}.intersection(report.kinds)
    stuck = [name for cause in report.causes if cause.kind == "no-gradient" for name in cause.where]
    if stuck and not any(isinstance(layer, ri.Dropout) for layer in recipe.model.layers):
        batch = next(client[0] for client in cohort if client)
        gradient = small.gradient(recipe.model, weights, *batch, recipe.loss).delta
        plain = [p.name for p in recipe.model.parameters if p.name in stuck and not p.regularizer]
        assert not any(gradient[name].any() for name in plain)


def test_exactly_the_arrays_before_a_dead_relu_and_the_kernel_after_it_have_no_gradient():
    model = ri.Model([ri.Flatten(), ri.Dense(4, "relu"), ri.Dense(10, "softmax")], (8, 8, 1))
    weights = ri.initial_weights(model)
    weights["dense/bias"][:] = -100
    (cause,) = ri.doctor(model, DIGITS, weights).causes
    assert cause.kind == "no-gradient"
    assert cause.where == ("dense/kernel", "dense/bias", "dense_1/kernel")


@pytest.mark.parametrize("name", ["cnn", "mlp", "softmax"])
def test_the_zoo_is_healthy(name):
    assert ri.doctor(ri.zoo.MODELS[name]((8, 8, 1)), DIGITS).verdict == "healthy"


def test_the_first_client_batch_and_layer_that_overflow_are_found():
    layers = [ri.Dense(1, use_bias=False, name=name) for name in ("fine", "huge", "after")]
    recipe = ri.FedSGD(ri.Model(layers, (1,)), ri.SGD(0.0), loss=small.MSE)
    clients = {"a": [small.rows(2)], "b": [small.rows(0), small.rows(2), small.rows(2, x=1e20)]}
    report = ri.doctor(recipe, clients, [[[1]], [[1e20]], [[1e-20]]])
    (cause,) = report.faults
    assert cause.evidence == "First at client 'b', batch 2, in the output of huge."


def test_a_step_that_overflows_is_blamed_on_its_own_batch():
    recipe = ri.FedAvg(small.line("float32"), ri.SGD(1e38), loss=small.MSE)
    for batches in ([small.rows(1, y=9)], [small.rows(1, y=9)] * 2):
        (cause,) = ri.doctor(recipe, [batches], [[[0]]]).faults
        assert re.search("batch 0, in .* after its step", cause.evidence)


def test_a_missing_value_is_found_beyond_the_clients_that_train():
    x = DIGITS.x.copy()
    x[47, 2, 2] = np.nan
    report = ri.doctor(CNN, [DIGITS, DIGITS, ri.Examples(x, DIGITS.y)], trial_clients=1)
    assert report.causes[0].evidence == "First at client 2, batch 2, in row 7 of x."
    assert "checked on 1 client." in str(report)


@pytest.mark.parametrize(
    ("last", "loss", "bias"),
    [
        (ri.Dense(2, "softmax"), ri.SparseCategoricalCrossentropy(), [0, 30]),
        (ri.Dense(1, "sigmoid"), ri.BinaryCrossentropy(), [30]),
    ],
)
def test_the_examples_counted_as_erased_are_those_without_a_gradient(last, loss, bias):
    model, weights = ri.Model([last], (1,)), [np.zeros((1, len(bias))), bias]
    x, y = np.ones((10, 1)), (np.arange(10) >= 3).astype(int)
    assert not small.gradient(model, weights, x[:3], y[:3], loss).delta[0].any()
    report = ri.doctor(ri.FedAvg(model, loss=loss), [[(x, y)]], weights)
    assert "For 3 of 10 examples" in str(report)


def test_a_rescaling_layer_counts():
    inverted_bytes = ri.Examples(np.rint(255 - 255 * DIGITS.x), DIGITS.y)
    assert set(ri.doctor(CNN, inverted_bytes).kinds) >= {"unscaled-pixels", "inverted-pixels"}
    model = ri.Model([ri.Rescaling(-1 / 255, 1), *CNN.layers], CNN.input_shape)
    assert ri.doctor(model, inverted_bytes).verdict == "healthy"


def one_layer(*layers, shape=(8, 8, 1)):
    return ri.Model([ri.Flatten(), *layers], shape)


@pytest.mark.parametrize(
    ("kind", "subject", "clients"),
    [
        ("input-shape", CNN, ri.Examples(DIGITS.x.reshape(60, 64), DIGITS.y)),
        ("one-output-softmax", one_layer(ri.Dense(1, "softmax")), None),
        (
            "unscaled-features",
            one_layer(ri.Dense(10), shape=(3,)),
            ri.Examples(np.full((60, 3), 900), DIGITS.y),
        ),
        (
            "tokens-out-of-range",
            ri.Model([ri.Embedding(5, 2), ri.Flatten(), ri.Dense(10)], (1,)),
            ri.Examples(DIGITS.y[:, None], DIGITS.y),
        ),
        (
            "statistics-left-behind",
            ri.FedAvg(one_layer(ri.BatchNormalization(), ri.Softmax()), statistics="frozen"),
            None,
        ),
        (
            "label-form",
            ri.FedAvg(CNN, loss=ri.CategoricalCrossentropy()),
            ri.Examples(DIGITS.x, np.zeros((60, 10))),
        ),
        (
            "labels-out-of-range",
            one_layer(ri.Dense(1, "sigmoid")),
            ri.Examples(DIGITS.x, DIGITS.y % 2 * 2 - 1),
        ),
    ],
)
def test_other_faults(kind, subject, clients):
    assert ri.doctor(subject, clients).kinds == [kind]


def test_nan_in_the_starting_weights_is_named():
    weights = dict(ri.initial_weights(CNN).items())
    weights["dense/bias"][3] = np.nan
    (cause,) = ri.doctor(CNN, DIGITS, weights).causes
    assert (cause.kind, cause.where) == ("non-finite", ("dense/bias",))


@pytest.mark.parametrize(
    ("name", "value", "kind"),
    [
        ("batch_normalization/moving_variance", -1e-6, "negative-variance"),
        ("batch_normalization/moving_mean", np.nan, "non-finite"),
        ("dense/kernel", np.inf, "non-finite"),
    ],
)
def test_bad_values_are_named_in_arrays_that_do_not_train(name, value, kind):
    model = one_layer(ri.Dense(4, trainable=False), ri.BatchNormalization(), ri.Dense(10))
    weights = ri.initial_weights(model)
    weights[name].flat[0] = value
    (cause,) = ri.doctor(model, DIGITS, weights).faults
    assert (cause.kind, cause.where) == (kind, (name,))


def test_warnings_pass_and_faults_fail():
    warned = ri.doctor(CNN, {"<b>": DIGITS[:0], "full": DIGITS})
    assert (warned.verdict, warned.ok, warned.faults) == ("warnings", True, ())
    assert json.loads(json.dumps(warned.to_dict()))["causes"][0]["severity"] == "warning"
    assert "<b>" not in warned._repr_html_() and "&lt;b&gt;" in warned._repr_html_()
    with pytest.raises(AssertionError, match="No client has any examples"):
        ri.doctor(CNN, [[], []]).assert_ok()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((lambda: None,), "tff_backend.doctor"),
        ((CNN, []), "at least one"),
        ((CNN, 3), "a list or mapping of clients"),
        ((CNN, [3]), "a list of batches"),
        ((CNN, [(DIGITS.x, DIGITS.y)]), r"a pair \(x, y\)"),
        ((CNN, DIGITS, [np.zeros(3)]), "6 arrays"),
    ],
)
def test_bad_input_is_refused_clearly(arguments, words):
    with pytest.raises(ri.InputError, match=words):
        ri.doctor(*arguments)


@pytest.mark.parametrize(
    ("line", "status", "verdict"),
    [("", 0, "healthy"), ("--client-rate 50", 1, "faulty"), ("--clients 900", 0, "warnings")],
)
def test_the_command(line, status, verdict):
    result = CliRunner().invoke(main, ["doctor", "--json", "--trial-clients=2", *line.split()])
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (status, verdict)
