"""Chooses how a round's clients share the cores. A wrong guess costs only time."""

import collections
import itertools
import sys
import time
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import fields_of
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import values_in
from refimpl.engine import runners
from refimpl.engine.runners import Clients, Result, Runner, Shared, Work
from refimpl.engine.threads import usable_cores

# With fewer multiplications in a batch's forward pass, threads only queue for Python's lock.
_WORTH_THREADS = 6_000_000
_USUAL_BATCH = 20
# A worker takes about a third of a second to start, so a program first trains alone for this long.
_WORTH_STARTING_SECONDS = 0.7
# A shorter round is over before a worker has woken up and read it.
_WORTH_SHARING_SECONDS = 0.001
# Of a model or a client. Threads need no copy of a larger one, whose steps are large enough.
_MOST_BYTES_SENT = 2**26


@dataclass
class _Spent:
    """Seconds of training in this process."""

    in_all: float = 0.0
    last_round: float = 0.0


_spent = _Spent()


def default_runner(model: Model | ExternalModel) -> Runner:
    """Threads or the caller alone at first, and worker processes once they will pay."""
    if isinstance(model, ExternalModel):  # the user's code may be safe on neither
        return runners.serially

    def run(work: Work[Shared, Result], shared: Shared, clients: Clients) -> Iterator[Result]:
        clients = iter(clients)
        first = list(itertools.islice(clients, 2))
        clients = itertools.chain(first, clients)
        in_process = runners.on_threads(threads_worth_using(model, first))
        if len(first) < 2 or not _suits_processes(model, first[0][1]):
            yield from in_process(work, shared, clients)
            return
        began = time.perf_counter()

        def while_early() -> Clients:
            while not _is_time_for_workers(time.perf_counter() - began):
                if not (client := next(clients, None)):
                    return
                yield client

        if not _is_time_for_workers(0.0):
            yield from in_process(work, shared, while_early())
        for client in itertools.islice(clients, 1):
            rest = itertools.chain([client], clients)
            yield from runners.on_processes(usable_cores(), in_process)(work, shared, rest)
        _spent.last_round = time.perf_counter() - began
        _spent.in_all += _spent.last_round

    return run


def _is_time_for_workers(seconds: float) -> bool:
    is_long = max(seconds, _spent.last_round) > _WORTH_SHARING_SECONDS
    return is_long and _spent.in_all + seconds > _WORTH_STARTING_SECONDS


def _suits_processes(model: Model, batches: Iterable[Batch]) -> bool:
    """A process in someone's pool has no cores to spare."""
    multiprocessing = sys.modules.get("multiprocessing")
    is_in_a_pool = multiprocessing and multiprocessing.parent_process()
    is_small = model.size * model.input_dtype.itemsize <= _MOST_BYTES_SENT
    return is_small and isinstance(batches, list) and not is_in_a_pool


def in_memory(given: object, read: Iterator[Batch]) -> Iterable[Batch]:
    """A client's batches as a list, which can go to a worker, if that costs little."""
    if not isinstance(given, Sequence):
        return read
    first = list(itertools.islice(read, 1))
    size = sum(part.nbytes for x, y in first for part in (*fields_of(x).values(), y))
    batches = itertools.chain(first, read)
    return list(batches) if size * len(given) <= _MOST_BYTES_SENT else batches


def threads_worth_using(model: Model, clients: list[tuple[Hashable, Iterable[Batch]]]) -> int:
    """Judged by the first batch of `clients`, unless that would use up an iterator."""
    batches = clients[0][1] if clients else None
    shape = np.shape(batches[0][1]) if batches and isinstance(batches, list) else ()
    rows = shape[0] if shape else _USUAL_BATCH
    return usable_cores() if rows * multiplications(model) >= _WORTH_THREADS else 1


def multiplications(model: Model) -> int:
    """For one example: each weight is used once at each position of its layer's output."""
    sizes = collections.Counter[str]()
    for parameter in model.parameters:
        sizes[parameter.layer] += parameter.size
    # A recurrent layer works at every step of its input, even if it gives only the last.
    shapes = ((n, n.inputs if n.layer.mask == "uses" else n.outputs) for n in model.nodes)
    return sum(sizes[node.owner] * values_in(shape[:-1]) for node, shape in shapes)
