"""Clients from one table with a client column, or from one table for each client."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from refimpl.data.clients import Clients
from refimpl.data.grouping import ClientColumn, group
from refimpl.data.read_options import ReadOptions, name_key
from refimpl.data.tables.cells import tidy, without_blank_rows
from refimpl.data.tables.delimited import read_delimited
from refimpl.data.tables.encoding import Encoder
from refimpl.data.tables.sheet import Sheet, stack
from refimpl.data.tables.typed import from_frame, read_parquet
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.errors import InputError

_TOTALS = {"total", "totals", "grand_total", "sum"}


def read_tables(
    where: str, tables: Mapping[Any, Any], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    """`tables` holds paths or DataFrames by client id. The id None stands for no client."""
    if like and like.features:
        options = replace(
            options,
            label=options.label or like.label,
            features=tuple(feature.column for feature in like.features),
            categorical=tuple(dict.fromkeys(options.categorical + like.categorical)),
        )
    found = {client: _read(where, client, table, options) for client, table in tables.items()}
    if like is None:
        _check_names(list(found.values()), options)
    sheets = {client: _prepare(found.pop(client), options) for client in list(found)}
    sizes = {client: len(sheet) for client, sheet in sheets.items()}
    if not any(sizes.values()):
        hint = "Check that the export finished."
        raise InputError(where, "at least one example", "a header without rows", hint)
    whole = stack(where, list(sheets.values()))
    owners = None if None in sizes else ClientColumn.of_sizes(sizes)
    return group(Encoder(whole, options, like).rows(owners), options)


def _read(where: str, client: Any, table: Any, options: ReadOptions) -> Sheet:
    if not isinstance(table, Path):
        return from_frame(where if client is None else f"{where}, client {client!r}", table)
    with table.open("rb") as file:
        parquet = file.read(4) == b"PAR1" or table.suffix.lower() in (".parquet", ".pq")
    return read_parquet(table) if parquet else read_delimited(table, options)


def _check_names(sheets: list[Sheet], options: ReadOptions) -> None:
    """A second source is spared this: a central test set need not say whose its rows are."""
    for sheet in sheets if options.client else ():
        sheet.require(options.client, "client")
    for role in ("ignore", "categorical"):
        for name in getattr(options, role):
            if not any(sheet.find(name) for sheet in sheets):
                sheets[0].require(name, role)


def _prepare(sheet: Sheet, options: ReadOptions) -> Sheet:
    """Only the columns that are wanted, tidied by the conventions of their own file."""
    label = sheet.require(options.label, "label")
    client = options.client and sheet.find(options.client)
    ignored = {sheet.find(name) for name in options.ignore}
    features = [sheet.require(name, "features") for name in options.features] or sheet.columns
    wanted = {label, client} | (set(features) - ignored)
    sheet = without_blank_rows(sheet)
    _refuse_total(sheet)
    sheet = replace(sheet, columns={n: cells for n, cells in sheet.columns.items() if n in wanted})
    verbatim = [name for name in map(sheet.find, options.categorical) if name]
    return tidy(sheet, client, verbatim, options.decimal)


def _refuse_total(sheet: Sheet) -> None:
    """A spreadsheet's last row of sums would pass for an example, a class or a client."""
    name, column = next(iter(sheet.columns.items()))
    if pa.types.is_string(column.type) and len(cells := column.drop_null()) > 1:
        last = cells[-1].as_py()
        if name_key(last).rstrip(":") in _TOTALS and last not in cells[:-1].unique().to_pylist():
            place = sheet.place(name, column.index(last).as_py())
            raise InputError(place, "an example", f"a row of totals ({last!r})", "Delete that row.")
