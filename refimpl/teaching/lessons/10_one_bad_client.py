# %% [markdown]
# # 10. One bad client
#
# The server cannot see a client's data, so it has to take each delta on trust. And a mean has no
# defence: one term can move it anywhere.
#
# A round has two halves, `client_updates` and `server_update`. Between them the deltas are plain
# NumPy arrays, so we can spoil one. Client 0 of 10 will multiply its delta by −20.

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.exercises import exercise, expect_that

seed = 0
digits = ri.load_digits()
clients = ri.partition.iid(digits[:1500], 10, seed=seed)
test = digits[1500:]
model = ri.zoo.softmax((8, 8, 1))


def run(factor, **settings):
    """The test accuracy after each of 15 rounds. Client 0 multiplies its delta by `factor`."""
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.5), seed=seed, **settings))
    state = backend.initialize()
    accuracies = []
    for round in range(15):
        bad, *good = backend.client_updates(state, ri.sample_cohort(clients, round, seed=seed))
        bad = replace(bad, delta=bad.delta.map(lambda array: factor * array))
        state = backend.server_update(state, [bad, *good]).state
        accuracies.append(backend.evaluate(state, [test.batches(None)]).pooled["accuracy"])
    return accuracies


honest, spoiled = run(1), run(-20)
print(f"all honest: {honest[-1]:.1%}\none bad:    {spoiled[-1]:.1%}")

# %% [markdown]
# The clients' deltas are alike, so the mean is about (9 − 20)/10 of an honest one. The server
# walks uphill.
#
# ## Broken is easier than wrong
#
# A single NaN pixel makes a client's whole delta NaN. That is easy to see, so the client is
# dropped, and the result says so. The delta above was finite, and nothing noticed it.

# %%
x = clients[0].x.copy()
x[0, 4, 4] = np.nan
broken = clients | {0: ri.Examples(x, clients[0].y)}

backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.5), seed=seed))
result = backend.next(backend.initialize(), ri.sample_cohort(broken))
print("dropped:", result.dropped, "examples left:", result.metrics["num_examples"])

# %% [markdown]
# ## Clipping
#
# Honest deltas have much the same length. So set a bound near that length, and shrink any delta
# that is longer. The bad client still pulls the wrong way, but only with the strength of about one
# client, however large its factor.

# %%
updates = backend.client_updates(backend.initialize(), ri.sample_cohort(clients))
lengths = [np.sqrt(sum(np.sum(array**2) for array in update.delta)) for update in updates]
print(f"honest lengths in round 0: {min(lengths):.2f} to {max(lengths):.2f}")

clipped = {factor: run(factor, aggregator=ri.Clipping(2.0)) for factor in (-20, -20_000)}

rounds = range(1, 16)
_, ax = plt.subplots()
ax.plot(rounds, honest, label="all honest")
ax.plot(rounds, spoiled, label="factor −20")
ax.plot(rounds, clipped[-20], label="factor −20, clipped to 2")
ax.plot(rounds, clipped[-20_000], "k.", label="factor −20,000, clipped to 2")
ax.set(xlabel="rounds", ylabel="test accuracy", ylim=(0, 1))
ax.legend()
plt.show()

# %% [markdown]
# That works because these clients hold random shares, and so are alike. Among skewed clients
# (lesson 8), an honest delta can be far from the others too, and no rule can be sure which is bad.
#
# ## Exercise
#
# We chose that bound by looking at honest clients, which a real server cannot pick out. Write a
# rule that needs no bound. It must keep the accuracy within 3 points of the honest run's, whether
# the bad client's factor is −20, a million, or 1.


# %% tags=["exercise"]
def combine(deltas):
    """deltas is [clients, ...]: one array of each client. Return one array of shape [...]."""
    raise NotImplementedError


# %%
@exercise
def passed():
    rng = np.random.default_rng(0)

    def rule(deltas, weights):
        # Shuffled, so that the bad client is not always the first.
        return [combine(rng.permutation(arrays)) for arrays in zip(*deltas, strict=True)]

    for factor in (-20, 1_000_000, 1):
        accuracy = run(factor, aggregator=rule)[-1]
        hint = "Which kind of average ignores how far out an outlier lies?"
        expect_that(accuracy > honest[-1] - 0.03, f"factor {factor} gives {accuracy:.1%}. {hint}")
