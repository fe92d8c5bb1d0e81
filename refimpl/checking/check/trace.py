"""A record of a run, from any framework: what each round was given, and the weights it left."""

import hashlib
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from refimpl.backend import Batch, ClientUpdate, Cohort, RoundResult, State
from refimpl.batch_checks import clients_of, copy_batches
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.errors import InputError, brief, check_count, check_number
from refimpl.weight_reading.holders import as_numbers
from refimpl.weights import Array, Weights

_MAX_FIRST_ROUND = 10**7  # some schedules are worked out step by step
TRAINABLE, NON_TRAINABLE = "trainable/", "non_trainable/"  # how TFF's two lists are named here


@dataclass(frozen=True)
class RecordedRound:
    cohort: Mapping[Hashable, Sequence[Batch]]
    weights: Weights  # after the round
    deltas: Mapping[Hashable, Weights] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)  # rates and metrics, by name


class Trace:
    """Copies all that it is given, so later changes to your arrays cannot reach it.

    Weights are a list in Keras's order and layout, a mapping by name, TFF's `ModelWeights`, or a
    `State`. `first_round` is the number of the first recorded round, for schedules.

    >>> trace = Trace([np.zeros((2, 1))])
    >>> trace.add([[(np.ones((4, 2)), np.ones(4))]], [np.full((2, 1), 0.02)])
    >>> trace
    <Trace: 1 round, 1 array>
    """

    def __init__(
        self, initial_weights: Any, recipe: Recipe | None = None, *, first_round: int | None = None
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
        weights_after: Any,
        *,
        client_deltas: Any = None,
        client_rate: float | None = None,
        server_rate: float | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> None:
        """One round: the very batches that the clients trained on, in order, and the result.

        The rest is optional, and narrows a mismatch down. `client_deltas` (start minus end) are a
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
        from refimpl.files.traces import write_trace

        parts = [vars(recorded) for recorded in self.rounds]
        write_trace(path, self.initial_weights, self.recipe, self.first_round, parts)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        from refimpl.files.traces import read_trace

        initial_weights, recipe, first_round, parts = read_trace(path)
        trace = cls(initial_weights, recipe, first_round=first_round)
        trace.rounds = [RecordedRound(**part) for part in parts]
        return trace

    def __len__(self) -> int:
        return len(self.rounds)

    def __repr__(self) -> str:
        counts = [(len(self), "round"), (len(self.initial_weights), "array")]
        return f"<Trace: {', '.join(f'{n} {noun}' + 's' * (n != 1) for n, noun in counts)}>"

    def _held(self, batches: list[Batch]) -> list[Batch]:
        digest = hashlib.sha256()
        for array in (array for batch in batches for array in batch):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(array.reshape(-1).data)
        return self._clients.setdefault(digest.digest(), batches)


def copy_weights(where: str, weights: Any) -> Weights:
    weights = weights.state if isinstance(weights, RoundResult) else weights
    weights = weights.weights if isinstance(weights, State) else weights
    if hasattr(weights, "trainable") and hasattr(weights, "non_trainable"):
        parts = {TRAINABLE: weights.trainable, NON_TRAINABLE: weights.non_trainable}
        weights = {
            f"{prefix}{index}": array
            for prefix, part in parts.items()
            for index, array in enumerate(part.values() if isinstance(part, Mapping) else part)
        }
    hint = "Pass a list like Keras's get_weights(), a mapping by name, or TFF's ModelWeights."
    if not isinstance(weights, Iterable) or isinstance(weights, str | np.ndarray):
        raise InputError(where, "a list of arrays", brief(weights), hint)
    named: Any = weights.items() if isinstance(weights, Mapping | Weights) else enumerate(weights)
    copied = Weights((str(name), _copy(f"{where}, array {name}", array)) for name, array in named)
    if not copied:
        raise InputError(where, "at least one array", "none", hint)
    return copied


def _copy(where: str, value: Any) -> Array:
    if isinstance(value, Mapping):
        hint = "Flatten nested parameters into one list, in the order of the model's layers."
        raise InputError(where, "an array", f"a mapping of {list(value)[:4]}", hint)
    return np.array(as_numbers(where, value), order="C")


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
    where, hint = f"{where}, client_deltas", "Give one for each client, or a mapping by id."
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
