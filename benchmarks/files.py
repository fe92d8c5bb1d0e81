"""Times saving and loading at two sizes: ten times the input should cost about ten times."""

import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import refimpl as ri

Job = tuple[str, Callable[[], object]]
SIZES = (1, 10)  # in millions of weights, and in thousands of rows of a log


def jobs(folder: Path, size: int) -> Iterator[Job]:
    model = ri.Model([ri.Dense(500) for _ in range(4 * size)], (500,))
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal(parameter.shape, "float32") for parameter in model.parameters]
    for suffix in (".keras", ".h5", ".npz", ".safetensors"):
        yield f"save {suffix}", partial(ri.save_model, folder / f"net{suffix}", model, weights)
        yield f"load {suffix}", partial(ri.load_weights, folder / f"net{suffix}", model)
    recipe = ri.FedAvg(model, server_optimizer=ri.Adam(0.01))
    state = ri.NumpyBackend(recipe).initialize(weights)
    yield "save checkpoint", partial(ri.save_checkpoint, folder / "run", state, recipe)
    yield "load checkpoint", partial(ri.load_checkpoint, folder / "run", recipe)
    for name in ("log.csv", "log.jsonl", "board"):
        yield f"write {name}", partial(write_log, folder, name, 1000 * size)


def write_log(folder: Path, name: str, rows: int) -> None:
    with ri.open_log(Path(tempfile.mkdtemp(dir=folder)) / name) as log:
        for number in range(rows):
            log.write(number, {"loss": 1 / (number + 1), "accuracy": 0.5})


def measure(job: Callable[[], object]) -> tuple[float, float]:
    """The best of three times in ms, and the peak of Python's and NumPy's memory in MB."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        job()
        times.append(time.perf_counter() - start)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return 1000 * min(times), peak / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = ({name: measure(job) for name, job in jobs(Path(folder), n)} for n in SIZES)
    print("Small: 1M weights (4 MB) or 1,000 rows. Large: ten times that.")
    print(f"{'':20}{'small ms':>10}{'large ms':>10}{'ratio':>7}{'large MB':>10}")
    for name, (first, _) in small.items():
        second, peak = large[name]
        print(f"{name:20}{first:10.1f}{second:10.1f}{second / first:7.1f}{peak:10.0f}")


if __name__ == "__main__":
    main()
