"""Tables as clients: which columns are used, and how they become inputs and labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.data.grouping import ClientColumn, Rows, group
from refimpl.data.labels import count_classes
from refimpl.data.read_options import ReadOptions, name_key, name_list, option
from refimpl.data.tables.cells import (
    Categories,
    as_numbers,
    categorize,
    category_key,
    check_categories,
    holds_numbers,
    reason_to_leave_out,
    tidy,
    without_blank_rows,
)
from refimpl.data.tables.csv_files import read_csv
from refimpl.data.tables.sheet import Sheet, from_frame, read_parquet, stack
from refimpl.descriptions.preprocessing import Feature, Preprocessing
from refimpl.errors import InputError
from refimpl.weights import Array

_TOTALS = {"total", "totals", "grand_total", "sum"}

MAX_INPUT_VALUES = 2**30  # rows × inputs: 4 GiB
_FEW_CLASSES = 20  # more may be a quantity in whole units, which the user should hear of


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
    client_column = None if None in sizes else ClientColumn.of_sizes(sizes)
    return group(_Encoder(whole, options, like).rows(client_column), options)


def _read(where: str, client: Any, table: Any, options: ReadOptions) -> Sheet:
    if not isinstance(table, Path):
        return from_frame(where if client is None else f"{where}, client {client!r}", table)
    with table.open("rb") as file:
        parquet = file.read(4) == b"PAR1" or table.suffix.lower() in (".parquet", ".pq")
    return read_parquet(table) if parquet else read_csv(table, options)


def _check_names(sheets: list[Sheet], options: ReadOptions) -> None:
    """Only for a first source: a central test set need not have a client column."""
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
    return tidy(sheet, client, verbatim, options)


def _refuse_total(sheet: Sheet) -> None:
    """A spreadsheet's last row of sums would pass for an example, a class or a client."""
    name, column = next(iter(sheet.columns.items()))
    if pa.types.is_string(column.type) and len(cells := column.drop_null()) > 1:
        last = cells[-1].as_py()
        if name_key(last).rstrip(":") in _TOTALS and last not in cells[:-1].unique().to_pylist():
            place = sheet.place(name, column.index(last).as_py())
            raise InputError(place, "an example", f"a row of totals ({last!r})", "Delete that row.")


