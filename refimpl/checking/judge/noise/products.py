"""Dot products between sums of a few long vectors, without ever forming those sums whole."""

from collections.abc import Sequence

import numpy as np

from refimpl.weights import Array

_PIECE = 2**16  # values, of all the vectors together, that are copied into the cache at a time
_NARROWEST = 512


def products_of_sums(coefficients: Array, vectors: Sequence[Array]) -> Array:
    """S·Sᵀ in float64, where S = coefficients @ vectors.

    >>> products_of_sums(np.array([[1, 1], [1, -1]]), [np.array([3, 0]), np.array([0, 4])])
    array([[25., -7.],
           [-7., 25.]])
    """
    width = max(_PIECE // len(vectors), _NARROWEST)
    # Either order of the multiplications gives the same, and the one with fewer rows is faster.
    sum_first = len(coefficients) < len(vectors)
    total = np.zeros((min(coefficients.shape),) * 2)
    for start in range(0, len(vectors[0]), width):
        rows = np.array([vector[start : start + width] for vector in vectors], float)
        rows = coefficients @ rows if sum_first else rows
        total += rows @ rows.T
    return total if sum_first else coefficients @ total @ coefficients.T
