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


def group_norm(layer: dict[str, Any], x: Any, gamma: Any, beta: Any) -> Any:
    grouped = x.reshape(len(x), -1, layer["groups"], x.shape[-1] // layer["groups"])
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    scale = jax.lax.rsqrt(jnp.square(centred).mean((1, 3), keepdims=True) + layer["epsilon"])
    return (centred * scale).reshape(x.shape) * gamma + beta


def lstm(x: Any, kernel: Any, recurrent_kernel: Any, bias: Any) -> Any:
    """The benchmark's tokens hold no padding, so FedJAX is spared the mask."""

    def step(state: tuple[Any, Any], given: Any) -> tuple[tuple[Any, Any], Any]:
        h, c = state
        i, f, candidate, o = jnp.split(given + h @ recurrent_kernel, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(x), len(recurrent_kernel)))
    return jax.lax.scan(step, (zeros, zeros), x.swapaxes(0, 1) @ kernel + bias)[1].swapaxes(0, 1)


def apply(layer: dict[str, Any], inputs: list[Any], weights: list[Any]) -> Any:
    x = inputs[0]
    match layer["kind"]:
        case "Conv2D":
            form = layer["strides"], layer["padding"].upper()
            x = jax.lax.conv_general_dilated(
                x, weights[0], *form, dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            return sum(weights[1:], x)
        case "Dense":
            return x @ weights[0] + weights[1]
        case "MaxPooling2D":
            window, strides = (1, *layer["pool_size"], 1), (1, *layer["strides"], 1)
            padding = layer["padding"].upper()
            return jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, strides, padding)
        case "GroupNormalization":
            return group_norm(layer, x, *weights)
        case "GlobalAveragePooling2D":
            return x.mean((1, 2))
        case "Embedding":
            return weights[0][x]
        case "LSTM":
            return lstm(x, *weights)
        case "Add":
            return x + inputs[1]
        case "Flatten":
            return x.reshape(len(x), -1)
        case "Reshape":
            return x.reshape(len(x), *layer["target_shape"])
        case "Activation" | "Softmax":
            return x
    raise NotImplementedError(layer["kind"])


def logits(layers: list[dict[str, Any]], weights: list[Any], x: Any) -> Any:
    values = {"": x}
    for layer in layers:
        inputs = [values[name] for name in layer["sources"]]
        x = apply(layer, inputs, [weights[index] for index in layer["weights"]])
        x = values[layer["name"]] = jax.nn.relu(x) if layer.get("activation") == "relu" else x
    return x


def serve(folder: Path, output: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    inputs, labels, start = (np.load(folder / f"{name}.npz") for name in ("x", "y", "start"))

    def loss(weights: list[Any], batch: dict[str, Any], rng: Any) -> Any:
        scores = jax.nn.log_softmax(logits(job["layers"], weights, batch["x"]))
        penalty = sum(l2 * jnp.sum(w * w) for l2, w in zip(job["l2"], weights, strict=True) if l2)
        return penalty - jnp.take_along_axis(scores, batch["y"][..., None], axis=-1).mean()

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
        for index, (x, y) in enumerate(zip(inputs.values(), labels.values(), strict=True))
    ]
    state = fed_avg.init([jnp.asarray(array) for array in start.values()])
    for _ in sys.stdin:
        began = time.perf_counter()
        after = jax.block_until_ready(fed_avg.apply(state, clients)[0].params)
        print(time.perf_counter() - began, flush=True)
    np.savez(output, *after)


if __name__ == "__main__":
    serve(*map(Path, sys.argv[1:]))
