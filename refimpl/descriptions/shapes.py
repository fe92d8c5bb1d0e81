"""The shape of each layer's output and weights, for one example, or why the layer does not fit."""

import math

from refimpl.descriptions import layers
from refimpl.errors import InputError

Shape = tuple[int, ...]


def output_shape(layer: layers.Layer, shape: Shape) -> Shape:
    match layer:
        case layers.Dense():
            return (*shape[:-1], layer.units)
        case layers.Conv2D():
            sizes = zip(layer.kernel_size, layer.dilation_rate, strict=True)
            span = tuple((size - 1) * gap + 1 for size, gap in sizes)
            return (*_positions(layer, shape, span), layer.filters)
        case layers.MaxPooling2D() | layers.AveragePooling2D():
            return (*_positions(layer, shape, layer.pool_size), shape[-1])
        case layers.GlobalAveragePooling1D():
            return _with_axes(layer, shape, "steps", "channels")[-1:]
        case layers.GlobalAveragePooling2D():
            return _with_axes(layer, shape, "height", "width", "channels")[-1:]
        case layers.Flatten():
            return (math.prod(shape),)
        case layers.Reshape():
            return _reshaped(layer, shape)
        case layers.Embedding():
            return (*shape, layer.output_dim)
        case layers.GroupNormalization() if not layer.groups or shape[-1] % layer.groups:
            expected = f"groups that divide the {shape[-1]} channels"
            raise InputError(str(layer.name), expected, str(layer.groups), "Change groups.")
    return shape


def weight_shapes(layer: layers.Layer, shape: Shape) -> dict[str, Shape]:
    """In Keras's order and layout."""
    channels = shape[-1:]
    match layer:
        case layers.Dense() | layers.Conv2D():
            window = getattr(layer, "kernel_size", ())
            outputs = output_shape(layer, shape)[-1:]
            kernel = {"kernel": (*window, *channels, *outputs)}
            return kernel | {"bias": outputs} if layer.use_bias else kernel
        case layers.Embedding():
            return {"embeddings": (layer.input_dim, layer.output_dim)}
        case (
            layers.BatchNormalization() | layers.LayerNormalization() | layers.GroupNormalization()
        ):
            names = ["gamma"] * layer.scale + ["beta"] * layer.center
            if isinstance(layer, layers.BatchNormalization):
                names += ["moving_mean", "moving_variance"]
            return dict.fromkeys(names, channels)
    return {}


def _with_axes(layer: layers.Layer, shape: Shape, *axes: str) -> Shape:
    if len(shape) != len(axes):
        hint = "Change the model's input_shape, or put a Reshape in front."
        raise InputError(str(layer.name), f"input of shape ({', '.join(axes)})", str(shape), hint)
    return shape


def _positions(
    layer: layers.Conv2D | layers.MaxPooling2D | layers.AveragePooling2D, shape: Shape, span: Shape
) -> Shape:
    """How many places a window takes down and across the image."""
    image = _with_axes(layer, shape, "height", "width", "channels")[:2]
    if layer.padding == "valid":
        if any(size < window for size, window in zip(image, span, strict=True)):
            hint = "Use a smaller window, or padding='same'."
            raise InputError(str(layer.name), f"an image of at least {span}", str(image), hint)
        image = tuple(size - window + 1 for size, window in zip(image, span, strict=True))
    return tuple(-(-size // stride) for size, stride in zip(image, layer.strides, strict=True))


def _reshaped(layer: layers.Reshape, shape: Shape) -> Shape:
    count, target = math.prod(shape), layer.target_shape
    if target.count(-1) == 1 and 0 not in target:
        target = tuple(count // -math.prod(target) if size == -1 else size for size in target)
    if math.prod(target) != count or min(target, default=0) < 1:
        expected = f"a target_shape of {count} values, like its input {shape}"
        hint = "One size may be -1, to be worked out."
        raise InputError(str(layer.name), expected, str(layer.target_shape), hint)
    return target
