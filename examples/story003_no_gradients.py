"""Story 003: a CNN that does not learn because it starts from zeros, and the model that works.

Its other fault, variables that the forward pass never touches, exists only in a live TFF model:
`tff_backend.doctor` names both (docs/doctor.md).
"""

import numpy as np
from story_setup import setup

import refimpl as ri

run = setup(__doc__, shape=(28, 28, 1), rounds=5)
model = ri.zoo.story003()
recipe = ri.FedAvg(model, ri.SGD(0.05), loss=ri.SparseCategoricalCrossentropy(from_logits=True))

zeros = [np.zeros(parameter.shape) for parameter in model.parameters]
print(ri.doctor(recipe, run.train, zeros), end="\n\n")

backend = run.backend(recipe)
state = backend.initialize()  # Keras's usual random start
for round in range(run.rounds):
    result = backend.next(state, ri.sample_cohort(run.train, round, epochs=2))
    state = result.state
    print(f"round {round}: loss {result.metrics['loss']:.3f}")
print(f"test accuracy {run.accuracy(backend, state):.3f}")
