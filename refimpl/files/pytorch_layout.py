"""PyTorch's names and layouts turned into Keras's, for a model that is described in Keras's."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refimpl.descriptions import layers
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.shapes import Shape, pair
from refimpl.errors import InputError
from refimpl.files.reading import naming
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.matching import Wanted, match_arrays
from refimpl.weights import Array

_NAMES = {
    **dict.fromkeys(["kernel", "gamma", "embeddings"], "weight"),
    **dict.fromkeys(["bias", "beta"], "bias"),
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# Keras's axes in PyTorch's order: (outputs, inputs), and (outputs, inputs, height, width).
_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}
_CONVERTED = layers.Dense, layers.Conv2D, layers.NormalizationLayer, layers.Embedding
_Windowed = layers.Conv2D | layers.MaxPooling2D | layers.AveragePooling2D


def from_pytorch(
    where: str, weights: WeightSet, model: Model, parameters: Sequence[Parameter] = ()
) -> list[Array]:
    """A `state_dict`, or the list of its values, as the model's arrays or only `parameters`."""
    parameters = parameters or model.parameters
    with naming(where):
        _check_paddings(model)
        rows = _flattened_rows(model)
    # The only scalars are BatchNorm's num_batches_tracked, which Keras does not keep.
    arrays = {name: array for name, array in weights.arrays.items() if array.ndim}
    wanted = [_as_in_pytorch(parameter) for parameter in parameters]
    matched = match_arrays(where, replace(weights, arrays=arrays), wanted)
    converted = []
    for parameter, array in zip(parameters, matched, strict=True):
        layer, _, term = parameter.name.rpartition("/")
        array = array.transpose(np.argsort(_axes(parameter)))
        # A Dense layer's bias belongs to its outputs, which are in the same order in both.
        converted.append(array[rows[layer]] if layer in rows and term != "bias" else array)
    return converted


def _axes(parameter: Parameter) -> tuple[int, ...]:
    rank = len(parameter.shape)
    return _KERNEL_AXES[rank] if parameter.name.endswith("/kernel") else tuple(range(rank))


def _as_in_pytorch(parameter: Parameter) -> Wanted:
    layer, _, term = parameter.name.rpartition("/")
    shape = tuple(parameter.shape[axis] for axis in _axes(parameter))
    return Wanted(f"{layer}.{_NAMES[term]}", shape, parameter.role == "trainable")


def _check_paddings(model: Model) -> None:
    for node in model.nodes:
        layer, before, after = node.layer, node.inputs, node.outputs
        if layer.weight_shapes(before) and not isinstance(layer, _CONVERTED):
            hint = "Convert its arrays yourself, and load them in Keras's layout."
            expected = "a dense, Conv2D, normalization or embedding layer"
            raise InputError(f"layer {layer.name}", expected, type(layer).__name__, hint)
        windowed = (layers.Conv2D, layers.MaxPooling2D, layers.AveragePooling2D)
        if isinstance(layer, windowed) and layer.padding == "same":
            _check_padding(layer, before, after)


def _check_padding(layer: _Windowed, before: Shape, after: Shape) -> None:
    """Refuses a "same" whose windows may lie elsewhere than those of the PyTorch layer.

    PyTorch pads both sides alike, by a number that its weights do not record. Keras pads as little
    as it can, and puts an odd row or column after the image.
    """
    if isinstance(layer, layers.Conv2D):
        sizes = zip(pair(layer.kernel_size), pair(layer.dilation_rate), strict=True)
        spans = tuple((size - 1) * gap + 1 for size, gap in sizes)
    else:
        spans = pair(layer.pool_size)
    where = f"layer {layer.name}"
    expected = "padding that PyTorch does alike"
    advice = (
        "Use padding='valid' if the PyTorch layer has none. If it was made to pad as Keras does, "
        "transpose the kernels yourself and load them in Keras's layout."
    )
    for size, outputs, span, stride in zip(
        before, after, spans, pair(layer.strides or spans), strict=False
    ):
        total = max((outputs - 1) * stride + span - size, 0)
        found = f"padding='same', which adds {total // 2} before and {total - total // 2} after"
        for padding in range(span // 2 + 1):
            if (size + 2 * padding - span) // stride + 1 == outputs and padding != total // 2:
                hint = f"PyTorch's padding={padding} gives that shape from other pixels. {advice}"
                raise InputError(where, expected, found, hint)
        if total and isinstance(layer, layers.AveragePooling2D):
            hint = f"PyTorch counts the padding in the average, and Keras does not. {advice}"
            raise InputError(where, expected, found, hint)


def _flattened_rows(model: Model) -> dict[str | None, Array]:
    """For each layer that reads a flattened image: where PyTorch has each of Keras's inputs.

    Keras flattens (height, width, channels), and PyTorch (channels, height, width).
    """
    rows = {}
    orders: dict[str, Array | None] = {}  # of each layer's output
    for node in model.nodes:
        layer, before, after = node.layer, node.inputs, node.outputs
        arriving = [order for source in node.sources if (order := orders.get(source)) is not None]
        if arriving and len(node.sources) > 1:
            raise _differs_in_pytorch(layer, "a merge of a flattened image")
        orders[node.name] = order = arriving[0] if arriving else None
        if isinstance(layer, layers.Flatten | layers.Reshape) and before != after:
            if _order_matters(after) or (_order_matters(before) and len(after) > 1):
                raise _differs_in_pytorch(layer, f"a reshape from {before} to {after}")
            if _order_matters(before):
                height, width, channels = before
                positions = np.arange(math.prod(before)).reshape(channels, height, width)
                orders[node.name] = positions.transpose(1, 2, 0).ravel()
                continue
        if order is not None:
            if isinstance(layer, layers.GroupNormalization | layers.Reshape) and len(before) == 1:
                raise _differs_in_pytorch(layer, f"{type(layer).__name__} on a flattened image")
            rows[layer.name] = order
        if isinstance(layer, layers.Dense):
            orders[node.name] = None
    return rows


def _order_matters(shape: Shape) -> bool:
    return len(shape) == 3 and 1 < shape[-1] < math.prod(shape)


def _differs_in_pytorch(layer: layers.Layer, found: str) -> InputError:
    hint = "PyTorch puts channels first, so it would compute something else; convert by hand."
    return InputError(f"layer {layer.name}", "a layer that PyTorch computes alike", found, hint)
