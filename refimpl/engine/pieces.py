"""Takes a large batch in pieces whose values fit the cache, which saves up to two fifths."""

from collections.abc import Callable, Sequence

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import take_rows
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import values_in
from refimpl.engine.objective import MetricSums
from refimpl.engine.steps import Step
from refimpl.weights import Array

_VALUES_AT_ONCE = 2**20  # in one layer's output
_FEWEST_ROWS = 48  # each piece reads all the weights again


def rows_at_once(model: Model, steps: Sequence[Step], loss: Loss) -> int | None:
    """None where a row's gradient depends on the others, or on its place among them."""
    has_masks_or_statistics = any(step.random or "decay" in step.settings for step in steps)
    has_plain_mean = loss.reduction != "sum" and getattr(loss, "ignore_class", None) is None
    if has_masks_or_statistics or not has_plain_mean:
        return None
    return max(_FEWEST_ROWS, _VALUES_AT_ONCE // max(map(values_in, model.shapes)))


def in_pieces(
    gradient: Callable[[Batch], tuple[Array, MetricSums]], batch: Batch, rows: int
) -> tuple[Array, MetricSums]:
    """A batch's gradient is the mean of its pieces', each weighted by its rows."""
    count = len(batch[1])
    total: Array | None = None
    scores = MetricSums()
    for piece in np.array_split(np.arange(count), count // rows):
        g, score = gradient(take_rows(batch, piece))
        g *= len(piece) / count
        total = g if total is None else np.add(total, g, out=total)
        scores.add(score)
    assert total is not None
    scores.batches = 1
    return total, scores
