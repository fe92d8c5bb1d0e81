"""Ready-made models for the command line, the examples and the benchmarks."""

from collections.abc import Callable

from refimpl.baselines import (
    cifar_resnet18 as cifar_resnet18,
    emnist_autoencoder as emnist_autoencoder,
    emnist_cnn as emnist_cnn,
    shakespeare_lstm as shakespeare_lstm,
    stackoverflow_lstm as stackoverflow_lstm,
    stackoverflow_tags as stackoverflow_tags,
)
from refimpl.descriptions.initializers import LecunNormal
from refimpl.descriptions.layers import (
    Conv2D,
    Dense,
    Flatten,
    Layer,
    MaxPooling2D,
    Reshape,
    Softmax,
)
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import Shape

IMAGE = (28, 28, 1)
# The commands enlarge the bundled digits for these, so that they keep their published size.
FOR_28_BY_28 = (
    "lenet",
    "large_cnn",
    "story000",
    "story002",
    "story003",
    "emnist_cnn",
    "emnist_autoencoder",
)


def softmax(input_shape: Shape = (784,), classes: int = 10) -> Model:
    """Logistic regression from zeros, as in TFF's tutorials and stories 002 and 004."""
    return _dense([Dense(classes, kernel_initializer="zeros"), Softmax()], input_shape)


def mlp(input_shape: Shape = (784,), classes: int = 10) -> Model:
    """The "2NN" of McMahan et al. 2017."""
    return _dense([Dense(200, "relu"), Dense(200, "relu"), Dense(classes, "softmax")], input_shape)


def cnn(input_shape: Shape = IMAGE, classes: int = 10) -> Model:
    """A small CNN that fits images down to 4 × 4."""
    layers = [*_block(16, 3, "same"), *_block(32, 3, "same"), Flatten(), Dense(classes, "softmax")]
    return Model(layers, input_shape)


def lenet(input_shape: Shape = IMAGE, classes: int = 10) -> Model:
    """A CNN in LeNet's style, with two unpadded 5 × 5 convolutions: the model of story 000."""
    bias = LecunNormal(seed=137)
    layers = [
        Conv2D(64, 5, activation="relu", bias_initializer=bias),
        MaxPooling2D(2),
        Conv2D(32, 5, activation="relu", bias_initializer=bias),
        MaxPooling2D(2),
        Reshape((-1,)),
        Dense(150, "relu", bias_initializer=bias),
        Dense(classes, "softmax", bias_initializer=bias),
    ]
    return Model(layers, input_shape)


def large_cnn(input_shape: Shape = IMAGE, classes: int = 10) -> Model:
    """Two padded 5 × 5 convolutions and 1,024 hidden units, ending in logits: story 003's."""
    features = [*_block(32, 5, "same"), *_block(64, 5, "same"), Flatten()]
    return Model([*features, Dense(1024, "relu"), Dense(classes)], input_shape)


def _block(filters: int, size: int, padding: str) -> list[Layer]:
    return [Conv2D(filters, size, padding=padding, activation="relu"), MaxPooling2D(2)]


def _dense(layers: list[Layer], input_shape: Shape) -> Model:
    return Model([Flatten(), *layers] if len(input_shape) > 1 else layers, input_shape)


story000 = lenet
story003 = large_cnn

MODELS: dict[str, Callable[..., Model]] = {
    "cnn": cnn,
    "mlp": mlp,
    "softmax": softmax,
    "lenet": lenet,
    "large_cnn": large_cnn,
    "story000": lenet,
    "story002": softmax,
    "story003": large_cnn,
    "emnist_cnn": emnist_cnn,
    "emnist_autoencoder": emnist_autoencoder,
    "cifar_resnet18": cifar_resnet18,
    "shakespeare_lstm": shakespeare_lstm,
    "stackoverflow_lstm": stackoverflow_lstm,
    "stackoverflow_tags": stackoverflow_tags,
}
# The models that are made for one type of labels. Each takes examples with one axis.
LABEL_TYPES = {
    "emnist_autoencoder": "inputs",
    "shakespeare_lstm": "sequence",
    "stackoverflow_lstm": "sequence",
    "stackoverflow_tags": "tags",
}
