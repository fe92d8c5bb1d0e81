"""All that a run needs of its data: clients to train on, and clients to test on."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl import seeds
from refimpl.data import partition as partitions
from refimpl.data.clients import DEFAULT_CLIENT, Clients
from refimpl.data.examples import Examples
from refimpl.data.label_types import with_label_type
from refimpl.data.labels import class_numbers
from refimpl.data.loading import means_for, read_for_model, read_like, within_memory
from refimpl.data.read_options import ReadOptions, name_list, option
from refimpl.data.scaling import check_pixel_range, fit_scaling, is_image, scaled
from refimpl.data.sources import open_source
from refimpl.data.splits import choose_split, test_split
from refimpl.descriptions.layers import Embedding, Rescaling
from refimpl.descriptions.model import Model
from refimpl.descriptions.preprocessing import Preprocessing, Scaling
from refimpl.descriptions.shapes import Shape, values_in
from refimpl.errors import InputError, check_choice
from refimpl.files.exports import has_scaling_layers

PARTITIONS = ("iid", "uneven", "dirichlet", "shards")
DEFAULT_CLIENT_COUNT = 10
_MNIST = (28, 28, 1)
_CREDITS = {
    "digits": "UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0)",
    "emnist": "Federated EMNIST (collected and labelled by NIST, grouped by writer by LEAF)",
}


@dataclass(frozen=True)
class Federation:
    train: Clients
    test: Clients
    classes: int | None  # None where the labels are quantities
    description: str  # with the credit that the data's makers are due

    @property
    def input_shape(self) -> Shape:
        return self.train.input_shape

    @property
    def label_type(self) -> str | None:
        return self.train.label_type

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.train.class_names

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return self.train.feature_names

    @property
    def preprocessing(self) -> Preprocessing:
        return replace(self.train.info.preprocessing, classes=self.classes)

    @property
    def notes(self) -> tuple[str, ...]:
        """What was done to the data while reading it."""
        train = self.train.notes
        return (*train, *(f"Test data: {note}" for note in self.test.notes if note not in train))

    def shape_for(self, wanted: Shape | None) -> Shape:
        """The shape to give the examples: the `wanted` one if they fit it, or the usual one."""
        stored = self.input_shape
        if wanted is None:
            if stored == (math.prod(_MNIST),) and is_image(self.train):
                return _MNIST
            return (*stored, 1) if len(stored) == 2 else stored
        given = wanted
        wanted = tuple(stored[0] if size is None else size for size in given)  # an open length
        sizes = [[size for size in shape if size != 1] for shape in (stored, wanted)]
        # Any other reshaping, such as channels first to last, would scramble the pixels.
        flat = min(map(len, sizes)) <= 1 and math.prod(stored) == math.prod(wanted)
        if sizes[0] != sizes[1] and not flat:
            names = f" ({name_list(self.feature_names)})" if self.feature_names else ""
            hint = f"Choose another model, or other inputs with {option('features', 'NAME')}."
            expected = f"the model's input shape {given}"
            raise InputError(self.train.info.where, expected, f"{stored}{names}", hint)
        return tuple(wanted)

    def labelled_as(self, label_type: str) -> "Federation":
        train = with_label_type(self.train, label_type)
        test = with_label_type(self.test, label_type)
        return replace(self, train=train, test=test, classes=_classes_of(train, test))

    def prepared(
        self, shape: Shape, scaling: Scaling, means: tuple[float, ...] | None, *notes: str
    ) -> "Federation":
        """The clients as a model takes them: filled, scaled, reshaped, and with class numbers."""
        check_pixel_range(self.test, scaling)
        if len(self.input_shape) == 1 < len(shape):
            notes = (f"Each row of {self.input_shape[0]:,} values was reshaped to {shape}.", *notes)

        def reshape(examples: Examples) -> Examples:
            x = examples.x.reshape(len(examples), *shape)
            if self.label_type == "inputs":
                return Examples(x, x)
            numbers = class_numbers(examples.y) if self.classes and not self.label_type else None
            return Examples(x, examples.y if numbers is None else numbers)

        train = scaled(self.train, scaling, means)
        test = scaled(self.test, scaling, means)
        return replace(
            self, train=train.map(reshape, notes=(*train.notes, *notes)), test=test.map(reshape)
        )


@dataclass(frozen=True)
class DataOptions(ReadOptions):
    """The commands' options for data: where it is, how to read it, and how to partition it."""

    data: str = "digits"
    test_data: str | None = None
    split: str | None = None
    scale: bool | None = None  # None scales as the model needs
    clients: int | None = None
    partition: str | None = None
    alpha: float | None = None
    holdout: float = 0.2

    def load(
        self,
        seed: int = 0,
        *,
        model: Model | None = None,
        input_shape: Shape | None = None,
        partition: str = "iid",
    ) -> Federation:
        """The clients that a command gives to a new model, or to an untrained `model`.

        `partition` is for data without clients, where the options name no partition.
        """
        wanted = model.input_shape if model else input_shape
        raw = self.read(seed, input_shape=wanted, partition=partition)
        with within_memory(self.data):
            scaling = fit_scaling(raw.train) if self.may_scale_for(model) else Scaling()
            return raw.prepared(raw.shape_for(wanted), scaling, means_for(raw.train))

    def resuming(self, saved: Mapping[str, Any]) -> "DataOptions":
        """These options with the defaults of the run whose settings were `saved`."""
        defaults = saved.get("defaults", 1)
        # Version 0.1 saved True where the user gave no option.
        if defaults == 1 and self.scale is None and saved.get("scale"):
            return replace(self, defaults=1, scale=True)
        return replace(self, defaults=defaults)

    def may_scale_for(self, model: Model | None) -> bool:
        """Not for a model that scales its own inputs, or that takes token numbers."""
        if self.scale is False:
            return False
        if model is None:
            return True
        takes_raw = any(isinstance(layer, Rescaling | Embedding) for layer in model.layers)
        return not (takes_raw or has_scaling_layers(model))

    def read(
        self,
        seed: int = 0,
        *,
        input_shape: Shape | None = None,
        partition: str = "iid",
        known: Preprocessing | None = None,
    ) -> Federation:
        """Training and test clients before scaling. `known` is what a trained model records."""
        if self.alpha is not None and self.partition != "dirichlet":
            hint = "Add it, or leave --alpha out."
            raise InputError("--alpha", "--partition dirichlet", "another partition", hint)
        with within_memory(self.data):
            train, test = self._read_splits(known)
            classes = _classes_of(train, test)
            partitioned = self._partitioned(train, partition, seed)
            if partitioned is not None:
                train = Clients(partitioned, partitioned.__getitem__, train.info)
            if test is None:
                train, test = _hold_out(train, self.holdout, seed)
        if self.data == "digits" and input_shape and values_in(input_shape) == math.prod(_MNIST):
            note = "The 8 × 8 digits were enlarged to the model's 28 × 28."
            train = train.map(_enlarge, notes=(*train.notes, note))
            test = test.map(_enlarge)
        source = _CREDITS.get(self.data, self.data)
        count = "1 client" if len(train) == 1 else f"{len(train):,} clients"
        description = f"{source}, {'with' if partitioned is None else 'split among'} {count}"
        return Federation(train, test, classes, description)

    def _read_splits(self, known: Preprocessing | None) -> tuple[Clients, Clients | None]:
        """The test clients are those of `test_data`, or of the source's own test split."""
        readers = open_source(self.data)
        training = choose_split(self.data, readers, self.split)
        if known is None:
            train = readers[training](self, None)
        else:
            train = read_for_model(readers[training], self, known)
        if self.test_data is None:
            testing = test_split(readers, training)
        else:
            readers = open_source(self.test_data)
            partner = test_split(readers, training)
            testing = choose_split(self.test_data, readers, partner, side="test")
        return train, read_like(readers[testing], train.info.options, train) if testing else None

    def _partitioned(
        self, found: Clients, default: str, seed: int
    ) -> Mapping[Any, Examples] | None:
        """None where the source's own clients are kept."""
        if list(found) != [DEFAULT_CLIENT] and self.partition is None:
            if self.clients not in (None, len(found)):
                hint = "Leave --clients out, or add --partition to pool them and split them again."
                expected = f"the {len(found):,} clients that {self.data} has"
                raise InputError("--clients", expected, str(self.clients), hint)
            return None
        split = getattr(
            partitions, check_choice("partition", self.partition or default, PARTITIONS)
        )
        settings = {} if self.alpha is None else {"alpha": self.alpha}
        count = self.clients or DEFAULT_CLIENT_COUNT
        return split(Examples.pool(found.values()), count, seed=seed, **settings)


