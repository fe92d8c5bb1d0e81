# %% [markdown]
# # 4. Write FedAvg
#
# In this lesson you write the whole algorithm. Lessons 5, 8 and 9 build on your code.
#
# The server holds weights $W$. In each round, a *cohort* of clients takes part:
#
# 1. Every client starts from the server's weights: $w = W$.
# 2. It takes one step for each of its batches, in order:
#    $w \leftarrow w - \text{rate} \cdot \text{gradient}(w, x, y)$.
# 3. It sends back its *delta*, $\Delta_k = W - w$, and the number of examples in all of its
#    batches, $n_k$.
# 4. The server subtracts the mean of the deltas, in which each client counts by its examples:
#
# $$W \leftarrow W - \frac{\sum_k n_k\, \Delta_k}{\sum_k n_k}$$
#
# Here is one round on a model with two weights, the line $\hat y = a x + b$. The command
# `refimpl explain` prints every number in this picture.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import SOFTMAX, accuracy, flat_digits, gradient
from refimpl.teaching.exercises import exercise
from refimpl.teaching.worked_round import Problem, work_round

worked = work_round(Problem())
_, ax = plt.subplots()
for client in worked.clients:
    path = np.array([worked.start] + [step.after for step in client.steps])
    ax.plot(*path.T, "o-", label=f"client {client.client}'s steps, n = {client.weight:g}")
ax.plot(*worked.start, "ks", markersize=10, label="W before")
ax.plot(*worked.new_weights, "k*", markersize=16, label="W after")
ax.set(xlabel="slope a", ylabel="intercept b")
ax.legend()
plt.show()

# %% [markdown]
# The new $W$ lies among the clients' ends, nearer to those with more examples.
#
# ## What you are given
#
# The model is lesson 2's without the bias: one matrix `w` of 64 × 10. `gradient(w, x, y)` is that
# lesson's $dK$, the gradient of a batch's mean loss.
#
# A cohort is a list of clients, and a client is a list of batches `(x, y)`. Clients differ in
# size, and a last batch may be short. A client that makes two passes over its data lists its
# batches twice, and they count twice.

# %%
seed = 0
digits = flat_digits()
clients = ri.partition.uneven(digits[:1500], 10, seed=seed)
cohorts = [
    [list(batches) for batches in ri.sample_cohort(clients, round, size=3, seed=seed).values()]
    for round in range(20)
]
for batches in cohorts[0]:
    print("a client with batches of", [len(y) for x, y in batches])

x, y = cohorts[0][0][0]
print("x:", x.shape, " y:", y.shape, " gradient:", gradient(np.zeros((64, 10)), x, y).shape)

# %% [markdown]
# ## Exercise
#
# Write FedAvg with a rate of 0.1, using only NumPy and `gradient`.
#
# `start_weights` is a list of the model's arrays, so here it is `[W]`. Run one round for each of
# the `cohorts`, and after each round `yield [W]`. That hands the weights to the caller, and lets
# your loop go on.


# %% tags=["exercise"]
def fedavg(start_weights, cohorts):
    raise NotImplementedError


# %% [markdown]
# A *recipe* says what your code should compute. `assert_conforms` runs your code on 25 made-up
# cases, and compares every round with the recipe. If they differ, it looks for the mistake that
# gives your very numbers, and names it. Two mistakes can give the same numbers, so the name says
# what your code computes, and not always how.

# %%
recipe = ri.FedAvg(SOFTMAX, client_optimizer=ri.SGD(0.1))


@exercise
def passed():
    ri.testing.assert_conforms(fedavg, recipe, empty_clients=False)


# %% [markdown]
# ## Train with it
#
# Once your code passes, this cell trains with it, and draws its curve over the engine's.

# %%
start, test = np.zeros((64, 10)), digits[1500:]
backend = ri.NumpyBackend(recipe)
state = backend.initialize([start])
engine = []
for cohort in cohorts:
    state = backend.next(state, cohort).state
    engine.append(accuracy(state.weights[0], test))

rounds = range(1, len(cohorts) + 1)
_, ax = plt.subplots()
ax.plot(rounds, engine, label="the engine")
if passed:
    yours = [accuracy(np.squeeze(weights), test) for weights in fedavg([start.copy()], cohorts)]
    ax.plot(rounds, yours, "o", label="your FedAvg")
ax.set(xlabel="rounds", ylabel="test accuracy", xticks=range(0, 21, 5))
ax.legend()
plt.show()

# %% [markdown]
# ## Now break it
#
# Make each of these mistakes in turn. Predict what the test will say, and then run it.
#
# - Count every client alike.
# - Count a client by its batches.
# - Let each client carry on from where the one before it ended.
# - Add the mean delta instead of subtracting it.
#
# The first three still learn well, so a curve like the one above would not give them away.
