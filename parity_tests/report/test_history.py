import functools
import math
import pickle
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from hypothesis import given, strategies as st

import refimpl as ri
from parity_tests.report.runs import CLIENTS, DIGITS, MODEL, RECIPE, run, ward, wards
from refimpl.report import gap_charts, history as history_module, round_detail
from refimpl.report.history import History, Record
from refimpl.report.incidents import MAX_NAMED, summarize
from refimpl.report.names import short_names

NORMED = ri.Model(
    [
        ri.Flatten(),
        ri.Dense(6, trainable=False),
        ri.BatchNormalization(),
        ri.Dropout(0.3),
        ri.Dense(10, "softmax"),
    ],
    input_shape=(8, 8, 1),
    dtype="float64",
)


def vector(weights, names):
    return np.concatenate([weights[name].ravel() for name in names])


def one_round(recipe=RECIPE, clients=CLIENTS, **batching):
    backend, cohort = ri.NumpyBackend(recipe), ri.sample_cohort(clients, **batching)
    state = backend.initialize()
    return backend, state, cohort, backend.next(state, cohort)


def shown_rounds(history):
    return [int(frame.name) for frame in history.figures()["updates"].frames]


@pytest.mark.parametrize(
    "recipe",
    [
        RECIPE,
        ri.FedAvg(NORMED, ri.Adam(0.01), ri.Yogi(0.1)),
        ri.FedProx(MODEL, proximal_strength=1.0),
        ri.FedSGD(MODEL),
        ri.MimeLite(MODEL, ri.SGD(0.1, momentum=0.9)),
    ],
    ids=["plain", "statistics", "FedProx", "FedSGD", "MimeLite"],
)
def test_sizes_angles_and_distances_are_those_of_the_real_updates(recipe):
    backend, state, cohort, result = one_round(recipe)
    made, _ = round_detail.replay_round(backend, state, cohort, result, None)
    for client_path, update in zip(
        made.clients, backend.client_updates(state, cohort), strict=True
    ):
        names = update.delta.names
        move = -vector(update.delta, names)
        step = vector(result.state.weights, names) - vector(state.weights, names)
        size = np.linalg.norm(move)
        assert client_path.path[0] == (0, 0)
        assert client_path.size == pytest.approx(size)
        assert client_path.agreement == pytest.approx(move @ step / size / np.linalg.norm(step))
        back = math.dist(client_path.path[-1], (made.step, 0))
        assert back == pytest.approx(np.linalg.norm(move - step))


def test_a_path_passes_through_the_weights_after_each_batch():
    backend, state, cohort, result = one_round()
    path = round_detail.replay_round(backend, state, cohort, result, None)[0].clients[0].path
    assert len(path) == len(cohort["a"]) + 1
    for steps, point in enumerate(path):
        (update,) = backend.client_updates(state, [cohort["a"][:steps]])
        moved = np.linalg.norm(vector(update.delta, update.delta.names))
        assert math.hypot(*point) == pytest.approx(moved)


def test_edited_updates_are_shown_as_they_were_sent():
    backend, state, cohort, _ = one_round()
    a, b, _ = backend.client_updates(state, cohort)
    updates = [a, replace(b, delta=a.delta.map(lambda array: -0.5 * array))]
    history = History(RECIPE)
    history.add(state, cohort, backend.server_update(state, updates), updates=updates)
    sizes, agreements = history.figures()["updates"].data
    assert sizes.y[1] == pytest.approx(sizes.y[0] / 2, rel=1e-4)
    assert agreements.y == (1, -1)


def test_curves_hold_the_results_own_numbers():
    _, state, cohort, result = one_round()
    history = History(RECIPE)
    history.add(state, cohort, result, tff=replace(result, client_learning_rate=0.25))
    figures = history.figures()
    assert {line.name: line.y for line in figures["client_rate"].data} == {
        "NumPy": (0.1,),
        "TFF": (0.25,),
    }
    assert figures["loss"].data[0].y[0] == pytest.approx(result.metrics["loss"])


def test_labels_are_each_clients_shares():
    expected = [np.bincount(own.y, minlength=10) / len(own) for own in CLIENTS.values()]
    np.testing.assert_allclose(run().figures()["labels"].data[0].z, expected, atol=5e-4)


