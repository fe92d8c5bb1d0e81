"""One round in detail: where each client went, in two numbers a step.

A point of weight space is placed by how far it lies along the server's step, and how far off
that line. So its distances from the old and the new server model are both exact, as is its angle
to the step, whatever the model's size. Distances between two clients are not kept.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from refimpl.backend import Batch, ClientUpdate, Cohort, RoundResult, State
from refimpl.batch_checks import check_batches, clients_of
from refimpl.descriptions import losses
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.engine.fedavg import LocalStep, Round
from refimpl.engine.threads import engine_settings
from refimpl.errors import InputError
from refimpl.weight_checks import check_update
from refimpl.weights import Array

MAX_CLIENTS = 100
MAX_POINTS = 16

Point = tuple[float, float]  # (along the server's step, off its line)
T = TypeVar("T")


@dataclass(frozen=True)
class ClientPath:
    name: str
    path: Sequence[Point]  # from the server's model, to the update that the client sent
    dropped: bool

    @property
    def size(self) -> float:
        """‖Δₖ‖"""
        return math.hypot(*self.path[-1])

    @property
    def agreement(self) -> float:
        """The cosine between the client's move and the server's."""
        return self.path[-1][0] / self.size if self.size else math.nan


@dataclass(frozen=True)
class RoundDetail:
    round: int
    step: float  # the length of the server's
    clients: Sequence[ClientPath]
    cohort_size: int  # of more than MAX_CLIENTS, those that matter most are kept


def by_interest(clients: Sequence[ClientPath]) -> list[int]:
    """Their positions. In turn: the least in agreement, a dropped one, the largest, the most."""
    moved = [k for k, client in enumerate(clients) if math.isfinite(client.agreement)]
    dropped = [k for k, client in enumerate(clients) if client.dropped]
    against = sorted(moved, key=lambda k: clients[k].agreement)
    largest = sorted(moved, key=lambda k: -clients[k].size)
    return list(
        dict.fromkeys([*in_turn(against, dropped, largest, against[::-1]), *range(len(clients))])
    )


def in_turn(*rankings: Sequence[T]) -> Iterator[T]:
    """The first of each ranking, then the second of each, and so on."""
    for place in itertools.zip_longest(*rankings):
        yield from (each for each in place if each is not None)


class _EvenSample:
    """Keeps every `stride`-th point. Past MAX_POINTS, it keeps every other one of those."""

    def __init__(self) -> None:
        self.stride = 1
        self.offered = 0
        self.kept: list[Point] = []

    def offer(self, make: Callable[[], Point]) -> None:
        """`make` is called only for a point that is kept."""
        if self.offered % self.stride == 0:
            self.kept.append(make())
        self.offered += 1
        if len(self.kept) > MAX_POINTS:
            self.kept = self.kept[::2]
            self.stride *= 2


class _Plane:
    def __init__(self, start: Array, end: Array) -> None:
        self.start = start
        step = end.astype(np.float64) - start
        self.length = float(np.linalg.norm(step))
        self.direction = step / (self.length or 1.0)

    @np.errstate(all="ignore")  # a client that overflows leaves the plot
    def place(self, move: Array) -> Point:
        along = float(move @ self.direction)
        return along, float(np.linalg.norm(move - along * self.direction))


def replay_round(
    backend: NumpyBackend,
    state: State,
    cohort: Cohort,
    result: RoundResult,
    updates: Iterable[ClientUpdate] | None,
) -> tuple[RoundDetail, dict[str, Counter[int]]]:
    """Trains the clients again, watching. Also returns the classes that each one saw."""
    layout = backend.layout
    round = backend.plan(state)
    end = layout.pack(result.state.weights)
    plane = _Plane(round.broadcast.weights[: layout.moving], end[: layout.moving])
    sent = {update.client: update for update in _rereadable("updates", updates or [])}
    paths = []
    labels = {}
    for client, batches in clients_of(_rereadable("cohort", cohort)):
        if updates is None or client in sent:
            client_path, labels[str(client)] = _follow(
                backend.recipe, round, plane, client, batches, sent.get(client)
            )
            paths.append(client_path)
    kept = [paths[k] for k in sorted(by_interest(paths)[:MAX_CLIENTS])]
    return RoundDetail(state.round, plane.length, kept, len(paths)), labels


def _follow(
    recipe: Recipe,
    round: Round,
    plane: _Plane,
    client: Hashable,
    batches: Iterable[Batch],
    sent: ClientUpdate | None,
) -> tuple[ClientPath, Counter[int]]:
    path = _EvenSample()
    labels = Counter[int]()

    def note_position(step: LocalStep) -> None:
        path.offer(lambda: plane.place(step.weights[: len(plane.start)] - plane.start))

    batches = _rereadable(f"client {client!r}", batches)
    checked = list(check_batches(recipe.model, recipe.loss, client, batches))
    for _, y in checked:
        labels.update(_classes(recipe.loss, y).tolist())
    with engine_settings():
        upload = round.client_half(round.with_hook(note_position).broadcast, client, checked)
    points = [*(path.kept or [(0.0, 0.0)]), plane.place(-upload.delta)]
    if sent is not None:
        delta = round.broadcast.objective.layout.pack(check_update(recipe, sent).delta)
        points.append(plane.place(-delta))
    dropped = (sent or upload).dropped
    return ClientPath(str(client), [(0.0, 0.0)] if dropped else points, dropped), labels


def _classes(loss: losses.Loss, y: Array) -> Array:
    """Every label of a batch: one for each example, step or tag."""
    if isinstance(loss, losses.Regression):
        return np.empty(0, int)
    if isinstance(loss, losses.SparseCategoricalCrossentropy):
        return y[~np.isin(y, losses.uncounted_labels(loss))]
    if y.shape[-1] == 1:
        return (y.ravel() > 0.5).astype(int)
    if isinstance(loss, losses.BinaryCrossentropy):
        return np.nonzero(y > 0.5)[-1]
    return y.argmax(axis=-1).ravel()


def _rereadable(where: str, items: Iterable[Any]) -> Iterable[Any]:
    if isinstance(items, Iterator):
        hint = "The round has used it up. Make it a list before the round, and pass that to both."
        raise InputError(where, "something that can be read again", "an iterator", hint)
    return items
