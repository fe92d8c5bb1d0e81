"""A trace on disk: an archive whose header says which arrays belong to which round and client.

Format 2. The header holds `recipe`, `first_round`, `framework`, `initial`, `state`, `rounds` and
`data`. A weight set is a list of [name, member].

`state`   null, or the `estimates` and each optimizer's `steps` and `slots` before the first round
a round   `weights`, `figures`, `has_data`, `clients` and, if recorded, the `state` after it
a client  an `id`; if recorded, the index of its `data`, its `delta`, its `upload` and `examples`
data i    the `rows` of each batch. Those batches, joined, are the members `y/i` and `x/i`; or, if
          x is a mapping with the keys `fields`, `x/i/0` and so on. Where batches differ in more
          than their rows, a member is flat, and `shapes` lists each batch's under its name

Format 1 has no `framework`, `state`, `has_data` or uploads, and its data i is only the `rows`.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.backend import Batch, OptimizerState, State
from refimpl.batch_checks import fields_of
from refimpl.descriptions.recipes import Recipe, Server, check_recipe_or_server
from refimpl.errors import InputError, check_count, check_number
from refimpl.files import spool
from refimpl.files.archive import open_archive, write_archive
from refimpl.files.descriptions import from_json, to_json
from refimpl.files.reading import FilePath, reporting_damage
from refimpl.weights import Array, Weights

VERSION = 2
# Rounds may share a client's data, so a small file could otherwise ask for endless work.
MAX_BATCHES = 10**8
_OPTIMIZERS = ("server_optimizer", "base_optimizer")


@dataclass(frozen=True)
class RecordedRound:
    cohort: Mapping[Hashable, Sequence[Batch]] | None  # None if the clients' data was not recorded
    weights: Weights  # after the round
    deltas: Mapping[Hashable, Weights] = field(default_factory=dict)
    figures: Mapping[str, float] = field(default_factory=dict)  # rates and metrics, by name
    uploads: Mapping[Hashable, Weights] | None = None  # each client's trained weights
    examples: Mapping[Hashable, float] = field(default_factory=dict)  # the count sent with them
    state: State | None = None  # the server's after the round, without its weights

    @property
    def clients(self) -> list[Hashable]:
        return list(self.cohort or self.uploads or ())


@dataclass(eq=False)
class Record:
    """All that a trace holds."""

    initial_weights: Weights
    recipe: Recipe | Server | None
    first_round: int
    initial_state: State | None  # without its weights
    framework: str | None
    rounds: list[RecordedRound]


def write_trace(path: FilePath, record: Record) -> None:
    sets: list[tuple[list[str], Weights]] = []
    numbers = itertools.count()
    cohorts = [recorded.cohort for recorded in record.rounds if recorded.cohort]
    data = {id(batches): batches for cohort in cohorts for batches in cohort.values()}
    places = {key: index for index, key in enumerate(data)}

    def listed(weights: Weights) -> list[list[str]]:
        members = [f"weights/{next(numbers)}" for _ in weights.names]
        sets.append((members, weights))
        return [list(pair) for pair in zip(weights.names, members, strict=True)]

    def client(recorded: RecordedRound, name: Hashable) -> dict[str, Any]:
        entry: dict[str, Any] = {"id": int(name) if isinstance(name, Integral) else str(name)}
        if recorded.cohort:
            entry["data"] = places[id(recorded.cohort[name])]
        if name in recorded.deltas:
            entry["delta"] = listed(recorded.deltas[name])
        if recorded.uploads:
            entry |= {"upload": listed(recorded.uploads[name]), "examples": recorded.examples[name]}
        return entry

    def optimizer(state: OptimizerState) -> dict[str, Any]:
        return {"steps": state.steps, "slots": {n: listed(it) for n, it in state.slots.items()}}

    def server(state: State | None) -> dict[str, Any] | None:
        if state is None:
            return None
        estimates = {name: float(it) for name, it in state.estimates.items()}
        return {"estimates": estimates} | {n: optimizer(getattr(state, n)) for n in _OPTIMIZERS}

    header = {
        "recipe": to_json(record.recipe),
        "first_round": record.first_round,
        "framework": record.framework,
        "initial": listed(record.initial_weights),
        "state": server(record.initial_state),
        "rounds": [
            {
                "weights": listed(recorded.weights),
                "figures": recorded.figures,
                "state": server(recorded.state),
                "has_data": recorded.cohort is not None,
                "clients": [client(recorded, name) for name in recorded.clients],
            }
            for recorded in record.rounds
        ],
        "data": [_describe(index, batches) for index, batches in enumerate(data.values())],
    }

    def members() -> Iterator[tuple[str, Array]]:
        for names, weights in sets:
            yield from zip(names, weights, strict=True)
        for index, batches in enumerate(data.values()):
            for name, parts in _columns(index, batches).items():
                yield name, np.concatenate([p.ravel() for p in parts] if _ragged(parts) else parts)

    write_archive(path, "trace", VERSION, header, members())


def _input_members(index: int, keys: Sequence[Any] | None) -> dict[Any, str]:
    if keys is None:
        return {None: f"x/{index}"}
    return {key: f"x/{index}/{place}" for place, key in enumerate(keys)}


def _keys(batches: Sequence[Batch]) -> list[Any] | None:
    return list(batches[0][0]) if batches and isinstance(batches[0][0], Mapping) else None


def _columns(index: int, batches: Sequence[Batch]) -> dict[str, list[Array]]:
    """Each member's part of every batch."""
    inputs = _input_members(index, _keys(batches))
    columns = {member: [fields_of(x)[key] for x, _ in batches] for key, member in inputs.items()}
    return columns | {f"y/{index}": [y for _, y in batches]} if batches else {}


