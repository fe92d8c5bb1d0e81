"""Convolution and pooling, a position at a time, along one axis or two."""

import math

import numpy as np


def _window_cells(layer, image, size):
    """For each output position: [(cell of the window, pixel)], of those that are on the image."""
    size, strides, dilation = (
        np.broadcast_to(each, len(image))
        for each in (size, layer.strides, getattr(layer, "dilation_rate", 1))
    )
    counts, offsets = [], []
    for length, span, stride in zip(image, (size - 1) * dilation + 1, strides, strict=True):
        if layer.padding == "valid":
            counts.append((length - span) // stride + 1)
            offsets.append(0)
        else:
            counts.append(math.ceil(length / stride))
            missing = max((counts[-1] - 1) * stride + span - length, 0)
            offsets.append(span - 1 if layer.padding == "causal" else missing // 2)
    cells = {}
    for position in np.ndindex(*counts):
        corner = position * strides - offsets
        places = [(cell, corner + cell * dilation) for cell in np.ndindex(*size)]
        cells[position] = [(c, tuple(p)) for c, p in places if (p >= 0).all() and (p < image).all()]
    return counts, cells


def convolve(layer, x, kernel):
    counts, cells = _window_cells(layer, x.shape[1:-1], layer.kernel_size)
    y = np.zeros((len(x), *counts, kernel.shape[-1]))
    for position, places in cells.items():
        for cell, pixel in places:
            y[(..., *position, slice(None))] += x[(..., *pixel, slice(None))] @ kernel[cell]
    return y


def convolve_depthwise(layer, x, kernel):
    """An ordinary convolution of each channel alone."""
    each = [convolve(layer, x[..., [k]], kernel[:, :, [k]]) for k in range(x.shape[-1])]
    return np.concatenate(each, axis=-1)


def pool(layer, x, reduce):
    counts, cells = _window_cells(layer, x.shape[1:-1], layer.pool_size)
    y = np.zeros((len(x), *counts, x.shape[-1]))
    for position, places in cells.items():
        pixels = [x[(..., *pixel, slice(None))] for _, pixel in places]
        y[(..., *position, slice(None))] = reduce(pixels, axis=0)
    return y
