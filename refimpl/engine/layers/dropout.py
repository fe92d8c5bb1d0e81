"""Dropout, with the masks that TensorFlow would draw."""

from dataclasses import replace

import numpy as np

from refimpl import seeds
from refimpl.engine.layers import Output
from refimpl.engine.objective import BatchKey
from refimpl.tf_random import distributions, philox
from refimpl.weights import Array


def dropout(x: Array, *, rate: float, seed: int | None, position: int, key: BatchKey) -> Output:
    """y = x/(1 − rate) where a uniform draw reaches `rate`, else 0 (Srivastava et al. 2014)."""
    if seed is None:
        client_seed = seeds.derive(key.seed, key.round, key.client)
        stream = philox.stateless(seeds.derive(client_seed, key.batches_before), position)
    else:
        # Keras adds one to the seed, and TensorFlow sets aside 256 blocks for each value drawn.
        stream = replace(philox.seeded(seed + 1), low=256 * key.rows_before * x[0].size)
    draws = distributions.uniform(stream, x.size, x.dtype.name).reshape(x.shape)
    kept = np.greater_equal(draws, rate, out=np.empty_like(x, bool))

    def masked(values: Array) -> Array:
        """TensorFlow selects and does not multiply, so a NaN that is dropped becomes 0."""
        return np.where(kept, values * x.dtype.type(1 / (1 - rate)), x.dtype.type(0))

    return masked(x), masked, None
