# %% [markdown]
# # 3. Convolution's backward pass
#
# The rest of the course does not need this lesson. It shows that the layers of an image model
# hold nothing new.
#
# A convolution slides one small kernel over an image:
#
# $$y[r, c] = \sum_{i, j} x[r + i,\ c + j]\ K[i, j]$$
#
# This kernel is positive on the left and negative on the right, so it answers to vertical edges.
# On a "1", it is negative where the stroke begins and positive where it ends.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.engine.plan import layer_steps
from refimpl.teaching.exercises import exercise, expect

seed = 0
image = ri.load_digits().x[1, :, :, 0].astype(float)  # [8, 8]
kernel = np.array([[1.0, 0, -1], [2, 0, -2], [1, 0, -1]])


def convolve(x, kernel):
    y = np.zeros((6, 6))  # a window of 3 fits into 8 pixels in 6 places
    for r, c in np.ndindex(y.shape):
        y[r, c] = np.sum(x[r : r + 3, c : c + 3] * kernel)
    return y


pictures = {"image x": image, "kernel K": kernel, "output y": convolve(image, kernel)}
figure, axes = plt.subplots(1, 3, figsize=(9, 2.6), layout="constrained")
for ax, (title, array) in zip(axes, pictures.items(), strict=True):
    limit = np.abs(array).max()
    figure.colorbar(ax.imshow(array, cmap="RdBu_r", vmin=-limit, vmax=limit))
    ax.set(title=title, xticks=[], yticks=[])
plt.show()

# %% [markdown]
# ## The kernel's gradient
#
# A layer never sees the loss. It is handed $dy = \partial\,\text{loss} / \partial y$ by the layer
# above, and owes two answers: $dK$ for the optimizer, and $dx$ for the layer below.
#
# Every output uses every cell of the kernel, so the chain rule sums over all positions:
#
# $$dK[i, j] = \sum_{r, c} dy[r, c]\ x[r + i,\ c + j]$$
#
# In words: add up the patches, each times its output's $dy$. To test that, we need a loss whose
# $dy$ we know. For $\text{loss} = \sum y \cdot dy$ it can be any array we like.

# %%
dy = np.random.default_rng(seed).normal(size=(6, 6))


def kernel_gradient(x, dy):
    return sum(dy[r, c] * x[r : r + 3, c : c + 3] for r, c in np.ndindex(dy.shape))


def nudged(loss, array):
    """The slope of `loss` along each element of `array`, measured."""
    slopes = np.zeros_like(array)
    for index in np.ndindex(array.shape):
        nudge = np.zeros_like(array)
        nudge[index] = 1e-5
        slopes[index] = (loss(array + nudge) - loss(array - nudge)) / 2e-5
    return slopes


dkernel = kernel_gradient(image, dy)
measured = nudged(lambda kernel: np.sum(convolve(image, kernel) * dy), kernel)
print(dkernel.round(2))
print(f"largest gap to the nudges: {np.abs(dkernel - measured).max():.1e}")

# %% [markdown]
# ## It is a dense layer in disguise
#
# Lay each patch out as a row. Then $y = \text{patches} \cdot K$ is lesson 2's $z = xK$, and
# $dK = \text{patches}^\top dy$ is its gradient. That is how the engine avoids Python loops.

# %%
patches = np.lib.stride_tricks.sliding_window_view(image, (3, 3)).reshape(36, 9)

forward_gap = np.abs(patches @ kernel.ravel() - convolve(image, kernel).ravel()).max()
gradient_gap = np.abs(patches.T @ dy.ravel() - dkernel.ravel()).max()
print(f"gap in y: {forward_gap:.1e}, gap in dK: {gradient_gap:.1e}")

# %% [markdown]
# ## The engine's layer
#
# In the engine a layer is a function that returns its output and its two backward steps. Images
# there are [batch, height, width, channels], and kernels [height, width, in, out].

# %%
model = ri.Model([ri.Conv2D(1, 3, use_bias=False)], input_shape=(8, 8, 1), dtype="float64")
(step,) = layer_steps(model, training=True)
print(f"{step.function.__module__}.{step.function.__name__}")

y, backward, gradient = step.function(
    image.reshape(1, 8, 8, 1), kernel.reshape(3, 3, 1, 1), **step.settings
)
engine_dkernel = np.empty((3, 3, 1, 1))
gradient(dy.reshape(y.shape), engine_dkernel)

gap = np.abs(engine_dkernel.squeeze() - dkernel).max()
print(f"largest gap to our dK: {gap:.1e}")

# %% [markdown]
# ## Exercise
#
# Write the other answer, $dx$. Ask which pixels the output $y[r, c]$ read, and what it multiplied
# each by. You can test yours with `nudged`.


# %% tags=["exercise"]
def image_gradient(kernel, dy):
    """kernel is [3, 3] and dy is [6, 6]. Return ∂loss/∂x, which is [8, 8]."""
    raise NotImplementedError


# %%
@exercise
def passed():
    hint = "Each output hands dy[r, c]·K back to its patch. Patches overlap, so add."
    expect(image_gradient(kernel, dy), backward(dy.reshape(y.shape)).squeeze(), hint)
