"""Models that the tests of files share."""

from dataclasses import replace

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
_TWICE = ri.Dense(3, "swish", name="twice", inputs=["right"])
# Keras sorts its layers into another order, and their shapes do not tell them apart.
BRANCHES = ri.Model(
    [
        ri.Input((3,), name="right"),
        ri.Input((3,), name="left"),
        ri.Dense(3, name="short", inputs=["left"]),
        ri.BatchNormalization(center=False, name="short_norm"),
        _TWICE,
        ri.Normalization(mean=0.5, variance=(1.0, 2.0, 3.0)),
        ri.Dense(3, "gelu", name="middle", kernel_initializer=ri.initializers.Unknown("Identity")),
        ri.BatchNormalization(center=False, name="middle_norm"),
        replace(_TWICE, name="again", inputs=None, shares="twice"),
        ri.Normalization(name="long"),
        ri.Dense(3, name="beside", inputs=["middle"]),
        ri.Multiply(inputs=["beside", "long", "short_norm"]),
        ri.Reshape((1, 1, 3)),
        ri.ZeroPadding2D(((1, 0), (0, 1))),
        ri.DepthwiseConv2D(2, depth_multiplier=2),
        ri.GlobalMaxPooling2D(),
    ]
)
RECURRENT = ri.Model(
    [
        ri.Embedding(7, 3, mask_zero=True),
        ri.Dense(3, name="steps"),
        ri.Bidirectional(ri.LSTM(3), merge_mode="ave", name="both", trainable=False),
        ri.LSTM(3, go_backwards=True, name="back", inputs=["steps"]),
        ri.GRU(3, return_sequences=True, inputs=["steps"]),
        ri.Conv1D(3, 2, padding="causal"),
        ri.MaxPooling1D(),
        ri.GlobalAveragePooling1D(name="mean"),
        ri.Concatenate(inputs=["back", "mean", "both"]),
    ],
    (None,),
)
SQUARE = ri.Model([ri.Dense(3, "tanh") for _ in range(12)], (3,))
# Models of keras_side.py that are frozen, thawed, or called with training=False.
FINE_TUNED = [
    *("thawed_in_functional", "thawed_in_sequential", "frozen_functional", "frozen_sequential"),
    *("plain_dropout", "idle_dropout", "idle_base", "dropout_after_idle_base", "fixed_statistics"),
]


def weights_of(model):
    arrays = random_weights(model, np.random.default_rng(0))
    named = dict(zip((p.name for p in model.parameters), arrays, strict=True))
    counts = {name: np.array(12, model.dtype) for name in named if name.endswith("/count")}
    return ri.Weights(named | counts)  # Keras holds whole numbers there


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
