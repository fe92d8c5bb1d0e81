"""A model's outputs and scores with fixed weights: no Dropout, and BatchNorm's statistics."""

import collections
from collections.abc import Iterable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refimpl.backend import Batch
from refimpl.batch_checks import check_inputs, fields_of, map_inputs
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import values_in
from refimpl.engine.losses import score_and_gradient
from refimpl.engine.objective import BatchKey, MetricSums
from refimpl.engine.plan import layer_steps
from refimpl.engine.steps import forward, pool_early
from refimpl.errors import check_kind
from refimpl.files.weights import check_weights
from refimpl.weights import Array, WeightsLike

_VALUES_AT_ONCE = 2**20  # in one layer's output; this bounds memory for any number of rows


class Predictor:
    def __init__(self, model: Model, weights: WeightsLike) -> None:
        self.model = model
        self.weights = dict(
            check_weights(model, weights).map(partial(np.asarray, order="C")).items()
        )
        self.steps = pool_early(layer_steps(model, training=False))
        self.rows = max(1, _VALUES_AT_ONCE // max(map(values_in, model.shapes)))

    def __call__(self, x: Any) -> Array:
        count = len(next(iter(fields_of(x).values())))
        if not count:
            return np.empty((0, *(size or 0 for size in self.model.output_shape)), self.model.dtype)
        for start in range(0, count, self.rows):
            rows = slice(start, start + self.rows)
            steps = forward(self.steps, map_inputs(itemgetter(rows), x), self.weights, BatchKey())
            with np.errstate(all="ignore"):  # sigmoid may pass through infinity to reach 0
                ((_, (y, *_)),) = collections.deque(steps, maxlen=1)
            if not start:
                outputs = np.empty((count, *y.shape[1:]), self.model.dtype)
            outputs[rows] = y
        return outputs

    def score(self, loss: Loss, batches: Iterable[Batch]) -> MetricSums:
        scores = MetricSums()
        for x, y in batches:
            scores.add(
                score_and_gradient(loss, self(x), (x, y))[0] if len(y) else MetricSums(batches=1)
            )
        return scores


def predict(model: Model, weights: WeightsLike, x: ArrayLike | Mapping[str, ArrayLike]) -> Array:
    """The model's output for each row of `x`, as Keras's `predict` gives it.

    >>> from refimpl import Dense
    >>> predict(Model([Dense(1)], input_shape=(2,)), [[[1], [10]], [0.5]], [[2, 3]]).tolist()
    [[32.5]]
    """
    check_kind("predict(model)", model, (Model,), "The call is predict(model, weights, x).")
    return Predictor(model, weights)(check_inputs("x", x, model))
