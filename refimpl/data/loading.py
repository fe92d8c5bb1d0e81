"""`load_clients`: the one way in for users' data."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from refimpl.data.clients import DEFAULT_CLIENT, Clients
from refimpl.data.read_options import ReadOptions, name_key, name_list, option
from refimpl.data.scaling import byte_scaling, check_pixel_range, fit_means, fit_scaling, scaled
from refimpl.data.sources import Reader, open_source
from refimpl.data.splits import choose_split
from refimpl.descriptions.preprocessing import Preprocessing, Scaling
from refimpl.errors import InputError, check_kind
from refimpl.files.exports import read_record
from refimpl.files.reading import FilePath, looks_like

Column = str | int  # a name, or a position in a file without a header, counted from 1


def load_clients(
    source: object,
    client: Any = None,
    label: Column | None = None,
    features: Sequence[Column] | None = None,
    *,
    ignore: Sequence[Column] | None = None,
    categorical: Sequence[Column] | None = None,
    label_type: Literal["class", "quantity", "sequence", "tags", "inputs"] | None = None,
    missing: Literal["error", "fill", "drop"] | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | None = None,
    scale: bool | None = None,
    split: str | None = None,
    like: Clients | FilePath | None = None,
) -> Clients:
    """A mapping from each client's id to its `Examples`. docs/data.md describes every source.

    `source` is a file, a folder, "digits", "emnist", a DataFrame, a pair (x, y), or a mapping
    from ids to files, DataFrames or pairs. Data that names no clients has the one client "all".

    `client`, `label` and `features` name columns or arrays; beside a pair, `client` holds each
    row's id. By default, the features are all other columns but ids and those to `ignore`.
    The columns of a CSV file without a header are numbered from 1.
    `categorical` columns are taken as names, exactly as written, even if they look like numbers.
    `label_type` says whether labels are classes, quantities for a regression, a class for each
    step of a sequence, a 0 or 1 for each tag, or an autoencoder's own inputs.
    `missing` cells are an error, unless this is "fill" or "drop".
    `decimal` and `header` settle what a CSV file leaves unclear.
    `scale`: None divides uint8 pixels by 255, True scales as the commands do, and False leaves
    every value as it is.
    `split` chooses a part of a source that has several, such as "test".
    `like` takes clients that were loaded before, and encodes this source in the same way. Given
    the path of an exported model, it gives the inputs that `load_model`'s model takes.

    >>> import numpy as np
    >>> clients = load_clients((np.eye(3), ["cat", "dog", "cat"]), client=["b", "a", "b"])
    >>> clients["b"].y.tolist(), clients.class_names
    ([0, 0], ('cat', 'dog'))
    """
    client_is_column = client is None or isinstance(client, str | int)
    arguments = {
        "client": client if client_is_column else None,
        "label": label,
        "features": features,
        "ignore": ignore,
        "categorical": categorical,
        "label_type": label_type,
        "missing": missing,
        "decimal": decimal,
        "header": header,
    }
    given: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    with within_memory(source):
        readers = open_source(source, None if client_is_column else client)
        reader = readers[choose_split(_describe(source), readers, split)]
        if like is None:
            return _load_first(reader, ReadOptions(**given), scale)
        if isinstance(like, str | os.PathLike):
            return _load_for_model(reader, ReadOptions(**given), like)
        check_kind("like", like, (Clients,), "Pass what load_clients returned, or a model's path.")
        # The decimal mark and the header are each file's own.
        inherited = replace(like.info.options, decimal=None, header=None)
        return _load_like(reader, replace(inherited, **given), like)


def _load_first(reader: Reader, options: ReadOptions, scale: bool | None) -> Clients:
    clients = reader(options, None)
    if scale is None:
        scaling = byte_scaling(clients)
    else:
        scaling = fit_scaling(clients) if scale else Scaling()
    return scaled(clients, scaling, means_for(clients))


def _load_like(reader: Reader, options: ReadOptions, like: Clients) -> Clients:
    clients = read_like(reader, options, like)
    known = like.info.preprocessing
    check_pixel_range(clients, known.scaling)
    if known.means is None and options.missing == "fill":
        # The means of `like` are of scaled values, so they are filled in after scaling.
        unfilled = scaled(clients, known.scaling, None)
        filled = scaled(unfilled, Scaling(), fit_means(like))
        return Clients(filled, filled.__getitem__, unfilled.info)
    return scaled(clients, known.scaling, known.means)


def _load_for_model(reader: Reader, options: ReadOptions, path: FilePath) -> Clients:
    if (record := read_record(path)) is None:
        hint = "Save it with `refimpl train --save`, or with save_model(..., preprocessing=)."
        found = f"{looks_like(path)} that records none"
        raise InputError(str(path), "a model with its columns and scaling", found, hint)
    clients = read_for_model(reader, options, record.preprocessing)
    scaling = Scaling() if record.model else record.preprocessing.scaling
    return scaled(clients, scaling, record.preprocessing.means or means_for(clients))


def read_like(reader: Reader, options: ReadOptions, like: Clients) -> Clients:
    """A second source, with the columns and classes of the first, and not yet scaled."""
    if like.info.in_memory and like.classes is None and not like.label_type:
        options = replace(options, label_type=options.label_type or "quantity")
    clients = reader(options, like.info.preprocessing)
    if clients and clients.input_shape != like.input_shape:
        expected = f"inputs of shape {like.input_shape}, as in {like.info.where}"
        hint = "Store both in the same way."
        raise InputError(clients.info.where, expected, str(clients.input_shape), hint)
    return clients


def read_for_model(reader: Reader, options: ReadOptions, known: Preprocessing) -> Clients:
    """A source with the columns and classes that a model was trained on, and not yet scaled."""
    label_type = known.label_type or ("class" if known.classes else "quantity")
    if options.label_type not in (None, label_type):
        expected = f"{label_type}, which the model was trained to predict"
        raise InputError("--label-type", expected, str(options.label_type), "Leave it out.")
    clients = reader(replace(options, label_type=label_type), known)
    _check_options_took_effect(options, clients, known)
    check_pixel_range(clients, known.scaling)
    if known.classes is None:
        return clients
    classes = max(known.classes, clients.classes or 0)
    return Clients(
        clients, clients.__getitem__, replace(clients.info, count_classes=lambda: classes)
    )


def _check_options_took_effect(
    options: ReadOptions, clients: Clients, known: Preprocessing
) -> None:
    if options.client and list(clients) == [DEFAULT_CLIENT]:
        hint = f"Check {option('client', options.client)}, or leave it out."
        raise InputError(clients.info.where, f"a column {options.client!r}", "none", hint)
    columns = [feature.column for feature in known.features or ()]
    if (
        columns
        and options.features
        and {*map(name_key, options.features)} != {*map(name_key, columns)}
    ):
        expected = f"the columns that the model was trained on ({name_list(columns)})"
        raise InputError("--features", expected, name_list(options.features), "Leave it out.")


def means_for(clients: Clients) -> tuple[float, ...] | None:
    """The inputs' means where they may be needed: to fill now, or in a later file of a table."""
    info = clients.info
    needed = info.options.missing == "fill" or info.preprocessing.features is not None
    return fit_means(clients) if needed and info.in_memory else None


def _describe(source: object) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the source"


@contextlib.contextmanager
def within_memory(source: object) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        hint = (
            "Use fewer rows or columns, or TFF's SQLite format, which is read a client at a time."
        )
        raise InputError(_describe(source), "data that fits in memory", "more", hint) from error
