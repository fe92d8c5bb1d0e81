"""A sheet as inputs, labels and owners, encoded once for all clients."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from refimpl.data.choices import Choices, option, some
from refimpl.data.clients import About, Feature
from refimpl.data.examples import Examples
from refimpl.data.grouping import Owners, Rows
from refimpl.data.labels import count_classes
from refimpl.data.tables import kinds
from refimpl.data.tables.categories import Categories, categorize, category_key
from refimpl.data.tables.sheet import Sheet
from refimpl.errors import InputError
from refimpl.weights import Array

MAX_INPUT_VALUES = 2**30  # rows × inputs: 4 GiB
_FEW_CLASSES = 20  # more may be a quantity in whole units, which the user should hear of


@dataclass(frozen=True)
class Encoder:
    """With `like`, columns and categories are those of data that was read before."""

    sheet: Sheet
    choices: Choices
    like: About | None
    notes: list[str] = field(default_factory=list)

    def rows(self, owners: Owners | None) -> Rows:
        sheet, vital = self.sheet, {}
        label = sheet.require(self.choices.label, "label")
        if client := self.choices.client and sheet.find(self.choices.client):
            owners = self._owners(client)
            vital[client] = owners.codes < 0
        y, class_names = self._labels(label)
        vital[label] = np.isnan(y)
        columns = dict(self._feature(name) for name in self._feature_columns(label, client))
        gaps = {feature.column: np.isnan(values) for feature, values in columns.items()}
        examples = Examples(self._inputs(columns), y)
        return Rows(
            sheet.where, examples, owners, gaps, vital, class_names, tuple(columns), self.notes
        )

    def _owners(self, name: str) -> Owners:
        found = self._categories(name)
        numbered = pa.types.is_integer(self.sheet.columns[name].type)
        return Owners([int(id) if numbered else id for id in found.names], found.codes)

    def _labels(self, name: str) -> tuple[Array, tuple[str, ...] | None]:
        known = self.like and self.like.class_names
        if not known and (self.like or self._holds_numbers(name)):
            y = kinds.numbers(self.sheet, name)
            if self.like or set(np.unique(y[~np.isnan(y)])) != {-1, 1}:
                if not self.like and (count := count_classes(y[~np.isnan(y)]) or 0) > _FEW_CLASSES:
                    self.notes.append(f"{name} is taken for class numbers, 0 to {count - 1}.")
                return y.astype(np.float32), None
        found = self._categories(name)
        return self._codes(name, found, known or found.names, strict=True), known or found.names

    def _feature_columns(self, label: str, client: str | None) -> list[str]:
        sheet = self.sheet
        if wanted := self.choices.features:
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
        strict = self.choices.missing == "error"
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
        return name in map(self.sheet.find, self.choices.categorical)

    @cached_property
    def _known(self) -> dict[str | None, Feature]:
        features = (self.like and self.like.features) or ()
        return {self.sheet.find(feature.column): feature for feature in features}
