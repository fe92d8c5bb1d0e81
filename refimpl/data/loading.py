"""`load_clients`: the one way in for users' data."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from refimpl.data import scaling
from refimpl.data.choices import Choices
from refimpl.data.clients import Clients
from refimpl.data.scaling import Scaling
from refimpl.data.sources import open_source
from refimpl.data.splits import choose_split
from refimpl.errors import InputError, check_kind


def load_clients(
    source: Any,
    client: Any = None,
    label: str | None = None,
    features: Sequence[str] | None = None,
    *,
    ignore: Sequence[str] | None = None,
    categorical: Sequence[str] | None = None,
    missing: str | None = None,
    decimal: str | None = None,
    scale: bool | None = None,
    split: str | None = None,
    like: Clients | None = None,
) -> Clients:
    """A mapping from each client's id to its `Examples`. docs/data.md describes every source.

    `source` is a file, a folder, "digits", "emnist", a DataFrame, a pair (x, y), or a mapping
    from ids to files, DataFrames or pairs. Data that names no clients has the one client "all".

    `client`, `label` and `features` name columns or arrays; beside a pair, `client` holds each
    row's id. By default, the features are all other columns but ids and those to `ignore`.
    `categorical` columns are taken as names, exactly as written, even if they look like numbers.
    `missing` cells are an error, unless this is "fill" or "drop".
    `decimal` is "." or ",", for a table that leaves it open.
    `scale`: None divides uint8 pixels by 255, True also standardizes numeric columns, and False
    leaves every value as it is.
    `split` chooses a part of a source that has several, such as "test".
    `like` takes clients that were loaded before, and encodes this source in the same way.

    >>> import numpy as np
    >>> clients = load_clients((np.eye(3), ["cat", "dog", "cat"]), client=["b", "a", "b"])
    >>> clients["b"].y.tolist(), clients.class_names
    ([0, 0], ('cat', 'dog'))
    """
    named = client is None or isinstance(client, str | int)
    given = {
        "client": client if named else None,
        "label": label,
        "features": features,
        "ignore": ignore,
        "categorical": categorical,
        "missing": missing,
        "decimal": decimal,
    }
    if like is not None:
        check_kind("like", like, (Clients,), "Pass what load_clients returned.")
    base = Choices() if like is None else replace(like.about.choices, decimal=None)
    choices = replace(base, **{name: value for name, value in given.items() if value is not None})
    with within_memory(source):
        readers = open_source(source, None if named else client)
        reader = readers[choose_split(describe(source), readers, split)]
        if like is None:
            clients = reader(choices, None)
            return scaled(clients, fit_scaling(clients, scale))
        return scaled_like(reader(choices, like.about), like)


def fit_scaling(clients: Clients, scale: bool | None) -> Scaling | None:
    about, first = clients.about, next(iter(clients.values()))
    found = None if scale is False else scaling.for_pixels(first.x)
    fill = about.choices.missing == "fill"
    if about.in_memory and not found and (scale or fill):
        found = scaling.fit(clients, scale=bool(scale), fill=fill, table=bool(about.features))
    if about.in_memory and scale and clients.classes is None:
        return scaling.with_quantities(found, clients)
    return found


def scaled(clients: Clients, by: Scaling | None) -> Clients:
    if by is None:
        return clients
    return clients.map(by, scaling=by, notes=(*clients.notes, *by.notes))


def scaled_like(clients: Clients, like: Clients) -> Clients:
    """`clients` under the scaling of `like`, once they are seen to fit it."""
    if clients and clients.input_shape != like.input_shape:
        expected = f"inputs of shape {like.input_shape}, as in {like.about.where}"
        hint = "Store both in the same way."
        raise InputError(clients.about.where, expected, str(clients.input_shape), hint)
    clients = scaled(clients, like.about.scaling)
    if clients.about.choices.missing == "fill" != like.about.choices.missing:
        return clients.map(scaling.fit(like, scale=False, fill=True, table=False) or Scaling())
    return clients


def describe(source: Any) -> str:
    return str(source) if isinstance(source, str) or hasattr(source, "__fspath__") else "the source"


@contextlib.contextmanager
def within_memory(source: Any) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        hint = (
            "Use fewer rows or columns, or TFF's SQLite format, which is read a client at a time."
        )
        raise InputError(describe(source), "data that fits in memory", "more", hint) from error
