"""The shape of one example, and the arithmetic on shapes that several layers share."""

import math
from typing import Any

from refimpl.errors import InputError

Shape = tuple[Any, ...]  # of whole numbers, but a sequence's number of steps may be None
Size = int | tuple[int, ...]  # of a window: one number stands for both (height, width)
_TYPICAL_STEPS = 50


def with_axes(where: str, shape: Shape, *axes: str) -> Shape:
    if len(shape) != len(axes):
        hint = "Change the model's input_shape, or put a Reshape in front."
        raise InputError(where, f"input of shape ({', '.join(axes)})", str(shape), hint)
    return shape


def values_in(shape: Shape) -> int:
    """How many one example has. A sequence of open length counts as a typical one."""
    return math.prod(_TYPICAL_STEPS if size is None else size for size in shape)


def fixed(where: str, shape: Shape) -> Shape:
    if None in shape:
        hint = "Give the model's input a length, or pool over the steps first."
        raise InputError(where, "input of a fixed shape", str(shape), hint)
    return shape


def pair(size: Size) -> Shape:
    return (size, size) if isinstance(size, int) else size


def window_positions(where: str, shape: Shape, span: Shape, strides: Shape, padding: str) -> Shape:
    """How many places a window takes down and across an image."""
    image = with_axes(where, fixed(where, shape), "height", "width", "channels")[:2]
    if padding == "valid":
        if any(size < window for size, window in zip(image, span, strict=True)):
            hint = "Use a smaller window, or padding='same'."
            raise InputError(where, f"an image of at least {span}", str(image), hint)
        image = tuple(size - window + 1 for size, window in zip(image, span, strict=True))
    return tuple(math.ceil(size / stride) for size, stride in zip(image, strides, strict=True))


def reshaped(where: str, shape: Shape, target_shape: Shape) -> Shape:
    count = math.prod(fixed(where, shape))
    target = target_shape
    if target.count(-1) == 1 and 0 not in target:
        target = tuple(count // -math.prod(target) if size == -1 else size for size in target)
    if math.prod(target) != count or min(target, default=0) < 1:
        expected = f"a target_shape of {count} values, like its input {shape}"
        raise InputError(
            where, expected, str(target_shape), "One size may be -1, to be worked out."
        )
    return target
