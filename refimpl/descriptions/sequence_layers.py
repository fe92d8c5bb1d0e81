"""Descriptions of the layers for sequences, whose examples are (steps, channels)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, ClassVar

from refimpl.descriptions.fields import flag, one_of, optional
from refimpl.descriptions.initializers import Initializer
from refimpl.descriptions.layers import (
    ACTIVATIONS,
    Affine,
    GlobalPooling,
    Layer,
    check_strides_or_dilation,
    kernel_and_bias,
)
from refimpl.descriptions.regularizers import L1L2
from refimpl.descriptions.shapes import Shape, window_positions, with_axes
from refimpl.errors import InputError, check_count, check_kind


def _one_size(where: str, value: Any) -> int:
    """Keras saves 3 as (3,)."""
    is_wrapped = isinstance(value, Sequence) and len(value) == 1
    return check_count(where, value[0] if is_wrapped else value)


_ONE_SIZE = dict.fromkeys(["kernel_size", "pool_size", "dilation_rate", "strides"], _one_size)


def positions_along(where: str, steps: int | None, span: int, stride: int, padding: str) -> Any:
    """A sequence is an image with a width of 1."""
    if steps is None:
        return None
    if padding == "valid" and steps < span:
        hint = "Use a smaller window, or padding='same'."
        raise InputError(where, f"a sequence of at least {span} steps", str(steps), hint)
    return window_positions(where, (steps, 1, 1), (span, 1), (stride, 1), padding)[0]


def _steps(layer: Layer, shape: Shape) -> int | None:
    return with_axes(str(layer.name), shape, "steps", "channels")[0]


@dataclass(frozen=True)
class Conv1D(Affine):
    """A convolution over a sequence. With `padding="causal"`, no output sees a later step."""

    filters: int
    kernel_size: int
    strides: int = 1
    padding: str = "valid"
    _: KW_ONLY
    dilation_rate: int = 1
    activation: str | None = None
    use_bias: bool = True

    checks = {**Layer.checks, **_ONE_SIZE, "padding": one_of("valid", "same", "causal")}

    def __post_init__(self) -> None:
        super().__post_init__()
        check_strides_or_dilation(self)

    def output_shape(self, shape: Shape) -> Shape:
        span = (self.kernel_size - 1) * self.dilation_rate + 1
        steps = _steps(self, shape)
        return positions_along(
            str(self.name), steps, span, self.strides, self.padding
        ), self.filters

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        return kernel_and_bias((self.kernel_size, shape[-1], self.filters), self.use_bias)


@dataclass(frozen=True)
class _Pooling1D(Layer):
    pool_size: int = 2
    strides: int | None = None
    padding: str = "valid"

    checks = {**Layer.checks, **_ONE_SIZE, "strides": optional(_one_size)}

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "strides", self.strides or self.pool_size)

    def output_shape(self, shape: Shape) -> Shape:
        window = self.pool_size, self.strides or self.pool_size, self.padding
        return positions_along(str(self.name), _steps(self, shape), *window), shape[-1]


@dataclass(frozen=True)
class MaxPooling1D(_Pooling1D):
    """The largest value in each window of a sequence, for each channel."""


@dataclass(frozen=True)
class AveragePooling1D(_Pooling1D):
    """The mean of each window of a sequence, for each channel."""


@dataclass(frozen=True)
class GlobalAveragePooling1D(GlobalPooling):
    """Each channel's mean over all steps that are not masked."""

    axes = "steps", "channels"
    mask = "uses"


@dataclass(frozen=True)
class GlobalMaxPooling1D(GlobalPooling):
    """Each channel's largest value over all steps."""

    axes = "steps", "channels"


_of_each_value = one_of(*(name for name in ACTIVATIONS if name != "softmax"))


@dataclass(frozen=True)
class Recurrent(Affine):
    """The state starts at zero for each example. A masked step leaves it as it was."""

    units: int
    activation: str = "tanh"
    recurrent_activation: str = "sigmoid"
    use_bias: bool = True
    _: KW_ONLY
    return_sequences: bool = False
    go_backwards: bool = False
    recurrent_initializer: Initializer | str = "orthogonal"
    recurrent_regularizer: L1L2 | str | None = None

    gates: ClassVar[int]
    mask = "uses"
    checks = {
        **Layer.checks,
        **dict.fromkeys(["activation", "recurrent_activation"], _of_each_value),
        **dict.fromkeys(
            ["return_sequences", "go_backwards", "unit_forget_bias", "reset_after"], flag
        ),
    }

    def output_shape(self, shape: Shape) -> Shape:
        steps = _steps(self, shape)
        return (steps, self.units) if self.return_sequences else (self.units,)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        width = self.gates * self.units
        kernels = {"kernel": (shape[-1], width), "recurrent_kernel": (self.units, width)}
        bias = (2, width) if getattr(self, "reset_after", False) else (width,)
        return {**kernels, "bias": bias} if self.use_bias else dict(kernels)


@dataclass(frozen=True)
class LSTM(Recurrent):
    """Long short-term memory. Its gates are in the order input, forget, candidate, output."""

    _: KW_ONLY
    unit_forget_bias: bool = True

    gates = 4


@dataclass(frozen=True)
class GRU(Recurrent):
    """A gated recurrent unit. Its gates are in the order update, reset, candidate."""

    _: KW_ONLY
    reset_after: bool = True

    gates = 3


def _check_recurrent(where: str, value: Any) -> Recurrent:
    layer = check_kind(where, value, (LSTM, GRU), "No other layer can be wrapped.", exact=True)
    if layer.inputs or layer.shares or not layer.trainable:
        hint = "Set those on the Bidirectional itself."
        raise InputError(where, "no inputs, shares or trainable", "one of them", hint)
    return replace(layer, name=None)


@dataclass(frozen=True)
class Bidirectional(Layer):
    """Runs `layer` forward and, with weights of its own, backward."""

    layer: Recurrent
    merge_mode: str = "concat"

    directions: ClassVar = ("forward", "backward")
    mask = "uses"
    checks = {
        **Layer.checks,
        "layer": _check_recurrent,
        "merge_mode": one_of("concat", "sum", "mul", "ave"),
    }

    def output_shape(self, shape: Shape) -> Shape:
        *steps, units = replace(self.layer, name=self.name).output_shape(shape)
        return (*steps, 2 * units if self.merge_mode == "concat" else units)

    def weight_shapes(self, shape: Shape) -> dict[str, Shape]:
        shapes = self.layer.weight_shapes(shape).items()
        return {f"{way}_{name}": each for way in self.directions for name, each in shapes}
