"""Turns a model's description into the steps that the network runs."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.descriptions import graph_layers, layers, sequence_layers
from refimpl.descriptions.fields import implementation
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import Size, pair
from refimpl.descriptions.wiring import THE_INPUT, Node
from refimpl.engine.layers import (
    Output,
    activations,
    branches,
    normalization,
    pooling,
    recurrent,
    sequences,
)
from refimpl.engine.layers.convolution import convolve
from refimpl.engine.layers.dense import add_bias, dense, reshape
from refimpl.engine.layers.depthwise import convolve_depthwise, zero_pad
from refimpl.engine.layers.dropout import dropout
from refimpl.engine.layers.embedding import embed
from refimpl.engine.primitives.windows import Windows
from refimpl.engine.steps import Step


@dataclass(frozen=True)
class Site:
    """A layer in its place in a pass."""

    node: Node
    position: int
    training: bool
    variance: str | None  # the convention that BatchNorm follows
    later_uses: int  # of its weights

    def step(self, function: Callable[..., Output], *weights: str, **settings: Any) -> Step:
        names = tuple(f"{self.node.owner}/{name}" for name in weights)
        return Step(self.node.layer, function, names, settings)

    def remembering(self, function: Callable[..., Output], *weights: str, **settings: Any) -> Step:
        return replace(self.step(function, *weights, **settings), remembers=True)


def layer_steps(model: Model, *, training: bool, variance: str | None = None) -> list[Step]:
    """A dense layer with ReLU, for example, becomes three steps: dense, add_bias, relu."""
    nodes = model.nodes
    before = [THE_INPUT, *(node.name for node in nodes)]
    jumps = {
        n.name for n, last in zip(nodes, before, strict=False) if n.sources not in ((last,), ())
    }
    kept = {source for node in nodes if node.name in jumps for source in node.sources}
    uses_left = collections.Counter(node.owner for node in nodes)

    steps: list[Step] = []
    for position, node in enumerate(nodes):
        uses_left[node.owner] -= 1
        site = Site(node, position, training, variance, uses_left[node.owner])
        if node.name in jumps:
            steps.append(site.remembering(branches.recall, names=node.sources))
        for step in implementation(LAYERS, node.layer, "NumpyBackend")(node.layer, site):
            if site.later_uses and step.weights:
                step = replace(step, function=partial(branches.shared, step.function))
            steps.append(step)
        if node.name in kept:
            steps.append(site.remembering(branches.keep, name=node.name))
    return steps or [Step(nodes[-1].layer, activations.linear)]


def as_float32(setting: float) -> float:
    """Keras rounds some settings to float32, even in a float64 model."""
    return float(np.float32(setting))


def _affine(step: Step, layer: Any, site: Site) -> Iterator[Step]:
    yield step
    if layer.use_bias:
        yield _bias("bias", site)
    yield from _activation(layer.activation, site)


def _dense(layer: layers.Dense, site: Site) -> Iterator[Step]:
    return _affine(site.step(dense, "kernel"), layer, site)


def _conv2d(layer: layers.Conv2D, site: Site) -> Iterator[Step]:
    windows = _windows(site, layer.kernel_size, layer.strides, layer.dilation_rate)
    return _affine(site.step(convolve, "kernel", windows=windows), layer, site)


def _depthwise(layer: layers.DepthwiseConv2D, site: Site) -> Iterator[Step]:
    windows = _windows(site, layer.kernel_size, layer.strides, layer.dilation_rate)
    return _affine(site.step(convolve_depthwise, "depthwise_kernel", windows=windows), layer, site)


def _conv1d(layer: sequence_layers.Conv1D, site: Site) -> Iterator[Step]:
    window = sequences.Window(
        site.node.name, layer.kernel_size, layer.strides, layer.padding, layer.dilation_rate
    )
    return _affine(site.step(sequences.as_image, "kernel", of=convolve, window=window), layer, site)


def _bias(name: str, site: Site) -> Step:
    return replace(site.step(add_bias, name), monotone=True)


def _activation(name: str | None, site: Site) -> Iterator[Step]:
    if name and name != "linear":
        # The others can round two pixels to one value, and so change a pooling window's winner.
        yield replace(site.step(getattr(activations, name)), monotone=name == "relu")


def _windows(site: Site, size: Size, strides: Size, dilation: Size = 1) -> Windows:
    return Windows(
        site.node.inputs[:2], site.node.outputs[:2], pair(size), pair(strides), pair(dilation)
    )


def _pooling(function: Callable[..., Output], layer: Any, site: Site) -> Iterator[Step]:
    step = site.step(function, windows=_windows(site, layer.pool_size, layer.strides))
    yield replace(step, takes_largest=isinstance(layer, layers.MaxPooling2D))


def _pooling1d(function: Callable[..., Output], layer: Any, site: Site) -> Iterator[Step]:
    window = sequences.Window(site.node.name, layer.pool_size, layer.strides, layer.padding)
    yield site.step(sequences.as_image, of=function, window=window)


def _global_pooling(function: Callable[..., Output], layer: Any, site: Site) -> Iterator[Step]:
    if site.node.masks and layer.mask == "uses":
        yield site.remembering(sequences.average_unmasked, masks=site.node.masks)
    else:
        yield site.step(function)
    if layer.keepdims:
        yield site.step(reshape, shape=site.node.outputs)


def _embedding(layer: layers.Embedding, site: Site) -> Iterator[Step]:
    if layer.mask_zero:
        yield site.remembering(sequences.note_mask, name=site.node.name)
    yield site.step(embed, "embeddings")


def _recurrent(function: Callable[..., Output], layer: Any, site: Site) -> Iterator[Step]:
    names = layer.weight_shapes(site.node.inputs)
    yield site.remembering(function, *names, masks=site.node.masks, layer=layer)


def _input(layer: graph_layers.Input, site: Site) -> Iterator[Step]:
    yield site.remembering(branches.read_input, name=layer.name)


def _normalization(layer: layers.Normalization, site: Site) -> Iterator[Step]:
    if layer.mean:
        yield site.step(normalization.preset_norm, mean=layer.mean, variance=layer.variance)
    else:
        yield site.step(normalization.preset_norm, "mean", "variance")


def _relu(layer: layers.ReLU, site: Site) -> Iterable[Step]:
    if not (layer.negative_slope or layer.threshold or layer.max_value):
        return _activation("relu", site)
    step = site.step(
        activations.general_relu,
        slope=as_float32(layer.negative_slope),
        threshold=as_float32(layer.threshold),
        ceiling=as_float32(layer.max_value or math.inf),
    )
    return [step]


def _rescaling(layer: layers.Rescaling, site: Site) -> Iterator[Step]:
    scale, offset = as_float32(layer.scale), as_float32(layer.offset)
    yield site.step(activations.rescale, scale=scale, offset=offset)


def _dropout(layer: layers.Dropout, site: Site) -> Iterator[Step]:
    if site.training and layer.rate:
        step = site.step(dropout, rate=layer.rate, seed=layer.seed, position=site.position)
        yield replace(step, random=True)


def _batch_norm(layer: layers.BatchNormalization, site: Site) -> Iterator[Step]:
    statistics = "moving_mean", "moving_variance"
    if site.training and layer.tracks_statistics:
        decay = as_float32(1 - layer.momentum)
        # Each later use of the layer keeps only 1 − decay of what this one adds to the statistics.
        decay *= (1 - decay) ** site.later_uses
        on_images = site.variance == "unbiased on images" and len(site.node.inputs) == 3
        unbiased = on_images or site.variance == "unbiased"
        settings = {"epsilon": layer.epsilon, "decay": decay, "unbiased": unbiased}
        yield site.step(normalization.batch_norm, *statistics, **settings)
    else:
        yield site.step(normalization.fixed_norm, *statistics, epsilon=layer.epsilon)
    yield from _scale_and_shift(layer, site)


def _layer_norm(layer: layers.LayerNormalization, site: Site) -> Iterator[Step]:
    yield site.step(normalization.layer_norm, epsilon=layer.epsilon)
    yield from _scale_and_shift(layer, site)


def _group_norm(layer: layers.GroupNormalization, site: Site) -> Iterator[Step]:
    groups = site.node.inputs[-1] if layer.groups == -1 else layer.groups
    yield site.step(normalization.group_norm, epsilon=layer.epsilon, groups=groups)
    yield from _scale_and_shift(layer, site)


def _scale_and_shift(layer: layers.NormalizationLayer, site: Site) -> Iterator[Step]:
    if layer.scale:
        yield site.step(normalization.scale, "gamma")
    if layer.center:
        yield _bias("beta", site)


LAYERS: dict[type, Callable[[Any, Site], Iterable[Step]]] = {
    layers.Dense: _dense,
    layers.Conv2D: _conv2d,
    layers.DepthwiseConv2D: _depthwise,
    layers.ZeroPadding2D: lambda layer, site: [site.step(zero_pad, borders=layer.padding)],
    layers.Embedding: _embedding,
    layers.MaxPooling2D: partial(_pooling, pooling.max_pool),
    layers.AveragePooling2D: partial(_pooling, pooling.average_pool),
    layers.GlobalAveragePooling2D: partial(_global_pooling, pooling.global_average_pool),
    layers.GlobalMaxPooling2D: partial(_global_pooling, pooling.global_max_pool),
    layers.Flatten: lambda layer, site: [site.step(reshape, shape=site.node.outputs)],
    layers.Reshape: lambda layer, site: [site.step(reshape, shape=site.node.outputs)],
    layers.Activation: lambda layer, site: _activation(layer.activation, site),
    layers.Softmax: lambda layer, site: _activation("softmax", site),
    layers.ReLU: _relu,
    layers.LeakyReLU: lambda layer, site: _relu(layers.ReLU(negative_slope=layer.alpha), site),
    layers.Rescaling: _rescaling,
    layers.Dropout: _dropout,
    layers.BatchNormalization: _batch_norm,
    layers.LayerNormalization: _layer_norm,
    layers.GroupNormalization: _group_norm,
    layers.Normalization: _normalization,
    sequence_layers.Conv1D: _conv1d,
    sequence_layers.MaxPooling1D: partial(_pooling1d, pooling.max_pool),
    sequence_layers.AveragePooling1D: partial(_pooling1d, pooling.average_pool),
    sequence_layers.GlobalAveragePooling1D: partial(_global_pooling, pooling.global_average_pool),
    sequence_layers.GlobalMaxPooling1D: partial(_global_pooling, pooling.global_max_pool),
    sequence_layers.LSTM: partial(_recurrent, recurrent.run_over_steps),
    sequence_layers.GRU: partial(_recurrent, recurrent.run_over_steps),
    sequence_layers.Bidirectional: partial(_recurrent, recurrent.run_both_ways),
    graph_layers.Input: _input,
    graph_layers.Add: lambda layer, site: [site.step(branches.add)],
    graph_layers.Multiply: lambda layer, site: [site.step(branches.multiply)],
    graph_layers.Concatenate: lambda layer, site: [
        site.step(branches.concatenate, axis=layer.axis)
    ],
}
