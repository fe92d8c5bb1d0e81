"""`check` on models with several inputs, on sequences, and with sample weights."""

from dataclasses import replace

import numpy as np
import pytest

import refimpl as ri

MODEL = ri.Model(
    [
        ri.Input((None, 3), name="numbers"),
        ri.Input((None,), name="words"),
        ri.Embedding(9, 4, mask_zero=True, inputs="words"),
        ri.LSTM(4, return_sequences=True, name="read"),
        ri.Conv1D(4, 2, padding="causal", activation="relu", inputs="numbers", name="filtered"),
        ri.Add(inputs=["read", "filtered"]),
        ri.Dense(9),
    ]
)
LOSS = ri.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
MEANT = ri.FedAvg(MODEL, ri.SGD(0.5), loss=LOSS)


def cohort(seed):
    rng = np.random.default_rng(seed)

    def batch(rows, steps):
        words = rng.integers(1, 9, (rows, steps + 1))
        words *= np.arange(steps + 1) < rng.integers(2, steps + 2, (rows, 1))
        x = {"numbers": rng.normal(size=(rows, steps, 3)), "words": words[:, :-1]}
        return x, words[:, 1:], rng.uniform(0.5, 2, rows)

    return [[batch(4, 3 + n) for n in range(count)] + [batch(2, 6)] for count in (1, 2, 4)]


def trace_of(recipe, change=lambda batches: batches):
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize()
    trace = ri.Trace(state.weights, MEANT)
    for clients in map(cohort, range(2)):
        state = backend.next(state, list(map(change, clients))).state
        trace.add(clients, state.weights)
    return trace


def test_a_right_run_matches_also_from_a_file(tmp_path):
    trace_of(MEANT).save(tmp_path / "run.trace")
    assert ri.check(ri.Trace.load(tmp_path / "run.trace")).verdict == "match"


BUGS = {
    "trained at rate 0.25": (replace(MEANT, client_optimizer=ri.SGD(0.25)), list),
    "Labels of 0 counted": (replace(MEANT, loss=replace(LOSS, ignore_class=None)), list),
    "left out their short batches": (MEANT, lambda batches: batches[:-1]),
    "sample weights": (MEANT, lambda batches: [batch[:2] for batch in batches]),
}


@pytest.mark.parametrize("name", BUGS)
def test_a_mistake_is_named(name):
    report = ri.check(trace_of(*BUGS[name]))
    (cause,) = report.causes
    assert report.verdict == "mismatch" and name in cause.evidence


@pytest.mark.parametrize("setting", [{"class_weight": {1: 5}}, {"label_smoothing": 0.1}])
def test_a_setting_of_the_loss_that_was_lost_is_named(setting):
    loss = ri.CategoricalCrossentropy(from_logits=True)
    recipe = ri.FedAvg(ri.Model([ri.Dense(3)], (4,)), ri.SGD(0.5), loss=loss)
    rng = np.random.default_rng(0)
    clients = [[(rng.normal(size=(n, 4)), np.eye(3)[np.arange(n) % 3])] * 2 for n in (5, 8)]
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize()
    trace = ri.Trace(state.weights, replace(recipe, loss=replace(loss, **setting)))
    trace.add(clients, backend.next(state, clients).state.weights)
    (cause,) = ri.check(trace).causes
    assert next(iter(setting)) in cause.evidence
