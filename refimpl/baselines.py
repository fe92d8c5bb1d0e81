"""The models of TFF's six baseline tasks (Reddi et al. 2021), with their arrays in TFF's order."""

from functools import partial

from refimpl.descriptions.graph_layers import Add
from refimpl.descriptions.initializers import RandomNormal
from refimpl.descriptions.layers import (
    Activation,
    Conv2D,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    GlobalAveragePooling2D,
    GroupNormalization,
    Layer,
    MaxPooling2D,
)
from refimpl.descriptions.model import Model
from refimpl.descriptions.regularizers import L2
from refimpl.descriptions.sequence_layers import LSTM
from refimpl.descriptions.shapes import Shape


def emnist_cnn(input_shape: Shape = (28, 28, 1), classes: int = 62) -> Model:
    """Character recognition: two convolutions, and Dropout."""
    features = [Conv2D(32, 3, activation="relu"), Conv2D(64, 3, activation="relu"), MaxPooling2D(2)]
    head = [Dropout(0.25), Flatten(), Dense(128, "relu"), Dropout(0.5), Dense(classes, "softmax")]
    return Model([*features, *head], input_shape)


def emnist_autoencoder(input_shape: Shape = (784,), outputs: int = 784) -> Model:
    """Through 30 numbers and back. Its labels are its inputs, under `MeanSquaredError`."""
    encoder = [Dense(units, "sigmoid") for units in (1000, 500, 250)]
    return Model([*encoder, Dense(30), *encoder[::-1], Dense(outputs, "sigmoid")], input_shape)


def cifar_resnet18(
    input_shape: Shape = (24, 24, 3), classes: int = 100, *, width: int = 64
) -> Model:
    """ResNet-18 with pre-activation (He et al. 2016), and GroupNorm in place of BatchNorm."""
    penalty = L2(1e-4)
    conv = partial(
        Conv2D,
        padding="same",
        use_bias=False,
        kernel_initializer="he_normal",
        kernel_regularizer=penalty,
    )
    norm = partial(GroupNormalization, width // 2)
    relu = partial(Activation, "relu")

    source = "stem"
    layers: list[Layer] = [
        conv(width, 7, 2),
        norm(),
        relu(),
        MaxPooling2D(3, 2, "same", name=source),
    ]
    for block in range(8):
        filters = width * 2 ** (block // 2)
        name = f"block{block}"
        layers += [norm(), relu()] if block else []
        layers += [conv(filters, 3), norm(name=f"{name}_norm")]
        second = [
            relu(inputs=f"{name}_norm", name=f"{name}_relu"),
            conv(filters, 3, inputs=f"{name}_relu", name=f"{name}_conv"),
        ]
        if block in (2, 4, 6):  # the shortcut must widen too
            wider = conv(filters, 1, padding="valid", inputs=source, name=f"{name}_wider")
            shortcut = norm(inputs=wider.name, name=(source := f"{name}_shortcut"))
            second = [wider, second[0], shortcut, second[1]]
        layers += [*second, Add(inputs=[source, f"{name}_conv"], name=name)]
        source = name
    last = Dense(
        classes,
        "softmax",
        kernel_initializer=RandomNormal(stddev=0.01),
        kernel_regularizer=penalty,
        bias_regularizer=penalty,
    )
    return Model([*layers, norm(), relu(), GlobalAveragePooling2D(), last], input_shape)


def shakespeare_lstm(input_shape: Shape = (80,), classes: int = 90, *, units: int = 256) -> Model:
    """The next character at each step, as logits. Token 0 is padding."""
    lstm = LSTM(units, return_sequences=True, kernel_initializer="he_normal")
    return Model([Embedding(classes, 8, mask_zero=True), lstm, lstm, Dense(classes)], input_shape)


def stackoverflow_lstm(
    input_shape: Shape = (None,), classes: int = 10_004, *, units: int = 670
) -> Model:
    """The next word at each step, as logits. Token 0 is padding."""
    words = Embedding(classes, 96, mask_zero=True)
    return Model(
        [words, LSTM(units, return_sequences=True), Dense(96), Dense(classes)], input_shape
    )


def stackoverflow_tags(input_shape: Shape = (10_000,), tags: int = 500) -> Model:
    """Logistic regression from a bag of words to each tag, under a summed `BinaryCrossentropy`."""
    return Model([Dense(tags, "sigmoid")], input_shape)
