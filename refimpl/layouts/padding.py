"""Where Keras's padding="same" reads other pixels than a PyTorch layer of the same output shape.

PyTorch pads both sides alike, by a number that its weights do not record. Keras pads as little as
it can, and puts an odd row or column after the image.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from refimpl.descriptions import layers, sequence_layers
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import pair
from refimpl.descriptions.wiring import Node
from refimpl.errors import InputError

AVERAGES = layers.AveragePooling2D, sequence_layers.AveragePooling1D


class AxisPadding(NamedTuple):
    keras: tuple[int, int]  # before and after
    pytorch: int | None  # one that gives the same size from other pixels


def same_paddings(node: Node) -> list[AxisPadding]:
    """For each axis that a window with padding="same" moves along; otherwise none."""
    layer: Any = node.layer
    if getattr(layer, "padding", None) != "same":
        return []
    window = pair(getattr(layer, "kernel_size", None) or layer.pool_size)
    steps = zip(window, pair(getattr(layer, "dilation_rate", 1)), pair(layer.strides), strict=True)
    paddings = []
    for size, (width, gap, stride) in zip(node.inputs[:-1], steps, strict=False):
        size = size or 2 * stride * width  # an open length may be any, and this one pads unevenly
        span, outputs = (width - 1) * gap + 1, -(-size // stride)
        total = max((outputs - 1) * stride + span - size, 0)
        others = (
            padding
            for padding in range(span // 2, -1, -1)
            if (size + 2 * padding - span) // stride + 1 == outputs and padding != total // 2
        )
        paddings.append(AxisPadding((total // 2, total - total // 2), next(others, None)))
    return paddings


def unlike_paddings(model: Model) -> Iterator[InputError]:
    for node in model.nodes:
        for (before, after), other in same_paddings(node):
            if other is not None:
                reason = f"PyTorch's padding={other} gives that shape from other pixels."
            elif after and isinstance(node.layer, AVERAGES):
                reason = "PyTorch counts the padding in the average, and Keras does not."
            else:
                continue
            hint = (
                f"{reason} Use ZeroPadding2D and padding='valid'. If the PyTorch layer was made to "
                "pad as Keras does, refimpl.convert gives the weights all the same."
            )
            found = f"padding='same', which adds {before} before and {after} after"
            yield InputError(f"layer {node.name}", "padding that PyTorch does alike", found, hint)
            break
