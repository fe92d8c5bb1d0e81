"""Story 001: see each client's update as NumPy, change it, and let the round go on."""

import dataclasses
import tempfile

import numpy as np
from story_setup import setup

import refimpl as ri

run = setup(__doc__, shape=(784,), rounds=20, clients=100)
backend = run.backend(ri.FedAvg(ri.zoo.mlp(), ri.SGD(0.1)))
state = backend.initialize()


def keep_largest_half(array: np.ndarray) -> np.ndarray:
    return array * (abs(array) >= np.median(abs(array)))


folder = tempfile.mkdtemp(prefix="story001-")
with ri.open_log(folder) as log:
    for round in range(run.rounds):
        cohort = ri.sample_cohort(run.train, round, size=5, epochs=2)
        edited = []
        for update in backend.client_updates(state, cohort):
            # A delta is start minus end. TFF's simple_fedavg example has the opposite sign.
            if round == 0:
                size = np.linalg.norm(update.delta["dense/kernel"])
                print(f"client {update.client}: weight {update.weight:.0f}, delta norm {size:.3f}")
            edited.append(dataclasses.replace(update, delta=update.delta.map(keep_largest_half)))
        state = backend.server_update(state, edited).state
        if state.round % 5 == 0:
            log.write(round, {"test_accuracy": run.accuracy(backend, state)})

print(f"to plot: tensorboard --logdir {folder}")
print(f"test accuracy {run.accuracy(backend, state):.3f}")
