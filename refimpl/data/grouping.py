"""Groups rows into clients, after dropping or refusing those with missing values."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl.data.clients import DEFAULT_CLIENT, Clients, SourceInfo
from refimpl.data.examples import Examples
from refimpl.data.labels import count_all_classes, tidy_labels
from refimpl.data.read_options import ReadOptions, name_list, option
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.errors import InputError
from refimpl.weights import Array


@dataclass(frozen=True)
class ClientColumn:
    """Row i belongs to the client `ids[codes[i]]`, or to none if its code is -1."""

    ids: list[Any]
    codes: Array

    @staticmethod
    def of_sizes(sizes: Mapping[Any, int]) -> "ClientColumn":
        """For rows that lie one client after the other."""
        return ClientColumn(list(sizes), np.repeat(np.arange(len(sizes)), list(sizes.values())))

    def count(self, rows: Array) -> Array:
        """How many of the marked rows each client has."""
        return np.bincount(self.codes[rows & (self.codes >= 0)], minlength=len(self.ids))


@dataclass(frozen=True)
class Rows:
    """What a reader found. The two mappings mark, by column, the rows that lack a value."""

    where: str
    examples: Examples
    client_column: ClientColumn | None
    missing_features: Mapping[str, Array]
    missing_required: Mapping[str, Array]  # the label and the client, which cannot be filled in
    preprocessing: Preprocessing
    notes: list[str] = field(default_factory=list)


def group(rows: Rows, options: ReadOptions) -> Clients:
    one_client = {DEFAULT_CLIENT: len(rows.examples)}
    client_column = rows.client_column or ClientColumn.of_sizes(one_client)
    kept, notes = _rows_to_keep(rows, client_column, options.missing)
    if not kept.any():
        hint = " ".join(notes) or "Check that the export finished."
        found = "none that is complete" if notes else "none"
        raise InputError(rows.where, "at least one example", found, hint)
    sizes = client_column.count(kept)
    before = client_column.count(np.ones_like(kept))
    if emptied := [client_column.ids[code] for code in np.flatnonzero((sizes == 0) & (before > 0))]:
        notes.append(f"These clients have no rows left: {name_list(emptied)}.")
    x = rows.examples.x
    y = tidy_labels(rows.where, rows.examples.y[kept], options.label_type)
    positions = np.flatnonzero(kept)
    order = np.argsort(client_column.codes[kept], kind="stable")
    members = dict(zip(client_column.ids, np.split(order, np.cumsum(sizes)[:-1]), strict=True))
    names = rows.preprocessing.class_names
    classes = len(names) if names else count_all_classes([y], options.label_type)
    info = SourceInfo(
        rows.where,
        options,
        lambda: classes,
        preprocessing=rows.preprocessing,
        notes=(*rows.notes, *notes),
    )
    return Clients(members, lambda id: Examples(x[positions[members[id]]], y[members[id]]), info)


def _rows_to_keep(rows: Rows, client_column: ClientColumn, missing: str) -> tuple[Array, list[str]]:
    """The rows to keep. Those that `missing="fill"` keeps hold NaN until they are scaled."""
    features = {name: marks for name, marks in rows.missing_features.items() if marks.any()}
    required = {name: marks for name, marks in rows.missing_required.items() if marks.any()}
    if missing == "error" and (features or required):
        raise _missing_error(rows, client_column, required | features)
    dropped = np.zeros(len(rows.examples), bool)
    reasons = required if missing == "fill" else required | features
    for marks in reasons.values():
        dropped |= marks
    notes = []
    if reasons:
        count = f"{dropped.sum():,} of {dropped.size:,}"
        notes.append(f"Dropped {count} rows that have no value in {name_list(reasons)}.")
    filled = {name: (marks & ~dropped).sum() for name, marks in features.items()}
    if counts := name_list(f"{count:,} in {name}" for name, count in filled.items() if count):
        how = "numbers with the mean, categories with zeros"
        notes.append(f"Filled missing cells ({how}): {counts}.")
    return ~dropped, notes


def _missing_error(
    rows: Rows, client_column: ClientColumn, is_missing: Mapping[str, Array]
) -> InputError:
    def by_client(marked: Array) -> str:
        counts = zip(client_column.ids, client_column.count(marked), strict=True)
        listed = name_list((f"{client} {count:,}" for client, count in counts if count), 8)
        return f" ({listed})" if listed and rows.client_column else ""

    lines = [""]
    for name in list(is_missing)[:20]:
        lines.append(f"  {name}: {is_missing[name].sum():,}{by_client(is_missing[name])}")
    complete = ~np.logical_or.reduce(list(is_missing.values()))
    lines.append(
        f"Pass {option('missing', 'fill')} to use each column's mean, and drop only rows without "
        f"a label or client. Or pass {option('missing', 'drop')}, which keeps {complete.sum():,} "
        f"of {len(complete):,} rows{by_client(complete)}."
    )
    total = sum(marked.sum() for marked in is_missing.values())
    found = f"{total:,} missing, in {len(is_missing)} of the columns"
    return InputError(rows.where, "a value in every cell", found, "\n".join(lines))
