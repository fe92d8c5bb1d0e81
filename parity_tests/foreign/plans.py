"""What a run is meant to do, drawn from a seed."""

from dataclasses import dataclass

import numpy as np

import refimpl as ri

FRAMEWORKS = ("jax", "keras", "tff_reduce", "tff_iterator")
DROPOUTS = ("none", "seeded", "unseeded")
IMAGE = (28, 28, 1)
CLASSES = 62
ROUNDS = 3
DROPOUT_SEED = 7


@dataclass(frozen=True)
class Architecture:
    """Blocks of convolution, ReLU and max-pooling, then dense ReLU layers, Dropout and logits."""

    filters: tuple[int, ...]
    hidden: tuple[int, ...]
    kernel_size: int = 3
    padding: str = "valid"
    batch_norm: bool = False


ARCHITECTURES = {
    "mlp": Architecture((), (128, 64)),
    "cnn8": Architecture((8, 16), (64,), kernel_size=5, padding="same"),
    "cnn16": Architecture((16, 32), (64,)),
    "cnn32": Architecture((32,), (32,)),
    "bn8": Architecture((8, 16), (), padding="same", batch_norm=True),
    "bn16": Architecture((16, 32), (64,), batch_norm=True),
}
CLIENT_OPTIMIZERS = {
    "sgd": [ri.SGD(rate) for rate in (0.01, 0.02, 0.05, 0.1)],
    "momentum": [ri.SGD(rate, momentum=0.9) for rate in (0.003, 0.01, 0.02)],
    "adam": [ri.Adam(rate) for rate in (0.0003, 0.001, 0.002)],
}
SERVER_OPTIMIZERS = {
    "sgd": [ri.SGD(rate) for rate in (1.0, 1.0, 1.0, 0.5)],
    "momentum": [ri.SGD(rate, momentum=0.9) for rate in (1.0, 0.5)],
    "adam": [ri.Adam(0.001), ri.Adam(0.01, beta_2=0.99, epsilon=0.001)],
}


@dataclass(frozen=True)
class Plan:
    seed: int
    framework: str
    model: str
    dropout: str
    dropout_rate: float
    client_optimizer: ri.SGD | ri.Adam
    server_optimizer: ri.SGD | ri.Adam
    epochs: int
    batch_size: int
    writers: int
    white_background: bool
    pretrained: bool
    softmax: bool
    bug: str | None = None

    @property
    def architecture(self):
        return ARCHITECTURES[self.model]

    @property
    def name(self):
        dropout = "none" if self.dropout == "none" else f"{self.dropout}{self.dropout_rate}"
        optimizers = map(kind_of, [self.client_optimizer, self.server_optimizer])
        parts = [f"{self.seed:04}", self.framework, self.model, dropout, *optimizers]
        return "-".join([*parts, self.bug or "none"])

    @property
    def network(self):
        """The arguments of `layers`."""
        dropout_seed = DROPOUT_SEED if self.dropout == "seeded" else None
        return self.architecture, self.dropout_rate, dropout_seed, self.softmax

    def recipe(self):
        return ri.FedAvg(
            ri.Model(layers(ri, *self.network), IMAGE),
            self.client_optimizer,
            self.server_optimizer,
            loss=ri.SparseCategoricalCrossentropy(from_logits=not self.softmax),
            statistics="frozen" if self.framework.startswith("tff") else "averaged",
        )


def kind_of(optimizer):
    if isinstance(optimizer, ri.Adam):
        return "adam"
    return "momentum" if optimizer.momentum else "sgd"


def layers(library, architecture, dropout_rate, dropout_seed, softmax):
    """The model's layers from `refimpl` or `keras.layers`, which name them alike."""
    stack = []
    for filters in architecture.filters:
        stack += [library.Conv2D(filters, architecture.kernel_size, padding=architecture.padding)]
        if architecture.batch_norm:
            stack += [library.BatchNormalization()]
        stack += [library.ReLU(), library.MaxPooling2D(2)]
    stack += [library.Flatten()]
    stack += [library.Dense(units, "relu") for units in architecture.hidden]
    if dropout_rate:
        stack += [library.Dropout(dropout_rate, seed=dropout_seed)]
    return [*stack, library.Dense(CLASSES, "softmax" if softmax else None)]


def draw_plan(seed, **pins):
    """A pin gives one of the choices below, or a list to draw it from, and changes no other."""
    random = np.random.default_rng([seed, 0])

    def choose(name, options):
        options = pins.pop(name, options)
        if not isinstance(options, list | tuple):
            options = [options]
        return options[int(random.random() * len(options))]

    framework = choose("framework", ["jax", "jax", "keras", "keras", "tff_reduce", "tff_iterator"])
    dropout = choose("dropout", ["none", "none", "seeded", "unseeded"])
    dropout_rate = choose("dropout_rate", [0.2, 0.3, 0.5])
    client = choose("client", ["sgd", "sgd", "momentum", "adam"])
    server = choose("server", ["sgd", "sgd", "sgd", "sgd", "momentum", "adam"])
    plan = Plan(
        seed=seed,
        framework=framework,
        model=choose("model", list(ARCHITECTURES)),
        dropout=dropout,
        dropout_rate=0.0 if dropout == "none" else dropout_rate,
        client_optimizer=choose("client_optimizer", CLIENT_OPTIMIZERS[client]),
        server_optimizer=choose("server_optimizer", SERVER_OPTIMIZERS[server]),
        epochs=choose("epochs", [1, 2, 3]),
        batch_size=choose("batch_size", [10, 16, 20, 32]),
        writers=choose("writers", [3, 4, 5]),
        white_background=choose("white_background", [False, False, False, True]),
        pretrained=choose("pretrained", [False, False, True]),
        # A recipe clips probabilities as TFF does. Plain Keras does not, so it is given logits.
        softmax=choose("softmax", [False, True]) and framework.startswith("tff"),
    )
    if pins:
        raise TypeError(f"no such choice: {', '.join(pins)}")
    return plan
