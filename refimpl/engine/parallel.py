"""Runs a round's clients side by side, and hands back their results in cohort order."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from refimpl.engine.threads import one_blas_thread, usable_cores

Result = TypeVar("Result")
Clients = Iterable[tuple[Hashable, Any]]


def on_threads(
    work: Callable[..., Result], shared: Any, clients: Clients, threads: int
) -> Iterator[Result]:
    """`work(shared, client, batches)` for each client."""
    if threads == 1:
        for client in clients:
            yield _alone(work, shared, *client)
        return
    with ThreadPoolExecutor(threads) as pool:
        futures = (pool.submit(work, shared, *client) for client in clients)
        yield from _in_order(futures, ahead=4 * threads)


def on_executor(
    work: Callable[..., Result], shared: Any, clients: Clients, executor: Any
) -> Iterator[Result]:
    """The same on a `concurrent.futures.Executor` or a Dask `Client`."""
    submit, slots = executor.submit, usable_cores()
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
        with one_blas_thread:  # set here, since threadpoolctl lets only one thread change it
            for future in futures:
                waiting.append(future)
                if len(waiting) >= ahead:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
