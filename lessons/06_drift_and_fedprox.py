# %% [markdown]
# # 6. Drift under skewed labels, and FedProx
#
# Real clients differ. Deal the digits out twice: at random, and so that each client gets mostly
# two classes.

# %%
import numpy as np

import refimpl as ri
from refimpl.teaching.exercises import exercise, expect

digits = ri.load_digits()
train = digits[:1500]
splits = {"random": ri.partition.iid(train, 10), "skewed": ri.partition.shards(train, 10)}
print(ri.partition.label_table(splits["skewed"]))

# %% [markdown]
# ## Clients pull apart
#
# Each client heads for the minimum of its own loss. Measure the first round: how far a client
# moves on average, and how much of that is left in the mean. What is not left has cancelled out.

# %%
model = ri.zoo.softmax((8, 8, 1))
fedavg = ri.FedAvg(model, ri.SGD(0.5))


def first_round(recipe, clients):
    """The mean length of the deltas, and the length of their mean."""
    backend = ri.NumpyBackend(recipe)
    updates = backend.client_updates(backend.initialize(), ri.sample_cohort(clients, epochs=5))
    deltas = np.array([np.concatenate([a.ravel() for a in update.delta]) for update in updates])
    return np.linalg.norm(deltas, axis=1).mean(), np.linalg.norm(deltas.mean(axis=0))


left = {}
for name, clients in splits.items():
    client_move, server_move = first_round(fedavg, clients)
    left[name] = server_move / client_move
    print(f"{name}: clients move {client_move:.2f}, the server {server_move:.2f}: {left[name]:.0%}")

# %% [markdown]
# ## What it costs
#
# After ten rounds, the skewed run is far behind. Its *training* loss looks the better of the two,
# though, because each client scores its own weights on its own two digits. To judge a federated
# model, evaluate the server's weights.


# %%
def run(recipe, clients):
    backend = ri.NumpyBackend(recipe)
    history = ri.History(recipe)
    state = backend.initialize()
    for round in range(10):
        cohort = ri.sample_cohort(clients, round, epochs=5)
        result = backend.next(state, cohort)
        history.add(state, cohort, result)
        state = result.state
    evaluation = backend.evaluate(state, [train.batches(None)])
    return result.metrics["loss"], evaluation.pooled["loss"], history


runs = {name: run(fedavg, clients) for name, clients in splits.items()}
for name, (training, server, _) in runs.items():
    print(f"{name}: training loss {training:.3f}; the server's loss on the same data {server:.3f}")

# %% [markdown]
# Watch it happen. The skewed clients go mostly sideways, and the server gains little. Drag the
# slider, then change "skewed" to "random".

# %%
runs["skewed"][2].figures()["paths"]

# %% [markdown]
# ## FedProx
#
# FedProx (Li et al. 2020) ties each client to the server's weights $W$ with a spring. The client
# minimizes
#
# $$L_k(w) + \frac{\mu}{2} \lVert w - W \rVert^2$$
#
# The stiffer the spring, the less a client strays.

# %%
springs = {}
print("mu    client's move  server's move  server's loss after 10 rounds")
for strength in (0.0, 0.01, 0.1, 1.0):
    fedprox = ri.FedProx(model, ri.SGD(0.5), proximal_strength=strength)
    client_move, server_move = first_round(fedprox, splits["skewed"])
    loss = run(fedprox, splits["skewed"])[1]
    springs[strength] = client_move, loss
    print(f"{strength:<4}  {client_move:13.2f}  {server_move:13.2f}  {loss:29.3f}")

# %% [markdown]
# The spring holds back useful movement along with the drift, and here it only slows learning
# down. The paper uses it to steady runs that would otherwise diverge, and this one does not.
# Treat μ as a setting to tune, with 0 among the candidates.
#
# ## Exercise
#
# Differentiate the spring, and write the gradient that a FedProx client steps against. Mind the
# sign: TensorFlow Federated 0.87 has it the wrong way round, and pushes clients away.


# %% tags=["exercise"]
def proximal_gradient(g, w, server_w, strength):
    """g is the gradient of the client's own loss at w."""
    raise NotImplementedError


# %%
@exercise
def passed():
    # The line ŷ = w·x learns the point (1, 1) three times over. Its gradient is 2·(w − 1).
    line = ri.Model([ri.Dense(1, use_bias=False)], input_shape=(1,), dtype="float64")
    recipe = ri.FedProx(line, ri.SGD(0.1), loss=ri.MeanSquaredError(), proximal_strength=3.0)
    backend = ri.NumpyBackend(recipe)
    result = backend.next(backend.initialize([[[0.5]]]), [[([[1.0]], [1.0])] * 3])

    w = 0.5
    for _ in range(3):
        w -= 0.1 * proximal_gradient(2 * (w - 1), w, 0.5, 3.0)
    hint = "The step subtracts this gradient, and the spring's part must lead back to server_w."
    expect(w, result.state.weights[0].item(), hint)
