"""What Keras itself saves, loads and predicts. It runs under Keras 2.14 and under Keras 3.

It knows nothing of refimpl, and talks to the tests through a folder.
"""

import json
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
from keras import layers as L


def sequential(shape, *layers, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def functional(shape, *layers):
    x = inputs = keras.Input(shape)
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def every_image_layer():
    return functional(
        (9, 8, 2),
        L.Rescaling(0.7, 0.1),
        L.Conv2D(4, (3, 2), padding="same", dilation_rate=2, kernel_regularizer="l2"),
        L.BatchNormalization(epsilon=0.01),
        L.ReLU(1.5, 0.1, 0.2),
        L.MaxPooling2D(2, 1, "same"),
        L.Conv2D(4, 2, (2, 1), use_bias=False, kernel_initializer="he_normal"),
        L.GroupNormalization(2),
        L.LeakyReLU(0.15),
        L.AveragePooling2D(2),
        L.LayerNormalization(center=False),
        L.GlobalAveragePooling2D(),
        L.Dropout(0.1, seed=1),
        L.BatchNormalization(scale=False),
        L.Dense(3, bias_initializer=keras.initializers.Constant(0.1)),
        L.Activation("tanh"),
        L.Softmax(),
    )


def twelve_alike():
    """Equal shapes, names against the order, and a count past ten: only order tells them apart."""
    names = [f"dense_{number}" if number else "dense" for number in reversed(range(12))]
    return sequential((4,), *(L.Dense(4, "tanh", name=name) for name in names))


def nested():
    """The legacy format lists a nested model's frozen arrays and statistics last."""
    inner = functional((4,), L.Dense(4, trainable=False), L.BatchNormalization(), L.Dense(4))
    frozen = sequential((4,), L.BatchNormalization(), L.Dense(4, "sigmoid"))
    frozen.trainable = False
    return functional((2, 2), L.Flatten(), L.Dense(4), inner, frozen, L.Dense(4, "softmax"))


def tokens():
    layers = L.Embedding(7, 4), L.Reshape((10, 2)), L.GlobalAveragePooling1D(), L.Dense(2)
    return sequential((5,), *layers, dtype="int32")


def built_late():
    model = keras.Sequential([L.Dense(3, "relu"), L.Dense(2)])
    model.build((None, 5))
    return model


def one_relu_twice(container=functional):
    relu, pool = L.ReLU(), L.MaxPooling2D(2)
    inner = sequential((2, 2, 4), L.Flatten(), L.Dense(8), relu)
    layers = L.Conv2D(4, 1), relu, pool, L.Conv2D(4, 1), relu, pool, inner, L.Dense(3), relu
    return container((8, 8, 2), *layers)


def thawed(container):
    base = container((4,), L.Dense(4), L.BatchNormalization(), L.Dense(4))
    base.trainable = False
    base.layers[-1].trainable = True
    return functional((4,), base, L.Dense(1))


def frozen(container):
    model = container((4,), L.Dense(4), L.BatchNormalization(), L.Dense(1))
    model.trainable = False
    return model


def called_with(inner, later_rate=0.0, **options):
    inputs = keras.Input((4,))
    hidden = inner(L.Dense(4)(L.BatchNormalization()(inputs)), **options)
    hidden = L.Dropout(later_rate)(hidden)
    return keras.Model(inputs, L.Dense(1)(hidden))


def frozen_base():
    base = sequential((4,), L.Dense(4), L.BatchNormalization(), L.Dropout(0.5))
    base.trainable = False
    return base


FINE_TUNED = {
    "thawed_in_functional": lambda: thawed(functional),
    "thawed_in_sequential": lambda: thawed(sequential),
    "frozen_functional": lambda: frozen(functional),
    "frozen_sequential": lambda: frozen(sequential),
    "plain_dropout": lambda: called_with(L.Dropout(0.5)),
    "idle_dropout": lambda: called_with(L.Dropout(0.5), training=False),
    "idle_base": lambda: called_with(frozen_base(), training=False),
    "dropout_after_idle_base": lambda: called_with(frozen_base(), 0.5, training=False),
    "fixed_statistics": lambda: called_with(L.BatchNormalization(), training=False),
}


def training_facts(model):
    """How many arrays train, and the mean square of the outputs in training, unless it varies."""
    x = inputs_for(model)
    first, second = (np.asarray(model(x, training=True)) for _ in range(2))
    loss = float(np.mean(first**2)) if np.array_equal(first, second) else None
    return {"trainable": len(model.trainable_weights), "x": x.tolist(), "loss": loss}


def branching():
    inputs = keras.Input((3,))
    return keras.Model(inputs, L.Add()([inputs, L.Dense(3)(inputs)]))


def two_outputs():
    inputs = keras.Input((3,))
    hidden = L.Dense(3)(inputs)
    return keras.Model(inputs, [hidden, L.Dense(1)(hidden)])


def always_dropping():
    inputs = keras.Input((3,))
    return keras.Model(inputs, L.Dense(1)(L.Dropout(0.5)(inputs, training=True)))


def thawed_statistics():
    model = frozen(functional)
    model.layers[2].trainable = True
    return model


def dense_with(**options):
    return lambda: sequential((3,), L.Dense(2, **options))


SUPPORTED = (every_image_layer, twelve_alike, nested, tokens, built_late, one_relu_twice)
# By the words that the refusal must contain.
UNSUPPORTED = {
    "SimpleRNN": lambda: sequential((3, 2), L.SimpleRNN(2)),
    "Lambda": lambda: sequential((3,), L.Lambda(lambda x: x * 2), L.Dense(1)),
    "(Add)": branching,
    "the outputs": two_outputs,
    "a layer that is shared": lambda: functional((3,), *[L.Dense(3)] * 2),
    "(Dropout): expected one use": lambda: functional((3,), *[L.Dropout(0.5, seed=1)] * 2),
    "a model shared by 2": lambda: functional((3,), *[sequential((3,), L.Dense(3))] * 2),
    "a thawed one": thawed_statistics,
    "training=True": always_dropping,
    "gelu": dense_with(activation="gelu"),
    "LeakyReLU": lambda: dense_with(activation=L.LeakyReLU())(),
    "Orthogonal": dense_with(kernel_initializer="orthogonal"),
    "NonNeg": dense_with(kernel_constraint="non_neg"),
    "mixed_float16": dense_with(dtype="mixed_float16"),
    "float64": lambda: sequential((3,), L.Dense(2), L.Dense(2, dtype="float64")),
    "activity_regularizer": lambda: sequential(
        (4, 4, 1), L.Conv2D(2, 2, activity_regularizer="l2")
    ),
    "groups": lambda: sequential((4, 4, 2), L.Conv2D(2, 2, groups=2)),
    "channels_first": lambda: sequential((4, 4, 2), L.Flatten(data_format="channels_first")),
    "axis=": lambda: sequential((4, 4), L.BatchNormalization(axis=1)),
    "axis=1": lambda: sequential((4, 4), L.Softmax(axis=1)),
    "axis=[1, 2]": lambda: sequential((4, 4), L.LayerNormalization(axis=[1, 2])),
    "keepdims": lambda: sequential((4, 4), L.GlobalAveragePooling1D(keepdims=True)),
    "noise_shape": lambda: sequential((4,), L.Dropout(0.5, noise_shape=(1, 4))),
    "mask_zero": lambda: sequential((4,), L.Embedding(5, 2, mask_zero=True), dtype="int32"),
    "moving_mean_initializer": lambda: sequential(
        (4,), L.BatchNormalization(moving_mean_initializer="ones")
    ),
    "a size for every axis": lambda: sequential((None, 3), L.Dense(2)),
}


def randomized(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(-0.7, 0.7, w.shape) for w in model.get_weights()])
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    return model


