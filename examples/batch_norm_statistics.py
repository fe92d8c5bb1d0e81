"""A BatchNorm CNN scores as well exported as it did in training, unless, as in stock TFF, its
statistics never leave the clients."""

from story_setup import setup

import refimpl as ri

run = setup(__doc__, shape=(28, 28, 1), rounds=12)
layers = [
    *(ri.Conv2D(8, 5, 2, use_bias=False), ri.BatchNormalization(momentum=0.9), ri.ReLU()),
    *(ri.Conv2D(16, 3, 2, use_bias=False), ri.BatchNormalization(momentum=0.9), ri.ReLU()),
    *(ri.Flatten(), ri.Dense(10, "softmax")),
]
model = ri.Model(layers, (28, 28, 1))

for statistics in ("frozen", "averaged"):
    backend = run.backend(ri.FedAvg(model, ri.SGD(0.05), statistics=statistics))
    state = backend.initialize()
    for round in range(run.rounds):
        result = backend.next(state, ri.sample_cohort(run.train, round, epochs=2))
        state = result.state
    exported = backend.evaluate(state, ri.sample_cohort(run.train)).pooled
    print(
        f"{statistics}: in training {result.metrics['accuracy']:.3f}; exported, on the same "
        f"examples, {exported['accuracy']:.3f} with loss {exported['loss']:.3f}; "
        f"test accuracy {run.accuracy(backend, state):.3f}"
    )
