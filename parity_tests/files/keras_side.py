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


def residual():
    """Layers of equal shapes in parallel branches, and one ReLU in several places."""
    inputs, relu = keras.Input((5, 5, 2)), L.ReLU()
    short = L.Conv2D(2, 1, name="short")(inputs)
    long = relu(L.DepthwiseConv2D(3, use_bias=False)(L.ZeroPadding2D(1)(inputs)))
    long = L.BatchNormalization(scale=False)(L.Conv2D(2, 1, activation="swish")(relu(long)))
    gate = L.GlobalMaxPooling2D(keepdims=True)(L.Conv2D(2, 1, activation="elu")(inputs))
    x = L.Multiply()([relu(L.Add()([long, short])), gate])
    x = L.Concatenate(axis=1)([x * short + inputs, x])
    return keras.Model(inputs, L.Dense(2, "gelu", kernel_initializer="identity")(L.Flatten()(x)))


def towers():
    """Two inputs. A model is used twice, and another takes both by their keys."""
    left, right = keras.Input((3,), name="left"), keras.Input((3,), name="right")
    tower, head, twice = (
        functional((3,), L.Dense(3, "tanh")),
        sequential((3,), L.Dense(3)),
        L.Dense(3),
    )
    a, b = keras.Input((3,)), keras.Input((3,))
    join = keras.Model({"z": a, "a": b}, L.Add()([L.Dense(3)(a), L.Dense(3, "tanh")(b)]))
    scaled = L.Normalization(mean=[1.0, 2.0, 3.0], variance=[4.0, 5.0, 6.0])(right)
    x = join({"z": head(head(tower(L.Normalization()(left)))), "a": twice(tower(scaled))})
    return keras.Model([right, left], tower(twice(x)))


def masked():
    """Sequences of any length, in which token 0 is padding."""
    inputs = keras.Input((None,), dtype="int32")
    x = L.Embedding(7, 3, mask_zero=True)(inputs)
    x = L.Concatenate()([x, L.Add()([x, L.Dense(3)(x)])])
    both = L.Bidirectional(L.GRU(3), merge_mode="sum")(x)
    mean = sequential((None, 6), L.Dense(3), L.GlobalAveragePooling1D())(x)
    back = L.GRU(3, go_backwards=True, reset_after=False, use_bias=False)(x)
    peak = L.GlobalMaxPooling1D()(L.LSTM(3, return_sequences=True)(x))
    return keras.Model(inputs, L.Add()([both, mean, back, peak]))


def signal():
    convolution = L.Conv1D(3, 2, padding="causal", dilation_rate=2)
    pools = L.MaxPooling1D(2, 1), L.AveragePooling1D(2, padding="same")
    both = L.Bidirectional(L.LSTM(2, return_sequences=True))
    return sequential((None, 2), convolution, *pools, both, L.GlobalMaxPooling1D())


def namesakes(shared=False):
    """Two inner models each have a layer named "core", which may be one and the same."""
    first = L.Dense(3, "tanh", name="core")
    second = first if shared else L.Dense(3, "tanh", name="core")
    inputs = keras.Input((3,))
    parts = [sequential((3,), layer, L.Dense(3))(inputs) for layer in (first, second)]
    return keras.Model(inputs, L.Concatenate()(parts))


def shared_core():
    return namesakes(shared=True)


def many_obstacles():
    inputs = keras.Input((4, 3))
    x = L.LSTM(3, return_sequences=True, dropout=0.1, recurrent_dropout=0.1)(inputs)
    x = L.MultiHeadAttention(1, 3)(x, x)
    x = L.Dense(3, "selu", kernel_constraint="non_neg")(x)
    return keras.Model(inputs, [x, L.Dropout(0.5)(x, training=True)])


def joined(join, shape=(3,), dtype=None):
    def build():
        inputs = keras.Input(shape, dtype=dtype)
        return keras.Model(inputs, join(inputs))

    return build


