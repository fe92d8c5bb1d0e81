"""A server alone, and a trace that shows both halves."""

import dataclasses
import zipfile

import numpy as np
import pytest

import refimpl as ri
from parity_tests.checking.own_run import Optimizer
from parity_tests.checking.test_check import COHORT, MODEL, RECIPE, WEIGHTS
from parity_tests.checking.test_trace import run as command
from refimpl.files import spool

COUNTS = [21, 50, 24, 7, 90]
SHAPES = [(6, 4), (4,), (4, 3), (3,)]


def mean(uploads, counts):
    return [np.average(arrays, 0, counts).astype("f") for arrays in zip(*uploads, strict=True)]


def served(server, shapes=SHAPES, rounds=3):
    """`server(weights, uploads, counts)` on random uploads."""
    rng = np.random.default_rng(0)
    weights = [rng.uniform(0.5, 1, shape).astype("f") for shape in shapes]
    trace = ri.Trace(weights)
    for _ in range(rounds):
        uploads = [
            [(w + rng.normal(0, 0.02, w.shape)).astype("f") for w in weights] for _ in COUNTS
        ]
        weights = server(weights, uploads, COUNTS)
        trace.add_uploads(uploads, COUNTS, weights)
    return trace


def stepping(description, only=None):
    optimizer = Optimizer(description)

    def server(weights, uploads, counts):
        after = mean(uploads, counts)
        deltas = {i: weights[i] - after[i] for i in only or range(len(weights))}
        after = [weights[i] if i in deltas else a for i, a in enumerate(after)]
        optimizer.step(after, deltas, description.learning_rate)
        return after

    return server


def by_weight(rule):
    return lambda w, uploads, counts: [rule(np.array(it)) for it in zip(*uploads, strict=True)]


@pytest.mark.parametrize(
    ("make", "server"),
    [
        (lambda: lambda w, uploads, counts: mean(uploads, counts), ri.Server()),
        (lambda: lambda w, uploads, counts: mean(uploads, None), ri.Server(weighting="uniform")),
        (lambda: stepping(ri.SGD(0.7, 0.9)), ri.Server(ri.SGD(0.7, 0.9))),
        (lambda: stepping(ri.Adam(0.01)), ri.Server(ri.Adam(0.01))),
        (lambda: by_weight(lambda a: np.median(a, 0)), ri.Server(aggregator=ri.Median())),
        (
            lambda: by_weight(lambda a: np.sort(a, 0)[1:-1].mean(0)),
            ri.Server(aggregator=ri.TrimmedMean(0.2)),
        ),
    ],
)
def test_a_correct_server_matches_and_no_other_does(make, server):
    trace = served(make())
    report = ri.check(trace, server)
    assert (report.verdict, report.halves) == ("match", {"server": "match"})
    rate = 1.01 * server.optimizer.learning_rate
    faster = dataclasses.replace(server.optimizer, learning_rate=rate)
    assert ri.check(trace, dataclasses.replace(server, optimizer=faster)).kinds == ["update-scaled"]


@pytest.mark.parametrize(
    ("server", "kind", "words"),
    [
        (lambda w, u, n: mean(u, None), "unweighted-mean", "the same"),
        (lambda w, u, n: mean(u[:3], n[:3]), "client-dropped", "client 3, 4"),
        (lambda w, u, n: mean([u[1], *u], [n[1], *n]), "wrong-coefficients", "1 counts 2 times"),
        (lambda w, u, n: [0.8 * a for a in mean(u, n)], "weights-scaled", "sum to 0.8"),
        (lambda w, u, n: [*mean(u, n)[:3], w[3]], "arrays-not-updated", "trained 3,"),
        (lambda w, u, n: [*mean(u, n)[:3], mean(u, None)[3]], "unweighted-mean", "only in 3"),
        (lambda w, u, n: [a.astype("f2") for a in mean(u, n)], "precision-lost", "float16"),
        (by_weight(lambda a: np.median(a, 0)), "other-aggregator", "Median"),
        (stepping(ri.SGD(1.0, 0.7)), "optimizer-setting", "momentum=0.7"),
    ],
)
def test_a_servers_fault_is_named_without_model_or_data(server, kind, words):
    report = ri.check(served(server), ri.Server())
    assert report.kinds == [kind] and words in report.causes[0].evidence, str(report)
    assert report.first.halves == ("server",)


