# %% [markdown]
# # 9. Rate decay
#
# Only a few clients take part in a round, and each knows only a few digits. So every round drags
# the model towards whoever happened to come. The larger the rate, the harder the drag.
#
# Take 4 of 20 skewed clients a round, and compare a small rate, a large one, and one that starts
# large and decays.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import SOFTMAX, flat_digits, gradient
from refimpl.teaching.exercises import exercise

seed = 0
train = flat_digits()[:1500]
clients = ri.partition.shards(train, 20, seed=seed)

# The loss applies the softmax itself. Given probabilities, it would clip them at 1e-7 as TensorFlow
# Federated does, and a digit that a large step had pushed below that would never be learned again.
model = ri.Model([ri.Dense(10)], input_shape=(64,))
loss = ri.SparseCategoricalCrossentropy(from_logits=True)


def run(rate, rounds=100):
    """Each round's rate, and the server's loss on all examples after it."""
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(rate), loss=loss, seed=seed))
    state = backend.initialize()
    rates = []
    losses = []
    for round in range(rounds):
        result = backend.next(state, ri.sample_cohort(clients, round, size=4, seed=seed))
        state = result.state
        rates.append(result.client_learning_rate)
        losses.append(backend.evaluate(state, [train.batches(None)]).pooled["loss"])
    return np.array(rates), np.array(losses)


choices = {"small": 0.1, "large": 3.0, "decayed": ri.CosineDecay(3.0, decay_steps=100)}
runs = {name: run(rate) for name, rate in choices.items()}

_, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
for name, (rates, losses) in runs.items():
    left.plot(rates, label=name)
    right.semilogy(losses)
left.set(xlabel="round", ylabel="the clients' rate")
right.set(xlabel="round", ylabel="the server's loss")
left.legend()
plt.show()

# %% [markdown]
# The small rate is still far from the bottom. The large rate gets there, but never settles: the
# model that you ship depends on the round in which you stop. The decayed rate gets there and stays.

# %%
last = {name: losses[-10:] for name, (_, losses) in runs.items()}
for name, losses in last.items():
    print(f"{name:8} last ten rounds: best {losses.min():.3f}, worst {losses.max():.3f}")

# %% [markdown]
# ## What does the schedule count?
#
# Clients keep nothing between rounds (lesson 5), and that includes a step counter. So the schedule
# has to count *rounds*, and the server sends the rate along with the weights. A schedule that
# counts a client's own batches starts again in every round, and never really decays.
# `ri.PerBatch` makes that mistake on purpose.

# %%
rates, losses = run(ri.PerBatch(choices["decayed"]))
print("rate at the start of rounds 0, 50 and 99")
print("counting rounds: ", runs["decayed"][0][[0, 50, 99]].round(4).tolist())
print("counting batches:", rates[[0, 50, 99]].round(4).tolist())
print(f"its last ten rounds: best {losses[-10:].min():.3f}, worst {losses[-10:].max():.3f}")

# %% [markdown]
# ## Exercise
#
# A server holds a rate of 0.1. *Before* each broadcast, it lowers the rate by 0.02, but never below
# 0.03. Paste your FedAvg from lesson 4, and give it that schedule.


# %% tags=["exercise"]
def fedavg(start_weights, cohorts):
    raise NotImplementedError


# %%
@exercise
def passed():
    schedule = ri.LinearDecay(0.1, 0.02, floor=0.03, before_use=True)
    ri.testing.assert_conforms(fedavg, ri.FedAvg(SOFTMAX, ri.SGD(schedule)), empty_clients=False)
