# %% [markdown]
# # 12. Differential privacy, and an audit of your noise
#
# In lesson 1, a delta gave away a client's images. A mean of deltas is no safe place either:
# whoever knows the other clients' deltas can subtract them.
#
# *Differential privacy* (DP) asks that what is published be almost as likely without any one
# client's updates as with them. For every set $S$ of outcomes, and with the sides swapped too,
#
# $$P(S \mid \text{with}) \le e^\varepsilon\, P(S \mid \text{without}) + \delta$$
#
# The smaller $\varepsilon$ is, the less anyone can learn about that client. DP-FedAvg (McMahan et
# al. 2018) gets there by changing the server's mean:
#
# 1. **Clip.** Shrink each delta that is longer than $C$ to the length $C$. One client can now move
#    the sum by at most $C$.
# 2. **Add noise** to the sum: to each value its own Gaussian noise, of standard deviation $z C$.
#    $z$ is the *noise multiplier*.
# 3. **Divide** by the number of clients, which is fixed in advance. All count alike, since a
#    client that counted for more could move the sum by more than $C$.
#
# Try lesson 1's recovery on the server's step, in a round of one client with one image.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import flat_digits
from refimpl.teaching.exercises import exercise, expect_that

seed = 0
digits = flat_digits()
train, test = digits[:1500], digits[1500:]
model = ri.Model([ri.Dense(10, "softmax")], input_shape=(64,), dtype="float64")


def private_backend(z, clients):
    # A seed makes this lesson repeat. Never set one in earnest: who knows it can remove the noise.
    dp = ri.GaussianDP(noise_multiplier=z, clients_per_round=clients, clip=0.5, seed=seed)
    recipe = ri.FedAvg(model, ri.SGD(1.0), ri.SGD(3.0), aggregator=dp, weighting="uniform")
    return ri.NumpyBackend(recipe)


victim = train[[seed]]
likeness = {}
_, axes = plt.subplots(1, 4, figsize=(8, 2.4))
for ax, z in zip(axes, (0, 0.03, 0.1, 1), strict=True):
    backend = private_backend(z, clients=1)
    before = backend.initialize()
    after = backend.next(before, [victim.batches(None)]).state
    image = (after.weights[0] - before.weights[0])[:, victim.y[0]]  # the true class's column
    likeness[z] = np.corrcoef(image, victim.x[0])[0, 1]
    ax.imshow(image.reshape(8, 8), cmap="gray_r")
    ax.set(title=f"z = {z}" if z else "clipped, no noise", xticks=[], yticks=[])
plt.show()

# %% [markdown]
# Clipping alone hides nothing, since it only scales the image. It is there to say how much noise
# is enough.
#
# The server still sees each delta before it adds the noise. So this kind of DP protects clients
# from those who see the model, and asks them to trust the server.
#
# ## What it costs
#
# Each round that a client takes part in spends some privacy. After $T$ of them,
#
# $$\varepsilon \le \rho + 2 \sqrt{\rho \ln(1 / \delta)}, \qquad \rho = \frac{T}{2 z^2}$$
#
# (Bun and Steinke 2016). The number of clients is not in that formula, but the noise in the mean
# is $z C$ divided by it. So a crowd gets the same privacy for less harm. Deal the same digits out
# to 30 clients and to 300, and train for ten rounds with all of them.


# %%
def epsilon(z, rounds=10, delta=1e-5):
    rho = rounds / (2 * z**2)
    return rho + 2 * np.sqrt(rho * np.log(1 / delta))


def test_accuracy(z, count):
    clients = ri.partition.iid(train, count, seed=seed)
    backend = private_backend(z, count)
    state = backend.initialize()
    for round in range(10):
        state = backend.next(state, ri.sample_cohort(clients, round, seed=seed)).state
    return backend.evaluate(state, [test.batches(None)]).pooled["accuracy"]


multipliers = [1, 3, 10, 30]
scores = {count: [test_accuracy(z, count) for z in multipliers] for count in (30, 300)}

_, ax = plt.subplots()
for count, accuracies in scores.items():
    ax.semilogx(multipliers, accuracies, "o-", label=f"{count} clients")
ax.set_xticks(multipliers, [f"z = {z}\nε ≤ {epsilon(z):.2g}" for z in multipliers])
ax.set(xlabel="more private →", ylabel="test accuracy", ylim=(0, 1))
ax.minorticks_off()
ax.legend()
plt.show()

# %% [markdown]
# ## Audit it
#
# Look at that plot again: a bug that leaves out noise makes the model *better*. No curve will warn
# you, and the ε that you publish will be false.
#
# An audit works out what a round would give without noise, and subtracts that from what the server
# gave. What is left must be the claimed noise: of the right size, Gaussian, and new in each round.
# `audit` feeds a server made-up deltas, some longer than the bound and some shorter, and hands the
# record to `ri.check`. This server adds the right noise, but forgot to clip.


# %%
def audit(private_mean, clip, z):
    rng = np.random.default_rng(seed)
    w = np.zeros(5000)
    trace = ri.Trace([w])
    for _ in range(4):
        lengths = clip * rng.permutation(np.geomspace(0.2, 5, 10))
        deltas = lengths[:, None] * rng.normal(0.01, 0.01, (10, 5000))  # rows of length about 1
        mean = private_mean(deltas.copy(), clip, z, rng)
        expect_that(np.shape(mean) == w.shape, f"return an array of shape {w.shape}.")
        after = w - mean
        trace.add_uploads([[w - delta] for delta in deltas], [1] * 10, [after])
        w = after
    claim = ri.GaussianDP(noise_multiplier=z, clients_per_round=10, clip=clip)
    return ri.check(trace, ri.Server(aggregator=claim, weighting="uniform"))


def forgetful(deltas, clip, z, rng):
    return rng.normal(deltas.sum(axis=0), z * clip) / len(deltas)


report = audit(forgetful, clip=0.5, z=1.0)
print(report)

# %% [markdown]
# ## Exercise
#
# Write the three steps. The audit runs twice: with the usual amount of noise, and with very little,
# where a slip in the clipping has nowhere to hide.


# %% tags=["exercise"]
def private_mean(deltas, clip, z, rng):
    """deltas is [clients, values], and rng is a NumPy Generator. Return [values]."""
    raise NotImplementedError


# %%
@exercise
def passed():
    for clip, z in [(0.5, 1.2), (3.0, 0.01)]:
        report = audit(private_mean, clip, z)
        expect_that(report.ok, f"with clip={clip} and z={z}, the audit says this.\n\n{report}")
        print("Your noise multiplier measures", report.noise.multiplier)


# %% [markdown]
# Once it passes, see the noise itself. If every delta is next to zero, nothing else comes out.

# %%
if passed:
    noise = private_mean(np.full((10, 5000), 1e-12), 0.5, 1.2, np.random.default_rng(seed))
    due = 1.2 * 0.5 / 10
    values = np.linspace(-4 * due, 4 * due, 200)
    _, ax = plt.subplots()
    ax.hist(noise, bins=50, density=True, label="your noise")
    bell = np.exp(-0.5 * (values / due) ** 2) / (due * np.sqrt(2 * np.pi))
    ax.plot(values, bell, label="the claim")
    ax.set(xlabel="noise in the mean", ylabel="density")
    ax.legend()
    plt.show()

# %% [markdown]
# Then break it: add the noise after dividing, clip each value instead of the length, or make a new
# generator with a fixed seed in every call.
#
# An audit that passes is no proof of privacy. It tests this arithmetic, and cannot see a seed that
# was published, or a training loss that was logged without noise.
