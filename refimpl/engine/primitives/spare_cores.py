"""Lets a client use the cores that have no client to train, as when one holds most of the data.

Only a stack of matrix products is shared out. Each is worked out as it would have been anyway, so
the bits stay the same.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from refimpl.engine.threads import engine_settings
from refimpl.weights import Array

_WORTH_A_THREAD = 3 * 10**6  # multiplications, which take about as long as waking it


class _Local(threading.local):
    count: Callable[[], int] = int


_local = _Local()


@contextlib.contextmanager
def using(count: Callable[[], int]) -> Iterator[None]:
    """Inside it, this thread asks `count` how many cores are spare at the moment."""
    before, _local.count = _local.count, count
    try:
        yield
    finally:
        _local.count = before


def matmul(a: Array, b: Array, out: Array | None = None) -> Array:
    """`np.matmul`, where a stack `a` is at least as deep as `b`."""
    most = min(len(a), a.size * b.shape[-1] // _WORTH_A_THREAD) if a.ndim > 2 else 1
    if most < 2 or (threads := min(most, 1 + _local.count())) < 2:
        return np.matmul(a, b, out=out)
    out = np.empty((*a.shape[:-1], b.shape[-1]), a.dtype) if out is None else out

    def multiply(part: slice) -> None:
        with engine_settings():
            np.matmul(a[part], b[part] if b.ndim == a.ndim and len(b) > 1 else b, out=out[part])

    cuts = [len(a) * n // threads for n in range(threads + 1)]
    *others, own = itertools.starmap(slice, itertools.pairwise(cuts))
    futures = [(_helpers().submit(multiply, part), part) for part in others]
    multiply(own)
    for future, part in futures:
        multiply(part) if future.cancel() else future.result()
    return out


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "refimpl")


if hasattr(os, "register_at_fork"):  # a child has none of its parent's threads
    os.register_at_fork(after_in_child=_helpers.cache_clear)
