"""A record of a run, from any framework: what each round was given, and the weights it left."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from refimpl.backend import Batch, ClientUpdate, Cohort, State
from refimpl.batch_checks import clients_of, copy_batches
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.errors import InputError, brief, check_count, check_number
from refimpl.files.traces import read_trace, write_trace
from refimpl.files.weights import copy_weights
from refimpl.text import plural
from refimpl.weights import Weights, WeightsLike

_MAX_FIRST_ROUND = 10**7  # some schedules are worked out step by step
Deltas = Iterable[WeightsLike | ClientUpdate] | Mapping[Any, WeightsLike | ClientUpdate]


@dataclass(frozen=True)
class RecordedRound:
    cohort: Mapping[Hashable, Sequence[Batch]]
    weights: Weights  # after the round
    deltas: Mapping[Hashable, Weights] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)  # rates and metrics, by name


class Trace:
    """Copies all that it is given, so later changes to your arrays cannot reach it.

    Weights may come in any form that `diff` takes. `first_round` is the number of the first
    recorded round, for schedules.

    >>> import numpy as np
    >>> trace = Trace([np.zeros((2, 1))])
    >>> trace.add([[(np.ones((4, 2)), np.ones(4))]], [np.full((2, 1), 0.02)])
    >>> trace
    <Trace: 1 round, 1 array>
    """

    def __init__(
        self,
        initial_weights: WeightsLike,
        recipe: Recipe | None = None,
        *,
        first_round: int | None = None,
    ) -> None:
        self.initial_weights = copy_weights("initial_weights", initial_weights)
        self.recipe = None if recipe is None else check_recipe(recipe)
        if first_round is None:
            first_round = initial_weights.round if isinstance(initial_weights, State) else 0
        self.first_round = check_count("first_round", first_round, 0)
        check_number("first_round", first_round, high=_MAX_FIRST_ROUND)
        self.rounds: list[RecordedRound] = []
        self._clients: dict[bytes, list[Batch]] = {}  # data that comes back is held once

    def add(
        self,
        cohort: Cohort,
        weights_after: WeightsLike,
        *,
        client_deltas: Deltas | None = None,
        client_rate: float | None = None,
        server_rate: float | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """One round: the very batches that the clients trained on, in order, and the result.

        The rest is optional, and is checked too. `client_deltas` (start minus end) are a
        list in cohort order, a mapping by id, or `ClientUpdate`s.
        """
        where = f"round {self.first_round + len(self)}"
        weights = copy_weights(f"{where}, weights", weights_after)
        weights = _like_initial(f"{where}, weights", weights, self.initial_weights)
        clients = {
            client: self._held(copy_batches(f"{where}, client {client!r}", batches))
            for client, batches in clients_of(cohort)
        }
        figures = dict(metrics or {}) | {"client_rate": client_rate, "server_rate": server_rate}
        deltas = {} if client_deltas is None else _copy_deltas(where, client_deltas, list(clients))
        self.rounds.append(RecordedRound(clients, weights, deltas, _numbers(figures)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """One file, with the clients' data in it, that `refimpl check` reads without TensorFlow."""
        parts = [vars(recorded) for recorded in self.rounds]
        write_trace(path, self.initial_weights, self.recipe, self.first_round, parts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        initial_weights, recipe, first_round, parts = read_trace(path)
        trace = cls(initial_weights, recipe, first_round=first_round)
        trace.rounds = [RecordedRound(**part) for part in parts]
        return trace

    def __len__(self) -> int:
        return len(self.rounds)

    def __repr__(self) -> str:
        return (
            f"<Trace: {plural(len(self), 'round')}, {plural(len(self.initial_weights), 'array')}>"
        )

    def _held(self, batches: list[Batch]) -> list[Batch]:
        digest = hashlib.sha256()
        for array in (array for batch in batches for array in batch):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).data)
        return self._clients.setdefault(digest.digest(), batches)


def _like_initial(where: str, weights: Weights, initial: Weights) -> Weights:
    hint = "Give every round's weights in the form of the initial ones; refimpl.diff compares them."
    if len(weights) != len(initial):
        raise InputError(where, f"{len(initial)} arrays", str(len(weights)), hint)
    if sorted(weights.names) == sorted(initial.names):
        weights = Weights((name, weights[name]) for name in initial.names)
    for (name, array), first in zip(weights.items(), initial, strict=True):
        if array.shape != first.shape:
            raise InputError(
                f"{where}, array {name}", f"shape {first.shape}", str(array.shape), hint
            )
    return weights


def _copy_deltas(where: str, given: Any, clients: list[Hashable]) -> dict[Hashable, Weights]:
    where = f"{where}, client_deltas"
    hint = "Give one for each client, or a mapping by id."
    if not isinstance(given, Mapping):
        given = list(given) if isinstance(given, Iterable) else [given]
        if len(given) != len(clients):
            raise InputError(where, f"{len(clients)} deltas", str(len(given)), hint)
        given = dict(zip(clients, given, strict=True))
    if strangers := [client for client in given if client not in clients]:
        raise InputError(where, "the cohort's ids", brief(strangers[0]), hint)
    return {
        client: copy_weights(where, delta.delta if isinstance(delta, ClientUpdate) else delta)
        for client, delta in given.items()
    }


def _numbers(figures: Mapping[str, Any]) -> dict[str, float]:
    """Metrics that are not single numbers say nothing about a round, and are left out."""
    return {
        str(name): float(value)
        for name, value in figures.items()
        if isinstance(value, Real) or getattr(value, "shape", None) == ()
    }
