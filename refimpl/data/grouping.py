"""Rows in memory become clients: incomplete rows are settled, and labels get their final form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refimpl.data.clients import DEFAULT_CLIENT, Clients, SourceInfo
from refimpl.data.examples import Examples
from refimpl.data.labels import count_all_classes, tidy_labels
from refimpl.data.read_options import ReadOptions, option, some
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
    """What a reader found. The gaps mark, by column, the rows that lack a value."""

    where: str
    examples: Examples
    owners: ClientColumn | None
    feature_gaps: Mapping[str, Array]
    required_gaps: Mapping[str, Array]  # in the label or the client, which nothing can stand in for
    preprocessing: Preprocessing
    notes: list[str] = field(default_factory=list)


def group(rows: Rows, options: ReadOptions) -> Clients:
    owners = rows.owners or ClientColumn.of_sizes({DEFAULT_CLIENT: len(rows.examples)})
    kept, notes = _settle_gaps(rows, owners, options.missing)
    if not kept.any():
        hint = f"Try {option('missing', 'fill')}." if notes else "Check that the export finished."
        found = "none that is complete" if notes else "none"
        raise InputError(rows.where, "at least one example", found, hint)
    sizes, before = owners.count(kept), owners.count(np.ones_like(kept))
    if emptied := [owners.ids[code] for code in np.flatnonzero((sizes == 0) & (before > 0))]:
        notes.append(f"These clients have no rows left: {some(emptied)}.")
    x = rows.examples.x
    y = tidy_labels(rows.where, rows.examples.y[kept], options.label_type)
    positions = np.flatnonzero(kept)
    order = np.argsort(owners.codes[kept], kind="stable")
    members = dict(zip(owners.ids, np.split(order, np.cumsum(sizes)[:-1]), strict=True))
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


def _settle_gaps(rows: Rows, owners: ClientColumn, missing: str) -> tuple[Array, list[str]]:
    """The rows to keep. Those that `missing="fill"` keeps hold NaN until they are scaled."""
    features = {name: gaps for name, gaps in rows.feature_gaps.items() if gaps.any()}
    required = {name: gaps for name, gaps in rows.required_gaps.items() if gaps.any()}
    if missing == "error" and (features or required):
        raise _gap_error(rows, owners, required | features)
    dropped = np.zeros(len(rows.examples), bool)
    reasons = required if missing == "fill" else required | features
    for gaps in reasons.values():
        dropped |= gaps
    notes = []
    if reasons:
        notes.append(
            f"Dropped {dropped.sum():,} of {dropped.size:,} rows for lack of {some(reasons)}."
        )
    filled = {name: (gaps & ~dropped).sum() for name, gaps in features.items()}
    if counts := [f"{name} {count:,}" for name, count in filled.items() if count]:
        notes.append(f"Missing cells became the mean, or no category: {some(counts)}.")
    return ~dropped, notes


def _gap_error(rows: Rows, owners: ClientColumn, gaps: Mapping[str, Array]) -> InputError:
    def by_client(marked: Array) -> str:
        counts = zip(owners.ids, owners.count(marked), strict=True)
        return some((f"{client} {count:,}" for client, count in counts if count), 8)

    lines = []
    for name in list(gaps)[:20]:
        clients = rows.owners and by_client(gaps[name])
        lines.append(f"  {name}: {gaps[name].sum():,}" + (f" ({clients})" if clients else ""))
    complete = ~np.logical_or.reduce(list(gaps.values()))
    total = sum(marked.sum() for marked in gaps.values())
    hint = (
        "\n" + "\n".join(lines) + "\n"
        f"Pass {option('missing', 'fill')} to use each column's mean, and drop only rows without "
        f"a label or client. Or pass {option('missing', 'drop')}, which keeps {complete.sum():,} "
        f"of {len(complete):,} rows"
        + (f" ({by_client(complete) or 'none'})." if rows.owners else ".")
    )
    found = f"{total:,} missing, in {len(gaps)} of the columns"
    return InputError(rows.where, "a value in every cell", found, hint)
