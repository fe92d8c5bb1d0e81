"""Writes a trace of each of Flower's strategies, in both of its APIs, into a folder.

It runs in the second environment, since Flower and TFF need different versions of protobuf.
"""

import logging
import sys
from pathlib import Path
from types import SimpleNamespace

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays

import refimpl as ri
from examples.check_flower import LocalGrid, record

ROUNDS = 5
SIZES = [21, 50, 24, 8, 90]
PLAIN = ri.Model([ri.Flatten(), ri.Dense(8, "relu"), ri.Dense(10, "softmax")], (8, 8, 1))
NORMALIZED = ri.Model(
    [ri.Flatten(), ri.Dense(8), ri.BatchNormalization(momentum=0.9), ri.Dense(10, "softmax")],
    (8, 8, 1),
)
WIDE = ri.Model([ri.Flatten(), ri.Dense(270, "relu"), ri.Dense(10, "softmax")], (8, 8, 1))
MOMENTUM = {"server_learning_rate": 0.7, "server_momentum": 0.9}
GENTLE = {"eta": 0.01, "tau": 1e-3}


def strategies(api, make):
    """Each one's name, its model, and the strategy. Most settings are Flower's own."""
    clients = {"noise_multiplier": 0.0, "num_sampled_clients": len(SIZES)}
    fixed = api.DifferentialPrivacyServerSideFixedClipping
    adaptive = api.DifferentialPrivacyServerSideAdaptiveClipping
    for name in ["FedAvg", "FedAdam", "FedYogi", "FedAdagrad", "FedMedian", "FedTrimmedAvg"]:
        yield name, PLAIN, make(name, PLAIN)
    yield "FedAvgM", PLAIN, make("FedAvgM", PLAIN, **MOMENTUM)
    yield "FedProx", PLAIN, make("FedProx", PLAIN, proximal_mu=0.1)
    yield "fixed clipping", PLAIN, fixed(make("FedAvg", PLAIN), clipping_norm=0.15, **clients)
    yield "adaptive clipping", PLAIN, adaptive(make("FedAvg", PLAIN), **clients)
    noisy = clients | {"noise_multiplier": 0.01}
    for name in ("unequal", "equal"):
        yield f"DP, {name}", WIDE, fixed(make("FedAvg", WIDE), clipping_norm=0.15, **noisy)
    yield "adaptive DP, equal", WIDE, adaptive(make("FedAvg", WIDE), **noisy)
    yield "FedAvg with BatchNorm", NORMALIZED, make("FedAvg", NORMALIZED)
    yield "FedAvgM with BatchNorm", NORMALIZED, make("FedAvgM", NORMALIZED, **MOMENTUM)
    yield "FedYogi with BatchNorm", NORMALIZED, make("FedYogi", NORMALIZED)
    yield "FedAdagrad with BatchNorm", NORMALIZED, make("FedAdagrad", NORMALIZED, **GENTLE)
    yield "FedAdam with BatchNorm", NORMALIZED, make("FedAdam", NORMALIZED, **GENTLE)


def trainer(model, sizes):
    backend, digits = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.1))), ri.load_digits()

    def train(node, weights):
        batches = digits[100 * node : 100 * node + sizes[node]].batches(10)
        return backend.next(backend.initialize(weights), [batches]).state.weights

    return train


def make_legacy(name, model, **settings):
    start = ndarrays_to_parameters(ri.initial_weights(model).to_list())
    return getattr(flwr.server.strategy, name)(initial_parameters=start, **settings)


def run_legacy(strategy, model, sizes):
    """Its weights are lists, without names."""
    train, weights = trainer(model, sizes), ri.initial_weights(model).to_list()
    trace = ri.Trace(weights)
    manager = SimpleNamespace(num_available=lambda: len(SIZES), sample=lambda **_: [])
    for number in range(1, ROUNDS + 1):
        strategy.configure_fit(number, ndarrays_to_parameters(weights), manager)
        uploads = [train(node, weights).to_list() for node in range(len(SIZES))]
        results = [
            (None, FitRes(Status(Code.OK, ""), ndarrays_to_parameters(upload), count, {}))
            for upload, count in zip(uploads, sizes, strict=True)
        ]
        weights = parameters_to_ndarrays(strategy.aggregate_fit(number, results, [])[0])
        trace.add_uploads(uploads, sizes, weights)
    return trace


def make_serverapp(name, model, **settings):
    return getattr(flwr.serverapp.strategy, name)(fraction_evaluate=0.0, **settings)


def run_serverapp(strategy, model, sizes):
    def as_record(weights):
        return ArrayRecord({name: Array(array) for name, array in weights.items()})

    train, arrays = trainer(model, sizes), as_record(ri.initial_weights(model))
    grid = LocalGrid(lambda node, given: (as_record(train(node, given)), sizes[node]), len(SIZES))
    trace = record(strategy, arrays)
    strategy.start(grid, arrays, ROUNDS)
    return trace


if __name__ == "__main__":
    logging.getLogger("flwr").setLevel(logging.ERROR)
    np.random.seed(0)  # noqa: NPY002  (Flower draws its noise from the global generator)
    for api, make, run in [
        ("server", make_legacy, run_legacy),
        ("serverapp", make_serverapp, run_serverapp),
    ]:
        for name, model, strategy in strategies(getattr(flwr, api).strategy, make):
            sizes = [40] * len(SIZES) if name.endswith(", equal") else SIZES
            run(strategy, model, sizes).save(Path(sys.argv[1], f"{api} {name}.trace"))
