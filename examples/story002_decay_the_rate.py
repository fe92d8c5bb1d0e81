"""Story 002: a client rate that decays in the server's state, before each round."""

from story_setup import setup

import refimpl as ri

run = setup(__doc__, shape=(784,), rounds=15)

rate = ri.LinearDecay(0.01, 0.0005, floor=0.005, before_use=True, dtype="float32")
# The plain mean of the clients' weights is the uniform mean of their deltas at server rate 1.
recipe = ri.FedAvg(ri.zoo.softmax(), ri.SGD(rate), weighting="uniform", gradient_clip_norm=5)
backend = run.backend(recipe)
state = backend.initialize()

print(f"before training, test accuracy is {run.accuracy(backend, state):.3f}")
for round in range(run.rounds):
    result = backend.next(state, ri.sample_cohort(run.train, round, batch_size=20))
    state = result.state
    print(
        f"round {round}: rate {result.client_learning_rate:.10f}, loss {result.metrics['loss']:.3f}"
    )
print(f"test accuracy {run.accuracy(backend, state):.3f}")
