"""Descriptions of layers, with Keras's class names, argument names and defaults."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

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
from refimpl.descriptions.shapes import (
    Shape,
    Size,
    fixed,
    pair,
    reshaped,
    window_positions,
    with_axes,
)
from refimpl.errors import InputError, brief, check_count, check_number

ACTIVATIONS = ("linear", "relu", "tanh", "sigmoid", "softmax", "gelu", "elu", "swish")
_WEIGHT_NAMES = ("kernel", "bias", "gamma", "beta", "embeddings", "depthwise", "recurrent")


def check_sizes(where: str, value: Any, low: int = 1) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str):
        raise InputError(where, "a tuple of sizes", brief(value), "One size is written (784,).")
    return tuple(check_count(where, size, low) for size in value)


def check_input_shape(where: str, value: Any) -> Shape:
    """Its first size may be None, for sequences of any length."""
    is_open = isinstance(value, Sequence) and len(value) > 0 and value[0] is None
    if is_open and len(value) <= 2:
        return (None, *check_sizes(where, value[1:]))
    if not (shape := check_sizes(where, value)):
        raise InputError(where, "at least one size", "()", "One number an example is (1,).")
    return shape


def _pair(where: str, value: Any) -> tuple[int, ...]:
    sizes = check_sizes(where, value if isinstance(value, Sequence) else (value, value))
    if len(sizes) != 2:
        raise InputError(where, "one size or two", brief(value), "Give (height, width).")
    return sizes


def _name(where: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(where, "a name", brief(value), "Pass a string, or leave it out.")
    return value


def _names(where: str, value: Any) -> tuple[str, ...]:
    return tuple(
        _name(where, name) for name in (value if isinstance(value, list | tuple) else [value])
    )


@dataclass(frozen=True, kw_only=True)
class Layer(Description):
    """Every layer takes a `name`, and `trainable=False` to freeze its weights.

    It reads the layer before it, unless `inputs` names others. With `shares`, it is a further use
    of the layer of that name, with the same weights.
    """

    name: str | None = None
    trainable: bool = True
    inputs: Sequence[str] | None = None
    shares: str | None = None

    # It "drops", "passes", "uses" or "refuses" the mask of an Embedding's `mask_zero`.
    mask: ClassVar[str] = "drops"

    checks = {
        **dict.fromkeys(
            ["units", "filters", "input_dim", "output_dim", "depth_multiplier"], check_count
        ),
        **dict.fromkeys(["kernel_size", "pool_size", "dilation_rate"], _pair),
        **dict.fromkeys(["trainable", "training", "use_bias", "center", "scale"], flag),
        **dict.fromkeys(["keepdims", "mask_zero"], flag),
        **dict.fromkeys(["alpha", "negative_slope", "threshold"], check_number),
        **dict.fromkeys(["rate", "momentum"], fraction),
        **{f"{name}_initializer": check_initializer for name in _WEIGHT_NAMES},
        **{f"{name}_regularizer": optional(check_regularizer) for name in _WEIGHT_NAMES},
        **dict.fromkeys(["name", "shares"], optional(_name)),
        "inputs": optional(_names),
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
    mask = "passes"

    def output_shape(self, shape: Shape) -> Shape:
        return shape


@dataclass(frozen=True, kw_only=True)
class Affine(Layer):
    kernel_initializer: Initializer | str = "glorot_uniform"
    bias_initializer: Initializer | str = "zeros"
    kernel_regularizer: L1L2 | str | None = None
    bias_regularizer: L1L2 | str | None = None


def kernel_and_bias(kernel: Shape, use_bias: bool) -> dict[str, Shape]:
    return {"kernel": kernel, "bias": kernel[-1:]} if use_bias else {"kernel": kernel}


@dataclass(frozen=True)
class Dense(Affine):
    """A fully connected layer on the last axis: activation(x·kernel + bias)."""

    units: int
    activation: str | None = None
    use_bias: bool = True

    mask = "passes"

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], self.units)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return kernel_and_bias((shape[-1], self.units), self.use_bias)


def check_strides_or_dilation(layer: Any) -> None:
    if max(pair(layer.strides)) > 1 and max(pair(layer.dilation_rate)) > 1:
        found = f"strides {layer.strides} and dilation_rate {layer.dilation_rate}"
        hint = "TensorFlow runs only one of the two; set the other to 1."
        raise InputError(type(layer).__name__, "strides or dilation", found, hint)


def _kernel_positions(layer: Any, shape: Shape) -> Shape:
    sizes = zip(pair(layer.kernel_size), pair(layer.dilation_rate), strict=True)
    span = tuple((size - 1) * gap + 1 for size, gap in sizes)
    return window_positions(str(layer.name), shape, span, pair(layer.strides), layer.padding)


@dataclass(frozen=True)
class Conv2D(Affine):
    """A convolution over images of shape (height, width, channels)."""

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
        check_strides_or_dilation(self)

    def output_shape(self, shape: Shape) -> Shape:
        return (*_kernel_positions(self, shape), self.filters)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return kernel_and_bias((*pair(self.kernel_size), shape[-1], self.filters), self.use_bias)


@dataclass(frozen=True)
class DepthwiseConv2D(Layer):
    """A convolution in which each channel has `depth_multiplier` filters of its own."""

    kernel_size: Size
    strides: Size = (1, 1)
    padding: str = "valid"
    depth_multiplier: int = 1
    _: KW_ONLY
    dilation_rate: Size = (1, 1)
    activation: str | None = None
    use_bias: bool = True
    depthwise_initializer: Initializer | str = "glorot_uniform"
    bias_initializer: Initializer | str = "zeros"
    depthwise_regularizer: L1L2 | str | None = None
    bias_regularizer: L1L2 | str | None = None

    checks = Conv2D.checks

    def __post_init__(self) -> None:
        super().__post_init__()
        check_strides_or_dilation(self)
        if len(set(pair(self.strides))) > 1:
            hint = "TensorFlow runs no others."
            raise InputError("DepthwiseConv2D", "two equal strides", str(self.strides), hint)

    def output_shape(self, shape: Shape) -> Shape:
        return (*_kernel_positions(self, shape), shape[-1] * self.depth_multiplier)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        kernel = {"depthwise_kernel": (*pair(self.kernel_size), shape[-1], self.depth_multiplier)}
        return {**kernel, "bias": self.output_shape(shape)[-1:]} if self.use_bias else dict(kernel)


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
class MaxPooling2D(_Pooling):
    """The largest value in each window of an image, for each channel."""


@dataclass(frozen=True)
class AveragePooling2D(_Pooling):
    """The mean of each window of an image, for each channel."""


@dataclass(frozen=True, kw_only=True)
class GlobalPooling(Layer):
    keepdims: bool = False

    axes: ClassVar[tuple[str, ...]] = "height", "width", "channels"

    def output_shape(self, shape: Shape) -> Shape:
        *positions, channels = with_axes(str(self.name), shape, *self.axes)
        return (*(1 for _ in positions if self.keepdims), channels)


@dataclass(frozen=True)
class GlobalAveragePooling2D(GlobalPooling):
    """Each channel's mean over the whole image."""


