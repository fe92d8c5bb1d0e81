"""`doctor` on a model whose layers and loss it cannot see."""

import numpy as np
import pytest

import refimpl as ri

RNG = np.random.default_rng(0)
VOCABULARY = 7
START = {
    "table": RNG.normal(size=(VOCABULARY, 4)).astype("f"),
    "head": RNG.normal(size=(VOCABULARY, 4)).astype("f"),  # PyTorch's layout
    "bias": np.zeros(VOCABULARY, "f"),
}


def next_token(weights, x, y):
    """Per-token outputs, from a mapping of inputs."""
    hidden = weights["table"][x["tokens"]]
    logits = hidden @ weights["head"].T + weights["bias"]
    p = np.exp(logits - logits.max(-1, keepdims=True))
    dz = (p / p.sum(-1, keepdims=True) - np.eye(VOCABULARY)[y]) * x["mask"][..., None] / y.size
    table = np.zeros_like(weights["table"])
    np.add.at(table, x["tokens"], dz @ weights["head"])
    return {"table": table, "head": np.einsum("btv,bth->vh", dz, hidden), "bias": dz.sum((0, 1))}


def batch(rows, length=5):
    tokens, y = RNG.integers(VOCABULARY, size=(2, rows, length))
    return {"tokens": tokens, "mask": np.ones((rows, length)), "name": np.full(rows, "é")}, y


def clients():
    return {"a": [batch(3), batch(1, 9)], "b": [batch(0), batch(4), batch(2)]}


def examine(gradient=next_token, cohort=None, start=START, **settings):
    recipe = ri.FedAvg(ri.ExternalModel(gradient, start), ri.SGD(0.1), **settings)
    return ri.doctor(recipe, cohort or clients())


def changed(**changes):
    def gradient(weights, x, y):
        gradients = next_token(weights, x, y)
        return gradients | {name: change(gradients[name]) for name, change in changes.items()}

    return gradient


def least_squares(weights, x, y):
    return [2 * x.T @ np.nan_to_num(x @ weights[0] - y) / len(x)]


def test_a_sound_model_is_healthy_and_the_report_says_what_was_not_checked():
    report = examine()
    assert report.verdict == "healthy" and "10 examples of 2 clients" in report.examined
    assert "Not checked" in report.notes[0] and "labels" in report.notes[0]


@pytest.mark.parametrize("make", [lambda model: model, ri.FedSGD, ri.MimeLite])
def test_a_bare_model_or_any_recipe_will_do_with_or_without_clients(make):
    given = make(ri.ExternalModel(next_token, START))
    assert ri.doctor(given, clients()).verdict == "healthy"
    assert "Nothing was trained" in ri.doctor(given).notes[-1]


def test_nothing_is_assumed_about_scale_labels_or_zero_weights():
    def rescaling(weights, x, y):
        flat = x.reshape(len(x), -1) / 255
        hidden = flat @ weights[1].T  # the last layer comes first, and starts at zero
        error = (hidden @ weights[0].T - y[:, None]) / len(x)
        return [error.T @ hidden, (error @ weights[0]).T @ flat]

    start = [np.zeros((1, 3)), RNG.normal(size=(3, 64)) / 8]
    raw = ri.Examples(255 - 255 * ri.load_digits().x[:10], np.full(10, -3.5))
    assert ri.doctor(ri.ExternalModel(rescaling, start), [raw]).verdict == "healthy"


def test_empty_clients_are_a_warning_unless_all_are():
    report = examine(cohort=clients() | {"c": [], "d": [batch(0)]})
    assert report.verdict == "warnings" and report.causes[0].where == ("client 'c'", "client 'd'")
    assert [cause.kind for cause in examine(cohort=[[]]).faults] == ["empty-client"]


def test_bad_starting_weights_are_found():
    (cause,) = examine(start=START | {"bias": START["bias"] + np.inf}).causes
    assert (cause.kind, cause.where) == ("non-finite", ("bias",))
    assert examine(start=START | {"bn.running_var": -np.ones(2, "f")}).kinds == [
        "negative-variance"
    ]


def test_missing_data_is_located():
    cohort = clients()
    cohort["b"][2][0]["mask"][1, 0] = np.nan
    (cause,) = examine(cohort=cohort).faults
    assert "client 'b', batch 2, in row 1 of x['mask']" in cause.evidence


