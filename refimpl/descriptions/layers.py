"""Descriptions of layers, with Keras's class names, argument names and defaults."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from refimpl.descriptions.fields import (
    Description,
    any_number,
    flag,
    fraction,
    from_zero,
    one_of,
    optional,
    positive,
)
from refimpl.descriptions.initializers import Initializer, check_initializer
from refimpl.descriptions.regularizers import L1L2, check_regularizer
from refimpl.descriptions.shapes import Shape, Size, pair, reshaped, window_positions, with_axes
from refimpl.errors import InputError, brief, check_count, check_number

ACTIVATIONS = ("linear", "relu", "tanh", "sigmoid", "softmax")
_WEIGHT_NAMES = ("kernel", "bias", "gamma", "beta", "embeddings")


def check_sizes(where: str, value: Any, low: int = 1) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise InputError(where, "a tuple of sizes", brief(value), "One size is written (784,).")
    return tuple(check_count(where, size, low) for size in value)


def _pair(where: str, value: Any) -> tuple[int, ...]:
    sizes = check_sizes(where, value if isinstance(value, Sequence) else (value, value))
    if len(sizes) != 2:
        raise InputError(where, "one size or two", brief(value), "Give (height, width).")
    return sizes


def _name(where: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(where, "a name", brief(value), "Pass a string, or leave it out.")
    return value


@dataclass(frozen=True, kw_only=True)
class Layer(Description):
    """Every layer takes a `name`, and `trainable=False` to freeze its weights."""

    name: str | None = None
    trainable: bool = True

    checks = {
        **dict.fromkeys(["units", "filters", "input_dim", "output_dim"], check_count),
        **dict.fromkeys(["kernel_size", "pool_size", "dilation_rate"], _pair),
        **dict.fromkeys(["trainable", "training", "use_bias", "center", "scale"], flag),
        **dict.fromkeys(["alpha", "negative_slope", "threshold"], check_number),
        **dict.fromkeys(["rate", "momentum"], fraction),
        **{f"{name}_initializer": check_initializer for name in _WEIGHT_NAMES},
        **{f"{name}_regularizer": optional(check_regularizer) for name in _WEIGHT_NAMES},
        "name": optional(_name),
        "activation": optional(one_of(*ACTIVATIONS)),
        "strides": optional(_pair),
        "padding": lambda where, value: one_of("valid", "same")(where, str(value).lower()),
        "target_shape": partial(check_sizes, low=-1),
        "max_value": optional(positive),
        "epsilon": positive,
        "groups": partial(check_count, low=-1),
        "seed": optional(from_zero),
    }

    def output_shape(self, shape: Shape) -> Shape:
        """For one example of `shape`. A layer that does not fit it raises an InputError."""
        raise NotImplementedError(f"{type(self).__name__} must give its output_shape")

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        """By name, in Keras's order and layout."""
        return {}


class _SameShape(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return shape


@dataclass(frozen=True, kw_only=True)
class _Affine(Layer):
    kernel_initializer: Initializer | str = "glorot_uniform"
    bias_initializer: Initializer | str = "zeros"
    kernel_regularizer: L1L2 | str | None = None
    bias_regularizer: L1L2 | str | None = None


def _kernel_and_bias(kernel: Shape, use_bias: bool) -> dict[str, Shape]:
    return {"kernel": kernel, "bias": kernel[-1:]} if use_bias else {"kernel": kernel}


@dataclass(frozen=True)
class Dense(_Affine):
    units: int
    activation: str | None = None
    use_bias: bool = True

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.units)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return _kernel_and_bias((shape[-1], self.units), self.use_bias)


@dataclass(frozen=True)
class Conv2D(_Affine):
    filters: int
    kernel_size: Size
    strides: Size = (1, 1)
    padding: str = "valid"
    _: KW_ONLY
    dilation_rate: Size = (1, 1)
    activation: str | None = None
    use_bias: bool = True

    checks = {**Layer.checks, "strides": _pair}

    def __post_init__(self) -> None:
        super().__post_init__()
        if max(pair(self.strides)) > 1 and max(pair(self.dilation_rate)) > 1:
            found = f"strides {self.strides} and dilation_rate {self.dilation_rate}"
            hint = "TensorFlow runs only one of the two; set the other to 1."
            raise InputError("Conv2D", "strides or dilation", found, hint)

    def output_shape(self, shape: Shape) -> Shape:
        sizes = zip(pair(self.kernel_size), pair(self.dilation_rate), strict=True)
        span = tuple((size - 1) * gap + 1 for size, gap in sizes)
        positions = window_positions(str(self.name), shape, span, pair(self.strides), self.padding)
        return (*positions, self.filters)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return _kernel_and_bias((*pair(self.kernel_size), shape[-1], self.filters), self.use_bias)