@dataclass(frozen=True)
class GlobalMaxPooling2D(GlobalPooling):
    """Each channel's largest value in the whole image."""


def _borders(where: str, value: Any) -> tuple[tuple[int, ...], ...]:
    def both(sizes: Any) -> Any:
        return sizes if isinstance(sizes, Sequence) else (sizes, sizes)

    borders = tuple(check_sizes(where, both(side), 0) for side in both(value))
    if list(map(len, borders)) != [2, 2]:
        hint = "Give ((top, bottom), (left, right)), or one number for equal ones."
        raise InputError(where, "up to four sizes", brief(value), hint)
    return borders


@dataclass(frozen=True)
class ZeroPadding2D(Layer):
    """Adds rows and columns of zeros around an image."""

    padding: Any = (1, 1)

    checks = {**Layer.checks, "padding": _borders}

    def output_shape(self, shape: Shape) -> Shape:
        where = str(self.name)
        height, width, channels = with_axes(where, fixed(where, shape), *GlobalPooling.axes)
        return height + sum(self.padding[0]), width + sum(self.padding[1]), channels


@dataclass(frozen=True)
class Flatten(Layer):
    """Turns each example into one row of values."""

    def output_shape(self, shape: Shape) -> Shape:
        return (math.prod(fixed(str(self.name), shape)),)


