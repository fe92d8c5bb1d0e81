"""A trace on disk: an archive whose header says which arrays belong to which round and client.

Format 1. The header holds `recipe`, `first_round`, `initial` and `rounds`. A weight set is a list
of [name, member]. A round holds `weights`, `figures` and `clients`, each with an `id`, the index
of its `data` and, if recorded, its `delta`. Entry i of the header's `data` lists the rows of each
batch; those batches, joined, are the members `x/i` and `y/i`.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.errors import InputError, check_count
from refimpl.files.archive import read_archive, write_archive
from refimpl.files.descriptions import from_json, to_json
from refimpl.files.reading import FilePath, reporting_damage
from refimpl.weights import Array, Weights

VERSION = 1
# Rounds may share a client's data, so a small file could otherwise ask for endless work.
MAX_BATCHES = 10**8
Round = Mapping[str, Any]  # cohort, weights, deltas and figures


def write_trace(
    path: FilePath, initial: Weights, recipe: Recipe | None, first: int, rounds: Sequence[Round]
) -> None:
    weights: dict[str, Array] = {}
    data = {id(batches): batches for part in rounds for batches in part["cohort"].values()}
    places = {key: index for index, key in enumerate(data)}

    def listed(arrays: Weights) -> list[list[str]]:
        members = [f"weights/{len(weights) + index}" for index in range(len(arrays))]
        weights.update(zip(members, arrays, strict=True))
        return [list(pair) for pair in zip(arrays.names, members, strict=True)]

    def clients(part: Round) -> Iterator[dict[str, Any]]:
        for client, batches in part["cohort"].items():
            delta = {"delta": listed(part["deltas"][client])} if client in part["deltas"] else {}
            yield {"id": _plain(client), "data": places[id(batches)], **delta}

    header = {
        "recipe": to_json(recipe),
        "first_round": first,
        "initial": listed(initial),
        "rounds": [
            {"weights": listed(p["weights"]), "figures": p["figures"], "clients": list(clients(p))}
            for p in rounds
        ],
        "data": [[len(y) for _, y in batches] for batches in data.values()],
    }
    members = itertools.chain(weights.items(), _joined(list(data.values())))
    write_archive(path, "trace", VERSION, header, members)


def _plain(client: Hashable) -> int | str:
    return int(client) if isinstance(client, Integral) else str(client)


def _joined(data: Sequence[Sequence[Batch]]) -> Iterator[tuple[str, Array]]:
    for index, batches in enumerate(data):
        for name, parts in zip("xy", zip(*batches, strict=True), strict=False):
            if len(shapes := {part.shape[1:] for part in parts}) > 1:
                hint = "Give all of a client's batches the same shape."
                raise InputError(f"a client's {name}", "rows of one shape", str(shapes), hint)
            yield f"{name}/{index}", np.concatenate(parts)


def read_trace(path: FilePath) -> tuple[Weights, Recipe | None, int, list[Round]]:
    """What `write_trace` was given."""
    archive = read_archive(path, "trace", VERSION)
    header = archive.header
    unused = archive.arrays

    def weights(listed: Any) -> Weights:
        return Weights((str(name), unused.pop(member)) for name, member in listed)

    with reporting_damage(path, "a whole trace"):
        data = {index: _split(unused, index, rows) for index, rows in enumerate(header["data"])}
        rounds: list[Round] = [
            {
                "cohort": {client["id"]: data[client["data"]] for client in part["clients"]},
                "weights": weights(part["weights"]),
                "deltas": {c["id"]: weights(c["delta"]) for c in part["clients"] if "delta" in c},
                "figures": {name: float(value) for name, value in dict(part["figures"]).items()},
            }
            for part in header["rounds"]
        ]
        count = sum(len(batches) for part in rounds for batches in part["cohort"].values())
        if count > MAX_BATCHES:
            expected = f"at most {MAX_BATCHES:,} batches"
            raise InputError(str(path), expected, f"{count:,}", "Record fewer rounds.")
        recipe = header["recipe"] and check_recipe(from_json(header["recipe"], f"{path}, recipe"))
        first = check_count(f"{path}, first_round", header["first_round"], 0)
        return weights(header["initial"]), recipe or None, first, rounds


def _split(arrays: Mapping[str, Array], index: int, rows: list[int]) -> list[Batch]:
    if not rows:
        return []
    x, y = arrays[f"x/{index}"], arrays[f"y/{index}"]
    if min(rows) < 0 or not len(x) == len(y) == sum(rows):
        raise ValueError(f"the batches of data {index} do not add up to its {len(x)} rows")
    cuts = list(itertools.accumulate(rows))[:-1]
    return list(zip(np.split(x, cuts), np.split(y, cuts), strict=True))
