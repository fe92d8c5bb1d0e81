"""How a source's values became a model's inputs and labels, so that it can be done again."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

# A class for each step, a 0 or 1 for each tag, and an autoencoder's own inputs.
SEVERAL_LABELS = ("sequence", "tags", "inputs")


@dataclass(frozen=True)
class Feature:
    """A table's column in `x`: one number, or a 0 or 1 for each of its categories."""

    column: str
    categories: tuple[str, ...] | None = None

    @property
    def names(self) -> list[str]:
        if self.categories is None:
            return [self.column]
        return [f"{self.column}={category}" for category in self.categories]


@dataclass(frozen=True)
class Scaling:
    """x → (x − center) / spread, and the same for a label that is a quantity.

    `center` and `spread` hold one number for all inputs, or one for each.
    """

    center: tuple[float, ...] = (0.0,)
    spread: tuple[float, ...] = (1.0,)
    label_center: float = 0.0
    label_spread: float = 1.0
    pixel_max: float | None = None  # 255 or 1, if the inputs are pixels that are scaled

    @property
    def changes_inputs(self) -> bool:
        return (self.center, self.spread) != (Scaling.center, Scaling.spread)

    @property
    def changes_labels(self) -> bool:
        return (self.label_center, self.label_spread) != (0, 1)


@dataclass(frozen=True)
class Preprocessing:
    """What an exported model records of its training data. Only tables have columns."""

    features: tuple[Feature, ...] | None = None
    label: str | None = None  # the label's column
    categorical: tuple[str, ...] = ()  # the columns whose values are taken exactly as written
    classes: int | None = None  # None where the label is a quantity
    class_names: tuple[str, ...] | None = None
    means: tuple[float, ...] | None = None  # of each input before scaling, to fill missing cells
    scaling: Scaling = Scaling()
    label_type: str | None = None  # one of SEVERAL_LABELS; None for one class or quantity

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The meaning of each column of `x`."""
        return tuple(name for feature in self.features or () for name in feature.names) or None

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Preprocessing":
        """Raises ValueError, TypeError or KeyError for anything that `to_json` does not write."""
        features = tuple(
            Feature(str(each["column"]), _texts(each["categories"]))
            for each in data["features"] or ()
        )
        if (label_type := data.get("label_type")) not in (None, *SEVERAL_LABELS):
            raise ValueError(f"labels of the unknown type {label_type!r}")
        return Preprocessing(
            features=features or None,
            label=None if data["label"] is None else str(data["label"]),
            categorical=_texts(data["categorical"]) or (),
            classes=None if data["classes"] is None else int(data["classes"]),
            class_names=_texts(data["class_names"]),
            means=None if data["means"] is None else _numbers(data["means"]),
            scaling=_scaling(data["scaling"]),
            label_type=label_type,
        )


def _scaling(data: dict[str, Any]) -> Scaling:
    center = _numbers(data["center"])
    spread = _numbers(data["spread"])
    label_center, label_spread = _numbers([data["label_center"], data["label_spread"]])
    if len(center) != len(spread) or not (spread and all(spread) and label_spread):
        raise ValueError("each center needs a spread other than 0")
    pixel_max = None if data["pixel_max"] is None else float(data["pixel_max"])
    return Scaling(center, spread, label_center, label_spread, pixel_max)


def _texts(values: list[str] | None) -> tuple[str, ...] | None:
    return None if values is None else tuple(map(str, values))


def _numbers(values: list[float]) -> tuple[float, ...]:
    if not all(map(math.isfinite, values)):
        raise ValueError("a number is not finite")
    return tuple(map(float, values))
