"""A record of a run, from any framework: what each round was given, and the weights it left."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from refimpl.backend import Batch, ClientUpdate, Cohort, State
from refimpl.batch_checks import clients_of, copy_batches, fields_of
from refimpl.descriptions.recipes import Recipe, Server, check_recipe_or_server
from refimpl.errors import InputError, brief, check_count, check_number
from refimpl.files.spool import Spool
from refimpl.files.traces import Record, RecordedRound, read_trace, write_trace
from refimpl.files.weights import label_weights
from refimpl.text import plural
from refimpl.weight_reading.holders import framework_of
from refimpl.weight_reading.server_state import has_begun, read_server_state
from refimpl.weights import Weights, WeightsLike

_MAX_FIRST_ROUND = 10**7  # some schedules are worked out step by step
Deltas = Iterable[WeightsLike | ClientUpdate] | Mapping[Any, WeightsLike | ClientUpdate]


class Trace(Record):
    """The record of a run, for `check`: its starting weights, then each round's input and result.

    It copies all that it is given, so later changes to your arrays cannot reach it.

    Weights may come in any form that `diff` takes. A trace that begins late needs the server's
    `state`, refimpl's or TFF's, if that holds more than weights. It may come as `initial_weights`.
    `first_round` is the number of the first recorded round, if the state does not say.

    >>> import numpy as np
    >>> trace = Trace([np.zeros((2, 1))])
    >>> trace.add([[(np.ones((4, 2)), np.ones(4))]], [np.full((2, 1), 0.02)])
    >>> trace
    <Trace: 1 round, 1 array>
    """

    def __init__(
        self,
        initial_weights: WeightsLike,
        recipe: Recipe | Server | None = None,
        *,
        first_round: int | None = None,
        state: Any = None,
    ) -> None:
        self._spool = Spool()
        self._clients: dict[bytes, list[Batch]] = {}  # data that comes back is held once
        held = (
            read_server_state("state", initial_weights)
            if state is None
            else _read_state("state", state)
        )
        if first_round is None:
            first_round = held.round if held else 0
        check_number(
            "first_round", check_count("first_round", first_round, 0), high=_MAX_FIRST_ROUND
        )
        # A state from before the first round is no evidence: the recipe says what it should be.
        is_late = held and (state is not None or first_round or has_begun(held))
        where = "initial_weights"
        super().__init__(
            self._spool.keep(where, label_weights(where, initial_weights)),
            None if recipe is None else check_recipe_or_server(recipe),
            int(first_round),
            held if is_late else None,
            framework_of(initial_weights),
            [],
        )

    def add(
        self,
        cohort: Cohort,
        weights_after: WeightsLike,
        *,
        client_deltas: Deltas | None = None,
        client_rate: float | None = None,
        server_rate: float | None = None,
        metrics: Mapping[str, Any] | None = None,
        state: Any = None,
    ) -> None:
        """One round: the very batches that the clients trained on, in order, and the result.

        The rest is optional, and is checked too. `client_deltas` (start minus end) are a
        list in cohort order, a mapping by id, or `ClientUpdate`s. The server's `state` after
        the round, refimpl's or TFF's, lets `check` see noise through an adaptive optimizer.
        """
        weights = self._kept(f"{self._where}, weights", weights_after)
        clients = self._copy_cohort(cohort)
        deltas = {}
        if client_deltas is not None:
            where = f"{self._where}, client_deltas"
            for client, delta in _by_client(where, "deltas", client_deltas, list(clients), False):
                delta = delta.delta if isinstance(delta, ClientUpdate) else delta
                deltas[client] = self._spool.keep(where, label_weights(where, delta))
        figures = _figures(metrics, client_rate, server_rate)
        self.rounds.append(
            RecordedRound(clients, weights, deltas, figures, state=self._kept_state(state))
        )

    def add_uploads(
        self,
        client_weights: Iterable[WeightsLike] | Mapping[Any, WeightsLike],
        examples: Iterable[float] | Mapping[Any, float],
        weights_after: WeightsLike,
        *,
        cohort: Cohort | None = None,
        client_rate: float | None = None,
        server_rate: float | None = None,
        metrics: Mapping[str, Any] | None = None,
        state: Any = None,
    ) -> None:
        """One round as the server saw it: each client's trained weights and count, and the result.

        Both are lists in one order, or mappings by id. With the `cohort`'s batches, the clients
        are judged as well.
        """
        where = self._where
        clients = None if cohort is None else self._copy_cohort(cohort)
        ids = None if clients is None else list(clients)
        uploads = {
            client: self._kept(f"{where}, client {client!r}", weights)
            for client, weights in _by_client(
                f"{where}, client_weights", "uploads", client_weights, ids
            )
        }
        counts = {
            client: check_number(f"{where}, client {client!r}, examples", count)
            for client, count in _by_client(f"{where}, examples", "counts", examples, list(uploads))
        }
        weights = self._kept(f"{where}, weights", weights_after)
        figures = _figures(metrics, client_rate, server_rate)
        self.rounds.append(
            RecordedRound(clients, weights, {}, figures, uploads, counts, self._kept_state(state))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """One file that `refimpl check` reads without TensorFlow. It holds any data added."""
        write_trace(path, self)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        """Reads a file that `save` wrote."""
        record = read_trace(path)
        trace = cls(record.initial_weights, first_round=record.first_round)
        vars(trace).update(vars(record))
        return trace

    def __len__(self) -> int:
        return len(self.rounds)

    def __repr__(self) -> str:
        return (
            f"<Trace: {plural(len(self), 'round')}, {plural(len(self.initial_weights), 'array')}>"
        )

    @property
    def _where(self) -> str:
        return f"round {self.first_round + len(self)}"

    def _kept(self, where: str, given: WeightsLike) -> Weights:
        weights = _like_initial(where, label_weights(where, given), self.initial_weights)
        return self._spool.keep(where, weights)

    def _kept_state(self, given: Any) -> State | None:
        if given is None:
            return None
        state = _read_state(where := f"{self._where}, state", given)
        optimizer = state.server_optimizer
        slots = {name: self._spool.keep(where, slot) for name, slot in optimizer.slots.items()}
        return State(
            state.weights,
            server_optimizer=replace(optimizer, slots=slots),
            estimates=state.estimates,
        )

    def _copy_cohort(self, cohort: Cohort) -> dict[Hashable, list[Batch]]:
        return {
            client: self._held(copy_batches(f"{self._where}, client {client!r}", batches))
            for client, batches in clients_of(cohort)
        }

    def _held(self, batches: list[Batch]) -> list[Batch]:
        digest = hashlib.sha256()
        for x, y in batches:
            for name, array in [*fields_of(x).items(), ("y", y)]:
                digest.update(f"{name}{array.dtype}{array.shape}".encode())
                digest.update(array.tobytes())
        return self._clients.setdefault(digest.digest(), batches)


def _read_state(where: str, given: Any) -> State:
    if not (state := read_server_state(where, given)):
        hint = "Pass a refimpl.State, or the state of a TFF LearningProcess."
        raise InputError(where, "a server's state", brief(given), hint)
    return state


def _like_initial(where: str, weights: Weights, initial: Weights) -> Weights:
    hint = "Give all weights in the form of the initial ones; refimpl.diff compares them."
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


def _by_client(
    where: str, what: str, given: Any, clients: list[Hashable] | None, all_needed: bool = True
) -> Iterator[tuple[Hashable, Any]]:
    """One at a time, so that a generator's arrays are never all in memory."""
    hint = "Give one for each client: a list in their order, or a mapping by id."
    if isinstance(given, Mapping):
        if strangers := [it for it in given if clients is not None and it not in clients]:
            raise InputError(where, "the round's clients", brief(strangers[0]), hint)
        if missing := [it for it in clients or () if all_needed and it not in given]:
            raise InputError(where, f"an entry for client {missing[0]!r}", "none", hint)
        yield from (
            (it, given[it]) for it in (given if clients is None else clients) if it in given
        )
        return
    count = 0
    for count, value in enumerate(given if isinstance(given, Iterable) else [given], 1):
        if clients is None or count <= len(clients):
            yield count - 1 if clients is None else clients[count - 1], value
    if clients is not None and count != len(clients):
        raise InputError(where, f"{len(clients)} {what}", str(count), hint)


def _figures(
    metrics: Mapping[str, Any] | None, client_rate: float | None, server_rate: float | None
) -> dict[str, float]:
    """Metrics that are not single numbers say nothing about a round, and are left out."""
    figures = dict(metrics or {}) | {"client_rate": client_rate, "server_rate": server_rate}
    return {
        str(name): float(value)
        for name, value in figures.items()
        if isinstance(value, Real) or getattr(value, "shape", None) == ()
    }
