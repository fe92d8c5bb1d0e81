"""Shares one cohort between the caller and the workers, and gives the results in its order."""

import collections
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from refimpl.backend import Batch
from refimpl.engine.processes import parcels
from refimpl.engine.processes.pool import Pool
from refimpl.engine.threads import engine_settings

Client = tuple[Hashable, Iterable[Batch]]

# Tiny clients travel together, in tasks that take this long. More would leave a process idle at
# the end of a short round.
_TASK_SECONDS = 0.0004, 0.005
_MOST_CLIENTS_IN_A_TASK = 64


@dataclass
class _Task:
    clients: list[Client]
    results: list[Any] | None = None
    error: Exception | None = None  # it waits its turn, so that the first bad client is named

    @property
    def can_travel(self) -> bool:
        """An iterator may be endless, or hand out one buffer again and again."""
        return isinstance(self.clients[0][1], list)

    @property
    def batches(self) -> int:
        return sum(len(batches) for _, batches in self.clients if isinstance(batches, list))


class Sharing:
    """The caller keeps the queue stocked, and between that trains the next clients itself."""

    def __init__(
        self, pool: Pool, work: Callable[..., Any], shared: Any, clients: Iterable[Client]
    ) -> None:
        """`work` and `shared` must have been announced to the pool."""
        self.pool = pool
        self.work = work
        self.shared = shared
        self.clients = iter(clients)
        self.coming: collections.deque[Client] = collections.deque()
        self.in_order: collections.deque[_Task] = collections.deque()
        self.sent: dict[int, _Task] = {}  # by slot
        self.returned: list[_Task] = []  # undone
        self.began = time.perf_counter()
        self.seconds_per_batch = _TASK_SECONDS[1]

    def __iter__(self) -> Iterator[Any]:
        try:
            while self._step():
                while self.in_order and self.in_order[0].results is not None:
                    task = self.in_order.popleft()
                    yield from task.results or ()
                    if task.error:
                        raise task.error
        finally:
            if self.sent:  # an error, or results that nobody wants
                self.pool.stop()
            for file in (self.pool.job, *self.pool.slots):
                parcels.shrink(file)

    def _step(self) -> bool:
        """False once all is done."""
        self._collect()
        own = self.returned.pop() if self.returned else self._next_task()
        self._stock_queue(own)
        if not own and self.sent and (slot := self.pool.take_back()) is not None:
            own = self.sent.pop(slot)
        if own:
            self._do(own)
        elif self.sent and self.in_order[0].results is None:
            self._collect(wait=True)
        return bool(self.in_order)

    def _collect(self, wait: bool = False) -> None:
        for slot, is_done in self.pool.replies(wait):
            if task := self.sent.pop(slot, None):
                if is_done:
                    task.results = parcels.read(self.pool.slots[slot])
                else:
                    self.returned.insert(0, task)

    def _stock_queue(self, own: _Task | None) -> None:
        """With enough to keep each worker busy until the caller is back, and one task more."""
        if not self._has_more():
            return
        self.pool.grow(2 + len(self.sent))
        workers = len(self.pool.ready)
        wanted = workers * (own.batches if own else 0)
        while workers and not self.returned:
            queued = sorted(task.batches for task in self.sent.values())
            if len(queued) > workers and sum(queued[:-workers]) >= wanted:
                break
            if not (task := self._next_task()):
                break
            slot = min(set(range(len(self.pool.slots))) - self.sent.keys())
            if task.can_travel and self.pool.offer(slot, task.clients):
                self.sent[slot] = task
            else:
                self.returned.append(task)

    def _has_more(self) -> bool:
        if not self.coming and (client := next(self.clients, None)):
            self.coming.append(client)
        return bool(self.coming)

    def _next_task(self) -> _Task | None:
        """None also while all slots' worth of results wait, so that memory stays flat."""
        if len(self.in_order) >= len(self.pool.slots) or not self._has_more():
            return None
        task = _Task([self.coming.popleft()])
        least, most = _TASK_SECONDS
        share = (time.perf_counter() - self.began) / len(self.pool.slots)
        room = min(max(share, least), most) / self.seconds_per_batch - task.batches
        while task.can_travel and len(task.clients) < _MOST_CLIENTS_IN_A_TASK and room > 0:
            if not self._has_more() or not isinstance(batches := self.coming[0][1], list):
                break
            if (room := room - max(len(batches), 1)) >= 0:
                task.clients.append(self.coming.popleft())
        self.in_order.append(task)
        return task

    def _do(self, task: _Task) -> None:
        began = time.perf_counter()
        task.results = []
        with engine_settings(), self.pool.busy.training():
            try:
                task.results.extend(self.work(self.shared, *client) for client in task.clients)
            except Exception as error:
                task.error = error
        if task.batches:
            self.seconds_per_batch = (time.perf_counter() - began) / task.batches
        task.clients = []
