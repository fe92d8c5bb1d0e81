"""Loaded clients, with what is known about them and how they were read."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from refimpl.data.cohorts import LazyClients
from refimpl.data.examples import Examples
from refimpl.data.read_options import ReadOptions
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.descriptions.shapes import Shape

DEFAULT_CLIENT = "all"  # the one client of data that names none


@dataclass(frozen=True)
class SourceInfo:
    """Where clients came from and how they were read."""

    where: str
    options: ReadOptions
    count_classes: Callable[[], int | None]  # a function, as it may have to read every client
    in_memory: bool = True
    preprocessing: Preprocessing = Preprocessing()  # without the count of classes
    notes: tuple[str, ...] = ()


class Clients(LazyClients[Examples]):
    """A mapping from each client's id to its `Examples`."""

    def __init__(
        self, ids: Iterable[Any], make: Callable[[Any], Examples], info: SourceInfo
    ) -> None:
        super().__init__(ids, make)
        self.info = info

    @cached_property
    def input_shape(self) -> Shape:
        return next((examples.x.shape[1:] for examples in self.values() if len(examples)), ())

    @cached_property
    def label_shape(self) -> Shape:
        return next((examples.y.shape[1:] for examples in self.values() if len(examples)), ())

    @property
    def label_type(self) -> str | None:
        """Where an example has several labels: "sequence", "tags" or "inputs"."""
        return self.info.preprocessing.label_type

    @cached_property
    def classes(self) -> int | None:
        """How many outputs a classifier needs. None where the labels are quantities."""
        return self.info.count_classes()

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The text that each class number stands for, if the labels were text."""
        return self.info.preprocessing.class_names

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The meaning of each column of `x`, if the source was a table."""
        return self.info.preprocessing.feature_names

    @property
    def preprocessing(self) -> Preprocessing:
        """The columns, classes and scaling, for `save_model` to store with a trained model."""
        return replace(self.info.preprocessing, classes=self.classes)

    @property
    def notes(self) -> tuple[str, ...]:
        """Everything that was left out, merged, filled or scaled while reading."""
        return self.info.notes

    def map(self, change: Callable[[Examples], Examples], **info: Any) -> "Clients":
        """The same clients, with `change` applied to each when it is read."""
        return Clients(self, lambda client: change(self[client]), replace(self.info, **info))

    def __repr__(self) -> str:
        count = "1 client" if len(self) == 1 else f"{len(self):,} clients"
        summary = f"<{count} of {self.info.where}, inputs {self.input_shape}>"
        return "\n".join([summary, *self.notes])
