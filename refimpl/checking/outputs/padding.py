"""Ways to pad that give one shape from different pixels.

Keras's padding="same" adds as little as it can, and puts an odd row after the image. PyTorch's
padding centres the first window on the first pixel. Pools also differ in what the padding is worth.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from refimpl.checking.outputs.edits import Setting
from refimpl.descriptions import layers, sequence_layers
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import Shape, pair
from refimpl.descriptions.wiring import Node

Borders = tuple[tuple[int, int], ...]  # before and after, along each axis

_CONVOLUTIONS = layers.Conv2D, layers.DepthwiseConv2D, sequence_layers.Conv1D
_MAXIMA = layers.MaxPooling2D, sequence_layers.MaxPooling1D
_AVERAGES = layers.AveragePooling2D, sequence_layers.AveragePooling1D
_ZEROS_FIRST = "Put a ZeroPadding2D of (kernel size − 1) // 2 before each, and use padding='valid'."
_TWO_POOLS = "Pool with strides=1 and padding='same', then with pool_size=1 and the strides."


def paddings(model: Model) -> Iterator[Setting]:
    """Convolutions and each kind of pool are settings apart, since a port may have fixed some."""
    same = [node for node in model.nodes if getattr(node.layer, "padding", None) == "same"]
    shifted = [node for node in same if _is_shifted(node.layer, node.inputs)]
    alike = "padding on both sides alike, as in PyTorch"
    yield _setting(shifted, _CONVOLUTIONS, alike, _ZEROS_FIRST, _centred_zeros, in_pytorch=True)
    yield _setting(shifted, _MAXIMA, alike, _TWO_POOLS, _centred_pool, in_pytorch=True)
    yield _setting(shifted, _AVERAGES, f"{alike}, left out of the mean", _TWO_POOLS, _centred_pool)

    padded = [node for node in same if any(map(any, _keras_borders(node.layer, node.inputs)))]
    words = f"{alike}, counted in the mean"
    yield _setting(padded, _AVERAGES, words, _ZEROS_FIRST, _centred_zeros, in_pytorch=True)
    if any(isinstance(node.layer, _AVERAGES) for node in shifted):
        words = "Keras's padding, but counted in the mean, as in Flax"
        fix = "Put a ZeroPadding2D before each, with the odd row last, and use padding='valid'."
        yield _setting(padded, _AVERAGES, words, fix, _keras_zeros)
    yield from _explicit(model)


def _setting(
    nodes: list[Node],
    kinds: tuple[type, ...],
    words: str,
    fix: str,
    edit: Callable[[Node], list[layers.Layer]],
    in_pytorch: bool | None = None,
) -> Setting:
    names = tuple(node.name for node in nodes if isinstance(node.layer, kinds))
    return Setting(
        "padding-side",
        names,
        [True],
        lambda _: words,
        fix,
        edit_layer=lambda node, _: edit(node),
        in_pytorch=in_pytorch,
    )


def _explicit(model: Model) -> Iterator[Setting]:
    """The other way round: the port has a ZeroPadding2D where the source has none."""
    pads = {node.name: node for node in model.nodes if isinstance(node.layer, layers.ZeroPadding2D)}
    readers = {name: [node for node in model.nodes if name in node.sources] for name in pads}

    def pairs(kinds: tuple[type, ...]) -> Iterator[tuple[Any, Any]]:
        for name, pad in pads.items():
            match readers[name]:
                case [node] if isinstance(node.layer, kinds) and _could_be_same(pad, node):
                    yield pad, node

    def without_zeros(edit: Callable[[Node], list[layers.Layer]]) -> Any:
        return lambda node: [layers.Activation("linear")] if node.name in pads else edit(node)

    def as_same(node: Any) -> list[layers.Layer]:
        return [replace(node.layer, padding="same")]

    for kinds in (_CONVOLUTIONS, _MAXIMA, _AVERAGES):
        unlike = [
            node
            for pad, window in pairs(kinds)
            if kinds != _CONVOLUTIONS
            or pad.layer.padding != _keras_borders(window.layer, pad.inputs)
            for node in (pad, window)
        ]
        fix = "Remove the ZeroPadding2D, and use padding='same'."
        yield _setting(unlike, (object,), "Keras's padding='same'", fix, without_zeros(as_same))
    pools = [
        node
        for pad, window in pairs(_MAXIMA + _AVERAGES)
        if _is_shifted(window.layer, pad.inputs)
        for node in (pad, window)
    ]
    words, fix = "padding that the pool leaves out", f"Remove the ZeroPadding2D. {_TWO_POOLS}"
    yield _setting(pools, (object,), words, fix, without_zeros(_centred_pool))


def _could_be_same(pad: Node, window: Any) -> bool:
    sizes = zip(pad.inputs[:-1], pair(window.layer.strides), strict=False)
    positions = tuple(-(-size // stride) for size, stride in sizes)
    return window.layer.padding == "valid" and window.outputs[:-1] == positions


def _axes(layer: Any, image: Shape) -> list[tuple[int, int, int]]:
    """The image's size, the window's span and its stride, along each axis."""
    widths = pair(getattr(layer, "kernel_size", None) or layer.pool_size)
    gaps = pair(getattr(layer, "dilation_rate", 1))
    spans = [(width - 1) * gap + 1 for width, gap in zip(widths, gaps, strict=True)]
    return list(zip(image[:-1], spans, pair(layer.strides), strict=False))


def _keras_borders(layer: Any, image: Shape) -> Borders:
    totals = (max(span - 1 - (size - 1) % stride, 0) for size, span, stride in _axes(layer, image))
    return tuple((total // 2, total - total // 2) for total in totals)


def _centred_borders(layer: Any, image: Shape) -> Borders:
    return tuple(((span - 1) // 2, span // 2) for _, span, _ in _axes(layer, image))


def _is_shifted(layer: Any, image: Shape) -> bool:
    both = zip(_keras_borders(layer, image), _centred_borders(layer, image), strict=True)
    return any(keras[0] != centred[0] for keras, centred in both)


def _centred_zeros(node: Node) -> list[layers.Layer]:
    return _after_zeros(node, _centred_borders(node.layer, node.inputs))


def _keras_zeros(node: Node) -> list[layers.Layer]:
    return _after_zeros(node, _keras_borders(node.layer, node.inputs))


def _after_zeros(node: Any, borders: Borders) -> list[layers.Layer]:
    window = replace(node.layer, padding="valid")
    if len(borders) == 2:
        return [layers.ZeroPadding2D(borders), window]
    channels = node.inputs[-1]  # a sequence is an image with a width of 1
    pad = layers.ZeroPadding2D((*borders, (0, 0)))
    return [layers.Reshape((-1, 1, channels)), pad, layers.Reshape((-1, channels)), window]


def _centred_pool(node: Any) -> list[layers.Layer]:
    """With a stride of 1, Keras centres its windows too. Zeros would beat negative pixels."""
    every_position = replace(node.layer, strides=1, padding="same")
    return [every_position, type(node.layer)(pool_size=1, strides=node.layer.strides)]
