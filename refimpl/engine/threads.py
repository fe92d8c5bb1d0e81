"""How many threads a round uses, its own and BLAS's."""

import contextlib
import functools
import math
import threading
from typing import Any

import numpy as np
import threadpoolctl

from refimpl.descriptions.model import Model

# With fewer multiplications in a batch's forward pass, threads only queue for Python's lock.
_WORTH_THREADS = 6_000_000
_USUAL_BATCH = 20


class _OneBlasThread:
    """Holds BLAS to one thread while any round runs, and restores it when the last one ends.

    Whole clients share cores better than small products do, and sums keep one order, so the
    bits do not depend on the machine's size. The limit is the process's, hence the count.
    """

    def __init__(self) -> None:
        self.lock, self.users, self.limit = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.limit.enter_context(_prepare_process().limit(limits=1, user_api="blas"))
            self.users += 1

    def __exit__(self, *exception: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.limit.close()


one_blas_thread = _OneBlasThread()


@functools.cache
def _prepare_process() -> threadpoolctl.ThreadpoolController:
    # Once glibc has seen a block this large freed, it reuses smaller ones instead of asking the
    # kernel for fresh pages at every step.
    np.empty(31 * 2**20, np.uint8)
    return threadpoolctl.ThreadpoolController()


@functools.cache
def usable_cores() -> int:
    """Counts affinity masks and container quotas, which `os.cpu_count` does not."""
    import joblib  # slow to import, and small models never ask

    return int(joblib.cpu_count())


def threads_worth_using(model: Model, clients: list[tuple[Any, Any]]) -> int:
    """Judged by the first batch of `clients`. A wrong guess costs only time."""
    try:
        rows = len(clients[0][1][0][1])
    except (LookupError, TypeError):  # no batch, or an iterator that must not be used up
        rows = _USUAL_BATCH
    return usable_cores() if rows * multiplications(model) >= _WORTH_THREADS else 1


def multiplications(model: Model) -> int:
    """For one example: each weight is used once at each position of its layer's output."""
    outputs = zip(model.layers, model.shapes[1:], strict=True)
    positions = {layer.name: math.prod(shape[:-1]) for layer, shape in outputs}
    return sum(p.size * positions[p.name.rpartition("/")[0]] for p in model.parameters)
