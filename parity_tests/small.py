"""Small models and cohorts whose numbers can be worked out by hand."""

import numpy as np

import refimpl as ri

MSE = ri.MeanSquaredError()


def line(dtype="float64", inputs=1):
    """y = x·w."""
    return ri.Model([ri.Dense(1, use_bias=False)], (inputs,), dtype)


def rows(count, y=1.0, x=1.0):
    """One batch for `line`. At w = 0 its gradient is −2·x·y."""
    return np.full((count, 1), x), np.full((count, 1), y)


def start(backend, w=0.0):
    return backend.initialize([[[w]]])


def the_weight(result):
    return result.state.weights[0].item()


def gradient(model, weights, x, y, loss=None, **settings):
    """FedSGD's delta is the plain gradient, so it shows one through the public interface."""
    recipe = ri.FedSGD(model, loss=loss or ri.SparseCategoricalCrossentropy(), **settings)
    backend = ri.NumpyBackend(recipe)
    return next(backend.client_updates(backend.initialize(weights), [[(x, y)]]))


def digits_cohort(sizes=(30, 50, 7), batch_size=8):
    digits, ends = ri.load_digits(), np.cumsum(sizes)
    return [digits[end - n : end].batches(batch_size) for n, end in zip(sizes, ends, strict=True)]
