"""A cohort, checked and put into the form that TFF's processes take."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl import seeds
from refimpl.backend import Cohort
from refimpl.batch_checks import check_batches, clients_of
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError
from tff_backend.tff_models import takes_seed

_CLIENTS_AT_ONCE = 16  # gathering updates copies all the earlier ones for each further client
_MAX_MIB = 100  # TFF's own limit on one client's serialized dataset


@dataclass(frozen=True)
class Feed:
    """One client's batches as a dataset, and what the backend must know about them."""

    client: Hashable
    examples: int
    has_nan_or_empty_batch: bool
    dataset: tf.data.Dataset | list[Any]  # an empty list for a client without batches

    def weight(self, weighting: str) -> int:
        """What TFF will give this client, unless it drops it."""
        return self.examples if weighting == "examples" else 1


def feeds(recipe: Recipe, round_number: int, cohort: Cohort) -> Iterator[Feed]:
    for client, given in clients_of(cohort):
        batches: list[Any] = list(check_batches(recipe.model, recipe.loss, client, given))
        if (size := sum(x.nbytes + y.nbytes for x, y in batches) / 2**20) > _MAX_MIB - 0.1:
            hint = "TFF takes no more; use fewer epochs, or the NumPy backend, which has no limit."
            raise InputError(f"client {client!r}", f"under {_MAX_MIB} MiB", f"{size:.0f} MiB", hint)
        has_nan_or_empty_batch = any(not len(x) or np.isnan(x.min()) for x, _ in batches)
        if any(map(takes_seed, recipe.model.layers)):
            seed = seeds.derive(recipe.seed, round_number, client)
            batches = [
                ((x, np.array([seeds.derive(seed, index)], np.int64)), y)
                for index, (x, y) in enumerate(batches)
            ]
        yield Feed(
            client, sum(len(y) for _, y in batches), has_nan_or_empty_batch, to_dataset(batches)
        )


def in_groups(clients: Iterable[Feed]) -> Iterator[list[Feed]]:
    remaining = iter(clients)
    while group := list(itertools.islice(remaining, _CLIENTS_AT_ONCE)):
        yield group


def to_dataset(batches: Sequence[Any]) -> tf.data.Dataset | list[Any]:
    """Batches of any sizes, for TFF. Given a list, TFF itself allows only the last to differ."""
    runs = [
        tf.data.Dataset.from_tensor_slices(tf.nest.map_structure(lambda *a: np.stack(a), *run))
        for _, run in itertools.groupby(batches, key=_shapes)
    ]
    return _concatenate(runs) if runs else []


def _shapes(batch: Any) -> list[tuple[int, ...]]:
    return [np.shape(array) for array in tf.nest.flatten(batch)]


def _concatenate(datasets: list[tf.data.Dataset]) -> tf.data.Dataset:
    """As a balanced tree: a chain of many would overflow TensorFlow's stack."""
    middle = len(datasets) // 2
    if not middle:
        return datasets[0]
    return _concatenate(datasets[:middle]).concatenate(_concatenate(datasets[middle:]))