def masked_by(join):
    return joined(lambda x: L.LSTM(2)(join(L.Embedding(7, 2, mask_zero=True)(x))), dtype="int32")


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
SUPPORTED += (residual, towers, masked, signal)
# By the words that the refusal must contain.
UNSUPPORTED = {
    "SimpleRNN": lambda: sequential((3, 2), L.SimpleRNN(2)),
    "Lambda": lambda: sequential((3,), L.Lambda(lambda x: x * 2), L.Dense(1)),
    "the constant 1.0": joined(lambda x: x + 1.0),
    "ubtract": joined(lambda x: x - L.Dense(3)(x)),
    "equal numbers of axes": joined(lambda x: x + L.GlobalMaxPooling1D()(x), (3, 3)),
    "expected no mask": masked_by(lambda x: x + x),
    "stateful": lambda: keras.Sequential([keras.Input((3, 2), 4), L.GRU(2, stateful=True)]),
    "backward_layer": lambda: sequential(
        (3, 2), L.Bidirectional(L.GRU(2), backward_layer=L.GRU(2, "relu", go_backwards=True))
    ),
    "initial_state": joined(lambda x: L.GRU(2)(x, initial_state=L.GRU(2)(x)), (3, 2)),
    "invert": lambda: sequential((3,), L.Normalization(invert=True)),
    "the outputs": two_outputs,
    "two layers of that name": namesakes,
    "(Dropout): expected one use": lambda: functional((3,), *[L.Dropout(0.5, seed=1)] * 2),
    "a thawed one": thawed_statistics,
    "training=True": always_dropping,
    "selu": dense_with(activation="selu"),
    "LeakyReLU": lambda: dense_with(activation=L.LeakyReLU())(),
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
    "noise_shape": lambda: sequential((4,), L.Dropout(0.5, noise_shape=(1, 4))),
    "moving_mean_initializer": lambda: sequential(
        (4,), L.BatchNormalization(moving_mean_initializer="ones")
    ),
    "a size for every axis": lambda: sequential((None, None, 3), L.Dense(2)),
}
# Keras 2 treats these masks as refimpl does, and Keras 3 otherwise.
MASKS_THAT_DIFFER = {
    "drops the mask": masked_by(lambda x: L.GRU(2, return_sequences=True)(x)),
    "passes the mask on": masked_by(lambda x: L.Rescaling(2.0)(x)),
    "changes the product": masked_by(lambda x: L.Multiply()([x, x])),
    "joins unlike masks": masked_by(lambda x: L.Add()([x, L.Conv1D(2, 1)(x)])),
}


def randomized(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(-0.7, 0.7, w.shape) for w in model.get_weights()])
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
    for layer in model.layers:
        if isinstance(layer, L.Normalization):
            layer.finalize_state()
    return model


def inputs_for(model):
    """An array, or a dict of them by the inputs' names."""
    rng, x = np.random.default_rng(1), {}
    for each in model.inputs:
        values = rng.uniform(0, 1, (6, *(size or 9 for size in each.shape[1:])))
        is_tokens = "int" in str(each.dtype)
        x[each.name] = (values * 7).astype("int32") if is_tokens else values.astype("float32")
    return x if len(x) > 1 else x[each.name]


def predictions(model, x):
    return np.asarray(model(list(x.values()) if isinstance(x, dict) else x))


def record(model, path):
    x = inputs_for(model)
    inputs = {f"x_{name}": x[name] for name in x} if isinstance(x, dict) else {"x": x}
    np.savez(path, *model.get_weights(), y=predictions(model, x), **inputs)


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
    for build in (namesakes, shared_core):
        model = randomized(build())
        model.save(folder / f"{build.__name__}.keras")
        record(model, folder / f"{build.__name__}.truth.npz")
    for number, build in enumerate(MASKS_THAT_DIFFER.values()):
        model = randomized(build())
        model.save(folder / f"mask_{number}.keras")
        record(model, folder / f"mask_{number}.truth.npz")
    (folder / "masks.json").write_text(json.dumps(list(MASKS_THAT_DIFFER)))
    (folder / "many_obstacles.json").write_text(many_obstacles().to_json())
    inputs = keras.Input((4, 3))
    attending = keras.Model(inputs, L.Dense(3)(L.MultiHeadAttention(2, 3)(inputs, inputs)))
    attending.save(folder / "attention.keras")
    np.savez(folder / "attention.npz", *attending.get_weights())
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


def save_applications(folder, size=32):
    """With weights that keep each layer's outputs of order 1, as training would."""
    rng = np.random.default_rng(0)

    def drawn(weight):
        name, shape = weight.name.rpartition("/")[2].removesuffix(":0"), tuple(weight.shape)
        if len(shape) > 1:  # a depthwise kernel has one input for each output
            inputs = np.prod(shape[:2] if shape[-1] == 1 else shape[:-1])
            return rng.standard_normal(shape, "float32") * np.float32(np.sqrt(1 / inputs))
        is_factor = name in ("gamma", "moving_variance")
        return rng.uniform(0.7, 1.3, shape) if is_factor else rng.normal(0, 0.1, shape)

    for name in ("ResNet50", "MobileNetV2"):
        build = getattr(keras.applications, name)
        model = build(weights=None, input_shape=(size, size, 3), classifier_activation=None)
        model.set_weights([drawn(weight) for weight in model.weights])
        model.save(folder / f"{name}.keras")
        x = rng.normal(size=(3, size, size, 3)).astype("float32")
        np.savez(folder / f"{name}.npz", x=x, y=model.predict_on_batch(x))


def save_shards(folder):
    """Keras 3 only. The shards are so small that some layers lie in two."""
    for build in (twelve_alike, nested, towers):
        model = build()
        rng = np.random.default_rng(0)
        model.set_weights([rng.uniform(0.5, 1, it.shape) for it in model.get_weights()])
        model.compile("adam", "mse")
        model.optimizer.build(model.trainable_variables)
        largest = max(array.nbytes for array in model.get_weights())
        model.save(folder / f"{build.__name__}.keras")
        model.save_weights(
            folder / f"{build.__name__}.weights.json", max_shard_size=largest / 2**30
        )


def run(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        save_own(folder)
        load_given(folder)


if __name__ == "__main__":
    assert keras.__version__.startswith("3"), keras.__version__
    globals()[sys.argv[1]](Path(sys.argv[2]))