def test_missing_data_that_the_model_masks_is_a_warning_that_hides_no_fault():
    model = ri.ExternalModel(least_squares, [np.zeros(2)])
    masked = [(np.eye(2), np.array([1, np.nan]))]
    assert ri.doctor(model, [masked]).verdict == "warnings"
    spoiled = [(np.full((2, 2), np.nan), np.ones(2))]
    (cause,) = ri.doctor(model, [masked, spoiled]).faults
    assert "client 1, batch 0" in cause.evidence


@pytest.mark.parametrize("settings", [{}, {"gradient_clip_norm": 1.0}])
def test_a_gradient_that_is_not_finite_is_located(settings):
    def gradient(weights, x, y):
        return changed(bias=lambda g: g / (len(y) != 2))(weights, x, y)

    (cause,) = examine(gradient, **settings).causes
    assert "client 'b', batch 2, in the gradient of array bias" in cause.evidence


def test_a_loss_that_is_not_finite_is_found_but_a_missing_one_is_no_fault():
    assert examine(lambda *given: ri.BatchResult(next_token(*given))).verdict == "healthy"
    (cause,) = examine(lambda *given: ri.BatchResult(next_token(*given), np.nan)).causes
    assert "batch 0, in the loss" in cause.evidence and "No step" in cause.fix


def test_a_rate_that_overflows_is_found():
    recipe = ri.FedAvg(ri.ExternalModel(least_squares, [np.ones(2, "f")]), ri.SGD(1e20))
    (cause,) = ri.doctor(recipe, [[(np.eye(2), np.zeros(2))] * 4]).causes
    assert "batch 1, in array 0 after its step" in cause.evidence and "rate" in cause.fix


def test_arrays_that_never_get_a_gradient():
    (cause,) = examine(changed(table=np.zeros_like)).faults
    assert (cause.kind, cause.where) == ("no-gradient", ("table",))
    assert examine(changed(bias=np.zeros_like)).verdict == "warnings"
    still = ri.ExternalModel(lambda weights, x, y: [np.zeros(2)], [np.ones(2)])
    assert ri.doctor(still, clients()).verdict == "faulty"
    frozen = examine(changed(table=lambda g: None))
    assert frozen.verdict == "healthy" and "not trained: table" in frozen.notes[0]


def test_statistics_that_are_left_behind_are_a_warning():
    def measuring(weights, x, y):
        return ri.BatchResult(next_token(weights, x, y), statistics={"mean": np.ones(2)})

    start = START | {"mean": np.zeros(2, "f")}
    assert examine(measuring, start=start).verdict == "healthy"
    assert examine(measuring, start=start, statistics="frozen").kinds == ["statistics-left-behind"]


@pytest.mark.parametrize(("client", "index"), [("a", 0), ("b", 2)])
def test_a_function_that_raises_is_located_and_other_clients_still_train(client, index):
    cohort = clients()
    cohort[client][index][0]["tokens"][0, 0] = VOCABULARY
    report = examine(changed(table=np.zeros_like), cohort)
    assert report.kinds == ["forward-pass-fails", "no-gradient"]
    assert f"client '{client}', batch {index}" in report.causes[0].evidence
    assert "IndexError" in report.causes[0].evidence and "round" not in report.causes[0].evidence


def test_a_wrong_result_or_a_reset_that_raises_is_reported():
    (cause,) = examine(changed(head=np.transpose)).causes
    assert "array head: expected shape (7, 4), got (4, 7)" in cause.evidence
    model = ri.ExternalModel(next_token, START, reset=lambda: 1 / 0)
    assert "ZeroDivisionError" in ri.doctor(model, clients()).faults[0].evidence


def test_fields_of_unequal_rows_are_a_fault():
    x, y = batch(3)
    (cause,) = examine(cohort=[[(x | {"mask": x["mask"][:2]}, y)]]).causes
    assert cause.kind == "label-form" and "x['mask'] has shape (2, 5)" in cause.evidence


def test_a_model_with_layers_refuses_text():
    with pytest.raises(ri.InputError, match=r"client 'a', batch 0, x.*Encode text"):
        ri.doctor(ri.Model([ri.Dense(2, "softmax")], (5,)), clients())
