"""Counts what `check` says about runs by JAX, Keras and TFF, for docs/evidence.md.

python -m parity_tests.checking.foreign_survey JOB FIRST_SEED COUNT

Seeds below 610000 were used for tuning.
The data folder comes from REFIMPL_DATA.
"""

import collections
import os
import statistics
import sys
import time
from pathlib import Path

import refimpl as ri
from parity_tests import foreign

_HALF_DROPPED = {"dropout": ["seeded", "unseeded"], "dropout_rate": 0.5}
_SMALL_BUGS = ["client_rate_high", "client_rate_low", "server_rate_high", "server_rate_low"]
# Each job's bugs, which are planted in turn, and the choices that it pins.
JOBS = {
    "correct": ([None], {}),
    "small": ([*_SMALL_BUGS, "last_batch_dropped"], {"dropout": "none"}),
    "dropout": (["flipped_sign", "halved_server_rate", "unweighted_mean"], _HALF_DROPPED),
    "other": (["dropout_off", *foreign.JAX_ONLY], {}),
}


def plan_for(job, seed):
    bugs, pins = JOBS[job]
    return foreign.make_plan(seed, bugs[seed % len(bugs)], **pins)


def checked(trace):
    """The report, and its cost as a multiple of training the same rounds."""
    backend = ri.NumpyBackend(trace.recipe)
    starts = [trace.initial_weights, *(recorded.weights for recorded in trace.rounds)]
    backend.next(backend.initialize(starts[0]), trace.rounds[0].cohort)  # pays for imports
    began = time.process_time()
    for start, recorded in zip(starts, trace.rounds, strict=False):
        backend.next(backend.initialize(start), recorded.cohort)
    training = time.process_time() - began
    report = ri.check(trace)
    return report, (time.process_time() - began - training) / training


def main(job, first, count):
    counts = collections.defaultdict(collections.Counter)
    costs = collections.defaultdict(list)
    for seed in range(first, first + count):
        plan = plan_for(job, seed)
        report, cost = checked(foreign.run(plan, Path(os.environ["REFIMPL_DATA"])))
        error = max(each.smallest_error or 0 for each in report.rounds)
        rounds = "/".join(each.verdict for each in report.rounds)
        print(
            plan.name, report.verdict, rounds, report.kinds, f"{error:.2g} {cost:.1f}x", flush=True
        )
        counts[plan.bug or plan.framework][report.verdict] += 1
        costs[report.verdict].append(cost)
    for group, verdicts in counts.items():
        print(f"{group:30}", dict(verdicts))
    for verdict, each in costs.items():
        print(f"{verdict:14} costs {statistics.median(each):.1f}x, at most {max(each):.1f}x")


if __name__ == "__main__":
    os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # a worker's time would not be counted
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
