# %% [markdown]
# # 3. One client is SGD
#
# A round of FedAvg has four parts:
#
# 1. The server sends its weights $W$ to each client.
# 2. Client $k$ takes one step for each of its batches, and ends at $w_k$.
# 3. It sends back its *delta*, $\Delta_k = W - w_k$.
# 4. The server subtracts the mean of the deltas from $W$.
#
# With one client, the mean is that client's delta, and $W - (W - w) = w$. So FedAvg should be
# plain stochastic gradient descent (SGD). Here is SGD, with lesson 1's gradient and no bias.

# %%
import numpy as np

import refimpl as ri
from refimpl.teaching.exercises import exercise, expect

digits = ri.load_digits()
batches = ri.Examples(digits.x.reshape(-1, 64).astype(float), digits.y)[:200].batches(20)
start = np.zeros((64, 10))
rate = 0.1
rounds = 5


def gradient(w, x, y):
    exp = np.exp(x @ w)
    return x.T @ (exp / exp.sum(axis=1, keepdims=True) - np.eye(10)[y]) / len(y)


def sgd():
    w = start
    for _ in range(rounds):
        for x, y in batches:
            w = w - rate * gradient(w, x, y)
    return w


print(f"{rounds * len(batches)} steps moved the weights by up to {np.abs(sgd()).max():.3f}")

# %% [markdown]
# Now five rounds of FedAvg, with one client that holds the same batches.

# %%
model = ri.Model([ri.Dense(10, "softmax", use_bias=False)], input_shape=(64,), dtype="float64")


def fedavg(optimizer, cohort):
    backend = ri.NumpyBackend(ri.FedAvg(model, client_optimizer=optimizer))
    state = backend.initialize([start])
    for _ in range(rounds):
        state = backend.next(state, cohort).state
    return state.weights[0]


gap = np.abs(fedavg(ri.SGD(rate), [batches]) - sgd()).max()
print(f"one client against SGD: {gap:.1e}")

# %% [markdown]
# That gap is rounding. Identities like this one make good tests of any federated code, since they
# need no second framework.
#
# ## Two clients are not
#
# Give each of two clients half of the batches. They work side by side from the same start, and
# their moves are averaged, not added. So the same number of gradients takes the model only a
# little over half as far.

# %%
halves = fedavg(ri.SGD(rate), [batches[:5], batches[5:]])
reach = np.linalg.norm(halves) / np.linalg.norm(sgd())
print(f"two clients got {reach:.0%} as far")

# %% [markdown]
# ## Nor is one client with momentum
#
# Momentum remembers past gradients: $m \leftarrow 0.9\,m + g$, then
# $w \leftarrow w - \text{rate} \cdot m$. With it, the two runs part ways.


# %%
def sgd_with_momentum():
    w = start
    m = 0
    for _ in range(rounds):
        for x, y in batches:
            m = 0.9 * m + gradient(w, x, y)
            w = w - rate * m
    return w


federated = fedavg(ri.SGD(rate, momentum=0.9), [batches])
momentum_gap = np.abs(federated - sgd_with_momentum()).max()
print(f"one client against SGD, both with momentum: {momentum_gap:.2f}")

# %% [markdown]
# ## Exercise
#
# That is no bug. Read the four parts of a round again, and ask what a client has when a round
# begins. Then change `sgd_with_momentum` so that it matches FedAvg.


# %% tags=["exercise"]
def like_fedavg(gradient, start, batches, rate, rounds):
    """Return the weights that one client with momentum 0.9 reaches after `rounds` rounds."""
    raise NotImplementedError


# %%
@exercise
def passed():
    hint = "The server sends only weights. What is m at the start of the second round?"
    expect(like_fedavg(gradient, start, batches, rate, rounds), federated, hint)
