"""Bringing inputs to a size at which ordinary learning rates work, and filling their gaps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.data.examples import Examples
from refimpl.weights import Array

_FLAT_IMAGE = 256  # so many columns of bytes are taken for an image's pixels
_PREPARED = 10  # arrays that stay below this size were scaled by their maker


@dataclass(frozen=True, eq=False)
class Scaling:
    """x → (x − center) / spread, after each NaN has become its column's `fill`."""

    center: Array | float = 0.0
    spread: Array | float = 1.0
    fill: Array | None = None
    notes: tuple[str, ...] = ()
    labels: tuple[float, float] | None = None  # the center and spread of quantities to predict

    def __call__(self, examples: Examples) -> Examples:
        x = examples.x
        if self.fill is not None:
            x = np.where(np.isnan(x), self.fill, x)
        x = x.astype(np.result_type(examples.x.dtype, np.float32))  # a copy, so ours to change
        x -= self.center
        x /= self.spread
        if self.labels is None:
            return Examples(x, examples.y)
        return Examples(x, (examples.y - self.labels[0]) / self.labels[1])


_PIXELS = Scaling(spread=255.0, notes=("Pixels were divided by 255.",))


def for_pixels(x: Array) -> Scaling | None:
    return _PIXELS if x.dtype == np.uint8 and _is_image(x) else None


def fit(clients: Mapping[Any, Examples], *, scale: bool, fill: bool, table: bool) -> Scaling | None:
    """One scaling for all clients, from all their examples together."""
    x = np.concatenate([examples.x for examples in clients.values()])
    present = ~np.isnan(x)
    counts = np.maximum(present.sum(axis=0), 1)
    mean = x.sum(axis=0, where=present, dtype=np.float64) / counts
    filler = mean.astype(np.result_type(x.dtype, np.float32)) if fill else None
    low, high = (extreme(x, axis=0, where=present, initial=0) for extreme in (np.min, np.max))
    if scale and _is_image(x) and low.min() >= 0 and _PREPARED < high.max() <= 255:
        return replace(_PIXELS, fill=filler)
    # Columns within 0 to 1, such as categories, are already of the right size.
    wide = (low < 0) | (high > 1)
    raw = table or low.min() < -_PREPARED or high.max() > _PREPARED
    if not (scale and raw and x.ndim == 2 and wide.any()):
        return Scaling(fill=filler) if fill else None
    # One column at a time, so that the table is never held in float64.
    centered = (
        column.astype(np.float64) - center for column, center in zip(x.T, mean, strict=True)
    )
    deviation = np.sqrt([np.nansum(column**2) for column in centered] / counts)
    spread = np.where(wide & (deviation > 0), deviation, 1.0)
    note = f"Scaled to mean 0 and deviation 1: {wide.sum():,} of {wide.size:,} inputs."
    return Scaling(np.where(wide, mean, 0.0), spread, filler, (note,))


def with_quantities(scaling: Scaling | None, clients: Mapping[Any, Examples]) -> Scaling | None:
    """Squared errors in the millions would overflow within a round, so large labels shrink too."""
    y = np.concatenate([examples.y for examples in clients.values()]).astype(np.float64)
    if np.abs(y).max() <= _PREPARED:
        return scaling
    scaling, center, spread = scaling or Scaling(), float(y.mean()), float(y.std()) or 1.0
    note = f"The model predicts (label - {center:.7g}) / {spread:.7g}, and losses are in that unit."
    return replace(scaling, labels=(center, spread), notes=(*scaling.notes, note))


def _is_image(x: Array) -> bool:
    return x.ndim > 2 or math.prod(x.shape[1:]) >= _FLAT_IMAGE
