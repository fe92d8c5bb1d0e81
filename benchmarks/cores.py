"""What a second core gives each workload, and the share of a round that no worker can take."""

import argparse
import statistics
import time
from collections.abc import Callable
from unittest import mock

from workloads import WORKLOADS, Workload

import refimpl as ri
from refimpl.engine.processes.sharing import Sharing

TURNS = 7
TURN_SECONDS = 0.2
WARM_UP_SECONDS = 1.5
Round = Callable[[], object]


def round_of(workload: Workload, **options: int) -> Round:
    backend = ri.NumpyBackend(workload.recipe(), **options)
    state = backend.initialize()
    cohort = workload.cohort()
    return lambda: backend.next(state, cohort)


def repeat(round: Round, seconds: float, clock: Callable[[], float]) -> list[float]:
    times = []
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        began = clock()
        round()
        times.append(clock() - began)
    return times


def callers_own_seconds(round: Round) -> float:
    """Its processor time in a round on two processes, apart from the clients that it trains."""
    training = 0.0
    train = Sharing._do

    def timed(*arguments: object) -> None:
        nonlocal training
        began = time.thread_time()
        train(*arguments)
        training += time.thread_time() - began

    with mock.patch.object(Sharing, "_do", timed):
        return statistics.median(repeat(round, 1.0, lambda: time.thread_time() - training))


def measure(name: str) -> None:
    ways = [{"threads": 1}, {"threads": 2}, {"processes": 2}, {}]
    rounds = [round_of(WORKLOADS[name], **options) for options in ways]
    times: list[list[float]] = [[] for _ in rounds]
    for round in rounds[2:]:
        repeat(round, WARM_UP_SECONDS, time.perf_counter)
    for _ in range(TURNS):
        for round, each in zip(rounds, times, strict=True):
            each += repeat(round, TURN_SECONDS, time.perf_counter)
    alone, *shared = map(statistics.median, times)
    # Doubled, as if all of it were the sending of clients, of which it sends half here.
    serial = 2 * callers_own_seconds(rounds[2]) / alone
    gains = "".join(f"{alone / seconds:10.2f}x" for seconds in shared)
    print(f"{name:<14}{alone * 1e3:10.1f}{gains}{serial:14.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    print(f"{'':14}{'1 core, ms':>10}{'2 threads':>11}{'2 procs':>11}{'default':>11}{'caller':>14}")
    for workload in parser.parse_args().workloads:
        measure(workload)
