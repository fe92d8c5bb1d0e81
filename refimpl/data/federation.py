"""All that a run needs to know of its data: clients to train on, and clients to test on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl import seeds
from refimpl.data.cohorts import LazyClients
from refimpl.data.examples import Examples
from refimpl.shapes import Shape


@dataclass(frozen=True)
class Federation:
    train: Mapping[Any, Examples]
    test: Mapping[Any, Examples]
    input_shape: Shape
    classes: int | None  # None where the labels are quantities
    description: str  # with the credit that the data's makers are due
    notes: tuple[str, ...] = ()  # what was done to the data on the way in
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None


def hold_out(
    clients: Mapping[Any, Examples], share: float, seed: int
) -> tuple[Mapping[Any, Examples], Mapping[Any, Examples]]:
    """Each client's examples as a training part and a test part, still read on demand."""

    def part(client: Any, testing: bool) -> Examples:
        examples = clients[client]
        return examples[held_rows(client, len(examples), share, seed) == testing]

    train = LazyClients(clients, lambda client: part(client, testing=False))
    return train, LazyClients(clients if share else (), lambda client: part(client, testing=True))


def held_rows(client: Any, size: int, share: float, seed: int) -> Any:
    """A mask of a client's test rows. At least one row stays for training."""
    rng = np.random.default_rng(seeds.derive(seed, client, "test"))
    # Rounding up or down at random keeps the share right over many tiny clients.
    return rng.permutation(size) < min(int(size * share + rng.random()), size - 1)
