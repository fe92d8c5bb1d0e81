"""Counts what `check` says about noisy servers that are not ours, for docs/evidence.md.

python -m parity_tests.checking.noise_survey FIRST_SEED COUNT

Seeds below 1000 were used while the audit was written.
"""

import collections
import sys

import numpy as np

import refimpl as ri
from parity_tests.checking import noisy_servers as servers

SHAPES = [servers.SHAPES, [(3, 3, 4, 8), (8,), (200, 10), (10,), (1,)], [(30, 4), (4,)]]


def runs(seed):
    """Each kind of run, with its recipe. Those that are right vary in size and in noise."""
    rng = np.random.default_rng(seed)
    sizes = {"shapes": SHAPES[seed % 3], "rounds": int(rng.choice([1, 4, 4, 12]))}
    clients = int(rng.choice([2, 10, 30]))
    multiplier = float(rng.choice([0.001, 0.05, 1.0, 5.0]))
    bits = int(rng.choice([1, 4, 8, 12]))
    fixed = servers.private_mean(seed, multiplier=multiplier)
    yield (
        "fixed bound",
        servers.simulate(fixed, seed, clients=clients, **sizes),
        servers.private_server(multiplier, clients=clients),
    )
    yield (
        "adaptive bound",
        servers.simulate(servers.adaptive_mean(seed), seed, **sizes),
        servers.private_server(clip=ri.AdaptiveNorm(0.2, 0.5, 0.3)),
    )
    quantized = servers.quantized_mean(seed, bits=bits, threshold=100)
    yield (
        "quantized",
        servers.simulate(quantized, seed, clients=clients, **sizes),
        ri.Server(aggregator=ri.Quantized(bits, 100)),
    )
    low = servers.private_mean(seed, factor=0.95, multiplier=multiplier)
    yield "5% too little noise", servers.simulate(low, seed), servers.private_server(multiplier)


def main(first, count):
    counts = collections.defaultdict(collections.Counter)
    for seed in range(first, first + count):
        for name, trace, server in runs(seed):
            report = ri.check(trace, server)
            counts[name][" ".join([report.verdict, *report.kinds])] += 1
            if report.verdict == "mismatch" and "%" not in name:
                print(seed, name, report.headline(), flush=True)
            for each in (report.noise.multiplier, report.noise.clip) if "bound" in name else ():
                counts["intervals hold the truth"][bool(each.low <= each.claimed <= each.high)] += 1
    for name, verdicts in counts.items():
        print(f"{name:26}", dict(verdicts))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