def inputs_for(model):
    x = np.random.default_rng(1).uniform(0, 1, (6, *model.inputs[0].shape[1:]))
    return (x * 7).astype("int32") if "int" in str(model.inputs[0].dtype) else x.astype("float32")


def record(model, path):
    x = inputs_for(model)
    np.savez(path, *model.get_weights(), x=x, y=np.asarray(model(x)))


def save_own(folder):
    for build in SUPPORTED:
        model, stem = randomized(build()), folder / build.__name__
        if build is twelve_alike:  # with optimizer slots of the weights' shapes
            model.compile("adam", "mse", metrics=["mae"])
            model.train_on_batch(inputs_for(model), np.ones((6, 4)))
        model.save(f"{stem}.keras")
        model.save(f"{stem}.h5")
        model.save_weights(f"{stem}.weights.h5")
        stem.with_suffix(".json").write_text(model.to_json())
        record(model, f"{stem}.truth.npz")
    for name, build in FINE_TUNED.items():
        model = randomized(build())
        model.save(folder / f"{name}.keras")
        model.save(folder / f"{name}.h5")
        (folder / f"{name}.json").write_text(model.to_json())
        (folder / f"{name}.facts").write_text(json.dumps(training_facts(model)))
    refused = {words: build().to_json() for words, build in UNSUPPORTED.items()}
    (folder / "unsupported.json").write_text(json.dumps(refused))


def load_given(folder):
    """Each model in given.json: a whole file, or an architecture and its weights."""
    for name, (path, weights) in json.loads((folder / "given.json").read_text()).items():
        if weights is None:
            model = keras.models.load_model(path, compile=False)
        else:
            model = keras.models.model_from_json(Path(path).read_text())
            model.load_weights(weights)
        record(model, folder / f"{name}.loaded.npz")


def run(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save_own(folder)
        load_given(folder)


if __name__ == "__main__":
    assert keras.__version__.startswith("3"), keras.__version__
    {"run": run, "load_given": load_given}[sys.argv[1]](Path(sys.argv[2]))
