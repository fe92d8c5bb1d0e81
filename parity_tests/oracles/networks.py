"""A model's outputs, a layer at a time. Dropout does nothing here."""

import math

import numpy as np

import refimpl as ri
from parity_tests.oracles import recurrent, windows
from parity_tests.oracles.functions import ACTIVATIONS, f32

_PASS_A_MASK_ON = (
    *(ri.Dense, ri.Activation, ri.ReLU, ri.LeakyReLU, ri.Dropout, ri.LayerNormalization),
    *(ri.Add, ri.Multiply, ri.Concatenate),
)


def forward(model, weights, x, training=False):
    *_, (_, _, y) = _run(model, weights, x, training)
    return y


def moved_statistics(model, weights, x):
    """BatchNorm's, by name, after each of its uses has measured a batch in turn."""
    moved = {p.name: w for p, w in zip(model.parameters, weights, strict=True)}
    for layer, read, _ in _run(model, weights, x, training=True):
        if isinstance(layer, ri.BatchNormalization) and layer.trainable and layer.training:
            rows = read[0].reshape(-1, read[0].shape[-1])
            for name, measured in ("mean", rows.mean(0)), ("variance", rows.var(0)):
                key = f"{layer.shares or layer.name}/moving_{name}"
                moved[key] = moved[key] + f32(1 - layer.momentum) * (measured - moved[key])
    return {name: array for name, array in moved.items() if "/moving_" in name}


def _run(model, weights, x, training):
    """Each layer, with what it reads and what it gives."""
    named = [(*p.name.split("/"), w) for p, w in zip(model.parameters, weights, strict=True)]
    values, masks, previous = {None: x}, {}, None
    for layer in model.layers:
        sources = layer.inputs or [previous]
        previous = layer.name
        if isinstance(layer, ri.Input):
            values[layer.name] = x[layer.name] if isinstance(x, dict) else x
            continue
        read = [values[name] for name in sources]
        arriving = [masks[name] for name in sources if name in masks]
        real = math.prod(arriving, start=np.ones(read[0].shape[:-1]))
        w = {name: array for owner, name, array in named if owner == (layer.shares or layer.name)}

        if len(read) > 1:
            y = _merge(layer, read)
        elif isinstance(layer, ri.LSTM | ri.GRU):
            y = recurrent.run(layer, w, read[0], real)
        else:
            y = _apply(layer, read[0], w, real, training)
            y = y * w.get("gamma", 1) + w.get("beta", 0) + w.get("bias", 0)
            y = ACTIVATIONS[getattr(layer, "activation", None)](y)

        gives_steps = getattr(getattr(layer, "layer", layer), "return_sequences", False)
        if getattr(layer, "mask_zero", False):
            masks[layer.name] = read[0] != 0
        elif arriving and (gives_steps or isinstance(layer, _PASS_A_MASK_ON)):
            masks[layer.name] = real
        values[layer.name] = y
        yield layer, read, y


def _merge(layer, read):
    if isinstance(layer, ri.Concatenate):
        return np.concatenate(read, layer.axis)
    combine = sum if isinstance(layer, ri.Add) else math.prod
    return np.array([combine(example) for example in zip(*read, strict=True)])


def _standardize(x, axes, epsilon):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def _apply(layer, x, w, real, training):
    inner = tuple(range(1, x.ndim - 1))
    match layer:
        case ri.Dense():
            return x @ w["kernel"]
        case ri.Conv1D() | ri.Conv2D():
            return windows.convolve(layer, x, w["kernel"])
        case ri.DepthwiseConv2D():
            return windows.convolve_depthwise(layer, x, w["depthwise_kernel"])
        case ri.ZeroPadding2D():
            return np.pad(x, [(0, 0), *layer.padding, (0, 0)])
        case ri.Bidirectional():
            return recurrent.run_both_ways(layer, w, x, real)
        case ri.Embedding():
            return np.eye(layer.input_dim)[x] @ w["embeddings"]
        case ri.MaxPooling1D() | ri.MaxPooling2D():
            return windows.pool(layer, x, np.max)
        case ri.AveragePooling1D() | ri.AveragePooling2D():
            return windows.pool(layer, x, np.mean)
        case ri.GlobalAveragePooling1D():
            pairs = zip(x, real == 1, strict=True)
            return np.array([row[kept].mean(0, keepdims=layer.keepdims) for row, kept in pairs])
        case ri.GlobalAveragePooling2D():
            return x.mean(inner, keepdims=layer.keepdims)
        case ri.GlobalMaxPooling1D() | ri.GlobalMaxPooling2D():
            return x.max(inner, keepdims=layer.keepdims)
        case ri.Flatten() | ri.Reshape():
            return x.reshape(len(x), *getattr(layer, "target_shape", [-1]))
        case ri.Softmax():
            return ACTIVATIONS["softmax"](x)
        case ri.LeakyReLU():
            return np.where(x > 0, x, f32(layer.alpha) * x)
        case ri.ReLU():
            top, knee = f32(layer.max_value or np.inf), f32(layer.threshold)
            return np.where(x > knee, np.minimum(x, top), f32(layer.negative_slope) * (x - knee))
        case ri.Rescaling():
            return x * f32(layer.scale) + f32(layer.offset)
        case ri.Normalization():
            mean, variance = w.get("mean", layer.mean), w.get("variance", layer.variance)
            return (x - mean) / np.maximum(np.sqrt(variance), 1e-7)
        case ri.BatchNormalization() if training and layer.trainable and layer.training:
            return _standardize(x, (0, *inner), layer.epsilon)
        case ri.BatchNormalization():
            return (x - w["moving_mean"]) / np.sqrt(w["moving_variance"] + layer.epsilon)
        case ri.LayerNormalization():
            return _standardize(x, -1, layer.epsilon)
        case ri.GroupNormalization():
            groups = np.split(x, x.shape[-1] if layer.groups == -1 else layer.groups, axis=-1)
            return np.concatenate(
                [_standardize(g, (*inner, -1), layer.epsilon) for g in groups], -1
            )
    return x