def test_statistics_are_known_by_position_or_by_how_they_are_treated():
    shapes = [(6, 4), (4,), (4,), (4,), (4,), (4, 3)]
    momentum = ri.SGD(1.0, 0.9)
    right = served(stepping(momentum, only=[0, 1, 2, 5]), shapes)
    report = ri.check(right, ri.Server(momentum))
    assert report.verdict == "match" and "3, 4 look like BatchNorm's" in report.notes[0]
    stated = ri.Server(momentum, statistics=[3, 4])
    assert ri.check(right, stated).verdict == "match"
    assert ri.check(served(stepping(momentum), shapes), stated).kinds == ["statistics-in-optimizer"]


@pytest.mark.parametrize(
    ("values", "counter", "kinds"),
    [
        ([1, 0, 0, 1], [], ["statistics-in-optimizer"]),
        ([0.9, 0.1, 0.2, 0.7], [np.array(5)], ["statistics-in-optimizer"]),
        ([0.9, 0.1, 0.2, 0.7], [], []),  # these could be any four vectors
    ],
)
def test_unnamed_statistics_are_known_by_their_start_or_their_counter(values, counter, kinds):
    start = [np.full(4, value, "f") for value in values]
    trace = ri.Trace(start + counter)
    trace.add_uploads(
        [[w + 0.1 for w in start] + counter], [1], [w + 0.05 for w in start] + counter
    )
    report = ri.check(trace, ri.Server(ri.SGD(0.5)))
    assert (report.kinds, report.ok) == (kinds, not kinds)


def both_halves(clients=RECIPE, server=RECIPE, counts=lambda update: update.weight):
    training, serving = ri.NumpyBackend(clients), ri.NumpyBackend(server)
    trace = ri.Trace(state := serving.initialize(), RECIPE)
    for _ in range(2):
        updates = list(training.client_updates(state, COHORT))
        updates = [dataclasses.replace(update, weight=counts(update)) for update in updates]
        uploads = [[w - d for w, d in zip(state.weights, u.delta, strict=True)] for u in updates]
        state = serving.server_update(state, updates).state
        trace.add_uploads(uploads, [u.weight for u in updates], state.weights, cohort=COHORT)
    return trace


FASTER = ri.FedAvg(MODEL, ri.SGD(0.08))
UNIFORM = ri.FedAvg(MODEL, ri.SGD(0.05), aggregator=ri.Median())


@pytest.mark.parametrize(
    ("faults", "halves", "kinds"),
    [
        ({}, "match match", []),
        ({"clients": FASTER}, "mismatch match", ["update-scaled"]),
        ({"server": UNIFORM}, "match mismatch", ["other-aggregator"]),
        (
            {"clients": FASTER, "server": UNIFORM},
            "mismatch mismatch",
            ["update-scaled", "other-aggregator"],
        ),
        ({"counts": lambda u: u.metrics["num_batches"]}, "mismatch match", ["weighted-by-batches"]),
    ],
)
def test_each_half_gets_its_own_verdict(faults, halves, kinds, tmp_path):
    both_halves(**faults).save(tmp_path / "run.trace")
    report = ri.check(ri.Trace.load(tmp_path / "run.trace"))
    assert report.halves == dict(zip(["clients", "server"], halves.split(), strict=True))
    assert report.kinds == kinds and report.ok == (not kinds)


