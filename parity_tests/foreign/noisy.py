"""Counts what `check` says about right runs with DP or quantization, by JAX, on real writers.

python -m parity_tests.foreign.noisy FIRST_SEED COUNT

The clients' ties and masks then vary beside the noise. The data folder comes from REFIMPL_DATA.
"""

import collections
import os
import sys

import jax
import numpy as np

import refimpl as ri
from parity_tests.checking import noisy_servers as servers
from parity_tests.foreign.jax_loop import Optimizer, train_client
from parity_tests.foreign.jax_model import split
from parity_tests.foreign.runs import make_plan, start_weights
from parity_tests.foreign.writers import draw_cohorts


def run(seed, folder):
    plan = make_plan(seed, framework="jax", server_optimizer=ri.SGD(1.0))
    multiplier = [1e-4, 0.003, 0.1][seed % 3]
    aggregate = servers.private_mean(seed, multiplier=multiplier)
    settings = {
        "aggregator": ri.GaussianDP(multiplier, plan.writers, servers.BOUND),
        "weighting": "unweighted",
    }
    if seed % 4 == 0:
        aggregate = servers.quantized_mean(seed)
        settings = {"aggregator": ri.Quantized(8, 1000)}
    plain = plan.recipe()
    recipe = ri.FedAvg(plain.model, plain.client_optimizer, loss=plain.loss, **settings)

    weights = start_weights(plan, folder)
    trace = ri.Trace(list(weights.values()), recipe)
    key = jax.random.PRNGKey(seed)
    for round, cohort in enumerate(draw_cohorts(plan, folder)):
        deltas = []
        for batches in cohort.values():
            key, own = jax.random.split(key)
            optimizer = Optimizer(plan.client_optimizer, split(weights)[0])
            trained = train_client(plan, weights, batches, optimizer, own)
            deltas.append([w - np.asarray(trained[name]) for name, w in weights.items()])
        counts = [sum(len(y) for _, y in batches) for batches in cohort.values()]
        steps = zip(weights, aggregate(deltas, counts, None, round), strict=True)
        weights = {name: (weights[name] - step).astype("float32") for name, step in steps}
        trace.add(cohort, list(weights.values()))
    return plan, trace


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    verdicts = collections.Counter()
    for seed in range(first, first + count):
        plan, trace = run(seed, os.environ["REFIMPL_DATA"])
        report = ri.check(trace)
        verdicts[report.verdict] += 1
        found = [each.differences[0] for each in report.rounds if each.differences]
        print(plan.name, trace.recipe.aggregator, report.verdict, report.kinds, found, flush=True)
    print(dict(verdicts))
