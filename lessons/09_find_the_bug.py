# %% [markdown]
# # 9. Find the planted bug
#
# Wrong federated code seldom crashes. It usually learns, too. Here is a round of FedAvg, written
# from scratch, with one bug in it. Read it before you go on.

# %%
import numpy as np

import refimpl as ri
from refimpl.teaching.exercises import exercise, expect_that

digits = ri.load_digits()
flat = ri.Examples(digits.x.reshape(-1, 64).astype(float), digits.y)
clients = ri.partition.uneven(flat[:400], 4)
test = flat[1500:]
start = np.zeros((64, 10))
rate = 0.1


def gradient(w, x, y):
    exp = np.exp(x @ w)
    return x.T @ (exp / exp.sum(axis=1, keepdims=True) - np.eye(10)[y]) / len(y)


def suspect_round(server_w, cohort, round):
    ends, sizes = [], []
    w = server_w.copy()
    for batches in cohort:
        for x, y in batches:
            w = w - rate * gradient(w, x, y)
        ends.append(w)
        sizes.append(sum(len(y) for x, y in batches))
    return np.average(ends, axis=0, weights=sizes)


# %% [markdown]
# Run it, and keep a *trace*: each round's batches, and the weights that came out. Then run the
# engine on the same batches. Accuracy would never give this bug away: the wrong code scores
# higher.

# %%
model = ri.Model([ri.Dense(10, "softmax", use_bias=False)], input_shape=(64,), dtype="float64")
recipe = ri.FedAvg(model, ri.SGD(rate))


def record(one_round):
    """The trace of five rounds, and the last weights."""
    w = start
    trace = ri.Trace([start])
    for round in range(5):
        cohort = list(ri.sample_cohort(clients, round).values())
        w = one_round(w.copy(), cohort, round)
        trace.add(cohort, [w])
    return trace, w


def engine_round(server_w, cohort, round):
    backend = ri.NumpyBackend(recipe)
    return backend.next(backend.initialize([server_w]), cohort).state.weights[0]


def accuracy(w):
    return np.mean(ri.predict(model, [w], test.x).argmax(axis=1) == test.y)


trace, suspect_w = record(suspect_round)
_, engine_w = record(engine_round)
print(f"suspect: {accuracy(suspect_w):.1%}\nengine:  {accuracy(engine_w):.1%}")

# %% [markdown]
# ## Compare rounds, not scores
#
# `ri.check` replays each round from the recorded weights. Where the result differs, it tries the
# known faults, and names one only if making that same mistake reproduces your numbers.

# %%
report = ri.check(trace, recipe)
print(report)

# %% [markdown]
# The line `w = server_w.copy()` belongs inside the loop over clients. As it stands, each client
# carries on from the one before. That is closer to central SGD (lesson 3), which is why it scores
# well, but no real clients could run it side by side.
#
# ## Bugs in transit
#
# Weights also get damaged on their way between programs. Say that another program stores the
# kernel as [outputs, inputs], and that we load it with `reshape` where we needed a transpose. The
# shape is right and so is every value, but the model is ruined. `ri.diff` says how.

# %%
stored = engine_w.T.copy()
loaded = stored.reshape(64, 10)
print(f"before: {accuracy(engine_w):.1%}, after: {accuracy(loaded):.1%}\n")

transfer = ri.diff([engine_w], [loaded], model)
print(transfer)

# %% [markdown]
# ## Exercise
#
# This round should use a rate that halves after each round, starting from 0.1. It has two bugs.
# Run the check, mend what it names, and run it again, until the trace matches.


# %% tags=["exercise"]
def my_round(server_w, cohort, round):
    total, weight = 0, 0
    for batches in cohort:
        w = server_w.copy()
        for x, y in batches:
            w -= 0.1 * 0.5 ** (round + 1) * gradient(w, x, y)
        n = len(batches)
        total = total + n * (server_w - w)
        weight = weight + n
    return server_w - total / weight


# %%
@exercise
def passed():
    halving = ri.FedAvg(model, ri.SGD(ri.ExponentialDecay(0.1, decay_steps=1, decay_rate=0.5)))
    report = ri.check(record(my_round)[0], halving)
    expect_that(report.ok, f"the check says this.\n\n{report}")
