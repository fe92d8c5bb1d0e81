"""Time and peak memory as cohorts, rounds and test sets grow, and the cost of starting up."""

import multiprocessing
import resource
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from typing import Any

from workloads import Workload

import refimpl as ri


def train(clients: int, rounds: int) -> None:
    workload = Workload(ri.zoo.mlp(), clients=1)
    backend, (batches,) = ri.NumpyBackend(workload.recipe()), workload.cohort()
    state = backend.initialize()
    for _ in range(rounds):
        state = backend.next(state, [batches] * clients).state


def evaluate(batches: int) -> None:
    workload = Workload(ri.zoo.story000(), clients=2, examples=2500, batch_size=2500)
    backend = ri.NumpyBackend(workload.recipe())
    backend.evaluate(backend.initialize(), [client * batches for client in workload.cohort()])


def measured(job: Callable[..., None], *arguments: Any) -> tuple[float, float]:
    began = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


JOBS: dict[str, tuple[Any, ...]] = {
    "MLP, 340 clients of 100, 1 round": (train, 340, 1),
    "MLP, 3,400 clients of 100, 1 round": (train, 3400, 1),
    "MLP, 2 clients, 150 rounds": (train, 2, 150),
    "MLP, 2 clients, 1,500 rounds": (train, 2, 1500),
    "story 000's CNN, evaluate 5,000": (evaluate, 1),
    "story 000's CNN, evaluate 50,000": (evaluate, 10),
}
COMMANDS = {
    "import refimpl": ["-c", "import refimpl"],
    "import refimpl, and load the engine": ["-c", "import refimpl; refimpl.NumpyBackend"],
    "refimpl train --rounds 1": ["-m", "refimpl", "train", "--rounds", "1"],
    "refimpl train": ["-m", "refimpl", "train"],
    "refimpl explain": ["-m", "refimpl", "explain"],
    "refimpl doctor": ["-m", "refimpl", "doctor"],
}

if __name__ == "__main__":
    for name, job in JOBS.items():
        with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
            seconds, megabytes = fresh_process.apply(measured, job)
        print(f"{name:<40}{seconds:7.2f} s{megabytes:7.0f} MB", flush=True)
    for name, command in COMMANDS.items():

        def run(command: list[str] = command) -> None:
            subprocess.run([sys.executable, *command], stdout=subprocess.DEVNULL, check=True)

        print(f"{name:<40}{min(timeit.repeat(run, number=1, repeat=3)):7.2f} s", flush=True)
