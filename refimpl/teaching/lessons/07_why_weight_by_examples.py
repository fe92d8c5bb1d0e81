# %% [markdown]
# # 7. Why weight by examples
#
# The server's mean can count each client by its examples, or count each client once. **If every
# client takes one step**, as in lesson 6, that choice decides which loss is minimized:
#
# $$\text{by examples: } \sum_k \frac{n_k}{n} L_k \qquad\qquad
# \text{uniform: } \frac{1}{K} \sum_k L_k$$
#
# Take one large client and nine tiny ones. Under uniform weights, the tiny ones have nine tenths
# of the say, and one of their examples counts as much as hundreds of the others.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import SOFTMAX, accuracy, flat_digits
from refimpl.teaching.exercises import exercise, expect_that

seed = 0
digits = flat_digits()
train, test = digits[np.random.default_rng(seed).permutation(1500)], digits[1500:]
tiny = {f"tiny {k}": train[3 * k : 3 * k + 3] for k in range(9)}
clients = {"large": train[27:], **tiny}

print("sizes:", [len(examples) for examples in clients.values()])
print(f"uniform: a tiny client's example counts {len(clients['large']) / 3:.0f} times as much")

# %% [markdown]
# Train both ways, with one full batch for each client. Each run should win on the loss that it
# minimizes. But only one of them makes good use of the data, as unseen digits show.


# %%
def run(weighting, clients):
    backend = ri.NumpyBackend(ri.FedAvg(SOFTMAX, ri.SGD(1.0), weighting=weighting, seed=seed))
    cohort = {name: examples.batches(None) for name, examples in clients.items()}
    state = backend.initialize()
    for _ in range(100):
        state = backend.next(state, cohort).state
    return state.weights[0], backend.evaluate(state, cohort)


scores = {}
print("weighting  loss by examples  uniform loss  test accuracy")
for weighting in ("examples", "uniform"):
    w, evaluation = run(weighting, clients)
    pooled = evaluation.pooled["loss"]
    uniform = np.mean([metrics["loss"] for metrics in evaluation.clients.values()])
    scores[weighting] = pooled, uniform, accuracy(w, test)
    print(f"{weighting:9}  {pooled:16.3f}  {uniform:12.3f}  {accuracy(w, test):13.1%}")

# %% [markdown]
# Now move the 27 stray examples onto one device. No example has changed. With one step each and
# weights by examples, the model does not change either. With uniform weights it does.

# %%
merged = {"large": clients["large"], "tiny": ri.Examples.pool(tiny.values())}

changes = {}
for weighting in ("examples", "uniform"):
    changes[weighting] = np.abs(run(weighting, clients)[0] - run(weighting, merged)[0]).max()
    print(f"{weighting:9} the weights changed by {changes[weighting]:.1e}")

# %% [markdown]
# ## With minibatches, the steps count too
#
# Ordinarily all clients use one batch size, so a larger client takes more steps. While the rate is
# small, $\tau_k$ steps make a delta of about $\tau_k \cdot \text{rate} \cdot \nabla L_k$. So a
# client with the share $p_k$ of the mean really has a say of $p_k \tau_k$, and FedAvg minimizes
# about
#
# $$\sum_k p_k\, \tau_k\, L_k$$
#
# That is the loss which the shares promise **only if all clients take equally many steps**.
#
# Test it on a model that is one number, $w$, with the loss $(w - y)^2$. One client has 90 examples
# with $y = 1$, and the other has 10 with $y = 0$. So $w$ ends at the large client's part of the
# say. By examples that should be 0.9, and with uniform weights 0.5. In batches of 10, the clients
# take 9 steps and 1.

# %%
number = ri.Model([ri.Dense(1, use_bias=False)], input_shape=(1,), dtype="float64")
large = ri.Examples(np.ones((90, 1)), np.ones(90))
small = ri.Examples(np.ones((10, 1)), np.zeros(10))


def path_of_w(weighting, batch_size, rate=0.01):
    recipe = ri.FedAvg(number, ri.SGD(rate), loss=ri.MeanSquaredError(), weighting=weighting)
    backend = ri.NumpyBackend(recipe)
    state = backend.initialize([np.zeros((1, 1))])
    path = [0.0]
    for _ in range(300):
        state = backend.next(state, [large.batches(batch_size), small.batches(batch_size)]).state
        path.append(state.weights[0].item())
    return path


ends = {}
_, axes = plt.subplots(1, 2, figsize=(9, 3.5), sharey=True, layout="constrained")
for ax, batch_size in zip(axes, (None, 10), strict=True):
    for weighting, promised, color in [("examples", 0.9, "C0"), ("uniform", 0.5, "C1")]:
        path = path_of_w(weighting, batch_size)
        ends[weighting, batch_size] = path[-1]
        ax.plot(path, color, label=f"{weighting}: ends at {path[-1]:.2f}")
        ax.axhline(promised, color=color, linestyle=":", label=f"promised: {promised}")
    ax.set(title="9 steps and 1" if batch_size else "one step each", xlabel="rounds", ylabel="w")
    ax.legend(loc="lower right")
plt.show()

# %% [markdown]
# By examples, the says are 90 · 9 and 10 · 1, and $810 / 820 = 0.99$: size has counted twice.
# With uniform weights they are 9 and 1, so that run ends near the minimum *by examples*.
#
# The rule $p_k \tau_k$ has its own limit. With a large rate, or very many steps, each client
# reaches its own minimum, and further steps add nothing. FedAvg then gives the weighted mean of
# the clients' minima. For this loss that is 0.9 again, but in general it minimizes none of the
# losses above.

# %%
settled = path_of_w("examples", 10, rate=0.5)[-1]
print(f"by examples, in batches of 10, at rate 0.5: w ends at {settled:.2f}")

# %% [markdown]
# So choose the weights and the steps together. Uniform weights have their uses: no client can gain
# influence by claiming to be large, and lesson 12 needs them. In a test, give clients unequal
# sizes. With equal ones the two means are the same, and a bug in the weights cannot show.
#
# ## Exercise
#
# Write a server that ends at the minimum by examples, however many steps each client takes. The
# rate is small. This repair is the idea of FedNova (Wang et al. 2020).


# %% tags=["exercise"]
def server(w, deltas, sizes, steps):
    """w is a number. The others are arrays, with one value for each client. Return the new w."""
    raise NotImplementedError


# %%
@exercise
def passed():
    backend = ri.NumpyBackend(ri.FedAvg(number, ri.SGD(0.01), loss=ri.MeanSquaredError()))
    for batch_sizes in [(10, 10), (45, 2)]:
        cohort = [large.batches(batch_sizes[0]), small.batches(batch_sizes[1])]
        steps = np.array([len(batches) for batches in cohort])
        w = 0.0
        for _ in range(300):
            updates = backend.client_updates(backend.initialize([[[w]]]), cohort)
            deltas = np.array([update.delta[0].item() for update in updates])
            w = server(w, deltas, np.array([90, 10]), steps)
            expect_that(w is not None and np.ndim(w) == 0, "return one number, the new w.")
        found = f"with {steps[0]} steps and {steps[1]}, w ends at {w:.3g} and not at 0.9."
        expect_that(abs(w - 0.9) < 0.02, f"{found} How far did each client move in one step?")
