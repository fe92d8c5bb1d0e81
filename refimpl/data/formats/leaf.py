"""LEAF's JSON shards: {"users": [...], "num_samples": [...], "user_data": {id: {"x", "y"}}}."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from refimpl.data.characters import as_text, from_windows
from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.data.formats.arrays import examples_from, from_parts, pick
from refimpl.data.read_options import ReadOptions, name_key, name_list
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.errors import InputError, brief
from refimpl.files.reading import COPY_AGAIN, reporting_damage

MAX_BYTES = 2**30  # for one shard; parsing takes several times as much memory
_OVERLAP = "LEAF's windows overlap, so only a separate test split holds unseen text."
_LAYOUT = 'A shard is {"user_data": {"ID": {"x": [...], "y": [...]}}}.'


def read_clients(
    where: str, paths: Iterable[Path], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    parts = _read_shards(paths, options)
    clients = from_parts(where, parts, options, like)
    has_tokens = any(part.x.dtype == np.uint8 for part in parts.values())  # numbers are wider
    return as_text(clients, _OVERLAP) if has_tokens else clients


def _read_shards(paths: Iterable[Path], options: ReadOptions) -> dict[str, Examples]:
    """Shard by shard, so that only one is ever held as Python objects."""
    clients: dict[str, Examples] = {}
    for path in paths:
        for client, examples in _read_shard(path, options):
            if client in clients:
                hint = "Keep training and test shards in folders named train and test."
                raise InputError(str(path), "each user in one shard", f"{client!r} again", hint)
            clients[client] = examples
    return dict(sorted(clients.items()))


def _read_shard(path: Path, options: ReadOptions) -> Iterator[tuple[str, Examples]]:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise InputError(
            str(path), f"at most {MAX_BYTES:,} bytes", f"{size:,}", "Cut it into shards."
        )
    with reporting_damage(path, "a JSON document"):
        document = _object(str(path), json.loads(path.read_bytes()))
    shard = {name_key(key): value for key, value in document.items()}
    if "user_data" not in shard:
        raise InputError(str(path), "the key user_data", name_list(document) or "no keys", _LAYOUT)
    users = _object(f"{path}, user_data", shard["user_data"])
    sizes = {}
    for client, entry in users.items():
        where = f"{path}, user {client!r}"
        examples = _examples(where, _object(where, entry), options)
        sizes[client] = len(examples)
        x = examples.x.astype(np.float32) if examples.x.dtype.kind == "f" else examples.x
        yield client, Examples(x, examples.y)
    _check_listing(path, shard, sizes)


def _examples(where: str, entry: dict[str, Any], options: ReadOptions) -> Examples:
    x = entry[pick(where, "features", next(iter(options.features), None), entry)]
    y = entry[pick(where, "label", options.label, entry)]
    if len(options.features) < 2 and _are_strings(x) and _are_strings(y) and not _are_numbers(x):
        return from_windows(where, x, y)
    return examples_from(where, entry, options)


def _are_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _are_numbers(strings: list[str]) -> bool:
    """JSON often has numbers in quotes."""
    try:
        np.array(strings, np.float64)
    except ValueError:
        return False
    return True


def _object(where: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(where, "a JSON object", brief(value), _LAYOUT)
    return value


def _check_listing(path: Path, shard: dict[str, Any], sizes: dict[str, int]) -> None:
    """`users` and `num_samples` repeat what the data says, so they reveal any that was lost."""
    with reporting_damage(path, "users and num_samples as lists of equal length"):
        users = [str(user) for user in shard.get("users", sizes)]
        counts = shard.get("num_samples") or [sizes.get(user, 1) for user in users]
        for user, count in zip(users, counts, strict=True):
            if sizes.get(user, 0) != float(count):
                where = f"{path}, user {user!r}"
                found = str(sizes.get(user, "none"))
                raise InputError(where, f"the {count} examples that are listed", found, COPY_AGAIN)
