"""A round with each of TFF's recommended aggregators on both backends, and what its audit costs.

That cost is what noise adds to a `check`, as a multiple of checking the same run without noise.
"""

import dataclasses
import statistics
import timeit
from collections.abc import Callable
from typing import Any

from workloads import WORKLOADS, Workload, classifier

import refimpl as ri
import tff_backend as tb
from refimpl.descriptions.aggregators import is_noisy, without_noise

CASES = {
    "softmax": WORKLOADS["softmax"],
    "mlp": WORKLOADS["mlp"],
    "story000": WORKLOADS["story000"],
    "wide": Workload(classifier(ri.Dense(2000, "relu"), shape=(784,))),
}
AGGREGATORS = {
    "mean": {},
    "dp": {"aggregator": ri.dp_aggregator(0.3, 10), "weighting": "unweighted"},
    "compression": {"aggregator": ri.compression_aggregator()},
    "secure": {"aggregator": ri.secure_aggregator()},
}


def milliseconds(*calls: Callable[[], Any]) -> list[float]:
    """They take turns, so that a busy minute costs all alike."""
    turns = [[timeit.timeit(call, number=1) for call in calls] for _ in range(6)]
    return [1e3 * statistics.median(each) for each in zip(*turns[1:], strict=True)]


def checking(recipe: Any, cohort: Any, server_alone: bool) -> Callable[[], Any]:
    backend = ri.NumpyBackend(recipe)
    trace = ri.Trace(state := backend.initialize(), recipe)
    for _ in range(2):
        updates = list(backend.client_updates(state, cohort))
        uploads = [[w - d for w, d in zip(state.weights, u.delta, strict=True)] for u in updates]
        state = backend.server_update(state, updates).state
        if server_alone:
            trace.add_uploads(uploads, [u.weight for u in updates], state, state=state)
        else:
            trace.add(cohort, state, state=state)
    return lambda: ri.check(trace).assert_ok()


def measure(recipe: Any, cohort: Any) -> str:
    state = ri.NumpyBackend(recipe).initialize()
    backends = ri.NumpyBackend(recipe), tb.TffBackend(recipe)
    ours, theirs = milliseconds(*(lambda b=b: b.next(state, cohort) for b in backends))
    row = f"{ours:10.1f}{theirs:10.1f}{theirs / ours:7.1f}x"
    quiet = dataclasses.replace(recipe, aggregator=without_noise(recipe.aggregator))
    for alone in (False, True) if is_noisy(recipe.aggregator) else ():
        audited, replayed = milliseconds(*(checking(r, cohort, alone) for r in (recipe, quiet)))
        row += f"{audited / replayed - 1:13.1f}x"
    return row


if __name__ == "__main__":
    print(f"{'':24}{'NumPy ms':>10}{'TFF ms':>10}{'':8}{'audit, data':>14}{'uploads':>14}")
    for name, workload in CASES.items():
        for aggregator, settings in AGGREGATORS.items():
            recipe = dataclasses.replace(workload.recipe(), **settings)
            print(f"{name:<10}{aggregator:<14}{measure(recipe, workload.cohort())}", flush=True)
