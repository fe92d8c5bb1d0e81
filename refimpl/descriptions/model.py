"""The description of a model: its layers, and the inputs and weights that they need."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from refimpl import seeds
from refimpl.descriptions import initializers
from refimpl.descriptions.fields import Description
from refimpl.descriptions.graph_layers import Input
from refimpl.descriptions.layers import Embedding, Layer, check_input_shape
from refimpl.descriptions.regularizers import L1L2
from refimpl.descriptions.shapes import Shape, values_in
from refimpl.descriptions.wiring import THE_INPUT, Node, connect, named_layers
from refimpl.display import Displayed
from refimpl.errors import InputError, check_choice

MAX_VALUES = 10**9  # in all the weights, and in one example's output from one layer
Role = Literal["trainable", "statistic", "frozen"]
# The arrays that are measured and not learned, and what they start as.
_STATISTICS = {
    **dict.fromkeys(["moving_mean", "mean", "count"], "zeros"),
    **dict.fromkeys(["moving_variance", "variance"], "ones"),
}


@dataclass(frozen=True)
class Parameter:
    """One array of a model. A "statistic" is measured, by BatchNormalization, and not learned."""

    name: str
    shape: Shape
    role: Role
    initializer: initializers.Initializer
    regularizer: L1L2 | None
    unit_forget_bias: bool = False  # an LSTM's bias, whose second quarter starts at 1

    @property
    def layer(self) -> str:
        """The name of the layer that it belongs to."""
        return self.name.rpartition("/")[0]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def known_initializer(self, run_seed: int) -> initializers.Initializer:
        """The seeded initializer, for when its values are really needed."""
        if isinstance(self.initializer, initializers.Unknown):
            hint = "Pass the starting weights, or give the layer another initializer."
            expected = "an initializer that refimpl can draw from"
            raise InputError(self.name, expected, self.initializer.name, hint)
        return self.seeded_initializer(run_seed)

    def seeded_initializer(self, run_seed: int) -> initializers.Initializer:
        """The initializer, with a seed derived from the run's if it has none of its own."""
        if getattr(self.initializer, "seed", 0) is not None:
            return self.initializer
        return replace(self.initializer, seed=seeds.derive(run_seed, self.name) % 2**31)  # type: ignore[arg-type]


class ModelInput(NamedTuple):
    name: str
    shape: Shape
    dtype: np.dtype[Any]
    vocabulary: int | None  # the number of tokens, if an Embedding reads it


def _dtype(where: str, value: Any) -> str:
    name = getattr(value, "__name__", getattr(value, "name", value))
    return check_choice(where, name, ["float32", "float64"])


