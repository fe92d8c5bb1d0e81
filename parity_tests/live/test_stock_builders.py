"""The engine against the builders that `TffBackend` does not call itself.

`TffBackend` writes each round's rate into TFF's state. Here TFF's own counters choose it.
"""

import math

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import MSE, line
from refimpl.checking.judge import tolerances

pytestmark = pytest.mark.tff

DECAY, F = ri.ExponentialDecay(0.25, 1, 0.5), np.float64


def cases(stock):
    """Each builder's name, its arguments after the model, and the recipe that must equal it."""
    sgd, optimizers = stock.sgd, stock.optimizers
    decay = stock.tf.keras.optimizers.schedules.ExponentialDecay(F(0.25), 1, 0.5)
    momentum, ours = sgd(F(0.1), F(0.5)), ri.SGD(0.1, 0.5)
    model, plain = line(inputs=3), {"loss": MSE, "weighting": "unweighted"}
    return {
        "unweighted_fed_avg": ([momentum], ri.FedAvg(model, ours, **plain)),
        "weighted_fed_avg": (
            [optimizers.schedule_learning_rate(sgd(F(1)), decay)] * 2,
            ri.FedAvg(model, ri.SGD(ri.PerBatch(DECAY)), ri.SGD(DECAY), loss=MSE),
        ),
        "weighted_fed_avg_with_optimizer_schedule": (
            [decay, sgd],
            ri.FedAvg(model, ri.SGD(DECAY), loss=MSE),
        ),
        "unweighted_mime_lite": ([momentum], ri.MimeLite(model, ours, **plain)),
        "mime_lite_with_optimizer_schedule": (
            [decay, momentum],
            ri.MimeLite(model, ri.SGD(DECAY, 0.5), loss=MSE),
        ),
    }


@pytest.mark.parametrize(
    "name",
    [
        "unweighted_fed_avg",
        "weighted_fed_avg",
        "weighted_fed_avg_with_optimizer_schedule",
        "unweighted_mime_lite",
        "mime_lite_with_optimizer_schedule",
    ],
)
def test_the_engine_equals_the_stock_builder(stock, name, record_property):
    arguments, recipe = cases(stock)[name]
    rng = np.random.default_rng(0)

    def client(*sizes):
        return [(rng.normal(size=(n, 3)), rng.normal(size=(n, 1))) for n in sizes]

    cohorts = [[client(4, 4, 1), client(), client(3)] for _ in range(4)]
    if "mime" not in name:  # a rejected round is what tells the counters apart
        cohorts[1] = [[(np.full((1, 3), math.nan), np.zeros((1, 1)))]]
    build = getattr(stock.algorithms, f"build_{name}")
    process = build(stock.model_fn(shape=(3,), dtype="float64"), *arguments)
    observed = stock.kernel(stock.run(process, *cohorts, dtype="float64"))

    backend = ri.NumpyBackend(recipe)
    state = backend.initialize([np.zeros((3, 1))])
    for cohort in cohorts:
        state = backend.next(state, cohort).state
    gap = abs(state.weights[0].ravel() - observed).max()
    record_property("summary", f"build_{name}: gap {gap:.0e}")
    assert gap <= tolerances.WEIGHTS["float64"] < abs(observed).min()
