"""Healthy problems, and each fault planted in one. Nothing here comes from refimpl.checking."""

from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

import refimpl as ri
from parity_tests import strategies


@dataclass(frozen=True)
class Problem:
    layers: list  # all but the last
    last: list
    loss: object
    clients: dict
    seed: int
    rate: float = 0.02
    edit: object = dict  # of the starting weights, by name

    def examine(self):
        shape = next(iter(self.clients.values())).x.shape[1:]
        model = ri.Model([*self.layers, *self.last], shape)
        recipe = ri.FedAvg(model, ri.SGD(self.rate), loss=self.loss, seed=self.seed)
        weights = self.edit(dict(ri.initial_weights(model, self.seed).items()))
        return ri.doctor(recipe, self.clients, weights)

    @property
    def classes(self):
        return self.last[0].units

    def with_client(self, rng, x=lambda x: x, y=lambda y: y):
        client = list(self.clients)[rng.integers(len(self.clients))]
        old = self.clients[client]
        return replace(self, clients=self.clients | {client: ri.Examples(x(old.x), y(old.y))})


def problems(clients, classes):
    """Image classifiers of the usual kinds, on a few of `clients`."""
    return st.composite(lambda draw: _problem(draw, clients, classes))()


def _problem(draw, clients, classes):
    activations = st.sampled_from(["relu", "relu", "tanh"])
    extras = st.sampled_from([[], [], [ri.BatchNormalization()], [ri.Dropout(0.25)]])
    layers = []
    for _ in range(draw(st.integers(0, 2))):
        convolution = ri.Conv2D(draw(st.integers(4, 8)), 3, padding="same")
        layers += [convolution, *draw(extras), ri.Activation(draw(activations)), ri.MaxPooling2D(2)]
    layers.append(ri.Flatten())
    for _ in range(draw(st.integers(1, 2))):
        penalty = draw(st.sampled_from([None, None, "l2"]))
        dense = ri.Dense(draw(st.integers(8, 32)), draw(activations), kernel_regularizer=penalty)
        layers += [dense, *draw(extras)]
    start = draw(st.sampled_from(["glorot_uniform", "glorot_uniform", "zeros"]))
    logits = draw(st.booleans())
    last = [ri.Dense(classes, kernel_initializer=start), *[ri.Softmax()] * (not logits)]
    seed = draw(strategies.seeds)
    rng = np.random.default_rng(seed)
    chosen = {}
    for client in rng.permutation(len(clients))[:3].tolist():
        chosen[client] = clients[client][rng.permutation(len(clients[client]))[:40]]
    return Problem(layers, last, ri.SparseCategoricalCrossentropy(logits), chosen, seed)


def _last_hidden(problem):
    return max(i for i, layer in enumerate(problem.layers) if isinstance(layer, ri.Dense))


def no_gradient(problem, rng):
    """ReLUs that never fire."""
    layers, place = list(problem.layers), _last_hidden(problem)
    start = ri.initializers.Constant(-100.0)
    layers[place] = replace(layers[place], activation="relu", bias_initializer=start)
    return replace(problem, layers=layers)


def zero_kernel(problem, rng):
    layers = list(problem.layers)
    place = rng.choice(
        [i for i, layer in enumerate(layers) if hasattr(layer, "kernel_initializer")]
    )
    layers[place] = replace(layers[place], kernel_initializer="zeros")
    return replace(problem, layers=layers)


def _ending(problem, softmaxes, from_logits):
    last = [ri.Dense(problem.classes, "softmax" if softmaxes else None)]
    loss = ri.SparseCategoricalCrossentropy(from_logits)
    return replace(problem, last=last + [ri.Softmax()] * (softmaxes - 1), loss=loss)


def labels_out_of_range(problem, rng):
    wrong = rng.choice([-1, problem.classes, 255])
    return problem.with_client(rng, y=lambda y: np.append(y[1:].astype(int), wrong))


def label_form(problem, rng):
    ways = [lambda y: np.eye(problem.classes)[y], lambda y: y.astype(str), lambda y: y + 0.5]
    if (way := rng.integers(4)) == 3:
        return replace(problem, loss=ri.CategoricalCrossentropy(problem.loss.from_logits))
    return problem.with_client(rng, y=ways[way])


def empty_client(problem, rng):
    nothing = next(iter(problem.clients.values()))[:0]
    return replace(problem, clients=problem.clients | {"nobody": nothing})


def non_finite(problem, rng):
    def blank(x):
        x = x.copy()
        x.flat[rng.integers(x.size)] = rng.choice([np.nan, np.inf])
        return x

    if rng.random() < 0.5:
        return problem.with_client(rng, x=blank)
    linear = replace(_ending(problem, 0, True), layers=[ri.Flatten(), ri.Dense(8), ri.Dense(8)])
    return replace(linear, rate=1e20)


def clipped_gradient(problem, rng):
    def sure_of_one_class(weights):
        bias = list(weights)[-1]
        return weights | {bias: 40 * np.eye(problem.classes)[rng.integers(problem.classes)]}

    return replace(_ending(problem, 1, False), edit=sure_of_one_class)


PLANTERS = {
    "no-gradient": no_gradient,
    "zero-kernel": zero_kernel,
    "from-logits-on-probabilities": lambda problem, rng: _ending(problem, 1, True),
    "logits-as-probabilities": lambda problem, rng: _ending(problem, 0, False),
    "softmax-twice": lambda problem, rng: _ending(problem, 2, False),
    "labels-out-of-range": labels_out_of_range,
    "label-form": label_form,
    "inverted-pixels": lambda problem, rng: problem.with_client(rng, x=lambda x: 1 - x),
    "unscaled-pixels": lambda problem, rng: problem.with_client(
        rng, x=lambda x: np.rint(x * 255) if rng.random() < 0.7 else x / 255
    ),
    "empty-client": empty_client,
    "one-class-client": lambda problem, rng: problem.with_client(rng, y=lambda y: 0 * y + y[0]),
    "non-finite": non_finite,
    "clipped-gradient": clipped_gradient,
}