@pytest.mark.parametrize(
    ("loss", "y", "has_labels"),
    [
        (ri.MeanSquaredError(), [[0.5], [7.0]], False),
        (ri.BinaryCrossentropy(True), [[0], [1]], True),
        (ri.CategoricalCrossentropy(True), [[0, 1], [1, 0]], True),
    ],
)
def test_other_losses(loss, y, has_labels):
    recipe = ri.FedAvg(ri.Model([ri.Dense(len(y[0]))], input_shape=(1,)), loss=loss)
    _, *round = one_round(recipe, {0: ri.Examples(np.ones((2, 1)), y)})
    history = History(recipe)
    history.add(*round)
    figures = history.figures()
    assert ("accuracy" in figures) == ("labels" in figures) == has_labels
    if has_labels:
        assert list(figures["labels"].data[0].z[0]) == [0.5, 0.5]


@pytest.mark.parametrize("planned", [None, 1500])
def test_a_long_run_keeps_few_rounds_and_spreads_them(planned):
    history = run(clients={"a": DIGITS[:2]}, rounds=1500, planned=planned)
    rounds = shown_rounds(history)
    assert history_module.MAX_SPREAD // 2 <= len(rounds) <= history_module.MAX_SPREAD + 1
    assert rounds[0] == 0
    assert rounds[-1] == 1499 if planned else rounds[-1] > 1400


def test_what_is_kept_does_not_grow_with_the_model_the_cohort_or_the_batches():
    def kept(model, clients, epochs):
        crowd = {k: DIGITS[k : k + 1] for k in range(clients)}
        backend, *round = one_round(ri.FedAvg(model), crowd, epochs=epochs)
        return len(pickle.dumps(round_detail.replay_round(backend, *round, None)[0]))

    wide = ri.Model([ri.Flatten(), ri.Dense(300), ri.Dense(10, "softmax")], input_shape=(8, 8, 1))
    assert kept(wide, 2, 1) == kept(MODEL, 2, 1)
    assert kept(MODEL, 2 * round_detail.MAX_CLIENTS, 1) < 1.02 * kept(
        MODEL, round_detail.MAX_CLIENTS, 1
    )
    assert kept(MODEL, 2, 500) <= kept(MODEL, 2, round_detail.MAX_POINTS)


def test_trouble_is_named_and_looked_into(tmp_path):
    backend, history = ri.NumpyBackend(RECIPE), History(RECIPE, rounds=100)
    broken = [(np.full((1, 8, 8, 1), np.nan), [0])]
    state, good = backend.initialize(), DIGITS[:5].batches(None)
    for cohort in [{"a": good}, {"a": good, "nan": broken}, {"nan": broken, "idle": []}, {}]:
        result = backend.next(state, cohort)
        history.add(state, cohort, result)
        state = result.state
    history.write(tmp_path / "run.html")
    text = (tmp_path / "run.html").read_text(encoding="utf-8")
    assert "In round 1, client nan was dropped, since its delta was not finite.<" in text
    assert "not finite; client idle had no examples; the server had no finite update" in text
    assert "In round 3, the server had no finite update" in text
    assert shown_rounds(history) == [0, 1, 2, 3]
    assert [y is None for y in history.figures()["loss"].data[0].y] == [False, False, True, True]
    stored = msgspec.json.encode(history.record.incidents)
    again = msgspec.convert({"incidents": msgspec.json.decode(stored)}, Record, str_keys=True)
    assert again.incidents == history.record.incidents


def test_much_trouble_makes_a_short_summary_and_a_point_between_breaks_stays_visible():
    crowd = wards(MAX_NAMED + 10)
    assert f"all 60 clients ({ward(0)}, " in next(
        summarize(run(clients=crowd, rounds=1, nan={0: crowd}).record.incidents)
    )
    clients = {k: DIGITS[k : k + 1] for k in range(9)}
    nan = dict.fromkeys([1, 3, 4, 5], clients) | {20 + k: [k] for k in clients}
    history = run(clients=clients, rounds=40, nan=nan, details=False)
    first, *others, total = summarize(history.record.incidents)
    assert first.startswith("In rounds 1, 3–5, all 9 clients")
    assert len(others) == 5
    assert "13 rounds had such trouble, and the server rejected rounds 1, 3–5." in total
    assert np.flatnonzero(history.figures()["loss"].data[0].marker.size).tolist() == [0, 2]


