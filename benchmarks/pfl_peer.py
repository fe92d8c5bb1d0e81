"""One workload on pfl-research's FedAvg, for `peers.py` to time. Runs in pfl's environment.

Each line on standard input asks for one round; the reply is its seconds.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

# pfl tells weights apart by name, and only Keras 2 gives each its own.
os.environ.update(TF_USE_LEGACY_KERAS="1", TF_CPP_MIN_LOG_LEVEL="3")

import numpy as np
import tensorflow as tf
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.model.tensorflow import TFModel


def serve(folder: Path, output: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    inputs, labels, start = (
        list(np.load(folder / f"{name}.npz").values()) for name in ("x", "y", "start")
    )
    network = tf.keras.models.load_model(folder / "model.h5", compile=False)
    crossentropy = tf.keras.losses.SparseCategoricalCrossentropy(job["logits"])

    def loss(labels: Any, outputs: Any) -> Any:
        return crossentropy(labels, outputs) + sum(network.losses)  # pfl leaves out regularizers

    network.compile(tf.keras.optimizers.SGD(job["rate"]), loss)
    server = tf.keras.optimizers.SGD(1.0)
    model = TFModel(network, {"loss": tf.keras.metrics.SparseCategoricalCrossentropy()}, server)
    clients = [Dataset(client) for client in zip(inputs, labels, strict=True)]
    users = FederatedDataset(clients.__getitem__, itertools.cycle(range(len(clients))).__next__)
    backend = SimulatedBackend(users, None)
    training = NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=job["rate"], local_batch_size=job["batch_size"]
    )
    algorithm = FederatedAveraging()
    for round, _ in enumerate(sys.stdin):
        network.set_weights(start)
        # It goes on from its last round, and evaluates only in the first, which is not timed.
        until = NNAlgorithmParams(round + 1, 10**9, len(clients), val_cohort_size=0)
        began = time.perf_counter()
        algorithm.run(until, backend, model, training, send_metrics_to_platform=False)
        print(time.perf_counter() - began, flush=True)
    np.savez(output, *network.get_weights())


if __name__ == "__main__":
    serve(*map(Path, sys.argv[1:]))
