"""What a History adds to a long run, in time, memory and page size; and each lesson's time."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import refimpl as ri
from refimpl.teaching.course import LESSONS

ROUNDS, CLIENTS, COHORT = 1500, 1500, 10


def long_run(page: Path) -> dict[str, str]:
    clients = ri.partition.iid(ri.load_digits(), CLIENTS)
    recipe = ri.FedAvg(ri.zoo.mlp((8, 8, 1)), ri.SGD(0.05))
    backend, history = ri.NumpyBackend(recipe), ri.History(recipe, rounds=ROUNDS)
    state, training, adding = backend.initialize(), 0.0, 0.0
    for round in range(ROUNDS):
        cohort, began = ri.sample_cohort(clients, round, size=COHORT, epochs=3), time.perf_counter()
        result = backend.next(state, cohort)
        trained = time.perf_counter()
        history.add(state, cohort, result)
        training, adding = training + trained - began, adding + time.perf_counter() - trained
        state = result.state
    began = time.perf_counter()
    history.write(page)
    writing = time.perf_counter() - began
    tracemalloc.start()
    history.write(page)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {
        "training": f"{training:.2f} s",
        "History.add": f"{adding:.2f} s",
        "History.write": f"{writing:.2f} s",
        "peak memory of write": f"{peak / 1e6:.0f} MB",
        "page": f"{page.stat().st_size / 1e6:.1f} MB",
    }


def lesson_time(lesson: Path) -> str:
    began = time.perf_counter()
    no_windows = os.environ | {"MPLBACKEND": "agg"}
    subprocess.run([sys.executable, lesson], env=no_windows, capture_output=True, check=True)
    return f"{time.perf_counter() - began:.2f} s"


def main() -> None:
    print(f"{ROUNDS} rounds of an MLP on the digits, {COHORT} of {CLIENTS} clients in each")
    with tempfile.TemporaryDirectory() as folder:
        rows = long_run(Path(folder) / "run.html")
    for lesson in LESSONS:
        rows[lesson.stem] = lesson_time(lesson)
    for name, value in rows.items():
        print(f"{name:28}{value:>10}")


if __name__ == "__main__":
    main()
