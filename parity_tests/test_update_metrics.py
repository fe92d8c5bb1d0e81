"""The metrics of a `ClientUpdate` that a user made or edited."""

import dataclasses
import math

import numpy as np
import pytest

import refimpl as ri

MODEL = ri.Model([ri.Dense(2, "softmax")], (1,))
WHOLE = {"loss": 0.5, "accuracy": 0.25, "num_examples": 4, "num_batches": 2}


def round_with(make_backend, metrics):
    backend = make_backend(ri.FedAvg(MODEL))
    state = backend.initialize()
    update = ri.ClientUpdate("a", state.weights, 4.0, WHOLE)
    return backend.server_update(state, [dataclasses.replace(update, metrics=metrics)])


@pytest.mark.parametrize(
    ("metrics", "words"),
    [
        ({}, "if you have none, pass"),
        (None, "got None"),
        *(({k: v for k, v in WHOLE.items() if k != name}, "expected the keys") for name in WHOLE),
        (WHOLE | {"loss": None}, "loss: expected a number"),
        (WHOLE | {"loss": "0.5"}, "loss: expected a number"),
        (WHOLE | {"loss": np.array("low")}, "loss: expected a number"),
        (WHOLE | {"accuracy": np.ones(3)}, "accuracy: expected a number"),
        (WHOLE | {"num_examples": -1}, "num_examples: expected a whole number"),
        (WHOLE | {"num_examples": 2.5}, "num_examples: expected a whole number"),
        (WHOLE | {"num_batches": math.nan}, "num_batches: expected a whole number"),
    ],
)
def test_missing_and_invalid_metrics_are_refused(make_backend, metrics, words):
    with pytest.raises(ri.InputError, match=f"client 'a', metrics.*{words}"):
        round_with(make_backend, metrics)


def test_numbers_of_any_type_are_pooled(make_backend):
    metrics = {"loss": np.array(0.5), "accuracy": np.float32(0.25), "f1": "not read"}
    metrics |= {"num_examples": 4.0, "num_batches": np.int8(2)}
    assert round_with(make_backend, metrics).metrics == WHOLE
    assert math.isnan(round_with(make_backend, WHOLE | {"loss": math.nan}).metrics["loss"])
