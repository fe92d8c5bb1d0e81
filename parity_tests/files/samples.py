"""Models that the tests of files share."""

import numpy as np

import refimpl as ri
from parity_tests.strategies import random_weights

EVERY_IMAGE_LAYER = ri.Model(
    [
        ri.Rescaling(0.7, 0.1),
        ri.Conv2D(4, (3, 2), padding="same", dilation_rate=2, kernel_regularizer="l2"),
        ri.BatchNormalization(epsilon=0.01, name="norm"),
        ri.ReLU(1.5, 0.1, 0.2),
        ri.MaxPooling2D(2, 1, "same"),
        ri.Conv2D(4, 2, (2, 1), use_bias=False, trainable=False, name="input"),
        ri.GroupNormalization(2),
        ri.LeakyReLU(0.15),
        ri.AveragePooling2D(2),
        ri.LayerNormalization(center=False),
        ri.GlobalAveragePooling2D(),
        ri.Dropout(0.1, seed=1),
        ri.Flatten(),
        ri.Dense(4, "relu", name="dense_1", kernel_initializer="random_normal"),
        ri.Dense(4, name="dense"),
        ri.Activation("tanh"),
        ri.Softmax(),
    ],
    (9, 8, 2),
)
TOKENS = ri.Model(
    [ri.Embedding(7, 4), ri.Reshape((-1, 2)), ri.GlobalAveragePooling1D(), ri.Dense(2)], (5,)
)
SQUARE = ri.Model([ri.Dense(3, "tanh") for _ in range(12)], (3,))
# Models of keras_side.py that are frozen, thawed, or called with training=False.
FINE_TUNED = [
    *("thawed_in_functional", "thawed_in_sequential", "frozen_functional", "frozen_sequential"),
    *("plain_dropout", "idle_dropout", "idle_base", "dropout_after_idle_base", "fixed_statistics"),
]


def weights_of(model):
    arrays = random_weights(model, np.random.default_rng(0))
    return ri.Weights(zip((p.name for p in model.parameters), arrays, strict=True))


def same_arrays(first, second):
    return len(first) == len(second) and all(map(np.array_equal, first, second))


def assert_trains_like(facts, model, weights):
    """`facts` are `keras_side.training_facts` of the live model."""
    assert len(model.with_role("trainable")) == facts["trainable"]
    drops = any(isinstance(layer, ri.Dropout) and layer.rate for layer in model.layers)
    assert drops == (facts["loss"] is None)
    if facts["trainable"] and not drops:
        backend = ri.NumpyBackend(ri.FedAvg(model, loss=ri.MeanSquaredError()))
        batch = np.array(facts["x"]), np.zeros(len(facts["x"]))
        loss = backend.next(backend.initialize(weights), [[batch]]).metrics["loss"]
        np.testing.assert_allclose(loss, facts["loss"], rtol=1e-4)
