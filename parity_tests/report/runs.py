"""Small real runs for the report's tests."""

from dataclasses import replace

import numpy as np

import refimpl as ri
from refimpl.report.history import History

DIGITS = ri.load_digits()
MODEL = ri.Model([ri.Flatten(), ri.Dense(10, "softmax")], input_shape=(8, 8, 1), dtype="float64")
RECIPE = ri.FedAvg(MODEL, ri.SGD(0.1))
CLIENTS = {"a": DIGITS[:50], "b": DIGITS[50:80], "c": DIGITS[80:90]}


def run(recipe=RECIPE, clients=CLIENTS, rounds=3, planned=None, compared=False, nan=None, **names):
    """`nan` has, by round, the clients whose inputs are NaN."""
    backend, history = ri.NumpyBackend(recipe), History(recipe, rounds=planned, **names)
    state = backend.initialize()
    for round in range(rounds):
        cohort = dict(ri.sample_cohort(clients, round))
        for client in (nan or {}).get(round, ()):
            cohort[client] = [(x * np.nan, y) for x, y in cohort[client]]
        result = backend.next(state, cohort)
        gaps = dict.fromkeys(state.weights.names, (10.0**-round, 0.05))
        history.add(state, cohort, result, **({"tff": result, "gaps": gaps} if compared else {}))
        state = result.state
    history.add_evaluation(state, backend.evaluate(state, [DIGITS[:100].batches(None)]))
    return history


def ward(number):
    """A long id that differs from the others only in its middle."""
    return f"hospital-north-{number:03}-cardiology-ward"


def wards(count, odd=None):
    """Clients that all see each digit once. The `odd` one has the wrong labels."""
    each = np.array([np.flatnonzero(DIGITS.y == digit)[:count] for digit in range(10)]).T
    clients = {ward(k): DIGITS[rows] for k, rows in enumerate(each)}
    if odd is not None:
        own = clients[ward(odd)]
        clients[ward(odd)] = ri.Examples(own.x, (own.y + 1) % 10)
    return clients


def traced(claimed, clients, rounds=2, edit=lambda updates: updates, **really):
    """The trace of a run that differs from its `claimed` recipe as `really` and `edit` say."""
    backend = ri.NumpyBackend(replace(claimed, **really))
    state = backend.initialize()
    trace = ri.Trace(state.weights, claimed)
    for round in range(rounds):
        cohort = ri.sample_cohort(clients, round)
        state = backend.server_update(state, edit(backend.client_updates(state, cohort))).state
        trace.add(cohort, state.weights)
    return trace