def _ragged(parts: Sequence[Array]) -> bool:
    return len({part.shape[1:] for part in parts}) > 1


def _describe(index: int, batches: Sequence[Batch]) -> dict[str, Any]:
    columns = _columns(index, batches).items()
    return {
        "rows": [len(y) for _, y in batches],
        "fields": _keys(batches),
        "shapes": {name: [p.shape for p in parts] for name, parts in columns if _ragged(parts)},
    }


def read_trace(path: FilePath) -> Record:
    """What `write_trace` was given. A large file's weights are read only as they are used."""
    header, unused = open_archive(path, "trace", VERSION)
    is_large = Path(path).stat().st_size > spool.IN_MEMORY_BYTES

    def weights(listed: Any) -> Weights:
        stored = spool.StoredWeights({str(name): unused.pop(member) for name, member in listed})
        return stored if is_large else Weights(stored.items())

    def optimizer(entry: Any) -> OptimizerState:
        slots = {name: weights(listed) for name, listed in entry["slots"].items()}
        return OptimizerState(check_count(f"{path}, steps", entry["steps"], 0), slots)

    def server(entry: Any, round: int = 0) -> State | None:
        if not entry:
            return None
        estimates = {name: float(value) for name, value in entry["estimates"].items()}
        own, base = (optimizer(entry[name]) for name in _OPTIMIZERS)
        return State(Weights({}), round, own, base, estimates)

    def recorded(part: Any) -> RecordedRound:
        clients = part["clients"]
        has_data = part.get("has_data", True)
        uploading = clients if any("upload" in c for c in clients) or not has_data else []
        return RecordedRound(
            {c["id"]: data[c["data"]] for c in clients} if has_data else None,
            weights(part["weights"]),
            {c["id"]: weights(c["delta"]) for c in clients if "delta" in c},
            {name: float(value) for name, value in dict(part["figures"]).items()},
            {c["id"]: weights(c["upload"]) for c in uploading}
            if uploading or not clients
            else None,
            {c["id"]: check_number(f"{path}, examples", c["examples"]) for c in uploading},
            server(part.get("state")),
        )

    with reporting_damage(path, "a whole trace"):
        data = {index: _split(unused, index, entry) for index, entry in enumerate(header["data"])}
        rounds = [recorded(part) for part in header["rounds"]]
        count = sum(len(batches) for each in rounds for batches in (each.cohort or {}).values())
        if count > MAX_BATCHES:
            expected = f"at most {MAX_BATCHES:,} batches"
            raise InputError(str(path), expected, f"{count:,}", "Record fewer rounds.")
        recipe = None
        if header["recipe"]:
            recipe = check_recipe_or_server(from_json(header["recipe"], f"{path}, recipe"))
        first = check_count(f"{path}, first_round", header["first_round"], 0)
        state = server(header.get("state"), first)
        framework = header.get("framework") and str(header["framework"])
        return Record(weights(header["initial"]), recipe, first, state, framework, rounds)


def _split(readers: Mapping[str, Callable[[], Array]], index: int, entry: Any) -> list[Batch]:
    entry = {"rows": entry, "fields": None, "shapes": {}} if isinstance(entry, list) else entry
    if not (rows := entry["rows"]):
        return []

    def parts(member: str) -> list[Array]:
        joined = readers[member]()
        shapes = entry["shapes"].get(member) or [(count, *joined.shape[1:]) for count in rows]
        sizes = [math.prod(shape) for shape in shapes]
        if min(rows) < 0 or sum(sizes) != joined.size or [shape[0] for shape in shapes] != rows:
            raise ValueError(f"the batches of data {index} do not add up to its member {member}")
        pieces = np.split(joined.ravel(), list(itertools.accumulate(sizes))[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]

    inputs = {key: parts(name) for key, name in _input_members(index, entry["fields"]).items()}
    xs: list[Any] = [
        dict(zip(inputs, it, strict=True)) for it in zip(*inputs.values(), strict=True)
    ]
    xs = inputs.get(None, xs)
    return list(zip(xs, parts(f"y/{index}"), strict=True))
