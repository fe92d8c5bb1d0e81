"""The cores that a round may use, and how many of them BLAS may."""

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator

import numpy as np
import threadpoolctl


class _OneBlasThread:
    """Holds BLAS to one thread inside a `with` block.

    Whole clients share cores better than small products do, and sums keep one order, so the bits
    do not depend on the machine's size. Under OpenMP and MKL the limit holds only for the thread
    that set it, so every thread sets its own. Elsewhere it holds for the process, so the first
    thread's limit is lifted last.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.depths: collections.Counter[int] = collections.Counter()  # of each thread's blocks
        self.first = contextlib.ExitStack()
        self.others: dict[int, contextlib.ExitStack] = {}

    def __enter__(self) -> None:
        thread = threading.get_ident()
        with self.lock:
            if thread not in self.depths:
                stack = self.first
                if self.depths:
                    stack = self.others[thread] = contextlib.ExitStack()
                stack.enter_context(_prepare_process().limit(limits=1, user_api="blas"))
            self.depths[thread] += 1

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        with self.lock:
            if thread not in self.depths:  # a generator that another thread began
                thread = next(iter(self.depths))
            self.depths[thread] -= 1
            if not self.depths[thread]:
                del self.depths[thread]
                self.others.pop(thread, contextlib.ExitStack()).close()
            if not self.depths:
                self.first.close()


_one_blas_thread = _OneBlasThread()


@contextlib.contextmanager
def engine_settings() -> Iterator[None]:
    """What any thread needs that runs the engine: one BLAS thread, and no warning of overflow.

    An overflow is reported by the round itself, as a dropped client or a rejected round.
    """
    with _one_blas_thread, np.errstate(all="ignore"):
        yield


def hold_blas_limit() -> contextlib.AbstractContextManager[None]:
    """For a thread that waits for workers: a limit for the whole process must outlast theirs."""
    return _one_blas_thread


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
