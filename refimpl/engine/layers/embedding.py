"""A table of vectors, looked up by whole numbers."""

import numpy as np

from refimpl.engine.layers import Output
from refimpl.weights import Array


def embed(x: Array, table: Array) -> Output:
    """y = table[x]. A row's gradient sums dy over the places that looked it up."""
    width = table.shape[1]

    def gradient(dy: Array, dtable: Array) -> None:
        dtable[...] = 0
        # `add.at` is quick only on flat arrays, so each cell gets an index of its own.
        cells = x.reshape(-1, 1).astype(np.intp) * width + np.arange(width)
        np.add.at(dtable.reshape(-1), cells.ravel(), dy.ravel())

    return table[x], lambda dy: np.zeros(x.shape), gradient
