"""Story 004: plain arrays for each client, an ensemble of local models, and FedAvg beside it."""

import numpy as np
from story_setup import setup

import refimpl as ri

run = setup(__doc__, shape=(784,), rounds=15)
model = ri.zoo.softmax()

# From TFF's data, short last batch and all:  tff_backend.to_clients(client_data, ids, preprocess)
# Here the rows take the order of repeat(5).shuffle(100, seed=1), with no TensorFlow.
cohort = {
    client: examples[ri.tf_shuffle(len(examples), 100, 1, repeat=5, repeat_first=True)].batches(32)
    for client, examples in run.train.items()
}

# Local training is the first half of a round: a client's model is the start minus its delta.
local = run.backend(ri.FedAvg(model, ri.Adam(0.001)))
start = local.initialize()
members = [
    [w - d for w, d in zip(start.weights, update.delta, strict=True)]
    for update in local.client_updates(start, cohort)
]
outputs = np.array([ri.predict(model, weights, run.test.x) for weights in members])
print(f"one local model, on average: {np.mean(outputs.argmax(-1) == run.test.y):.3f}")
print(f"the ensemble of {len(members)}: {np.mean(outputs.mean(0).argmax(-1) == run.test.y):.3f}")

state = start
for _ in range(run.rounds):
    state = local.next(state, cohort).state
print(f"FedAvg after {run.rounds} rounds: test accuracy {run.accuracy(local, state):.3f}")