def test_a_test_belongs_to_the_round_that_made_its_weights():
    backend, state, cohort, result = one_round()
    history = History(RECIPE)
    history.add(state, cohort, result)
    for each in (state, result.state):
        history.add_evaluation(each, backend.evaluate(each, cohort))
    lines = {line.name: line.x for line in history.figures()["loss"].data}
    assert lines == {"training": (0,), "test": (-1, 0)}


def test_the_clients_that_matter_are_shown_wherever_they_stand_in_a_large_cohort():
    figures = run(clients=wards(150, odd=140), rounds=2, nan={1: [ward(120)]}).figures()
    bars = [frame.layout.xaxis.ticktext for frame in figures["updates"].frames]
    assert bars[0][0] == bars[1][1] == "…140…"
    assert "…120…" in bars[1][0]
    assert figures["updates"].layout.xaxis.title.text == "20 of 150 clients"
    assert [text for text in figures["paths"].data[-2].text if text] == ["…140…"]
    assert {"…120…", "…140…"} <= set(figures["labels"].layout.yaxis.ticktext)


@given(st.lists(st.text("ab1-…", max_size=3), unique=True), st.text("ab1-", max_size=20))
def test_short_names_are_short_and_distinct(middles, around):
    names = [around + middle + around for middle in middles]
    short = short_names(names, 14)
    assert len(set(short.values())) == len(names)
    assert all(len(text.partition(" (")[0]) <= 14 for text in short.values())
    assert all(short[name] == name for name in names if len(name) <= 14)


def test_one_bad_cell_survives_any_thinning_of_the_gaps():
    gaps = {r: {f"t{t}": (0.9, 1.0) for t in range(60)} for r in range(1500)}
    gaps[777]["t59"] = (1.0001, 1.0)
    line, grid = (chart.data[0] for chart in gap_charts.gap_charts(gaps, {}))
    assert np.flatnonzero(np.array(line["y"]) > 0).tolist() == [777]
    assert np.shape(grid["z"]) == (gap_charts.MAX_TENSORS, gap_charts.MAX_COLUMNS)
    ((row, column),) = np.argwhere(np.array(grid["z"]) > 0)
    assert grid["text"][row][column].startswith("t59, round 777")


@pytest.mark.parametrize(
    ("pair", "beyond"),
    [
        ((0, 0), False),
        ((1, 1), False),
        ((1, 0), True),
        ((math.nan, 1), True),
        ((math.inf, 1), True),
    ],
)
def test_a_gap_is_drawn_on_the_right_side_of_its_allowance(pair, beyond):
    line, grid = (chart.data[0] for chart in gap_charts.gap_charts({0: {"t": pair}}, {}))
    assert (line["y"][0] > 0) == (grid["z"][0][0] > 0) == beyond


def test_only_a_mismatch_is_red():
    verdicts = dict(enumerate(["match", "consistent", "inconclusive", "mismatch"]))
    gaps = {round: {"t": (100.0 if round else 0.01, 1.0)} for round in verdicts}
    points, grid = gap_charts.gap_charts(gaps, verdicts)
    assert {each["x"][0]: each["name"] for each in points.data[1:]} == verdicts
    assert grid.data[0]["z"] == [[-2, 0, 0, 2]]


def test_the_seed_of_a_users_own_rule_stays_off_the_page(tmp_path):
    def noisy_mean(deltas, weights, seed): ...

    rule = functools.partial(noisy_mean, seed=918273645)
    History(replace(RECIPE, aggregator=ri.Clipping(1.0, rule))).write(tmp_path / "run.html")
    text = (tmp_path / "run.html").read_text(encoding="utf-8")
    assert "Clipping(1.0" in text
    assert "918273645" not in text


def test_misuse_is_refused():
    with pytest.raises(ri.InputError, match="a list of names"):
        History(RECIPE, class_names={0: "cat"})
    _, state, cohort, result = one_round()
    for arguments, message in [
        ((result.state, cohort, result), "the state before round 0"),
        ((state, iter([]), result), "read again"),
        ((state, [iter([])], result), "read again"),
        ((state, result, cohort), "RoundResult"),
    ]:
        with pytest.raises(ri.InputError, match=message):
            History(RECIPE).add(*arguments)
    with pytest.raises(ri.InputError, match="'paths'"):
        run().show("path")


def test_an_empty_history_still_writes_a_page(tmp_path):
    History(RECIPE, rounds=0).write(tmp_path / "run.html")
    assert "0 rounds of FedAvg" in (tmp_path / "run.html").read_text(encoding="utf-8")
