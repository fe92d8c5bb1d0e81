"""The layers that read a flattened image, whose inputs PyTorch numbers in another order.

Keras and Flax flatten (height, width, channels), and PyTorch (channels, height, width).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from refimpl.descriptions import layers, sequence_layers
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.layouts.table import CONVOLUTIONS, GATES, Arrays
from refimpl.weights import Array

_CHANNELS_FIRST_1D = (
    sequence_layers.Conv1D,
    sequence_layers.MaxPooling1D,
    sequence_layers.AveragePooling1D,
)
_CHANNELS_LAST = (layers.Dense, sequence_layers.Recurrent, sequence_layers.Bidirectional)


class Flattened(NamedTuple):
    positions: int
    channels: int
    is_sure: bool = True  # a guess from sizes may not be

    def reorder(self, array: Array, *, from_pytorch: bool) -> Array:
        """Along the first axis."""
        sizes = (self.channels, self.positions) if from_pytorch else (self.positions, self.channels)
        return array.reshape(*sizes, *array.shape[1:]).swapaxes(0, 1).reshape(array.shape)

    def reorder_layer(self, kind: str, neutral: Arrays, *, from_pytorch: bool) -> Arrays:
        """A dense layer's bias belongs to its outputs, which are in the same order in both."""
        return {
            term: self.reorder(array, from_pytorch=from_pytorch)
            if (kind, term) != ("dense", "bias") and len(array) == self.positions * self.channels
            else array
            for term, array in neutral.items()
        }


def flattened_inputs(model: Model) -> dict[str, Flattened]:
    """By the names of the layers that read one, and of those that flatten it."""
    inputs = {}
    outputs: dict[str, Flattened | None] = {}
    channels_first: dict[str, bool] = {}  # a sequence is, once a PyTorch convolution has made it
    for node in model.nodes:
        layer, before, after = node.layer, node.inputs, node.outputs
        arriving = [each for source in node.sources if (each := outputs.get(source))]
        are_alike = len(arriving) == len(node.sources) and len(set(arriving)) == 1
        if len(node.sources) > 1 and arriving and not (are_alike and before == after):
            raise _differs_in_pytorch(layer, "a merge of a flattened image")
        flattened = outputs[node.name] = arriving[0] if arriving else None
        inherited = any(channels_first.get(source) for source in node.sources)
        channels_first[node.name] = isinstance(layer, _CHANNELS_FIRST_1D) or (
            inherited and not isinstance(layer, _CHANNELS_LAST)
        )
        if isinstance(layer, layers.Flatten | layers.Reshape) and before != after:
            matters = _order_matters(before, inherited)
            if _order_matters(after, False) or (matters and len(after) > 1):
                raise _differs_in_pytorch(layer, f"a reshape from {before} to {after}")
            if matters:
                made = Flattened(math.prod(before[:-1]), before[-1])
                inputs[node.name] = outputs[node.name] = made
                continue
        if flattened:
            if isinstance(layer, layers.GroupNormalization | layers.Reshape) and len(before) == 1:
                raise _differs_in_pytorch(layer, f"{type(layer).__name__} on a flattened image")
            inputs[node.name] = flattened
        if isinstance(layer, layers.Dense):
            outputs[node.name] = None
    return inputs


def _order_matters(shape: Shape, is_channels_first: bool) -> bool:
    is_image = len(shape) == 3 or (len(shape) == 2 and is_channels_first)
    return is_image and None not in shape and 1 < shape[-1] < math.prod(shape)


def _differs_in_pytorch(layer: layers.Layer, found: str) -> InputError:
    hint = "PyTorch puts channels first, so it would compute something else; convert by hand."
    return InputError(f"layer {layer.name}", "a layer that PyTorch computes alike", found, hint)


def guess_flattened(sizes: Sequence[tuple[str, Shape]], is_ordered: bool) -> dict[int, Flattened]:
    """Without a model: the layers after a convolution whose inputs are a multiple of its channels.

    `sizes` has each layer's kind and neutral shape. Joined branches and pools give a multiple too,
    so the guess is sure only for a square image, or for more inputs than those could give.
    """
    guesses = {}
    kernel: Shape = ()
    is_sure = True
    is_plain = not any(kind in (*GATES, "attention") for kind, _ in sizes)
    # Two pools, such as a mean and a maximum, of every convolution.
    most_joined = 2 * sum(shape[-1] for kind, shape in sizes if kind in CONVOLUTIONS)
    for index in range(len(sizes)) if is_ordered else _around_the_flatten(sizes):
        kind, shape = sizes[index]
        if kind in CONVOLUTIONS:
            kernel, is_sure = shape, is_ordered or (is_plain and len(_last_widths(sizes)) == 1)
        elif kernel and kind in ("dense", "normalization"):
            positions, rest = divmod(shape[0], kernel[-1])
            if positions > 1 and kernel[-1] > 1 and not rest:
                is_square = len(kernel) == 4 and math.isqrt(positions) ** 2 == positions
                is_sure &= shape[0] > most_joined or (is_square and kind == "dense")
                guesses[index] = Flattened(positions, kernel[-1], is_sure)
        if is_ordered and kind in ("dense", "lstm", "gru", "attention"):
            kernel = ()
    return guesses


def _last_widths(sizes: Sequence[tuple[str, Shape]]) -> set[int]:
    """The numbers of channels that a convolution makes, and none changes."""
    kernels = [shape for kind, shape in sizes if kind in CONVOLUTIONS]
    return {it[-1] for it in kernels} - {it[-2] for it in kernels if it[-2] != it[-1]}


def _widths(kind: str, shape: Shape) -> tuple[int, ...]:
    """Of a layer's output. A recurrent one may be half of a bidirectional layer."""
    return (shape[-1], 2 * shape[-1]) if kind in GATES else (shape[-1],)


def _around_the_flatten(sizes: Sequence[tuple[str, Shape]]) -> list[int]:
    """In a set without order: the last convolution, then what reads no other layer's outputs."""
    last = _last_widths(sizes)
    kernels = [index for index, (kind, _) in enumerate(sizes) if kind in CONVOLUTIONS]
    readers = [
        index
        for wanted in ("normalization", "dense")
        for index, (kind, shape) in enumerate(sizes)
        if kind == wanted
        and not any(
            len(other) > 1 and at != index and shape[0] in _widths(maker, other)
            for at, (maker, other) in enumerate(sizes)
        )
    ]
    return sorted(kernels, key=lambda index: sizes[index][1][-1] in last) + readers