def _classes_of(train: Clients, test: Clients | None) -> int | None:
    counts = [clients.classes or 0 for clients in (train, test) if clients]
    return max(counts) if all(counts) else None


def _hold_out(clients: Clients, fraction: float, seed: int) -> tuple[Clients, Clients]:
    """Each client's examples as a training part and a test part, still read on demand."""

    def part(client: Any, testing: bool) -> Examples:
        examples = clients[client]
        size = len(examples)
        rng = np.random.default_rng(seeds.derive(seed, client, "test"))
        order = rng.permutation(size)
        # Rounding up or down at random keeps the fraction right over many tiny clients.
        held_out = min(int(size * fraction + rng.random()), size - 1)
        return examples[(order < held_out) == testing]

    train = Clients(clients, lambda client: part(client, testing=False), clients.info)
    test_ids = clients if fraction else ()
    test = Clients(test_ids, lambda client: part(client, testing=True), clients.info)
    if fraction and not any(map(len, test.values())):
        hint = f"Check {option('client', 'NAME')}, or pass --test-data, or --holdout 0."
        expected = "clients with examples to spare for testing"
        raise InputError(clients.info.where, expected, f"{len(clients):,} too small", hint)
    return train, test


def _enlarge(digits: Examples) -> Examples:
    """Each pixel becomes 3 × 3, inside a border of 2."""
    tripled = digits.x.repeat(3, axis=1).repeat(3, axis=2)
    return Examples(np.pad(tripled, [(0, 0), (2, 2), (2, 2), (0, 0)]), digits.y)
