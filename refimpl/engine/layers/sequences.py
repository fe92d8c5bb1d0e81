"""Sequences, [batch, steps, channels]: their masks, and their windows as those of an image."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from refimpl.descriptions.sequence_layers import positions_along
from refimpl.engine.layers import Output
from refimpl.engine.layers.branches import Memory
from refimpl.engine.primitives.windows import Windows
from refimpl.weights import Array


class Window(NamedTuple):
    layer: str
    size: int
    stride: int
    padding: str
    dilation: int = 1


def as_image(x: Array, *weights: Array, of: Callable[..., Output], window: Window) -> Output:
    """The 2-D layer `of`, on an image whose width is 1. Causal padding is all at the start."""
    span = (window.size - 1) * window.dilation + 1
    ahead = span - 1 if window.padding == "causal" else 0
    image = np.pad(x, [(0, 0), (ahead, 0), (0, 0)])[:, :, None]
    y, backward, gradient = of(image, *weights, windows=_windows(window, span, image.shape[1]))

    def of_weights(dy: Array, *out: Array) -> None:
        assert gradient
        gradient(dy[:, :, None], *out)

    return y[:, :, 0], lambda dy: backward(dy[:, :, None])[:, ahead:, 0], gradient and of_weights


@functools.lru_cache(1024)
def _windows(window: Window, span: int, steps: int) -> Windows:
    padding = "same" if window.padding == "same" else "valid"
    positions = positions_along(window.layer, steps, span, window.stride, padding)
    pairs = ((size, 1) for size in (steps, positions, window.size, window.stride, window.dilation))
    return Windows(*pairs)


def note_mask(tokens: Array, *, name: str, memory: Memory) -> Output:
    """Token 0 is padding."""
    memory["mask", name] = tokens != 0
    return tokens, lambda dy: dy, None


def unmasked(masks: Sequence[str], memory: Memory) -> Array | None:
    """[batch, steps, 1]: true for the steps that none of these Embeddings calls padding."""
    return np.all([memory["mask", name] for name in masks], axis=0)[..., None] if masks else None


def average_unmasked(x: Array, *, masks: Sequence[str], memory: Memory) -> Output:
    """y = Σ m·x / Σ m over the steps. As in Keras, a sequence that is all padding gives NaN."""
    mask = np.asarray(unmasked(masks, memory), x.dtype)
    count = mask.sum(axis=1)
    return (x * mask).sum(axis=1) / count, lambda dy: (dy / count)[:, None] * mask, None