@dataclass(frozen=True)
class Model(Description, Displayed):
    """Layers applied in order to examples of `input_shape`. It holds no weights.

    A layer's `inputs` make it a graph, whose output is that of the last layer. A list that begins
    with `Input` layers needs no `input_shape`.

    >>> from refimpl import Dense
    >>> model = Model([Dense(4, activation="relu"), Dense(2)], input_shape=(3,))
    >>> [(parameter.name, parameter.shape) for parameter in model.parameters[:2]]
    [('dense/kernel', (3, 4)), ('dense/bias', (4,))]
    """

    layers: Sequence[Layer]
    input_shape: Shape = ()
    dtype: str = "float32"

    checks = {"layers": named_layers, "input_shape": lambda where, it: it, "dtype": _dtype}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._settle_input_shape()
        largest = max(self.size, *map(values_in, self.shapes))
        if largest > MAX_VALUES:
            expected = f"at most {MAX_VALUES:,} values in the weights and in a layer's output"
            raise InputError("Model", expected, f"{largest:,}", "Check the layers' sizes.")
        for each in self.inputs:
            if each.shape == (None,) and not each.vocabulary:
                hint = "Tokens need an Embedding; a sequence of numbers is (None, 1)."
                raise InputError("Model", "a size for the last axis", str(each.shape), hint)

    def _settle_input_shape(self) -> None:
        """It is that of the first `Input`, if there is one."""
        where = "Model(input_shape)"
        first = self.layers[0]
        is_left_out = isinstance(first, Input) and self.input_shape == ()
        shape = first.shape if is_left_out else check_input_shape(where, self.input_shape)  # type: ignore[attr-defined]
        if isinstance(first, Input) and shape != first.shape:
            raise InputError(where, f"the Input's shape {first.shape}", str(shape), "Leave it out.")
        object.__setattr__(self, "input_shape", shape)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        """One for each layer."""
        return connect(self.layers, self.input_shape)

    @cached_property
    def shapes(self) -> tuple[Shape, ...]:
        """One example's shape at the first input, and after each layer."""
        return (self.input_shape, *(node.outputs for node in self.nodes))

    @property
    def output_shape(self) -> Shape:
        return self.shapes[-1]

    @cached_property
    def inputs(self) -> tuple[ModelInput, ...]:
        named = {node.name: node.outputs for node in self.nodes if isinstance(node.layer, Input)}
        return tuple(
            self._input(*each) for each in (named or {THE_INPUT: self.input_shape}).items()
        )

    def _input(self, name: str, shape: Shape) -> ModelInput:
        readers = [node.layer for node in self.nodes if name in node.sources]
        if not (sizes := [layer.input_dim for layer in readers if isinstance(layer, Embedding)]):
            return ModelInput(name, shape, np.dtype(self.dtype), None)
        if len(sizes) < len(readers):
            hint = "Give the other layers an Input of their own."
            raise InputError(name, "only Embeddings to read its tokens", "another layer too", hint)
        return ModelInput(name, shape, np.dtype("int32"), min(sizes))

    @property
    def input_dtype(self) -> np.dtype[Any]:
        return self.inputs[0].dtype

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """In the order of the layers, which for a chain is that of Keras's `get_weights()`."""
        own = (node for node in self.nodes if not node.layer.shares)
        return tuple(each for node in own for each in _parameters(node))

    def with_length(self, steps: int) -> "Model":
        """The same model, for sequences of so many steps where their length was open."""

        def closed(shape: Shape) -> Shape:
            return tuple(steps if size is None else size for size in shape)

        layers = [
            replace(it, shape=closed(it.shape)) if isinstance(it, Input) else it
            for it in self.layers
        ]
        return replace(self, layers=layers, input_shape=closed(self.input_shape))

    def output_shape_for(self, shapes: Mapping[str, Shape]) -> Shape:
        """Given each input's shape in one batch. Open lengths that do not fit are refused here."""
        if all(shapes[each.name] == each.shape for each in self.inputs):
            return self.output_shape
        layers = [
            replace(it, shape=shapes[str(it.name)]) if isinstance(it, Input) else it
            for it in self.layers
        ]
        return connect(layers, shapes[self.inputs[0].name])[-1].outputs

    def with_role(self, *roles: str) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.role in roles)

    @property
    def size(self) -> int:
        """How many numbers the weights hold."""
        return sum(parameter.size for parameter in self.parameters)


def _parameters(node: Node) -> Iterator[Parameter]:
    layer = node.layer
    for name, shape in layer.weight_shapes(node.inputs).items():
        if name in _STATISTICS:
            role: Role = "statistic" if getattr(layer, "tracks_statistics", False) else "frozen"
            start = initializers.BY_NAME[_STATISTICS[name]]
            yield Parameter(f"{layer.name}/{name}", shape, role, start, None)
            continue
        settings = getattr(layer, "layer", layer)  # a Bidirectional's are its inner layer's
        stem = setting_stem(name)
        yield Parameter(
            f"{layer.name}/{name}",
            shape,
            "trainable" if layer.trainable else "frozen",
            getattr(settings, f"{stem}_initializer"),
            getattr(settings, f"{stem}_regularizer"),
            stem == "bias" and getattr(settings, "unit_forget_bias", False),
        )


def setting_stem(array: str) -> str:
    """What comes before _initializer and _regularizer in the settings for an array of this name.

    >>> setting_stem("kernel"), setting_stem("backward_recurrent_kernel")
    ('kernel', 'recurrent')
    """
    return array.removeprefix("forward_").removeprefix("backward_").removesuffix("_kernel")
