"""The settings that no weight records, and in which frameworks' defaults differ."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.checking.outputs.edits import Numbers, Port, Setting
from refimpl.checking.outputs.padding import paddings
from refimpl.descriptions import layers
from refimpl.descriptions.model import Model
from refimpl.descriptions.wiring import Node
from refimpl.engine.layers.activations import sigmoid, softmax
from refimpl.weights import Array

EVALUATION_MODE = "Record the source again after model.eval(), or with training=False."
_PREPARE_ALIKE = "Prepare the port's input in that way too."

# For each field: the cause's kind, its usual values with PyTorch's first, and who has which.
_NUMBERS = {
    "epsilon": (
        "epsilon",
        (1e-5, 1e-3, 1e-6),
        "Keras's default is 1e-3, PyTorch's 1e-5, and Flax's 1e-5 or 1e-6.",
    ),
    **dict.fromkeys(
        ["alpha", "negative_slope"],
        ("leaky-slope", (0.01, 0.1, 0.2, 0.3), "Keras's default is 0.3, and PyTorch's 0.01."),
    ),
}
_MEAN, _DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
# The factors, then the offsets: one of each, or one for each channel.
_SCALINGS: dict[Numbers, str] = {
    (1 / 255, 0.0): "x / 255",
    (255.0, 0.0): "x * 255",
    (1 / 127.5, -1.0): "x / 127.5 - 1",
    (2.0, -1.0): "2 * x - 1",
    (0.5, 0.5): "(x + 1) / 2",
    (*1 / _DEVIATION, *-_MEAN / _DEVIATION): "(x - mean) / std, with ImageNet's",
    (*1 / 255 / _DEVIATION, *-_MEAN / _DEVIATION): "(x / 255 - mean) / std, with ImageNet's",
}
_ARRANGEMENTS: dict[str, Callable[[Array], Array]] = {
    "x[..., ::-1], as from RGB to BGR": lambda x: x[..., ::-1],
    "x read as channels first: it was reshaped where it had to be transposed": (
        lambda x: np.moveaxis(x.reshape(len(x), x.shape[-1], *x.shape[1:-1]), 1, -1)
    ),
    "x with its channels moved first, and then reshaped where it had to be transposed": (
        lambda x: np.moveaxis(x, -1, 1).reshape(x.shape)
    ),
    "x.swapaxes(1, 2)": lambda x: x.swapaxes(1, 2),
}
_ENDINGS: dict[str, Callable[[Array], Array]] = {
    "logits": lambda y: y,
    "softmax": lambda y: softmax(y)[0],
    "log_softmax": lambda y: y - np.logaddexp.reduce(y, axis=-1, keepdims=True),
    "sigmoid": lambda y: sigmoid(y)[0],
}


def settings_of(port: Port) -> list[Setting]:
    model = port.model
    found = [*paddings(model), *_numbers(model), _training_mode(model), _ending(model.nodes[-1])]
    if len(model.inputs) == 1 and not model.inputs[0].vocabulary:
        first = next((node.name for node in model.nodes if node.sources), model.nodes[0].name)
        found += [_arrangement(port.x, first), _scaling(port.x, first)]
    return [setting for setting in found if setting.where and setting.usual]


def _numbers(model: Model) -> Iterator[Setting]:
    """The layers of one class with one value change together."""
    groups = collections.defaultdict(list)
    for layer in model.layers:
        for field in _NUMBERS:
            if own := getattr(layer, field, 0):
                groups[type(layer).__name__, field, own].append(str(layer.name))
    for (name, field, own), where in groups.items():
        kind, usual, defaults = _NUMBERS[field]
        yield Setting(
            kind,
            tuple(where),
            [(value,) for value in usual if not np.isclose(value, own, atol=0)],
            partial(_describe_number, f"{name} with {field}", own),
            f"Give the port's layers that value. {defaults}",
            edit_layer=partial(_with_number, field),
            starts=[(own,)],
            in_pytorch=None if np.isclose(usual[0], own, atol=0) else usual[:1],
        )


def _describe_number(words: str, own: float, value: Numbers) -> str:
    return f"{words}={value[0]:g} in place of {own:g}"


def _with_number(field: str, node: Any, value: Numbers) -> list[layers.Layer]:
    return [replace(node.layer, **{field: max(value[0], 1e-30)})]  # a fit may pass below 0


def _training_mode(model: Model) -> Setting:
    def on_the_batch(node: Any, _: Any) -> list[layers.Layer]:
        return [replace(node.layer, trainable=True, training=True)]

    return Setting(
        "training-mode",
        tuple(str(it.name) for it in model.layers if isinstance(it, layers.BatchNormalization)),
        [True],
        lambda _: "BatchNormalization on the batch's own statistics",
        EVALUATION_MODE,
        edit_layer=on_the_batch,
    )


def _ending(last: Node) -> Setting:
    is_softmax = isinstance(last.layer, layers.Softmax)
    has_field = isinstance(last.layer, layers.Affine | layers.Activation)
    own = "softmax" if is_softmax else getattr(last.layer, "activation", None)
    is_recurrent = hasattr(last.layer, "recurrent_activation")
    own = own if own in _ENDINGS and (is_softmax or has_field) and not is_recurrent else "logits"

    def as_logits(node: Any, _: Any) -> list[layers.Layer]:
        if is_softmax:
            return [layers.Activation("linear")]
        return [node.layer if own == "logits" else replace(node.layer, activation="linear")]

    return Setting(
        "last-activation",
        (last.name,),
        [name for name in _ENDINGS if name != own],
        lambda name: f"an ending in {name} in place of {own}",
        "End both in the same way, and choose the loss to suit.",
        edit_layer=as_logits,
        edit_output=lambda y, name: _ENDINGS[name](y),
    )


def _arrangement(x: Array, first: str) -> Setting:
    usual: list[str] = []
    seen = [x]
    for words, move in _ARRANGEMENTS.items() if x.ndim > 2 else ():
        moved = move(x)
        if moved.shape == x.shape and not any(np.array_equal(moved, it) for it in seen):
            usual.append(words)
            seen.append(moved)
    return Setting(
        "channel-order",
        (first,),
        usual,
        lambda words: f"the input {words}",
        _PREPARE_ALIKE,
        edit_input=lambda x, words: _ARRANGEMENTS[words](x),
    )


def _scaling(x: Array, first: str) -> Setting:
    def scaled(x: Array, value: Numbers) -> Array:
        factors, offsets = np.reshape(value, (2, -1))
        return x * factors + offsets

    def describe(value: Numbers) -> str:
        parts = (", ".join(f"{it + 0:g}" for it in part) for part in np.reshape(value, (2, -1)))
        factors, offsets = (f"[{part}]" if len(value) > 2 else part for part in parts)
        formula = f"x * {factors} + {offsets}".replace("+ -", "- ").removesuffix(" + 0")
        return f"the input {_SCALINGS.get(value, formula)}"

    sizes = [1, 3] if x.ndim > 2 and x.shape[-1] == 3 else [1]
    return Setting(
        "input-scaling",
        (first,),
        [value for value in _SCALINGS if len(value) // 2 in sizes],
        describe,
        _PREPARE_ALIKE,
        edit_input=scaled,
        starts=[(1.0,) * size + (0.0,) * size for size in sizes],
    )