@dataclass(frozen=True)
class _Encoder:
    """One-hot encodes categories. With `like`, columns and categories are those of earlier data."""

    sheet: Sheet
    options: ReadOptions
    like: Preprocessing | None
    notes: list[str] = field(default_factory=list)

    def rows(self, client_column: ClientColumn | None) -> Rows:
        sheet = self.sheet
        required = {}
        label = sheet.require(self.options.label, "label")
        if client := self.options.client and sheet.find(self.options.client):
            client_column = self._client_column(client)
            required[client] = client_column.codes < 0
        y, class_names = self._labels(label)
        required[label] = np.isnan(y)
        columns = dict(self._feature(name) for name in self._feature_columns(label, client))
        is_missing = {feature.column: np.isnan(values) for feature, values in columns.items()}
        examples = Examples(self._inputs(columns), y)
        preprocessing = Preprocessing(
            features=tuple(columns),
            label=label,
            categorical=tuple(name for name in sheet.columns if self._verbatim(name)),
            class_names=class_names,
        )
        notes = [*sheet.notes, *self.notes]
        return Rows(
            sheet.where, examples, client_column, is_missing, required, preprocessing, notes
        )

    def _client_column(self, name: str) -> ClientColumn:
        found = self._categories(name)
        numbered = pa.types.is_integer(self.sheet.columns[name].type)
        return ClientColumn([int(id) if numbered else id for id in found.names], found.codes)

    def _labels(self, name: str) -> tuple[Array, tuple[str, ...] | None]:
        """Each row's label as a number, and the classes' names unless the numbers are their own."""
        known = self.like and self.like.class_names
        if self.options.label_type == "quantity" or (self.like and not known):
            return as_numbers(self.sheet, name).astype(np.float32), None
        if not known and self._holds_numbers(name):
            y = as_numbers(self.sheet, name)
            if not self._numbers_are_names(name, np.unique(y[~np.isnan(y)])):
                return y.astype(np.float32), None
        found = self._categories(name)
        return self._codes(name, found, known or found.names, strict=True), known or found.names

    def _numbers_are_names(self, name: str, values: Array) -> bool:
        """Whether labels such as −1 and 1 are classes that have yet to be numbered from 0."""
        classes = count_classes(values)
        if self.options.label_type == "class":
            return classes is None
        if classes and classes > _FEW_CLASSES:
            self.notes.append(
                f"{name} is read as {classes:,} classes. If it is a quantity, pass "
                f"{option('label_type', 'quantity')}."
            )
        return values.tolist() == [-1, 1]

    def _feature_columns(self, label: str, client: str | None) -> list[str]:
        sheet = self.sheet
        if wanted := self.options.features:
            names = [sheet.require(name, "features") for name in wanted]
            if label in names:
                hint = "A model that is shown the answer learns nothing; leave it out."
                raise InputError("features", "columns other than the label", repr(label), hint)
            return names
        names = [name for name in sheet.columns if name not in (label, client)]
        reasons = {
            name: reason
            for name in names
            if not self._verbatim(name)
            and (reason := reason_to_leave_out(name, sheet.columns[name]))
        }
        left_out = name_list(f"{name} ({reason})" for name, reason in reasons.items())
        if len(reasons) == len(names):
            hint = f"Name the inputs with {option('features', 'NAME')}."
            raise InputError(sheet.where, "a column to learn from", left_out or "none", hint)
        if reasons:
            self.notes.append(
                f"These columns were left out: {left_out}. To use one, name it in the features."
            )
        return [name for name in names if name not in reasons]

    def _feature(self, name: str) -> tuple[Feature, Array]:
        """Its numbers, or the positions of its categories, with NaN for missing cells."""
        known = self._known.get(name)
        is_numeric = known.categories is None if known else self._holds_numbers(name)
        if is_numeric:
            return known or Feature(name), as_numbers(self.sheet, name).astype(np.float32)
        if not known and not self._verbatim(name):
            check_categories(self.sheet, name)
        found = self._categories(name)
        feature = known or Feature(name, found.names)
        strict = self.options.missing == "error"
        return feature, self._codes(name, found, feature.categories or (), strict)

    def _inputs(self, columns: dict[Feature, Array]) -> Array:
        widths = [len(feature.names) for feature in columns]
        if (size := len(self.sheet) * sum(widths)) > MAX_INPUT_VALUES:
            widest = list(columns)[int(np.argmax(widths))].column
            expected = f"at most {MAX_INPUT_VALUES:,} input values"
            hint = f"Use fewer rows, or pass {option('ignore', widest)}."
            raise InputError(self.sheet.where, expected, f"{size:,}", hint)
        x = np.zeros((len(self.sheet), sum(widths)), np.float32)
        for start, (feature, values) in zip(np.cumsum([0, *widths]), columns.items(), strict=False):
            if feature.categories is None:
                x[:, start] = values
            else:
                present = np.flatnonzero(~np.isnan(values))
                x[present, start + values[present].astype(int)] = 1
        return x

    def _codes(self, name: str, found: Categories, known: tuple[str, ...], strict: bool) -> Array:
        """Each row's position in `known`. Unless `strict`, a new category counts as missing."""
        verbatim = self._verbatim(name)
        positions = {category_key(text, verbatim): code for code, text in enumerate(known)}
        codes = [positions.get(category_key(text, verbatim), np.nan) for text in found.names]
        if strict and (new := np.flatnonzero(np.isnan(codes))).size:
            place = self.sheet.place(name, int(np.argmax(found.codes == new[0])))
            hint = f"Correct it. In a feature, {option('missing', 'fill')} treats it as missing."
            expected = f"a value of the training data ({name_list(known)})"
            raise InputError(place, expected, repr(found.names[new[0]]), hint)
        return np.array([*codes, np.nan], np.float32)[found.codes]

    def _categories(self, name: str) -> Categories:
        found = categorize(self.sheet, name, self._verbatim(name))
        self.notes.extend(found.notes)
        return found

    def _holds_numbers(self, name: str) -> bool:
        return not self._verbatim(name) and holds_numbers(self.sheet.columns[name])

    def _verbatim(self, name: str) -> bool:
        return name in map(self.sheet.find, self.options.categorical)

    @cached_property
    def _known(self) -> dict[str | None, Feature]:
        features = (self.like and self.like.features) or ()
        return {self.sheet.find(feature.column): feature for feature in features}
