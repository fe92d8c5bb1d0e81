"""All that a run needs of its data: clients to train on, and clients to test on."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl import seeds
from refimpl.data.choices import Choices, option, some
from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.data.labels import class_numbers
from refimpl.data.loading import fit_scaling, scaled, scaled_like, within_memory
from refimpl.data.sources import open_source
from refimpl.data.splits import choose_split, test_split
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.weights import Array

Deal = Callable[[Clients], Mapping[Any, Examples]]  # the clients as found → as they shall be
_CREDITS = {
    "digits": "UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0)",
    "emnist": "Federated EMNIST (collected and labelled by NIST, grouped by writer by LEAF)",
}


@dataclass(frozen=True)
class Federation:
    train: Clients
    test: Clients
    input_shape: Shape
    classes: int | None  # None where the labels are quantities
    description: str  # with the credit that the data's makers are due
    notes: tuple[str, ...] = ()  # what was done to the data on the way in
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None


def load_federation(
    source: str,
    choices: Choices,
    deal: Deal,
    *,
    test_source: str | None = None,
    split: str | None = None,
    holdout: float = 0.2,
    scale: bool = True,
    input_shape: Shape | None = None,
    seed: int = 0,
) -> Federation:
    """Tests on `test_source`, or the source's own test split, or a share of each client."""
    with within_memory(source):
        train, test = _read(source, test_source, split, choices)
        classes = _classes(train, test)
        if were_dealt := (dealt := deal(train)) is not train:
            train = Clients(dealt, dealt.__getitem__, train.about)
        if test is None:
            train, test = hold_out(train, holdout, seed)
        train = scaled(train, fit_scaling(train, scale))  # no test row has a say in this
        test = scaled_like(test, train)
    if source == "digits" and input_shape and math.prod(input_shape) == 28 * 28:
        notes = (*train.notes, "The 8 × 8 digits were enlarged to the model's 28 × 28.")
        train, test = train.map(_enlarge, notes=notes), test.map(_enlarge)
    clients = "1 client" if len(train) == 1 else f"{len(train):,} clients"
    description = (
        f"{_CREDITS.get(source, source)}, {'dealt to' if were_dealt else 'with'} {clients}"
    )
    return _federation(train, test, _final_shape(train, input_shape), classes, description)


def _federation(
    train: Clients, test: Clients, shape: Shape, classes: int | None, description: str
) -> Federation:
    def finish(examples: Examples) -> Examples:
        y = class_numbers(examples.y) if classes else examples.y
        return Examples(examples.x.reshape(len(examples), *shape), examples.y if y is None else y)

    test_notes = [f"Test data: {note}" for note in test.notes if note not in train.notes]
    return Federation(
        train.map(finish),
        test.map(finish),
        shape,
        classes,
        description,
        (*train.notes, *test_notes),
        train.class_names,
        train.feature_names,
    )


def hold_out(clients: Clients, share: float, seed: int) -> tuple[Clients, Clients]:
    """Each client's examples as a training part and a test part, still read on demand."""

    def part(client: Any, testing: bool) -> Examples:
        examples = clients[client]
        return examples[_test_rows(client, len(examples), share, seed) == testing]

    train = Clients(clients, lambda client: part(client, testing=False), clients.about)
    test = Clients(clients if share else (), lambda id: part(id, testing=True), clients.about)
    if share and not any(map(len, test.values())):
        hint = f"Check {option('client', 'NAME')}, or pass --test-data, or --holdout 0."
        expected = "clients with examples to spare for testing"
        raise InputError(clients.about.where, expected, f"{len(clients):,} too small", hint)
    return train, test


def _test_rows(client: Any, size: int, share: float, seed: int) -> Array:
    """At least one row stays for training."""
    rng = np.random.default_rng(seeds.derive(seed, client, "test"))
    # Rounding up or down at random keeps the share right over many tiny clients.
    return rng.permutation(size) < min(int(size * share + rng.random()), size - 1)


def _read(
    source: str, test_source: str | None, split: str | None, choices: Choices
) -> tuple[Clients, Clients | None]:
    readers = open_source(source)
    training = choose_split(source, readers, split)
    train = readers[training](choices, None)
    if test_source is None:
        testing = test_split(readers, training)
    else:
        readers = open_source(test_source)
        testing = choose_split(test_source, readers, test_split(readers, training), side="test")
    return train, readers[testing](choices, train.about) if testing else None


def _classes(train: Clients, test: Clients | None) -> int | None:
    counts = [clients.classes or 0 for clients in (train, test) if clients is not None]
    return max(counts) if all(counts) else None


def _enlarge(digits: Examples) -> Examples:
    """Each pixel becomes 3 × 3, inside a border of 2."""
    tripled = digits.x.repeat(3, axis=1).repeat(3, axis=2)
    return Examples(np.pad(tripled, [(0, 0), (2, 2), (2, 2), (0, 0)]), digits.y)


def _final_shape(clients: Clients, wanted: Shape | None) -> Shape:
    """Grey images get a channel, and 784 values in a row are the 28 × 28 of MNIST's family."""
    stored = clients.input_shape
    if wanted is None:
        return (28, 28, 1) if stored == (784,) else (*stored, 1) if len(stored) == 2 else stored
    sizes = [[size for size in shape if size != 1] for shape in (stored, wanted)]
    # Any other reshaping, such as channels first to last, would scramble the pixels.
    flat = min(map(len, sizes)) <= 1 and math.prod(stored) == math.prod(wanted)
    if sizes[0] != sizes[1] and not flat:
        names = f" ({some(clients.feature_names)})" if clients.feature_names else ""
        hint = f"Choose another model, or other inputs with {option('features', 'NAME')}."
        expected = f"the model's input shape {wanted}"
        raise InputError(clients.about.where, expected, f"{stored}{names}", hint)
    return tuple(wanted)
