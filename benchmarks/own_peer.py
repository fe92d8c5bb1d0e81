"""One workload on one of our backends or on plain TFF, for `peers.py` to time.

Each line on standard input asks for one round; the reply is its seconds.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import RATE, WORKLOADS, Workload

import refimpl as ri

Round = Callable[[], Any]  # runs one, and returns the weights


def on_backend(kind: Any, workload: Workload) -> Round:
    backend, cohort = kind(workload.recipe()), workload.cohort()
    state = backend.initialize(ri.initial_weights(workload.model))
    return lambda: backend.next(state, cohort).state.weights


def on_plain_tff(loop: str, workload: Workload) -> Round:
    import tff_backend as tb  # first, so that TensorFlow loads quietly

    # isort: split
    import tensorflow as tf
    import tensorflow_federated as tff

    model = workload.model
    data = workload.data()
    learning = tff.learning

    def model_fn() -> Any:
        return learning.models.from_keras_model(
            tb.to_keras(model),
            tf.keras.losses.SparseCategoricalCrossentropy(workload.logits),
            tuple(tf.TensorSpec([None, *it.shape[1:]], it.dtype) for it in data[0]),
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
        )

    process = learning.algorithms.build_weighted_fed_avg(
        model_fn,
        learning.optimizers.build_sgdm(RATE),
        loop_implementation=learning.LoopImplementation[loop],
    )
    datasets = [
        tf.data.Dataset.from_tensor_slices(client).batch(workload.batch_size) for client in data
    ]
    with tb.safe_runtime():
        start = learning.models.ModelWeights(ri.initial_weights(model).to_list(), [])
        state = process.set_model_weights(process.initialize(), start)

    def round() -> Any:
        with tb.safe_runtime():
            return process.next(state, datasets).state.global_model_weights.trainable

    return round


def serve(contestant: str, folder: Path, output: Path) -> None:
    workload = WORKLOADS[json.loads((folder / "job.json").read_text())["name"]]
    if contestant == "numpy":
        round = on_backend(ri.NumpyBackend, workload)
    elif contestant == "TffBackend":
        from tff_backend import TffBackend

        round = on_backend(TffBackend, workload)
    else:
        round = on_plain_tff(contestant, workload)
    for _ in sys.stdin:
        began = time.perf_counter()
        weights = round()
        print(time.perf_counter() - began, flush=True)
    np.savez(output, *weights)


if __name__ == "__main__":
    serve(sys.argv[1], *map(Path, sys.argv[2:]))
