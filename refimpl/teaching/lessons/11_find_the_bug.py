# %% [markdown]
# # 11. Find the planted bug
#
# Wrong federated code seldom crashes. It usually learns, too. Here is a round of FedAvg, written
# from scratch, with one bug in it. Read it before you go on.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import SOFTMAX, accuracy, flat_digits, gradient
from refimpl.teaching.exercises import exercise, expect_that

seed = 0
digits = flat_digits()
clients = ri.partition.uneven(digits[:400], 4, seed=seed)
test = digits[1500:]
start = np.zeros((64, 10))
rate = 0.1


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
# engine on the same batches. A curve would never give this bug away: the wrong code learns
# faster.

# %%
recipe = ri.FedAvg(SOFTMAX, ri.SGD(rate))


def record(one_round):
    """The trace of five rounds, and the weights after each."""
    w = start
    trace = ri.Trace([start])
    path = []
    for round in range(5):
        cohort = list(ri.sample_cohort(clients, round, seed=seed).values())
        w = one_round(w.copy(), cohort, round)
        trace.add(cohort, [w])
        path.append(w)
    return trace, path


def engine_round(server_w, cohort, round):
    backend = ri.NumpyBackend(recipe)
    return backend.next(backend.initialize([server_w]), cohort).state.weights[0]


def test_loss(w):
    return -np.log(ri.predict(SOFTMAX, [w], test.x)[np.arange(len(test)), test.y]).mean()


trace, suspect = record(suspect_round)
_, engine = record(engine_round)

rounds = range(1, 6)
_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for name, path in [("the engine", engine), ("the suspect", suspect)]:
    left.plot(rounds, [test_loss(w) for w in path], "o-", label=name)
    right.plot(rounds, [accuracy(w, test) for w in path], "o-")
left.set(xlabel="rounds", xticks=rounds, ylabel="test loss")
right.set(xlabel="rounds", xticks=rounds, ylabel="test accuracy")
left.legend()
plt.show()

# %% [markdown]
# ## Compare rounds, not scores
#
# `assert_conforms` made up its own cases. `ri.check` judges a run that has already happened.
# It replays each round from the recorded weights. Where the result differs, it tries the
# known faults, and names one only if making that same mistake reproduces your numbers.

# %%
report = ri.check(trace, recipe)
print(report)

# %% [markdown]
# The line `w = server_w.copy()` belongs inside the loop over clients. As it stands, each client
# carries on from the one before. That is closer to central SGD (lesson 5), which is why it scores
# well, but no real clients could run it side by side.
#
# ## Bugs in transit
#
# Weights also get damaged on their way between programs. Say that another program stores the
# kernel as [outputs, inputs], and that we load it with `reshape` where we needed a transpose. The
# shape is right and so is every value, but the model is ruined. `ri.diff` says how.

# %%
stored = engine[-1].T.copy()
loaded = stored.reshape(64, 10)
print(f"before: {accuracy(engine[-1], test):.1%}, after: {accuracy(loaded, test):.1%}\n")

transfer = ri.diff([engine[-1]], [loaded], SOFTMAX)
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
    halving = ri.FedAvg(SOFTMAX, ri.SGD(ri.ExponentialDecay(0.1, decay_steps=1, decay_rate=0.5)))
    report = ri.check(record(my_round)[0], halving)
    expect_that(report.ok, f"the check says this.\n\n{report}")
