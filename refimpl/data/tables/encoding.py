"""A sheet as inputs, labels and owners, encoded once for all clients."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from refimpl.data.examples import Examples
from refimpl.data.grouping import ClientColumn, Rows
from refimpl.data.labels import count_classes
from refimpl.data.read_options import ReadOptions, option, some
from refimpl.data.tables import kinds
from refimpl.data.tables.categories import Categories, categorize, category_key
from refimpl.data.tables.sheet import Sheet
from refimpl.descriptions.preprocessing import Feature, Preprocessing
from refimpl.errors import InputError
from refimpl.weights import Array

MAX_INPUT_VALUES = 2**30  # rows × inputs: 4 GiB
_FEW_CLASSES = 20  # more may be a quantity in whole units, which the user should hear of


@dataclass(frozen=True)
class Encoder:
    """With `like`, columns and categories are those of data that was read before."""

    sheet: Sheet
    options: ReadOptions
    like: Preprocessing | None
    notes: list[str] = field(default_factory=list)

    def rows(self, owners: ClientColumn | None) -> Rows:
        sheet, required = self.sheet, {}
        label = sheet.require(self.options.label, "label")
        if client := self.options.client and sheet.find(self.options.client):
            owners = self._owners(client)
            required[client] = owners.codes < 0
        y, class_names = self._labels(label)
        required[label] = np.isnan(y)
        columns = dict(self._feature(name) for name in self._feature_columns(label, client))
        gaps = {feature.column: np.isnan(values) for feature, values in columns.items()}
        examples = Examples(self._inputs(columns), y)
        preprocessing = Preprocessing(
            features=tuple(columns),
            label=label,
            categorical=tuple(name for name in sheet.columns if self._verbatim(name)),
            class_names=class_names,
        )
        notes = [*sheet.notes, *self.notes]
        return Rows(sheet.where, examples, owners, gaps, required, preprocessing, notes)

    def _owners(self, name: str) -> ClientColumn:
        found = self._categories(name)
        numbered = pa.types.is_integer(self.sheet.columns[name].type)
        return ClientColumn([int(id) if numbered else id for id in found.names], found.codes)

    def _labels(self, name: str) -> tuple[Array, tuple[str, ...] | None]:
        """Each row's label as a number, and the classes' names unless the numbers are their own."""
        known = self.like and self.like.class_names
        if self.options.label_type == "quantity" or (self.like and not known):
            return kinds.numbers(self.sheet, name).astype(np.float32), None
        if not known and self._holds_numbers(name):
            y = kinds.numbers(self.sheet, name)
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
            and (reason := kinds.reason_to_leave_out(name, sheet.columns[name]))
        }
        left_out = some(f"{name} ({reason})" for name, reason in reasons.items())
        if len(reasons) == len(names):
            hint = f"Name the inputs with {option('features', 'NAME')}."
            raise InputError(sheet.where, "a column to learn from", left_out or "none", hint)
        if reasons:
            self.notes.append(f"Left out, unless named as features: {left_out}.")
        return [name for name in names if name not in reasons]

    def _feature(self, name: str) -> tuple[Feature, Array]:
        """Its numbers, or the positions of its categories, with NaN for missing cells."""
        known = self._known.get(name)
        if known.categories is None if known else self._holds_numbers(name):
            return known or Feature(name), kinds.numbers(self.sheet, name).astype(np.float32)
        if not known and not self._verbatim(name):
            kinds.check_categories(self.sheet, name)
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
            hint = f"Mend it. In a feature, {option('missing', 'fill')} treats it as missing."
            expected = f"a value of the training data ({some(known)})"
            raise InputError(place, expected, repr(found.names[new[0]]), hint)
        return np.array([*codes, np.nan], np.float32)[found.codes]

    def _categories(self, name: str) -> Categories:
        found = categorize(self.sheet, name, self._verbatim(name))
        self.notes.extend(found.notes)
        return found

    def _holds_numbers(self, name: str) -> bool:
        return not self._verbatim(name) and kinds.holds_numbers(self.sheet.columns[name])

    def _verbatim(self, name: str) -> bool:
        return name in map(self.sheet.find, self.options.categorical)

    @cached_property
    def _known(self) -> dict[str | None, Feature]:
        features = (self.like and self.like.features) or ()
        return {self.sheet.find(feature.column): feature for feature in features}
