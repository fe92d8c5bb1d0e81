"""Loaded clients, with what is known about them and how they were read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from refimpl.data.choices import Choices
from refimpl.data.cohorts import LazyClients
from refimpl.data.examples import Examples
from refimpl.data.scaling import Scaling
from refimpl.descriptions.shapes import Shape

EVERYONE = "all"  # the one client of data that names none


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
class About:
    """Enough to describe the clients, and to encode a second source in the same way."""

    where: str
    choices: Choices
    count_classes: Callable[[], int | None]  # a function, as it may have to read every client
    in_memory: bool = True
    class_names: tuple[str, ...] | None = None
    features: tuple[Feature, ...] | None = None
    scaling: Scaling | None = None
    notes: tuple[str, ...] = ()


class Clients(LazyClients[Examples]):
    """A mapping from each client's id to its `Examples`."""

    def __init__(self, ids: Iterable[Any], make: Callable[[Any], Examples], about: About) -> None:
        super().__init__(ids, make)
        self.about = about

    @cached_property
    def input_shape(self) -> Shape:
        return next((examples.x.shape[1:] for examples in self.values() if len(examples)), ())

    @cached_property
    def classes(self) -> int | None:
        """How many outputs a classifier needs. None where the labels are quantities."""
        return self.about.count_classes()

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The text that each class number stands for, if the labels were text."""
        return self.about.class_names

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The meaning of each column of `x`, if the source was a table."""
        features = self.about.features or ()
        return tuple(name for feature in features for name in feature.names) or None

    @property
    def notes(self) -> tuple[str, ...]:
        """Everything that was left out, merged, filled or scaled on the way in."""
        return self.about.notes

    def map(self, change: Callable[[Examples], Examples], **about: Any) -> "Clients":
        """The same clients, with `change` applied to each when it is read."""
        return Clients(self, lambda client: change(self[client]), replace(self.about, **about))

    def __repr__(self) -> str:
        summary = f"<{len(self):,} clients of {self.about.where}, inputs {self.input_shape}>"
        return "\n".join([summary, *self.notes])
