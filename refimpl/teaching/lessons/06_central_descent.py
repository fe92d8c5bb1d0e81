# %% [markdown]
# # 6. One full batch each is central descent
#
# Client $k$ holds $n_k$ of the $n$ examples, and its mean loss is $L_k$. The mean loss over all
# examples is then $L = \sum_k \frac{n_k}{n} L_k$.
#
# Let each client take a single step, on all of its examples. Its delta is
# $\text{rate} \cdot \nabla L_k(W)$, and the server's weighted mean is
#
# $$\sum_k \frac{n_k}{n}\ \text{rate} \cdot \nabla L_k(W) = \text{rate} \cdot \nabla L(W)$$
#
# That is the step of one machine with all the data. Nothing here depends on who holds what, so it
# should be true even when each client has only one digit.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.exercises import exercise, expect, expect_that

seed = 0
digits = ri.load_digits()
layers = [ri.Flatten(), ri.Dense(16, "tanh"), ri.Dense(10, "softmax")]
model = ri.Model(layers, input_shape=(8, 8, 1), dtype="float64")

central = {"everyone": digits}
splits = {
    "equal random shares": ri.partition.iid(digits, 10, seed=seed),
    "unequal shares": ri.partition.uneven(digits, 10, ratio=50, seed=seed),
    "one digit each": ri.partition.by_column(digits, digits.y),
}


def train(recipe, clients, rounds=1, epochs=1, batch_size=None):
    """The final weights as one vector. By default a client's examples are all in one batch."""
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize(ri.initial_weights(model, seed))
    cohort = [examples.batches(batch_size, epochs=epochs) for examples in clients.values()]
    for _ in range(rounds):
        state = backend.next(state, cohort).state
    return np.concatenate([array.ravel() for array in state.weights])


recipe = ri.FedAvg(model, ri.SGD(0.5))
target = train(recipe, central, rounds=20)
gaps = {name: np.abs(train(recipe, split, 20) - target).max() for name, split in splits.items()}
for name, gap in gaps.items():
    print(f"{name:20} gap after 20 rounds: {gap:.1e}")

# %% [markdown]
# ## A second step breaks it
#
# This version, called FedSGD, pays one round of messages for each step. FedAvg saves messages by
# taking several steps in a round. But a client takes its second gradient where its own first step
# left it, and no longer at $W$. Now it matters a great deal who holds what.


# %%
def two_step_gap(rate, clients):
    recipe = ri.FedAvg(model, ri.SGD(rate))
    return np.abs(train(recipe, clients, epochs=2) - train(recipe, central, epochs=2)).max()


two_steps = {name: two_step_gap(0.1, split) for name, split in splits.items()}
for name, gap in two_steps.items():
    print(f"{name:20} gap after one round of two steps: {gap:.1e}")

# %% [markdown]
# How large is the error? The first step moves a client by an amount proportional to the rate. Its
# next gradient changes in proportion to that move, and is multiplied by the rate again. So the gap
# should go as rate²: a tenth of the rate, a hundredth of the gap.

# %%
rates = [1e-4, 1e-3, 1e-2, 1e-1]
by_rate = {name: [two_step_gap(rate, split) for rate in rates] for name, split in splits.items()}

_, ax = plt.subplots()
for (name, values), style in zip(by_rate.items(), ("o-", "x--", "s-"), strict=True):
    ax.loglog(rates, values, style, label=name)
ax.loglog(rates, np.square(rates), "k:", label="rate²")
ax.set(xlabel="rate", ylabel="gap to central descent, after two steps")
ax.legend()
plt.show()

# %% [markdown]
# This error is called *client drift*. Lesson 8 shows what it costs.
#
# Ordinary minibatches are several steps too. With them, no split gives the weights of one machine
# that has all the data:

# %%
central_sgd = train(recipe, central, batch_size=20)
minibatch_gaps = {}
for name, split in splits.items():
    minibatch_gaps[name] = np.abs(train(recipe, split, batch_size=20) - central_sgd).max()
    print(f"{name:20} gap after one round in batches of 20: {minibatch_gaps[name]:.1e}")

# %% [markdown]
# ## Exercise
#
# The server has a rate too: it subtracts server rate × mean delta, and so far that rate was 1.
# Suppose that clients take one full-batch step at `client_rate`. Which server rate makes the
# round equal central descent at `central_rate`?


# %% tags=["exercise"]
def server_rate(client_rate, central_rate):
    raise NotImplementedError


# %%
@exercise
def passed():
    for client_rate, central_rate in [(0.01, 0.5), (2.0, 0.1)]:
        rate = server_rate(client_rate, central_rate)
        expect_that(rate is not None and rate > 0, f"a rate is a positive number, not {rate}.")
        yours = ri.FedAvg(model, ri.SGD(client_rate), server_optimizer=ri.SGD(rate))
        wanted = train(ri.FedAvg(model, ri.SGD(central_rate)), central)
        hint = "The mean delta is client_rate × the central gradient."
        expect(train(yours, splits["one digit each"]), wanted, hint)
