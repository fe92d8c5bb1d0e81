# %% [markdown]
# # 2. One gradient step, by hand
#
# Federated learning is built from one move: compute a gradient, and step against it. Here you
# make that move in plain NumPy, and see that the engine makes the same one.
#
# Take a batch of 20 digits, each as a row of 64 pixels.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import flat_digits
from refimpl.teaching.exercises import exercise, expect

seed = 0
rng = np.random.default_rng(seed)
digits = flat_digits()
batch = digits[rng.permutation(len(digits))[:20]]
x, y = batch.x, batch.y
print("x:", x.shape, " labels:", y)

# %% [markdown]
# ## Forward
#
# The model gives each of the ten classes a score, $z = xK + b$. Softmax turns the scores into
# probabilities, $p_j = e^{z_j} / \sum_k e^{z_k}$. The loss is the batch's mean of
# $-\log p_{\text{label}}$.
#
# With small random weights every class gets about 1/10, so the loss is near $\log 10 = 2.30$.

# %%
kernel = rng.normal(0, 0.01, (64, 10))
bias = np.zeros(10)


def probabilities(kernel, bias):
    exp = np.exp(x @ kernel + bias)  # [20 examples, 10 classes]
    return exp / exp.sum(axis=1, keepdims=True)


def loss(kernel, bias):
    return -np.log(probabilities(kernel, bias)[np.arange(len(y)), y]).mean()


print(f"loss: {loss(kernel, bias):.4f}")

# %% [markdown]
# ## Backward
#
# One example's loss is $\log \sum_k e^{z_k} - z_{\text{label}}$. Its derivative by $z_j$ is
# $p_j$, less 1 if $j$ is the label. Divide by the batch size $n$ for the mean, and use the chain
# rule on $z = xK + b$:
#
# $$dz = \frac{p - \text{onehot}(y)}{n}, \qquad dK = x^\top dz$$
#
# Here $dK$ is short for $\partial\,\text{loss} / \partial K$. Never trust a derivative that you
# have not tested: nudge one weight both ways, and see how the loss moves.

# %%
dz = (probabilities(kernel, bias) - np.eye(10)[y]) / len(y)
dkernel = x.T @ dz

nudge = np.zeros_like(kernel)
nudge[20, 3] = 1e-5
slope = (loss(kernel + nudge, bias) - loss(kernel - nudge, bias)) / 2e-5
print(f"formula: {dkernel[20, 3]:.8f}\nnudge:   {slope:.8f}")

# %% [markdown]
# ## Step
#
# The gradient points uphill, so subtract it. For a small rate, the loss should fall by about
# rate × ‖gradient‖².

# %%
rate = 0.1
stepped = kernel - rate * dkernel

fall = loss(kernel, bias) - loss(stepped, bias)
forecast = rate * np.sum(dkernel**2)
print(f"the loss fell by {fall:.4f}; the forecast was {forecast:.4f}")

# %% [markdown]
# The gradient knows only the slope where you stand. Go further along the same line, and the loss
# bends away from the forecast, and in the end rises.

# %%
rates = np.linspace(0, 8, 100)
losses = np.array([loss(kernel - each * dkernel, bias) for each in rates])

_, ax = plt.subplots()
ax.plot(rates, losses, label="the loss after one step")
ax.plot(rates, losses[0] - rates * np.sum(dkernel**2), ":", label="the forecast")
ax.set(xlabel="rate", ylabel="loss on the batch", ylim=(0, None))
ax.legend()
plt.show()

# %% [markdown]
# ## The engine's step
#
# A *recipe* says what to run, and a *backend* runs it. A round takes a *cohort*: a list of
# clients, each a list of batches. One client with one batch is one step.
#
# A gap below 1e-15 is rounding: float64 holds about 16 digits.

# %%
model = ri.Model([ri.Dense(10, activation="softmax")], input_shape=(64,), dtype="float64")
backend = ri.NumpyBackend(ri.FedAvg(model, client_optimizer=ri.SGD(rate)))
result = backend.next(backend.initialize([kernel, bias]), [[(x, y)]])

gap = np.abs(result.state.weights["dense/kernel"] - stepped).max()
print(f"the engine's loss: {result.metrics['loss']:.4f}\nlargest gap to our kernel: {gap:.1e}")

# %% [markdown]
# ## Exercise
#
# We left the bias where it was, and the engine did not. Write its gradient.


# %% tags=["exercise"]
def bias_gradient(dz):
    """dz is [examples, classes]. Return ∂loss/∂b."""
    raise NotImplementedError


# %%
@exercise
def passed():
    engine_gradient = (bias - result.state.weights["dense/bias"]) / rate
    expect(bias_gradient(dz), engine_gradient, "Every example adds the same b. dz has the 1/n.")
