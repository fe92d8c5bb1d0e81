"""Checks a run of FedJAX's own FedAvg. It needs `pip install fedjax`, and no TensorFlow Federated.

A trace takes plain arrays, so the same few lines serve any framework.
"""

from typing import Any

import jax
import jax.numpy as jnp

# FedJAX 0.0.17 still calls these two aliases, which JAX has dropped.
jax.tree_map = jax.tree.map
jax.tree_leaves = jax.tree.leaves

import fedjax  # noqa: E402

import refimpl as ri  # noqa: E402


def loss(weights: list[Any], batch: dict[str, Any], rng: Any) -> Any:
    hidden = jax.nn.relu(batch["x"] @ weights[0] + weights[1])
    scores = jax.nn.log_softmax(hidden @ weights[2] + weights[3])
    return -jnp.take_along_axis(scores, batch["y"][:, None], axis=1).mean()


model = ri.Model([ri.Dense(32, "relu"), ri.Dense(10)], input_shape=(64,))
digits = ri.load_digits()
datasets = {
    name: fedjax.ClientDataset({"x": part.x.reshape(-1, 64), "y": part.y})
    for name, part in {"a": digits[:40], "b": digits[40:140], "c": digits[140:200]}.items()
}
# With a seed, FedJAX makes the same batches each time, so the trace can be given them too.
batching = fedjax.ShuffleRepeatBatchHParams(batch_size=20, seed=0)
cohort = {name: list(data.shuffle_repeat_batch(batching)) for name, data in datasets.items()}

client = fedjax.optimizers.sgd(0.1)
server = fedjax.optimizers.sgd(1.0, momentum=0.9)
fed_avg = fedjax.algorithms.fed_avg.federated_averaging(jax.grad(loss), client, server, batching)
clients = [(name.encode(), data, jax.random.PRNGKey(0)) for name, data in datasets.items()]

state = fed_avg.init([jnp.asarray(array) for array in ri.initial_weights(model)])
trace = ri.Trace(state.params)
for _ in range(5):
    state, _ = fed_avg.apply(state, clients)
    trace.add(cohort, state.params)

logits = ri.SparseCategoricalCrossentropy(from_logits=True)
report = ri.check(trace, ri.FedAvg(model, ri.SGD(0.1), ri.SGD(1.0, momentum=0.9), loss=logits))
print(report)
report.assert_ok()

# Held against a recipe that it did not follow, the same run gives up its real client rate.
other = ri.check(trace, ri.FedAvg(model, ri.SGD(0.05), ri.SGD(1.0, momentum=0.9), loss=logits))
print(f"\n{other.verdict}: {other.causes[0].evidence}")
