"""Runs a round's clients, in turn or side by side. Results always come in cohort order."""

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

from refimpl.backend import Batch
from refimpl.engine.primitives import spare_cores
from refimpl.engine.threads import engine_settings, hold_blas_limit, usable_cores

Shared = TypeVar("Shared")
Result = TypeVar("Result")
Clients = Iterable[tuple[Hashable, Iterable[Batch]]]
Work = Callable[[Shared, Hashable, Iterable[Batch]], Result]


class Runner(Protocol):
    def __call__(
        self, work: Work[Shared, Result], shared: Shared, clients: Clients, /
    ) -> Iterator[Result]:
        """`work(shared, client, batches)` for each client, as its result is asked for."""


class DaskClient(Protocol):
    """What is used of `distributed.Client`."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any: ...

    def nthreads(self) -> dict[str, int]: ...


def serially(work: Work[Shared, Result], shared: Shared, clients: Clients) -> Iterator[Result]:
    for client, batches in clients:
        yield _run(work, shared, client, batches)


def on_threads(threads: int) -> Runner:
    def run(work: Work[Shared, Result], shared: Shared, clients: Clients) -> Iterator[Result]:
        busy: set[int] = set()

        def train(client: Hashable, batches: Iterable[Batch]) -> Result:
            busy.add(threading.get_ident())
            try:
                with spare_cores.using(lambda: threads - len(busy)):
                    return _run(work, shared, client, batches)
            finally:
                busy.remove(threading.get_ident())

        with ThreadPoolExecutor(threads) as pool:
            futures = (pool.submit(train, client, batches) for client, batches in clients)
            yield from _in_order(futures, ahead=4 * threads)

    return serially if threads == 1 else run


def on_processes(processes: int, otherwise: Runner = serially) -> Runner:
    """The caller is one of them. `otherwise` runs work that holds a user's code, for example."""

    def run(work: Work[Shared, Result], shared: Shared, clients: Clients) -> Iterator[Result]:
        from refimpl.engine.processes import pool, sharing  # a short run needs neither

        workers = pool.pool_of(processes)
        with contextlib.ExitStack() as stack:
            if workers and workers.lock.acquire(blocking=False):
                stack.callback(workers.lock.release)
                if workers.announce((work, shared)):
                    stack.enter_context(hold_blas_limit())
                    yield from sharing.Sharing(workers, work, shared, clients)
                    return
        yield from otherwise(work, shared, clients)

    return otherwise if processes == 1 else run


def on_executor(executor: Executor | DaskClient) -> Runner:
    def run(work: Work[Shared, Result], shared: Shared, clients: Clients) -> Iterator[Result]:
        submit: Callable[..., Any] = executor.submit
        workers = usable_cores()
        if not isinstance(executor, Executor):
            # Dask ships a task's result once to each worker that needs it, and, unlike scattered
            # data, makes it again if its worker dies.
            submit = functools.partial(submit, pure=False)
            shared = submit(_identity, shared)
            workers = max(workers, sum(executor.nthreads().values()))
        futures = (submit(_run, work, shared, client, list(batches)) for client, batches in clients)
        yield from _in_order(futures, ahead=4 * workers)

    return run


def _identity(value: Shared) -> Shared:
    return value


def _run(
    work: Work[Shared, Result], shared: Shared, id: Hashable, batches: Iterable[Batch]
) -> Result:
    with engine_settings():
        return work(shared, id, batches)


def _in_order(futures: Iterable[Any], ahead: int) -> Iterator[Any]:
    """At most `ahead` clients are started and not yet used, however large the cohort."""
    waiting: collections.deque[Any] = collections.deque()
    try:
        with hold_blas_limit():
            for future in futures:
                waiting.append(future)
                if len(waiting) >= ahead:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()
