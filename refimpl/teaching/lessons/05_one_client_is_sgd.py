# %% [markdown]
# # 5. One client is SGD
#
# With one client, the mean of the deltas is that client's delta, and $W - (W - w) = w$. So FedAvg
# should be plain stochastic gradient descent (SGD). Run both, with five passes over ten batches.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import SOFTMAX, flat_digits, gradient
from refimpl.teaching.exercises import exercise

seed = 0
batches = flat_digits()[:200].batches(20, seed=seed)
start = np.zeros((64, 10))
rate = 0.1
passes = 5


def sgd(momentum=0.0):
    """The weights at the start, and after each pass."""
    w, m = start, 0
    path = [w]
    for _ in range(passes):
        for x, y in batches:
            m = momentum * m + gradient(w, x, y)  # without momentum, just the gradient
            w = w - rate * m
        path.append(w)
    return np.array(path)


def engine(cohort, momentum=0.0):
    """The weights at the start, and after each round."""
    backend = ri.NumpyBackend(ri.FedAvg(SOFTMAX, ri.SGD(rate, momentum=momentum)))
    state = backend.initialize([start])
    path = [start]
    for _ in range(passes):
        state = backend.next(state, cohort).state
        path.append(state.weights[0])
    return np.array(path)


gap = np.abs(engine([batches]) - sgd()).max()
print(f"one client against SGD: {gap:.1e}")

# %% [markdown]
# That gap is rounding. Identities like this one make good tests of any federated code, since they
# need no second framework.
#
# ## Two clients are not
#
# Give each of two clients half of the batches. They work side by side from the same start, and
# their moves are averaged, not added. So, this early in training, the same number of gradients
# takes the model only a little over half as far.

# %%
halves = engine([batches[:5], batches[5:]])
reach = np.linalg.norm(halves[-1]) / np.linalg.norm(sgd()[-1])
print(f"two clients got {reach:.0%} as far")

# %% [markdown]
# ## Nor is one client with momentum
#
# Momentum remembers past gradients: $m \leftarrow 0.9\,m + g$, then
# $w \leftarrow w - \text{rate} \cdot m$. With it, the two runs agree for one round, and then part.

# %%
momentum_gaps = np.abs(engine([batches], 0.9) - sgd(0.9)).max(axis=(1, 2))
print("gap after each round:", *(f"{gap:.1e}" for gap in momentum_gaps[1:]))


def distance(path):
    return np.linalg.norm(path, axis=(1, 2))


_, (plain, heavy) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for ax, momentum in [(plain, 0.0), (heavy, 0.9)]:
    ax.plot(distance(sgd(momentum)), label="SGD")
    ax.plot(distance(engine([batches], momentum)), "o", label="FedAvg, one client")
    ax.set(title=f"momentum {momentum:g}", xlabel="rounds", ylabel="distance from the start")
plain.plot(distance(halves), "s", label="FedAvg, two clients")
plain.legend()
plt.show()

# %% [markdown]
# ## Exercise
#
# That is no bug. Ask what a client has when a round begins. Then paste your FedAvg from lesson 4,
# and give its clients a momentum of 0.9. The rate is still 0.1.


# %% tags=["exercise"]
def fedavg(start_weights, cohorts):
    raise NotImplementedError


# %%
@exercise
def passed():
    recipe = ri.FedAvg(SOFTMAX, ri.SGD(0.1, momentum=0.9))
    ri.testing.assert_conforms(fedavg, recipe, empty_clients=False)
