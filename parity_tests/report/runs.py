"""Small real runs for the report's tests."""

import refimpl as ri
from refimpl.report.history import History

DIGITS = ri.load_digits()
MODEL = ri.Model([ri.Flatten(), ri.Dense(10, "softmax")], input_shape=(8, 8, 1), dtype="float64")
RECIPE = ri.FedAvg(MODEL, ri.SGD(0.1))
CLIENTS = {"a": DIGITS[:50], "b": DIGITS[50:80], "c": DIGITS[80:90]}


def run(recipe=RECIPE, clients=CLIENTS, rounds=3, planned=None, compared=False):
    backend, history = ri.NumpyBackend(recipe), History(recipe, rounds=planned)
    state = backend.initialize()
    for round in range(rounds):
        cohort = ri.sample_cohort(clients, round)
        result = backend.next(state, cohort)
        gaps = dict.fromkeys(state.weights.names, (10.0**-round, 0.05))
        history.add(state, cohort, result, **({"tff": result, "gaps": gaps} if compared else {}))
        state = result.state
    history.add_evaluation(state, backend.evaluate(state, [DIGITS[:100].batches(None)]))
    return history