def test_a_file_of_uploads_holds_no_examples_and_the_command_reads_it(tmp_path):
    served(lambda w, u, n: mean(u, None)).save(path := tmp_path / "server.trace")
    with zipfile.ZipFile(path) as archive:
        assert not [name for name in archive.namelist() if name.startswith(("x/", "y/"))]
    result = command(path, "--report", tmp_path / "page.html")
    assert result.exit_code == 1 and "unweighted-mean" in result.output


def test_past_a_size_weights_stay_on_disk_with_the_same_report(monkeypatch, tmp_path):
    expected = ri.check(served(lambda w, u, n: mean(u, None)), ri.Server()).to_dict()
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 500)
    trace = served(lambda w, u, n: mean(u, None))
    trace.save(path := tmp_path / "server.trace")
    loaded = ri.Trace.load(path)
    loaded.save(path)  # over the file that it is still reading
    for each in (trace, loaded, ri.Trace.load(path)):
        assert isinstance(each.rounds[1].uploads[0], spool.StoredWeights)
        assert ri.check(each, ri.Server()).to_dict() == expected


@pytest.mark.parametrize(
    ("uploads", "counts", "message"),
    [
        ([WEIGHTS, WEIGHTS[:1]], [1, 2], "round 0, client 1: expected 2 arrays, got 1"),
        (
            [WEIGHTS, WEIGHTS[::-1]],
            [1, 2],
            r"round 0, client 1, array 0: expected shape \(64, 10\)",
        ),
        ({"a": WEIGHTS}, {"a": -3}, "round 0, client 'a', examples: expected a finite number"),
        ([WEIGHTS], [np.nan], "round 0, client 0, examples"),
        ([WEIGHTS] * 2, [1], "round 0, examples: expected 2 counts, got 1"),
        ({"a": WEIGHTS, "b": WEIGHTS}, {"a": 1}, "an entry for client 'b'"),
    ],
)
def test_uploads_that_do_not_fit_are_refused(uploads, counts, message):
    trace = ri.Trace(WEIGHTS)
    with pytest.raises(ri.InputError, match=message):
        trace.add_uploads(uploads, counts, WEIGHTS)
    assert not trace.rounds


def test_a_server_needs_uploads():
    trace = ri.Trace(WEIGHTS)
    trace.add(COHORT, WEIGHTS)
    with pytest.raises(ri.InputError, match="uploads in every round"):
        ri.check(trace, ri.Server())


def test_a_trace_may_begin_late_with_the_servers_state(tmp_path):
    recipe = ri.FedAvg(MODEL, ri.SGD(0.05), ri.Adam(0.01), aggregator=ri.robust_aggregator())
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize()
    for _ in range(5):
        state = backend.next(state, COHORT).state
    lost = dataclasses.replace(state, server_optimizer=backend.initialize().server_optimizer)
    for start, kinds in [(state, []), (lost, ["server-state-lost"])]:
        trace = ri.Trace(state.weights.to_list(), recipe, state=state)
        trace.add(COHORT, backend.next(start, COHORT).state.weights.to_list())
        trace.save(tmp_path / "late.trace")
        report = ri.check(ri.Trace.load(tmp_path / "late.trace"))
        assert (report.rounds[0].round, report.kinds, report.ok) == (5, kinds, not kinds)


def test_a_small_gap_from_weights_of_zero_is_no_other_start():
    recipe = ri.FedAvg(ri.zoo.softmax((8, 8, 1)), ri.SGD(0.1))
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize()
    cohort = ri.sample_cohort(ri.partition.iid(ri.load_digits(), 100), 0)
    updates = list(backend.client_updates(state, cohort))
    updates[77] = dataclasses.replace(updates[77], delta=updates[77].delta.map(lambda a: -3 * a))
    trace = ri.Trace(state, recipe)
    deltas = [update.delta for update in updates]
    trace.add(cohort, backend.server_update(state, updates).state, client_deltas=deltas)
    report = ri.check(trace)
    assert report.verdict == "mismatch" and "start-weights-lost" not in report.kinds
