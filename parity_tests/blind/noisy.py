"""Shows what `check` says of the blind DP and quantizing servers, on clients that really train.

python -m parity_tests.blind.noisy SEED NOISE_MULTIPLIER
"""

import sys

import numpy as np

import refimpl as ri
from parity_tests.blind.noisy_servers import Compressed, Private

SERVERS = {kind.__name__: kind for base in (Private, Compressed) for kind in base.__subclasses__()}
MODEL = ri.Model(
    [
        ri.Conv2D(8, 3, activation="relu"),
        ri.Flatten(),
        ri.Dense(64, "relu"),
        ri.Dense(10, "softmax"),
    ],
    (8, 8, 1),
)
EXPECTED_CLIENTS = 13  # and 12 come
BOUND = 0.3


def report_on(kind, seed, multiplier):
    rng = np.random.default_rng(seed)
    if issubclass(kind, Private):
        server = kind(rng, multiplier=multiplier, clients=EXPECTED_CLIENTS, bound=BOUND)
        aggregator = ri.GaussianDP(multiplier, EXPECTED_CLIENTS, BOUND)
        meant = ri.Server(aggregator=aggregator, weighting="unweighted")
    else:
        server = kind(rng, bits=6, threshold=1000)
        meant = ri.Server(aggregator=ri.Quantized(6, 1000))
    backend = ri.NumpyBackend(ri.FedAvg(MODEL, ri.SGD(0.05), seed=seed))
    clients = ri.partition.dirichlet(ri.load_digits(), 30, seed=seed)
    trace = ri.Trace(weights := backend.initialize().weights.to_list())
    for round in range(4):
        cohort = ri.sample_cohort(clients, round, size=12, batch_size=10, seed=seed)
        updates = list(backend.client_updates(backend.initialize(weights), cohort))
        uploads = [[w - d for w, d in zip(weights, u.delta, strict=True)] for u in updates]
        counts = [int(update.weight) for update in updates]
        weights = server.step(weights, uploads, counts)
        trace.add_uploads(uploads, counts, weights)
    return ri.check(trace, meant)


if __name__ == "__main__":
    for name, kind in SERVERS.items():
        report = report_on(kind, int(sys.argv[1]), float(sys.argv[2]))
        causes = " | ".join(f"{cause.kind}: {cause.evidence}" for cause in report.causes)
        print(f"{name:26}{report.verdict:12}{causes}", flush=True)
