"""What a History adds to a long run and to a large cohort; and each lesson's time."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import refimpl as ri
from refimpl.teaching.course import LESSONS

CLIENTS = 1500
RUNS = [(1500, 10), (10, CLIENTS)]  # rounds, and clients in each


def history_cost(page: Path, rounds: int, size: int) -> dict[str, str]:
    clients = ri.partition.iid(ri.load_digits(), CLIENTS)
    recipe = ri.FedAvg(ri.zoo.mlp((8, 8, 1)), ri.SGD(0.05))
    backend, history = ri.NumpyBackend(recipe), ri.History(recipe, rounds=rounds)
    state, training, adding = backend.initialize(), 0.0, 0.0
    for round in range(rounds):
        cohort, began = ri.sample_cohort(clients, round, size=size, epochs=3), time.perf_counter()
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


def show(rows: dict[str, str]) -> None:
    for name, value in rows.items():
        print(f"{name:28}{value:>10}")


def main() -> None:
    for rounds, size in RUNS:
        print(f"{rounds} rounds of an MLP on the digits, {size} of {CLIENTS} clients in each")
        with tempfile.TemporaryDirectory() as folder:
            show(history_cost(Path(folder) / "run.html", rounds, size))
    show({lesson.stem: lesson_time(lesson) for lesson in LESSONS})


if __name__ == "__main__":
    main()