@dataclass(frozen=True)
class _Pooling(Layer):
    pool_size: Size = (2, 2)
    strides: Size | None = None
    padding: str = "valid"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "strides", self.strides or self.pool_size)

    def output_shape(self, shape: Shape) -> Shape:
        size = pair(self.pool_size)
        strides = pair(self.strides or size)
        return (*window_positions(str(self.name), shape, size, strides, self.padding), shape[-1])


@dataclass(frozen=True)
class MaxPooling2D(_Pooling): ...


@dataclass(frozen=True)
class AveragePooling2D(_Pooling): ...


@dataclass(frozen=True)
class GlobalAveragePooling1D(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return with_axes(str(self.name), shape, "steps", "channels")[-1:]


@dataclass(frozen=True)
class GlobalAveragePooling2D(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return with_axes(str(self.name), shape, "height", "width", "channels")[-1:]


@dataclass(frozen=True)
class Flatten(Layer):
    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(shape),)


@dataclass(frozen=True)
class Reshape(Layer):
    target_shape: Shape

    def output_shape(self, shape: Shape) -> Shape:
        return reshaped(str(self.name), shape, self.target_shape)


@dataclass(frozen=True)
class Activation(_SameShape):
    activation: str


@dataclass(frozen=True)
class Softmax(_SameShape): ...


@dataclass(frozen=True)
class ReLU(_SameShape):
    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: float = 0.0


@dataclass(frozen=True)
class LeakyReLU(_SameShape):
    alpha: float = 0.3


@dataclass(frozen=True)
class Rescaling(_SameShape):
    scale: float
    offset: float = 0.0

    checks = {**Layer.checks, "scale": any_number, "offset": any_number}


@dataclass(frozen=True)
class Dropout(_SameShape):
    """With a `seed`, TFF's masks: the same for every client and round. Without, fresh ones."""

    rate: float
    _: KW_ONLY
    seed: int | None = None


@dataclass(frozen=True, kw_only=True)
class NormalizationLayer(_SameShape):
    """Channels are the last axis."""

    epsilon: float = 1e-3
    center: bool = True
    scale: bool = True
    beta_initializer: Initializer | str = "zeros"
    gamma_initializer: Initializer | str = "ones"
    beta_regularizer: L1L2 | str | None = None
    gamma_regularizer: L1L2 | str | None = None

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        wanted = {"gamma": self.scale, "beta": self.center}
        return {name: shape[-1:] for name, present in wanted.items() if present}


@dataclass(frozen=True, kw_only=True)
class BatchNormalization(NormalizationLayer):
    """`training=False` is Keras's `layer(x, training=False)`: gamma and beta still learn, but the
    moving statistics stand in for the batch's, and stay as they are.
    """

    momentum: float = 0.99
    training: bool = True

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        statistics = dict.fromkeys(["moving_mean", "moving_variance"], shape[-1:])
        return super().weight_shapes(shape) | statistics

    @property
    def tracks_statistics(self) -> bool:
        return self.trainable and self.training


@dataclass(frozen=True)
class LayerNormalization(NormalizationLayer): ...


@dataclass(frozen=True)
class GroupNormalization(NormalizationLayer):
    """`groups=-1` gives each channel a group of its own."""

    groups: int = 32

    def output_shape(self, shape: Shape) -> Shape:
        if not self.groups or shape[-1] % self.groups:
            expected = f"groups that divide the {shape[-1]} channels"
            raise InputError(str(self.name), expected, str(self.groups), "Change groups.")
        return shape


@dataclass(frozen=True)
class Embedding(Layer):
    input_dim: int
    output_dim: int
    embeddings_initializer: Initializer | str = "uniform"
    embeddings_regularizer: L1L2 | str | None = None

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.output_dim)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"embeddings": (self.input_dim, self.output_dim)}


# Each class, with the name that Keras gives its first unnamed instance.
DEFAULT_NAMES: dict[type[Layer], str] = {
    Dense: "dense",
    Conv2D: "conv2d",
    MaxPooling2D: "max_pooling2d",
    AveragePooling2D: "average_pooling2d",
    GlobalAveragePooling1D: "global_average_pooling1d",
    GlobalAveragePooling2D: "global_average_pooling2d",
    Flatten: "flatten",
    Reshape: "reshape",
    Activation: "activation",
    Softmax: "softmax",
    ReLU: "re_lu",
    LeakyReLU: "leaky_re_lu",
    Rescaling: "rescaling",
    Dropout: "dropout",
    BatchNormalization: "batch_normalization",
    LayerNormalization: "layer_normalization",
    GroupNormalization: "group_normalization",
    Embedding: "embedding",
}
