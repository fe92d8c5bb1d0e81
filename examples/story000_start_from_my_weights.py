"""Story 000: start FedAvg from my weights, prove that they arrived, and get them back."""

from story_setup import setup

import refimpl as ri

run = setup(__doc__, shape=(28, 28, 1), rounds=10)

# With a live Keras model:  model, my_weights = tff_backend.from_keras(keras_model)
# With a file:              model, my_weights = ri.load_model("net.keras")
model = ri.zoo.story000()
my_weights = ri.initial_weights(model, seed=137)

backend = run.backend(ri.FedAvg(model, ri.SGD(0.02), ri.SGD(1.0)))
state = backend.initialize(my_weights)

# A round with a client rate of 0 goes all the way through the backend and must change nothing.
still = run.backend(ri.FedAvg(model, ri.SGD(0.0)))
returned = still.next(state, ri.sample_cohort(run.train, size=1)).state.weights
print("my weights against those in the backend:", ri.diff(my_weights, returned).verdict)

for round in range(run.rounds):
    result = backend.next(state, ri.sample_cohort(run.train, round, epochs=3))
    state = result.state
    print(f"round {round}: loss {result.metrics['loss']:.3f}")

# Back into Keras:  tff_backend.set_keras_weights(keras_model, state.weights)
# Into a file:      ri.save_model("trained.keras", model, state.weights)
print(f"test accuracy {run.accuracy(backend, state):.3f}")
