"""The description of a model: a chain of layers, and the weights that the chain needs."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from refimpl import seeds
from refimpl.descriptions import initializers
from refimpl.descriptions.fields import Description
from refimpl.descriptions.layers import (
    DEFAULT_NAMES,
    BatchNormalization,
    Embedding,
    Layer,
    check_sizes,
)
from refimpl.descriptions.regularizers import L1L2
from refimpl.descriptions.shapes import Shape
from refimpl.display import Displayed
from refimpl.errors import InputError, brief, check_choice, check_kind

MAX_LAYERS = 1000
MAX_VALUES = 10**9  # in all the weights, and in one example's output from one layer
Role = Literal["trainable", "statistic", "frozen"]
_STATISTICS = {"moving_mean": "zeros", "moving_variance": "ones"}


@dataclass(frozen=True)
class Parameter:
    """One array of a model. A "statistic" is measured, by BatchNormalization, and not learned."""

    name: str
    shape: Shape
    role: Role
    initializer: initializers.Initializer
    regularizer: L1L2 | None

    @property
    def layer(self) -> str:
        """The name of the layer that it belongs to."""
        return self.name.rpartition("/")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def seeded_initializer(self, run_seed: int) -> initializers.Initializer:
        """The initializer, with a seed derived from the run's if it has none of its own."""
        if isinstance(self.initializer, initializers.Constant) or self.initializer.seed is not None:
            return self.initializer
        return replace(self.initializer, seed=seeds.derive(run_seed, self.name) % 2**31)


def _named_layers(where: str, layers: Iterable[Any]) -> tuple[Layer, ...]:
    if not isinstance(layers, Iterable):
        hint = "Write Model([Dense(10)], ...); tff_backend.from_keras converts a Keras model."
        raise InputError(where, "a list of layers", brief(layers), hint)
    layers = list(itertools.islice(layers, MAX_LAYERS + 1))
    if not 0 < len(layers) <= MAX_LAYERS:
        found = "more" if layers else "none"
        raise InputError(where, f"1 to {MAX_LAYERS} layers", found, "Change the list of layers.")
    hint = "No other layer is supported. tff_backend.from_keras converts a Keras model."
    for index, layer in enumerate(layers):
        check_kind(f"layer {index}", layer, tuple(DEFAULT_NAMES), hint, exact=True)
    taken = [layer.name for layer in layers if layer.name]
    for index, layer in enumerate(layers):
        if layer.name is None:
            stem = DEFAULT_NAMES[type(layer)]
            names = (f"{stem}_{number}" if number else stem for number in itertools.count())
            taken.append(next(name for name in names if name not in taken))
            layers[index] = replace(layer, name=taken[-1])
        elif taken.count(layer.name) > 1:
            raise InputError(where, "distinct names", f"{layer.name!r} twice", "Rename one.")
        if index and isinstance(layer, Embedding):
            hint = "It reads the model's input as whole numbers; move it to the front."
            raise InputError(where, "Embedding as layer 0", f"it as layer {index}", hint)
    return tuple(layers)


def _input_shape(where: str, value: Any) -> Shape:
    if not (shape := check_sizes(where, value)):
        raise InputError(where, "at least one size", "()", "One number an example is (1,).")
    return shape


def _dtype(where: str, value: Any) -> str:
    name = getattr(value, "__name__", getattr(value, "name", value))
    return check_choice(where, name, ["float32", "float64"])


@dataclass(frozen=True)
class Model(Description, Displayed):
    """Layers applied in order to examples of `input_shape`. It holds no weights.

    >>> from refimpl import Dense
    >>> model = Model([Dense(4, activation="relu"), Dense(2)], input_shape=(3,))
    >>> [(parameter.name, parameter.shape) for parameter in model.parameters[:2]]
    [('dense/kernel', (3, 4)), ('dense/bias', (4,))]
    """

    layers: Sequence[Layer]
    input_shape: Shape
    dtype: str = "float32"

    checks = {"layers": _named_layers, "input_shape": _input_shape, "dtype": _dtype}

    def __post_init__(self) -> None:
        super().__post_init__()
        largest = max(self.size, *map(math.prod, self.shapes))
        if largest > MAX_VALUES:
            expected = f"at most {MAX_VALUES:,} values in the weights and in a layer's output"
            raise InputError("Model", expected, f"{largest:,}", "Check the layers' sizes.")

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """One example's shape before each layer, and after the last."""
        shapes = [self.input_shape]
        for layer in self.layers:
            shapes.append(layer.output_shape(shapes[-1]))
        return tuple(shapes)

    @property
    def output_shape(self) -> Shape:
        return self.shapes[-1]

    @cached_property
    def input_dtype(self) -> np.dtype[Any]:
        return np.dtype("int32" if isinstance(self.layers[0], Embedding) else self.dtype)

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """In Keras's `get_weights()` order."""
        return tuple(
            _parameter(layer, name, shape)
            for layer, inputs in zip(self.layers, self.shapes, strict=False)
            for name, shape in layer.weight_shapes(inputs).items()
        )

    def with_role(self, *roles: str) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.role in roles)

    @property
    def size(self) -> int:
        """How many numbers the weights hold."""
        return sum(parameter.size for parameter in self.parameters)


def _parameter(layer: Layer, name: str, shape: Shape) -> Parameter:
    role: Role = "trainable" if layer.trainable else "frozen"
    if isinstance(layer, BatchNormalization) and name in _STATISTICS:
        role = "statistic" if layer.tracks_statistics else "frozen"
    return Parameter(
        f"{layer.name}/{name}",
        shape,
        role,
        getattr(layer, f"{name}_initializer", None) or initializers.BY_NAME[_STATISTICS[name]],
        getattr(layer, f"{name}_regularizer", None),
    )
