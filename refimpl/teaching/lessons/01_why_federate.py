# %% [markdown]
# # 1. Why federate, and what an update leaks
#
# Hospitals hold scans, and phones hold what their owners type. Such data often may not be copied
# to one place, and yet no single holder has enough of it, or enough kinds of it, to train a good
# model.
#
# Here ten *clients* hold handwritten digits of 8 × 8 pixels. Each has seen only a few of the ten
# digits.
#
# Every lesson has a `seed`. Change it, and see which results stay.

# %%
import matplotlib.pyplot as plt
import numpy as np

import refimpl as ri
from refimpl.teaching.classifier import flat_digits
from refimpl.teaching.exercises import exercise, expect

seed = 0
digits = flat_digits()
train, test = digits[:1500], digits[1500:]
clients = ri.partition.shards(train, 10, seed=seed)
print(ri.partition.label_table(clients))

# %% [markdown]
# ## Send the model to the data
#
# In *federated learning*, the data stay where they are. In each *round*, a server sends its
# weights to the clients. Each trains them on its own data, and sends back only the change, called
# its *delta*. The server applies the mean of the deltas. That is federated averaging, or FedAvg
# (McMahan et al. 2017), and you will write it in lesson 4.
#
# Compare three ways to train, on digits that no client holds.

# %%
model = ri.Model([ri.Dense(10, "softmax")], input_shape=(64,), dtype="float64")
backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(0.5), seed=seed))


def test_accuracy(clients):
    state = backend.initialize()
    for round in range(30):
        state = backend.next(state, ri.sample_cohort(clients, round, seed=seed)).state
    return backend.evaluate(state, [test.batches(None)]).pooled["accuracy"]


scores = {
    "the best client, alone": max(test_accuracy({k: own}) for k, own in clients.items()),
    "federated": test_accuracy(clients),
    "all data in one place": test_accuracy({"everyone": train}),
}
_, ax = plt.subplots(figsize=(6, 2))
ax.bar_label(ax.barh(list(scores), list(scores.values())), fmt="{:.0%}", padding=3)
ax.set(xlabel="test accuracy", xlim=(0, 1))
plt.show()

# %% [markdown]
# Together the clients get most of what pooling would give, and no image left its owner. Or did it?
#
# ## What a delta gives away
#
# The model scores class $j$ as $z_j = x \cdot K_j + b_j$, where $x$ is the image and $K_j$ is a
# column of the *kernel*. A training step changes each weight in proportion to its effect on the
# loss. Lesson 2 derives that; for one image it comes to
#
# $$\Delta K_j = c_j\, x, \qquad \Delta b_j = c_j$$
#
# Here $\Delta$ is the weights before the step minus those after it.
# The number $c_j$ is negative for the true class, and positive for the others. So every column of
# the delta is the image, times a number. Be the server: take the delta of a client that has one
# image, and draw its columns.


# %%
def delta_of(examples, backend):
    """All that the server receives from a client that trains on batches of 10."""
    (update,) = backend.client_updates(backend.initialize(), [examples.batches(10)])
    return update.delta


def draw(images, title):
    figure, axes = plt.subplots(1, len(images), figsize=(0.8 * len(images), 1.3))
    figure.suptitle(title)
    for ax, image in zip(axes, images, strict=True):
        ax.imshow(image.reshape(8, 8), cmap="gray_r")
        ax.set(xticks=[], yticks=[])
    plt.show()


private = train[np.random.default_rng(seed).permutation(len(train))[:20]]
kernel_delta, bias_delta = delta_of(private[:1], backend)
draw(kernel_delta.T, f"The delta's ten columns, from one image with the label {private.y[0]}")

# %% [markdown]
# ## Minibatches do not hide it
#
# A real client trains on many images, in several batches. Each column is then a sum over the
# images, and in this small model the sum is a blur. But add a hidden layer of ReLU units. A unit
# that is off for an image learns nothing from it, and some units are on for just one of the
# client's images. Their columns hold that image alone.
#
# This client has 20 images, in two batches. The server divides each unit's column by its bias.

# %%
wide = ri.Model([ri.Dense(256, "relu"), ri.Dense(10, "softmax")], (64,), dtype="float64")
delta = delta_of(private, ri.NumpyBackend(ri.FedAvg(wide, ri.SGD(0.1), seed=seed)))
moved = delta["dense/bias"] != 0
guesses = (delta["dense/kernel"][:, moved] / delta["dense/bias"][moved]).T

# Only to score the guesses do we look at the client's images.
errors = np.abs(guesses - private.x[:, None]).max(axis=2)  # [images, guesses]
exact = np.sum(errors.min(axis=1) < 1e-6)
draw(private.x[:12], "Twelve of the client's images")
draw(guesses[errors.argmin(axis=1)][:12], "The nearest guess to each, made from the delta alone")
print(f"{exact} of the {len(private)} images came back exactly")

# %% [markdown]
# The server broke no rule: it read what it was sent. More images, or fewer units, leave fewer
# exact copies, but nothing guarantees none. **Keeping the data at home is not yet privacy.**
# Lesson 12 adds what is missing.
#
# ## Exercise
#
# Go back to the small model and a client with one image. From the delta alone, recover the exact
# pixels and the label. You do not know the client's learning rate.


# %% tags=["exercise"]
def recover(kernel_delta, bias_delta):
    """kernel_delta is [64, 10] and bias_delta is [10]. Return the 64 pixels, and the label."""
    raise NotImplementedError


# %%
@exercise
def passed():
    for row in range(5):
        image, label = recover(*delta_of(private[[row]], backend))
        expect(image, private.x[row], "Column j is c_j times the image. Where else is c_j?")
        expect(label, private.y[row], "Which class has a negative c_j?")