@dataclass(frozen=True)
class Reshape(Layer):
    """Gives each example the shape `target_shape`, in which one size may be -1."""

    target_shape: Shape

    def output_shape(self, shape: Shape) -> Shape:
        return reshaped(str(self.name), shape, self.target_shape)


@dataclass(frozen=True)
class Activation(_SameShape):
    """Applies an activation by name, such as "relu"."""

    activation: str


@dataclass(frozen=True)
class Softmax(_SameShape):
    """Turns the last axis into probabilities."""

    mask = "refuses"


@dataclass(frozen=True)
class ReLU(_SameShape):
    """max(x, 0), with an optional cap, negative slope and threshold."""

    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: float = 0.0


@dataclass(frozen=True)
class LeakyReLU(_SameShape):
    """x where x is positive, and alpha·x elsewhere."""

    alpha: float = 0.3


@dataclass(frozen=True)
class Rescaling(_SameShape):
    """x·scale + offset."""

    scale: float
    offset: float = 0.0

    checks = {**Layer.checks, "scale": any_number, "offset": any_number}
    mask = "drops"


def _numbers(where: str, value: Any) -> tuple[float, ...]:
    return tuple(any_number(where, each) for each in np.ravel(value))


@dataclass(frozen=True, kw_only=True)
class Normalization(_SameShape):
    """(x − mean)/√variance, with one of each for all channels or for every one.

    Without them here they are frozen weights, as Keras's `adapt` leaves them, beside its `count`.
    """

    mean: Any = None
    variance: Any = None

    checks = {**Layer.checks, "mean": optional(_numbers), "variance": optional(_numbers)}
    mask = "drops"

    def output_shape(self, shape: Shape) -> Shape:
        sizes = {len(each or ()) for each in (self.mean, self.variance)}
        if not (sizes == {0} or sizes <= {1, shape[-1]}) or min(self.variance or [0]) < 0:
            expected = f"a mean and a variance of at least 0, once or for all {shape[-1]} channels"
            raise InputError(str(self.name), expected, "others", "Give both, or neither.")
        return shape

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {} if self.mean else {"mean": shape[-1:], "variance": shape[-1:], "count": ()}


@dataclass(frozen=True)
class Dropout(_SameShape):
    """Zeroes a random share `rate` of its inputs in training, and scales up the rest.

    With a `seed` it draws TFF's masks, which repeat for every client and round.
    """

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
    """Normalizes each channel over the batch, and keeps moving statistics for inference.

    `training=False` is Keras's `layer(x, training=False)`: gamma and beta still learn, but the
    moving statistics stand in for the batch's, and stay as they are.
    """

    momentum: float = 0.99
    training: bool = True

    mask = "refuses"

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        statistics = dict.fromkeys(["moving_mean", "moving_variance"], shape[-1:])
        return super().weight_shapes(shape) | statistics

    @property
    def tracks_statistics(self) -> bool:
        return self.trainable and self.training


@dataclass(frozen=True)
class LayerNormalization(NormalizationLayer):
    """Normalizes each example over its last axis."""


@dataclass(frozen=True)
class GroupNormalization(NormalizationLayer):
    """Normalizes each example within groups of channels. `groups=-1` gives each channel a group."""

    groups: int = 32

    mask = "refuses"

    def output_shape(self, shape: Shape) -> Shape:
        if not self.groups or shape[-1] % self.groups:
            expected = f"groups that divide the {shape[-1]} channels"
            raise InputError(str(self.name), expected, str(self.groups), "Change groups.")
        return shape


@dataclass(frozen=True)
class Embedding(Layer):
    """Looks up a learned vector for each token.

    With `mask_zero`, token 0 is padding, which recurrent layers and averages over steps skip.
    """

    input_dim: int
    output_dim: int
    embeddings_initializer: Initializer | str = "uniform"
    embeddings_regularizer: L1L2 | str | None = None
    mask_zero: bool = False

    def output_shape(self, shape: Shape) -> Shape:
        return (*shape, self.output_dim)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"embeddings": (self.input_dim, self.output_dim)}
