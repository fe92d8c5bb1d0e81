"""One workload on FedJAX's own FedAvg, for `peers.py` to time. Runs in FedJAX's environment.

Each line on standard input asks for one round; the reply is its seconds.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# FedJAX 0.0.17 still calls these two aliases, which JAX has dropped.
jax.tree_map, jax.tree_leaves = jax.tree.map, jax.tree.leaves

import fedjax  # noqa: E402


def logits(layers: list[dict[str, Any]], weights: list[Any], x: Any) -> Any:
    remaining = iter(weights)
    for layer in layers:
        if layer["kind"] == "Conv2D":
            x = jax.lax.conv_general_dilated(
                x,
                next(remaining),
                layer["strides"],
                layer["padding"].upper(),
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
            ) + next(remaining)
        elif layer["kind"] == "Dense":
            x = x @ next(remaining) + next(remaining)
        elif layer["kind"] == "MaxPooling2D":
            window, strides = (1, *layer["pool_size"], 1), (1, *layer["strides"], 1)
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, "VALID")
        else:
            x = x.reshape(len(x), -1)
        if layer.get("activation") == "relu":
            x = jax.nn.relu(x)
    return x


def serve(folder: Path, output: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    data, start = np.load(folder / "data.npz"), np.load(folder / "start.npz")

    def loss(weights: list[Any], batch: dict[str, Any], rng: Any) -> Any:
        scores = jax.nn.log_softmax(logits(job["layers"], weights, batch["x"]))
        return -jnp.take_along_axis(scores, batch["y"][:, None], axis=1).mean()

    # Without shuffling, FedJAX sees the same batches as the other two and must agree with them.
    batching = fedjax.ShuffleRepeatBatchHParams(batch_size=job["batch_size"], skip_shuffle=True)
    fed_avg = fedjax.algorithms.fed_avg.federated_averaging(
        jax.jit(jax.grad(loss)),
        fedjax.optimizers.sgd(job["rate"]),
        fedjax.optimizers.sgd(1.0),
        batching,
    )
    key = jax.random.PRNGKey(0)
    clients = [
        (str(index).encode(), fedjax.ClientDataset({"x": x, "y": y}), key)
        for index, (x, y) in enumerate(zip(data["x"], data["y"], strict=True))
    ]
    state = fed_avg.init([jnp.asarray(array) for array in start.values()])
    for _ in sys.stdin:
        began = time.perf_counter()
        after = jax.block_until_ready(fed_avg.apply(state, clients)[0].params)
        print(time.perf_counter() - began, flush=True)
    np.savez(output, *after)


if __name__ == "__main__":
    serve(*map(Path, sys.argv[1:]))
