"""The worker processes, which all backends share, and the queue of tasks that they take from."""

import atexit
import contextlib
import os
import select
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from refimpl.engine.processes import parcels
from refimpl.engine.processes.busy import Busy
from refimpl.engine.processes.worker import READY, REPLY, TICKET, take_ticket

# A fresh interpreter, which neither copies the caller's threads nor runs its script again.
_PROGRAM = """
import sys
sys.path[:] = sys.argv[2:]
import refimpl.engine.backend  # so that no task waits for it
from refimpl.engine.processes.worker import serve
serve(*map(int, sys.argv[1].split()))
"""
_SLOTS_PER_PROCESS = 4
_MOST_SLOTS = 128  # each is an open file, of which macOS allows 256
_MOST_FAILED_STARTS = 3


def _can_start_workers() -> bool:
    """Not on Windows, nor where Python is built into another program."""
    is_python = "python" in Path(sys.executable or "").name.lower()
    return os.name == "posix" and is_python and not getattr(sys, "frozen", False)


class Pool:
    """One run at a time may use it, and holds its `lock`."""

    def __init__(self, processes: int) -> None:
        self.processes = processes  # with the caller
        self.lock = threading.Lock()
        self.flags = parcels.new_file()
        self.flags.write(bytes(processes))
        self.busy = Busy(self.flags.fileno(), 0)
        self.job = parcels.new_file()
        self.job_number = 0
        count = min(_SLOTS_PER_PROCESS * processes, _MOST_SLOTS)
        self.slots = [parcels.new_file() for _ in range(count)]
        self.tickets, self.new_tickets = (_open(*it) for it in zip(os.pipe(), "rw", strict=True))
        os.set_blocking(self.tickets.fileno(), False)
        self.workers: dict[int, subprocess.Popen[bytes]] = {}  # by the pipe of their replies
        self.ready: set[int] = set()
        self.failed_starts = 0
        self.listening = select.poll()

    def grow(self, processes: int) -> None:
        """It does not wait for new workers, which join in when they are ready."""
        wanted = min(processes, self.processes) - 1
        while len(self.workers) < wanted and self.failed_starts < _MOST_FAILED_STARTS:
            try:
                self._start_worker()
            except OSError:  # a limit on processes, files or memory
                self.failed_starts += 1

    def _start_worker(self) -> None:
        files = [file.fileno() for file in (self.flags, self.tickets, self.job, *self.slots)]
        numbers = " ".join(map(str, [1 + len(self.workers), *files]))
        worker = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, numbers, *map(str, sys.path)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=files,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is the caller's to handle
        )
        assert worker.stdout
        self.workers[worker.stdout.fileno()] = worker
        self.listening.register(worker.stdout, select.POLLIN)

    def announce(self, job: object) -> bool:
        """Sets what the following tasks have in common. False if it cannot be sent."""
        self.job_number = (self.job_number + 1) % 2**32
        return parcels.write(self.job, job)

    def offer(self, slot: int, task: object) -> bool:
        if sent := parcels.write(self.slots[slot], task):
            self.new_tickets.write(TICKET.pack(self.job_number, slot))
        return sent

    def take_back(self) -> int | None:
        """The slot of the oldest task that no worker has begun."""
        ticket = take_ticket(self.tickets.fileno())
        return ticket[1] if ticket else None

    def replies(self, wait: bool = False) -> Iterator[tuple[int, bool]]:
        """Each slot that a worker is done with, and whether it holds the results."""
        for pipe, _ in self.listening.poll(None if wait else 0):
            data = os.read(pipe, REPLY.size * (len(self.slots) + 1))
            if pipe not in self.ready and data[: REPLY.size] != REPLY.pack(READY, True):
                self.failed_starts += 1
                data = b""
            if not data:  # it may have held any ticket, so no slot can be trusted to be free
                self.stop()
                yield from ((slot, False) for slot in range(len(self.slots)))
                return
            self.ready.add(pipe)
            yield from (reply for reply in REPLY.iter_unpack(data) if reply[0] != READY)

    def stop(self) -> None:
        """Ends all workers, and empties the queue. `grow` starts others."""
        while self.workers:
            pipe, worker = self.workers.popitem()
            self.listening.unregister(pipe)
            with worker:
                worker.kill()
        self.ready.clear()
        self.busy.flags[:] = bytes(self.processes)
        while self.take_back() is not None:
            pass

    def close_files(self) -> None:
        pipes = [pipe for it in self.workers.values() for pipe in (it.stdin, it.stdout) if pipe]
        for file in (self.flags, self.job, *self.slots, self.tickets, self.new_tickets, *pipes):
            file.close()


def _open(descriptor: int, mode: str) -> IO[bytes]:
    return os.fdopen(descriptor, mode + "b", buffering=0)


_pools: dict[int, Pool] = {}


def pool_of(processes: int) -> Pool | None:
    if processes not in _pools and _can_start_workers():
        with contextlib.suppress(OSError):  # too many open files
            _pools[processes] = Pool(processes)
    return _pools.get(processes)


@atexit.register
def close_pools() -> None:
    for pool in _pools.values():
        pool.stop()
    _forget_pools()


def _forget_pools() -> None:
    """A forked child must neither give tasks to its parent's workers, nor keep them alive."""
    while _pools:
        _pools.popitem()[1].close_files()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)
