"""Runs a round's clients side by side, and hands back their results in cohort order."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import threadpoolctl

Result = TypeVar("Result")
Clients = Iterable[tuple[Hashable, Any]]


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


def on_threads(
    work: Callable[..., Result], shared: Any, clients: Clients, threads: int
) -> Iterator[Result]:
    """`work(shared, client, batches)` for each client."""
    if threads == 1:
        for client in clients:
            yield _alone(work, shared, *client)
        return
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(_alone, work, shared, *client) for client in clients)
        yield from _in_order(futures, ahead=4 * threads)


def on_executor(
    work: Callable[..., Result], shared: Any, clients: Clients, executor: Any, slots: int
) -> Iterator[Result]:
    """The same on a `concurrent.futures.Executor` or a Dask `Client` that runs `slots` at once."""
    submit = executor.submit
    if not isinstance(executor, Executor):
        # Dask ships a task's result once to each worker that needs it, and, unlike scattered
        # data, makes it again if its worker dies.
        submit = functools.partial(submit, pure=False)
        shared = submit(_identity, shared)
        slots = max(slots, sum(executor.nthreads().values()))
    futures = (submit(_alone, work, shared, client, list(batches)) for client, batches in clients)
    yield from _in_order(futures, ahead=4 * slots)


def _identity(value: Any) -> Any:
    return value


def _alone(work: Callable[..., Result], *arguments: Any) -> Result:
    with one_blas_thread:
        return work(*arguments)


def _in_order(futures: Iterable[Any], ahead: int) -> Iterator[Any]:
    """At most `ahead` clients are started and not yet used, however large the cohort."""
    waiting: collections.deque[Any] = collections.deque()
    try:
        for future in futures:
            waiting.append(future)
            if len(waiting) >= ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
