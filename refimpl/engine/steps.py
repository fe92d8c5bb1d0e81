"""Turns a model's description into the chain of small functions that the network runs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl.descriptions import layers
from refimpl.descriptions.model import Model
from refimpl.engine.layers import Output, activations, normalization, pooling
from refimpl.engine.layers.convolution import convolve
from refimpl.engine.layers.dense import add_bias, dense, reshape
from refimpl.engine.layers.dropout import dropout
from refimpl.engine.layers.embedding import embed
from refimpl.engine.layers.windows import Windows


@dataclass(frozen=True)
class Step:
    layer: layers.Layer
    function: Callable[..., Output]
    weights: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)


def as_keras_holds(setting: float) -> float:
    """Keras rounds some settings to float32, even in a float64 model."""
    return float(np.float32(setting))


def layer_steps(model: Model, *, training: bool) -> list[Step]:
    """A dense layer with ReLU, for example, becomes three steps: dense, add_bias, relu."""
    return [step for index in range(len(model.layers)) for step in _steps(model, index, training)]


def pool_early(steps: list[Step]) -> list[Step]:
    """Moves max-pooling ahead of a bias and a ReLU, which then see a quarter of the pixels.

    Neither changes which pixel of a channel is largest, so the result is the same.
    """
    ordered: list[Step] = []
    for step in steps:
        place = len(ordered)
        if step.function is pooling.max_pool:
            while place and ordered[place - 1].function in (add_bias, activations.relu):
                place -= 1
        ordered.insert(place, step)
    return ordered


def _steps(model: Model, index: int, training: bool) -> Iterator[Step]:
    layer: Any = model.layers[index]
    inputs, outputs = model.shapes[index : index + 2]

    def step(function: Callable[..., Output], *weights: str, **settings: Any) -> Step:
        return Step(layer, function, tuple(f"{layer.name}/{name}" for name in weights), settings)

    def windows(size: tuple[int, ...], dilation: tuple[int, ...] = (1, 1)) -> Windows:
        return Windows(inputs[:2], outputs[:2], size, layer.strides, dilation)

    match layer:
        case layers.Dense():
            yield step(dense, "kernel")
        case layers.Conv2D():
            yield step(convolve, "kernel", windows=windows(layer.kernel_size, layer.dilation_rate))
        case layers.Embedding():
            yield step(embed, "embeddings")
        case layers.MaxPooling2D():
            yield step(pooling.max_pool, windows=windows(layer.pool_size))
        case layers.AveragePooling2D():
            yield step(pooling.average_pool, windows=windows(layer.pool_size))
        case layers.GlobalAveragePooling1D() | layers.GlobalAveragePooling2D():
            yield step(pooling.global_average_pool)
        case layers.Flatten() | layers.Reshape():
            yield step(reshape, shape=outputs)
        case layers.Softmax():
            yield step(activations.softmax)
        case layers.ReLU() | layers.LeakyReLU():
            bends = _bends(layer)
            yield step(activations.bent_relu, **bends) if bends else step(activations.relu)
        case layers.Rescaling():
            scale, offset = as_keras_holds(layer.scale), as_keras_holds(layer.offset)
            yield step(activations.rescale, scale=scale, offset=offset)
        case layers.Dropout() if training and layer.rate:
            yield step(dropout, rate=layer.rate, seed=layer.seed, position=index)
        case layers.BatchNormalization():
            statistics, epsilon = ("moving_mean", "moving_variance"), layer.epsilon
            if training and layer.trainable:
                decay = as_keras_holds(1 - layer.momentum)
                yield step(normalization.batch_norm, *statistics, epsilon=epsilon, decay=decay)
            else:
                yield step(normalization.fixed_norm, *statistics, epsilon=epsilon)
        case layers.LayerNormalization():
            yield step(normalization.layer_norm, epsilon=layer.epsilon)
        case layers.GroupNormalization():
            groups = inputs[-1] if layer.groups == -1 else layer.groups
            yield step(normalization.group_norm, epsilon=layer.epsilon, groups=groups)

    if hasattr(layer, "gamma_initializer") and layer.scale:
        yield step(normalization.scale, "gamma")
    if getattr(layer, "center", False):
        yield step(add_bias, "beta")
    if getattr(layer, "use_bias", False):
        yield step(add_bias, "bias")
    if getattr(layer, "activation", None) not in (None, "linear"):
        yield step(getattr(activations, layer.activation))


def _bends(layer: layers.ReLU | layers.LeakyReLU) -> dict[str, float]:
    """The settings of `bent_relu`, or none for a plain ReLU."""
    if isinstance(layer, layers.LeakyReLU):
        layer = layers.ReLU(negative_slope=layer.alpha)
    bends = (layer.negative_slope, layer.threshold, layer.max_value or math.inf)
    if bends == (0, 0, math.inf):
        return {}
    return dict(zip(["slope", "threshold", "ceiling"], map(as_keras_holds, bends), strict=True))
