"""`product(a, b)` is `a @ b`. A reader may stop here; the rest is speed.

OpenBLAS first copies both matrices into a layout of its own, which is costly when, as with a small
batch, one of them is thin. On processors with AVX-512 it skips that copy for small products, so
there a product is cut into small ones. That saves about a tenth of a round.
"""

import functools
from typing import Any

import numpy as np
import threadpoolctl

from refimpl.engine.primitives.spare_cores import matmul
from refimpl.engine.primitives.windows import pixels_first
from refimpl.weights import Array

_SMALL = 10**6  # multiplications; this is OpenBLAS's own limit
# Thinner pieces lose more than they gain.
_FEWEST_ROWS = 20
_FEWEST_TERMS = 128
_THIN = 128  # rows
_COLUMNS = 64  # four AVX-512 registers


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """Of two matrices, or of stacks of them."""
    rows, terms = a.shape[-2:]
    columns = b.shape[-1]
    if terms == 1:  # a batch of one; matmul is several times slower at this
        return np.multiply(a, b, out=out)
    if out is None and a.ndim == b.ndim == 2 and rows <= _THIN and b.flags.fnc:
        # b is a transposed kernel. (bᵀ·aᵀ)ᵀ is the same, and up to twice as fast.
        return product(b.T, a.T.copy()).T.copy()
    if rows * terms * columns > _SMALL and _has_small_kernels():
        if size := _piece(rows, _SMALL // (terms * columns), _FEWEST_ROWS):
            cut = (*a.shape[:-2], -1, size)
            pieces = None if out is None else out.reshape(*cut, columns)
            pieces = matmul(a.reshape(*cut, terms), b[..., None, :, :], out=pieces)
            return pieces.reshape(*a.shape[:-1], columns)
        if a.ndim == 2 and (size := _piece(terms, _SMALL // (rows * columns), _FEWEST_TERMS)):
            partial_sums = a.reshape(rows, -1, size).swapaxes(0, 1) @ b.reshape(-1, size, columns)
            return partial_sums.sum(axis=0, out=out)
    return matmul(a, b, out=out)


class ReusedMatrix:
    """For `a @ matrix` with one thin `a` after another. It is laid out once, to suit them."""

    __array_ufunc__ = None  # so that NumPy leaves `@` to this class

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    def __rmatmul__(self, a: Array) -> Array:
        if len(a) == 1 or a.size * self.matrix.shape[1] < _SMALL // 2:
            return a @ self._by_rows
        if a.size * _COLUMNS > _SMALL or not _has_small_kernels():
            return product(a, self._by_columns)
        out = np.empty((len(a), len(self._blocks), _COLUMNS), a.dtype)
        np.matmul(a, self._blocks, out=out.swapaxes(0, 1))
        return out.reshape(len(a), -1)[:, : self.matrix.shape[1]]

    @functools.cached_property
    def T(self) -> "ReusedMatrix":
        return ReusedMatrix(self.matrix.T)

    @functools.cached_property
    def _by_rows(self) -> Array:
        return np.ascontiguousarray(self.matrix)

    @functools.cached_property
    def _by_columns(self) -> Array:
        return np.asfortranarray(self.matrix)

    @functools.cached_property
    def _blocks(self) -> Array:
        terms, columns = self.matrix.shape
        blocks = np.zeros((-(-columns // _COLUMNS), terms, _COLUMNS), self.matrix.dtype)
        for block, start in zip(blocks, range(0, columns, _COLUMNS), strict=True):
            block[:, : columns - start] = self.matrix[:, start : start + _COLUMNS]
        return blocks


def sum_per_channel(x: Array, out: Array | None = None) -> Array:
    """The sum over all axes but the last, as a product with ones: several times as fast."""
    rows = (pixels_first(x) if x.ndim == 4 else x).reshape(-1, x.shape[-1])
    return np.matmul(_ones(len(rows), x.dtype), rows, out=out)


@functools.lru_cache(64)
def _ones(count: int, dtype: np.dtype[Any]) -> Array:
    return np.ones(count, dtype)


@functools.cache
def _piece(length: int, most: int, fewest: int) -> int | None:
    return next((size for size in range(most, fewest - 1, -1) if length % size == 0), None)


@functools.cache
def _has_small_kernels() -> bool:
    kinds = {library.get("architecture") for library in threadpoolctl.threadpool_info()}
    return bool(kinds & {"SkylakeX", "Cooperlake", "SapphireRapids"})
