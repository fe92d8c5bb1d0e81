"""One FedAvg round on refimpl, TFF, FedJAX and pfl, side by side, with a check that they agree.

Each contestant has a process of its own, and they take turns, so that a busy minute costs all
alike. uv makes the environments for FedJAX, pfl and the newest NumPy.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import psutil
from workloads import RATE, WORKLOADS, Workload

import refimpl as ri

HERE = Path(__file__).resolve().parent
TURNS = 5
TURN_SECONDS = 0.25
WARM_UP_SECONDS = 2.0
Command = list[str | Path]


def contestants(python: str) -> dict[str, Command]:
    apart: Command = ["uv", "run", "-q", "--no-project", "--no-config", "--isolated", "-p"]
    ours = HERE / "own_peer.py"
    here = sys.executable
    quietly = ["python", "-Wignore"]
    return {
        "newest NumPy": [*apart, python, "--with-editable", HERE.parent, "python", ours, "numpy"],
        "TFF's NumPy": [here, ours, "numpy"],
        "FedJAX": [*apart, python, "--with", "fedjax==0.0.17", *quietly, HERE / "fedjax_peer.py"],
        "pfl": [*apart, here, "--with", "pfl[tf]==0.6.0", *quietly, HERE / "pfl_peer.py"],
        "TFF iterator": [here, ours, "DATASET_ITERATOR"],
        "TFF reduce": [here, ours, "DATASET_REDUCE"],
        "TffBackend": [here, ours, "TffBackend"],
    }


class Contestant:
    def __init__(self, command: Command, folder: Path, name: str) -> None:
        self.output = folder / f"{name}.npz"
        self.process = subprocess.Popen(
            [*command, folder, self.output],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.seconds: list[float] = []

    def round(self) -> float:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())

    def warm_up(self) -> None:
        """The first round compiles, and the next seconds start our workers."""
        self.round()
        began = time.monotonic()
        while time.monotonic() < began + WARM_UP_SECONDS:
            self.round()

    def take_turn(self) -> None:
        time.sleep(0.05)  # the last contestant's threads spin for a moment
        began = time.monotonic()
        while time.monotonic() < began + TURN_SECONDS:
            self.seconds.append(self.round())

    def peak_megabytes(self) -> float:
        """Of Python and its workers together."""
        root = psutil.Process(self.process.pid)
        family = [p for p in (root, *root.children(recursive=True)) if p.name() != "uv"]
        statuses = (Path(f"/proc/{member.pid}/status").read_text() for member in family)
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024

    def weights(self) -> list[np.ndarray]:
        self.process.communicate()
        return list(np.load(self.output).values())


def write_job(folder: Path, name: str, workload: Workload) -> ri.Weights:
    fields = ("name", "strides", "padding", "pool_size", "activation", "groups", "epsilon")
    fields += ("target_shape",)
    parameters = workload.model.parameters
    layers = [
        {
            "kind": type(node.layer).__name__,
            "sources": node.sources,
            "weights": [index for index, it in enumerate(parameters) if it.layer == node.name],
            **{field: value for field, value in vars(node.layer).items() if field in fields},
        }
        for node in workload.model.nodes
    ]
    job = {"name": name, "layers": layers, "batch_size": workload.batch_size, "rate": RATE}
    job["l2"] = [it.regularizer.l2 if it.regularizer else 0 for it in parameters]
    job["logits"] = workload.logits
    (folder / "job.json").write_text(json.dumps(job))
    for part, arrays in zip("xy", zip(*workload.data(), strict=True), strict=True):
        np.savez(folder / f"{part}.npz", *arrays)
    start = ri.initial_weights(workload.model)
    ri.save_model(folder / "model.h5", workload.model, start)
    np.savez(folder / "start.npz", *start)
    return start


def sgemm_rate() -> float:
    """Operations a second in one large float32 product, on all cores."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))


def race(name: str, commands: dict[str, Command], rate: float) -> None:
    workload = WORKLOADS[name]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        start = write_job(Path(folder), name, workload)
        field = {who: Contestant(command, Path(folder), who) for who, command in commands.items()}
        for contestant in field.values():
            stack.enter_context(contestant.process)
            contestant.warm_up()
        for _ in range(TURNS):
            for contestant in field.values():
                contestant.take_turn()
        peaks = {who: contestant.peak_megabytes() for who, contestant in field.items()}
        weights = {who: contestant.weights() for who, contestant in field.items()}

    def largest(first: list[np.ndarray], second: list[np.ndarray]) -> float:
        return max(float(abs(a - b).max()) for a, b in zip(first, second, strict=True))

    times = {who: statistics.median(contestant.seconds) for who, contestant in field.items()}
    tff, reference = min(times["TFF iterator"], times["TFF reduce"]), weights["TFF iterator"]
    update = largest(reference, start.to_list())
    for who, seconds in times.items():
        print(
            f"{name:<13}{who:<14}{seconds * 1e3:9.1f}"
            f"{tff / seconds:8.2f}x{times['FedJAX'] / seconds:9.2f}x"
            f"{workload.operations() / rate / seconds:9.0%}{peaks[who]:9.0f}"
            f"{largest(weights[who], reference) / update:14.0e}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--python", default="3.13", help="for FedJAX and the newest NumPy")
    flags, limit = parser.parse_args(), sgemm_rate()
    print(f"SGEMM runs at {limit / 1e9:.0f} GFLOP/s. The gap is to TFF's weights, over its update.")
    print(f"{'':27}{'ms':>9}{'vs TFF':>9}{'vs FedJAX':>10}{'of SGEMM':>9}{'peak MB':>9}{'gap':>14}")
    for each in flags.workloads:
        race(each, contestants(flags.python), limit)
