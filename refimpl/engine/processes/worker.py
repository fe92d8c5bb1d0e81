"""A worker's life: take a ticket, do the task in that slot, and say so."""

import contextlib
import os
import select
import struct
import threading
from typing import IO, Any

from refimpl.engine.processes import parcels
from refimpl.engine.processes.busy import Busy
from refimpl.engine.threads import engine_settings

# A job's number, and a slot's. So few bytes pass through a pipe whole, whoever else reads it.
TICKET = struct.Struct("II")
# A slot's number, and whether it now holds the results.
REPLY = struct.Struct("i?")
READY = -1  # in place of a slot
_IDLE_SECONDS = 60


def take_ticket(tickets: int) -> tuple[int, int] | None:
    """None if another process was quicker."""
    try:
        return TICKET.unpack(os.read(tickets, TICKET.size))
    except BlockingIOError:
        return None


def serve(own: int, busy_file: int, tickets: int, job_file: int, *slot_files: int) -> None:
    threading.Thread(target=_end_with_caller, daemon=True).start()
    job, *slots = (os.fdopen(each, "r+b", buffering=0) for each in (job_file, *slot_files))
    busy = Busy(busy_file, own)
    known: dict[int, Any] = {}
    waiting = select.poll()
    waiting.register(tickets, select.POLLIN)
    os.write(1, REPLY.pack(READY, True))
    with engine_settings():
        while waiting.poll(1000 * _IDLE_SECONDS):
            if ticket := take_ticket(tickets):
                number, slot = ticket
                done = False
                with contextlib.suppress(Exception):  # the caller tries too, and raises it there
                    known = known if number in known else {number: parcels.read(job)}
                    with busy.training():
                        done = _do(slots[slot], *known[number])
                os.write(1, REPLY.pack(slot, done))


def _do(slot: IO[bytes], work: Any, shared: Any) -> bool:
    results = [work(shared, client, batches) for client, batches in parcels.read(slot)]
    return parcels.write(slot, results)


def _end_with_caller() -> None:
    """The caller never writes to this pipe, and even a kill closes it."""
    os.read(0, 1)
    os._exit(0)
