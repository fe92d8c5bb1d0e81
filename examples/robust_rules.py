"""Your own aggregator is a plain function: median and trimmed mean against one bad client."""

import numpy as np
from story_setup import setup

import refimpl as ri


def median(deltas: list[ri.Weights], weights: list[float]) -> list[np.ndarray]:
    return [np.median(arrays, axis=0) for arrays in zip(*deltas, strict=True)]


def trimmed_mean(deltas: list[ri.Weights], weights: list[float]) -> list[np.ndarray]:
    """Leaves out each weight's lowest and highest delta."""
    return [np.sort(arrays, axis=0)[1:-1].mean(axis=0) for arrays in zip(*deltas, strict=True)]


run = setup(__doc__, shape=(784,), rounds=10)
bad, examples = next(iter(run.train.items()))
clients = run.train | {bad: ri.Examples(1000 * examples.x, 9 - examples.y)}

for name, aggregator in [("mean", ri.Mean()), ("median", median), ("trimmed mean", trimmed_mean)]:
    backend = run.backend(ri.FedAvg(ri.zoo.softmax(), ri.SGD(0.05), aggregator=aggregator))
    state = backend.initialize()
    for round in range(run.rounds):
        state = backend.next(state, ri.sample_cohort(clients, round)).state
    print(f"{name}: test accuracy {run.accuracy(backend, state):.3f}")
