"""Ways to split one set of examples among clients. Every example goes to exactly one client."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from refimpl.data.examples import Examples
from refimpl.data.labels import class_labels, label_table
from refimpl.errors import InputError, brief, check_count, check_kind, check_number
from refimpl.weights import Array

__all__ = ["by_column", "dirichlet", "iid", "label_table", "shards", "uneven"]


def iid(examples: Examples, clients: int = 10, *, seed: int = 0) -> dict[int, Examples]:
    """Random shares of equal size, give or take one example.

    >>> [len(client) for client in iid(Examples(np.zeros((7, 2)), np.zeros(7)), 3).values()]
    [3, 2, 2]
    """
    order, _ = _shuffle(examples, clients, seed)
    return _clients_of(examples, np.array_split(order, clients))


def uneven(
    examples: Examples, clients: int = 10, *, ratio: float = 5.0, seed: int = 0
) -> dict[int, Examples]:
    """Random shares, the largest about `ratio` times the smallest, so that weighting matters."""
    order, rng = _shuffle(examples, clients, seed)
    shares = rng.permutation(np.geomspace(1, check_number("ratio", ratio, 1), clients))
    sizes = 1 + _apportion(len(examples) - clients, shares)
    return _clients_of(examples, np.split(order, np.cumsum(sizes)[:-1]))


def dirichlet(
    examples: Examples, clients: int = 10, *, alpha: float = 0.5, seed: int = 0
) -> dict[int, Examples]:
    """Each class is split in proportions drawn from Dirichlet(alpha, ..., alpha).

    A small `alpha` gives clients few classes and unequal sizes; a large one approaches `iid`.
    Each client first gets one random example, so that none is empty.
    """
    order, rng = _shuffle(examples, clients, seed)
    alphas = np.full(clients, check_number("alpha", alpha, open_low=True))
    labels = class_labels(examples.y, "dirichlet")
    rest = order[clients:]
    ids = np.empty(len(examples), int)
    ids[order[:clients]] = np.arange(clients)
    for rows in group_rows(labels[rest]).values():
        sizes = rng.multinomial(len(rows), rng.dirichlet(alphas))
        ids[rest[rows]] = np.repeat(np.arange(clients), sizes)
    return _clients_of(examples, (order[rows] for rows in group_rows(ids[order]).values()))


def shards(
    examples: Examples, clients: int = 10, *, per_client: int = 2, seed: int = 0
) -> dict[int, Examples]:
    """Sorts by label, cuts equal shards, and gives each client `per_client` of them at random.

    This is the "pathological non-IID" split of McMahan et al. 2017, section 3.
    """
    count = check_count("clients", clients) * check_count("per_client", per_client)
    order, rng = _shuffle(examples, count, seed, "shards")
    labels = class_labels(examples.y, "shards")
    pieces = np.array_split(order[np.argsort(labels[order], kind="stable")], count)
    assigned = rng.permutation(count).reshape(clients, per_client)
    return _clients_of(examples, (np.concatenate([pieces[i] for i in own]) for own in assigned))


def by_column(examples: Examples, column: Any) -> dict[Any, Examples]:
    """One client for each distinct value in `column`, which names the client of each row.

    >>> list(by_column(Examples(np.zeros((3, 2)), np.arange(3)), ["b", "a", "b"]))
    ['a', 'b']
    """
    ids = np.asarray(column)
    if ids.shape != (len(_checked(examples)),):
        expected = f"a client id for each of {len(examples)} rows"
        raise InputError("the client column", expected, brief(column), "Pass the column's values.")
    if blanks := sum(each is None or each != each for each in ids.tolist()):
        hint = "Fill them in, or leave those rows out."
        raise InputError("the client column", "an id in every row", f"{blanks} without", hint)
    return {client: examples[rows] for client, rows in group_rows(ids).items()}


def group_rows(values: Array) -> dict[Any, Array]:
    """Each distinct value, in sorted order, with the rows that hold it, in their own order."""
    distinct, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
    groups = np.split(np.argsort(codes, kind="stable"), np.cumsum(sizes))[:-1]
    return dict(zip(distinct.tolist(), groups, strict=True))


def _checked(examples: Any) -> Examples:
    hint = "Wrap arrays as Examples(x, y); pool clients with Examples.pool(clients.values())."
    return check_kind("examples", examples, (Examples,), hint)


def _shuffle(
    examples: Examples, parts: int, seed: int, name: str = "clients"
) -> tuple[Array, np.random.Generator]:
    """The rows in random order, once it is known that each part can have one."""
    if check_count(name, parts) > len(_checked(examples)):
        expected = f"at most {len(examples)}, the number of examples"
        raise InputError(name, expected, str(parts), "Ask for fewer.")
    rng = np.random.default_rng(check_count("seed", seed, 0))
    return rng.permutation(len(examples)), rng


def _apportion(total: int, shares: Array) -> Array:
    """Whole numbers in proportion to `shares` that add up to `total`."""
    return np.diff(np.rint(np.cumsum(shares) / shares.sum() * total).astype(int), prepend=0)


def _clients_of(examples: Examples, rows_by_client: Iterable[Array]) -> dict[int, Examples]:
    return {client: examples[rows] for client, rows in enumerate(rows_by_client)}
