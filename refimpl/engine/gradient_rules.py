"""What a recipe does to a client's gradient before the optimizer sees it."""

import numpy as np

from refimpl.descriptions.recipes import FedProx
from refimpl.engine.broadcast import Broadcast
from refimpl.weights import Array


def adjust(broadcast: Broadcast, w: Array, g: Array) -> None:
    """Changes `g` in place: first FedProx's pull, g += μ·(w − W), then clipping."""
    recipe, trainable = broadcast.recipe, slice(broadcast.layout.trainable)
    if isinstance(recipe, FedProx):
        g[trainable] += recipe.proximal_strength * (w[trainable] - broadcast.weights[trainable])
    if limit := getattr(recipe, "gradient_clip_norm", None):
        clip_by_norm(g[trainable], limit)


def clip_by_norm(g: Array, limit: float) -> None:
    """g ← g·min(1, limit/‖g‖). As in TensorFlow, a norm that overflows makes all of g NaN."""
    norm = float(np.linalg.norm(g))
    if not np.isfinite(norm):
        g[:] = np.nan
    elif norm > limit:
        g *= limit / norm
