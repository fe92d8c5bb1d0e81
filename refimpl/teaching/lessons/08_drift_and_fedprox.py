# %% [markdown]
# # 8. Drift under skewed labels, and FedProx
#
# Real clients differ. Deal the digits out twice: at random, and so that each client gets mostly
# two classes.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import SOFTMAX, flat_digits, gradient
from refimpl.teaching.exercises import exercise

seed = 0
train = flat_digits()[:1500]
splits = {
    "random": ri.partition.iid(train, 10, seed=seed),
    "skewed": ri.partition.shards(train, 10, seed=seed),
}
print(ri.partition.label_table(splits["skewed"]))

# %% [markdown]
# ## Clients pull apart
#
# Each client heads for the minimum of its own loss. Split its first delta into two parts: one along
# the mean of all the deltas, and one sideways. The sideways parts cancel, so that work is lost.
#
# Sideways is many directions. The plot keeps only its length, drawn up and down in turn.

# %%
model = ri.Model([ri.Dense(32, "relu"), ri.Dense(10)], input_shape=(64,))
loss = ri.SparseCategoricalCrossentropy(from_logits=True)  # the loss applies the softmax
fedavg = ri.FedAvg(model, ri.SGD(0.5), loss=loss, seed=seed)


def first_deltas(recipe, clients):
    """[clients, weights]"""
    backend = ri.NumpyBackend(recipe)
    cohort = ri.sample_cohort(clients, epochs=5, seed=seed)
    updates = backend.client_updates(backend.initialize(), cohort)
    return np.array([np.concatenate([a.ravel() for a in update.delta]) for update in updates])


left = {}
_, axes = plt.subplots(1, 2, figsize=(8, 4.5), sharex=True, sharey=True, layout="constrained")
for ax, (name, clients) in zip(axes, splits.items(), strict=True):
    deltas = first_deltas(fedavg, clients)
    mean = deltas.mean(axis=0)  # the clients are equally large
    step, lengths = np.linalg.norm(mean), np.linalg.norm(deltas, axis=1)
    along = deltas @ mean / step
    sideways = np.sqrt(lengths**2 - along**2) * np.resize([1, -1], len(deltas))
    left[name] = step / lengths.mean()

    ax.plot([0 * along, along], [0 * sideways, sideways], "C0o-", markevery=[1])
    ax.plot([0, step], [0, 0], "k*-", markevery=[1], markersize=14)
    ax.set(title=f"{name}: the mean keeps {left[name]:.0%} of a move", aspect="equal")
    ax.set(xlabel="along the mean", ylabel="sideways")
axes[1].text(step + 0.4, 0, "the server's step", va="center")
plt.show()

# %% [markdown]
# ## What it costs
#
# After ten rounds, the skewed run is far behind. Its *training* loss hides most of that, because
# each client scores its own weights on its own few digits. To judge a federated model, evaluate
# the server's weights.


# %%
def run(recipe, clients, rounds=10, size=None):
    """For each round: the clients' training loss, and the server's loss on all their examples."""
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize()
    training, server = [], []
    for round in range(rounds):
        cohort = ri.sample_cohort(clients, round, size=size, epochs=5, seed=seed)
        result = backend.next(state, cohort)
        state = result.state
        training.append(result.metrics["loss"])
        server.append(backend.evaluate(state, [train.batches(None)]).pooled["loss"])
    return np.array(training), np.array(server)


runs = {name: run(fedavg, clients) for name, clients in splits.items()}

_, ax = plt.subplots()
for (name, (training, server)), color in zip(runs.items(), ("C0", "C1"), strict=True):
    ax.semilogy(range(1, 11), server, color, label=f"{name}: the server's loss")
    ax.semilogy(range(1, 11), training, f"{color}:", label=f"{name}: training loss")
ax.set(xlabel="rounds", ylabel="loss")
ax.legend()
plt.show()

# %% [markdown]
# ## FedProx
#
# FedProx (Li et al. 2020) ties each client to the server's weights $W$ with a spring. The client
# minimizes
#
# $$L_k(w) + \frac{\mu}{2} \lVert w - W \rVert^2$$
#
# The stiffer the spring, the less a client strays. With $\mu = 0$ it is FedAvg.

# %%
springs = {
    mu: ri.FedProx(model, ri.SGD(0.5), loss=loss, proximal_strength=mu, seed=seed)
    for mu in (0, 0.05, 0.5)
}
moves = {}
for mu, recipe in springs.items():
    moves[mu] = np.linalg.norm(first_deltas(recipe, splits["skewed"]), axis=1).mean()
    print(f"mu {mu:<4}  clients move {moves[mu]:.2f}")

# %% [markdown]
# Does that help? Train the skewed clients twice: with all ten in every round, and with only two.

# %%
late = {}  # the mean loss over the second half of each run
_, axes = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
for ax, size, rounds in zip(axes, (10, 2), (10, 40), strict=True):
    for mu, recipe in springs.items():
        _, server = run(recipe, splits["skewed"], rounds, size)
        late[size, mu] = server[rounds // 2 :].mean()
        ax.plot(range(1, rounds + 1), server, label=f"μ = {mu}: {late[size, mu]:.2f}")
    ax.set(title=f"{size} clients a round", xlabel="rounds", ylabel="the server's loss")
    ax.legend(title="mean of the second half")
plt.show()

# %% [markdown]
# With all ten, the clients' drifts cancel in the mean. The spring then holds back useful movement,
# and **FedProx hurts**.
#
# With two, little cancels. Each round drags the model towards a few digits, and it forgets the
# rest. A light spring limits that, and **FedProx helps**. A stiff one is again too slow.
#
# So treat μ as a setting to tune, with 0 among the candidates. A lower rate also shortens a
# client's moves, so a fair comparison tunes that too; here it is 0.5 throughout.
#
# ## Exercise
#
# Paste your FedAvg from lesson 4, and make it FedProx with μ = 0.5 and a rate of 0.1. Differentiate
# the spring, and mind the sign: TensorFlow Federated 0.87 has it the wrong way round, and pushes
# clients away.


# %% tags=["exercise"]
def fedprox(start_weights, cohorts):
    raise NotImplementedError


# %%
@exercise
def passed():
    recipe = ri.FedProx(SOFTMAX, ri.SGD(0.1), proximal_strength=0.5)
    ri.testing.assert_conforms(fedprox, recipe, empty_clients=False)
