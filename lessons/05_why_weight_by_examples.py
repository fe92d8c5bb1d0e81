# %% [markdown]
# # 5. Why weight by examples
#
# The server's mean can count each client by its examples, or count each client once. The choice
# decides which loss is minimized:
#
# $$\text{by examples: } \sum_k \frac{n_k}{n} L_k \qquad\qquad
# \text{uniform: } \frac{1}{K} \sum_k L_k$$
#
# Take one large client and nine tiny ones. Under uniform weights, the tiny ones have nine tenths
# of the say, and one of their examples counts as much as hundreds of the others.

# %%
import numpy as np

import refimpl as ri
from refimpl.teaching.exercises import exercise, expect

digits = ri.load_digits()
train, test = digits[:1500], digits[1500:]
tiny = {f"tiny {k}": train[3 * k : 3 * k + 3] for k in range(9)}
clients = {"large": train[27:], **tiny}

print("sizes:", [len(examples) for examples in clients.values()])
print(f"uniform: a tiny client's example counts {len(clients['large']) / 3:.0f} times as much")

# %% [markdown]
# Train both ways, with one full batch for each client. Each run should win on the loss that it
# minimizes. But only one of them makes good use of the data, as unseen digits show.

# %%
model = ri.Model([ri.Flatten(), ri.Dense(10, "softmax")], input_shape=(8, 8, 1), dtype="float64")


def full_batches(clients):
    return {name: examples.batches(None) for name, examples in clients.items()}


def run(weighting, clients):
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(1.0), weighting=weighting))
    state = backend.initialize()
    for _ in range(100):
        state = backend.next(state, full_batches(clients)).state
    return backend, state


scores = {}
print("weighting  loss by examples  uniform loss  test accuracy")
for weighting in ("examples", "uniform"):
    backend, state = run(weighting, clients)
    evaluation = backend.evaluate(state, full_batches(clients))
    pooled = evaluation.pooled["loss"]
    uniform = np.mean([metrics["loss"] for metrics in evaluation.clients.values()])
    accuracy = backend.evaluate(state, [test.batches(None)]).pooled["accuracy"]
    scores[weighting] = pooled, uniform, accuracy
    print(f"{weighting:9}  {pooled:16.3f}  {uniform:12.3f}  {accuracy:13.1%}")

# %% [markdown]
# ## The same data should give the same model
#
# Move the 27 stray examples onto one device. No example has changed. Weighted by examples, the
# model does not change either; weighted uniformly, it does.

# %%
merged = {"large": clients["large"], "tiny": ri.Examples.pool(tiny.values())}

changes = {}
for weighting in ("examples", "uniform"):
    before, after = (run(weighting, split)[1].weights[0] for split in (clients, merged))
    changes[weighting] = np.abs(before - after).max()
    print(f"{weighting:9} the kernel changed by {changes[weighting]:.1e}")

# %% [markdown]
# Uniform weights have their uses. They treat people equally instead of examples, and no client
# can gain influence by claiming to be large. Choose on purpose. In a test, give clients unequal
# sizes: with equal ones the two means are the same, and a bug in the weights cannot show.
#
# ## Exercise
#
# Be the server. `backend.client_updates` is the first half of a round: it gives each client's
# delta and weight. Write the second half for one array.


# %% tags=["exercise"]
def server(weights, deltas, sizes):
    """weights is [64, 10], deltas [clients, 64, 10] and sizes [clients]. Return new weights."""
    raise NotImplementedError


# %%
@exercise
def passed():
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.1)))
    state = backend.initialize()
    updates = list(backend.client_updates(state, full_batches(clients)))
    deltas = np.array([update.delta[0] for update in updates])
    sizes = np.array([update.weight for update in updates])
    yours = server(state.weights[0].copy(), deltas, sizes)
    hint = "A delta is start minus end, and the shares must add up to 1."
    expect(yours, backend.server_update(state, updates).state.weights[0], hint)
