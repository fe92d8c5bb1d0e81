"""A cohort, checked and put into the form that TFF's processes take."""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl import seeds
from refimpl.backend import Cohort
from refimpl.batch_checks import SAMPLE_WEIGHT, check_batches, clients_of, fields_of
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import Recipe, own_layers
from refimpl.errors import InputError
from refimpl.weights import Array
from tff_backend.tff_models import takes_seed

_CLIENTS_AT_ONCE = 16  # gathering updates copies all the earlier ones for each further client
_MAX_MIB = 100  # TFF's own limit on one client's serialized dataset


@dataclass(frozen=True)
class Feed:
    """One client's batches, and what the backend must know about them."""

    client: Hashable
    examples: int
    has_nan_or_empty_batch: bool
    has_weights: bool
    batches: Sequence[tuple[Any, Array, Array]]  # x, y, and each label's weight

    def dataset(self, weighted: bool) -> tf.data.Dataset | list[Any]:
        """An empty list for a client without batches."""
        return to_dataset([(x, (y, w) if weighted else y) for x, y, w in self.batches])

    def weight(self, weighting: str) -> int:
        """What TFF will give this client, unless it drops it."""
        return self.examples if weighting == "examples" else 1


def feeds(recipe: Recipe, round_number: int, cohort: Cohort) -> Iterator[Feed]:
    for client, given in clients_of(cohort):
        checked = list(check_batches(recipe.model, recipe.loss, client, given))
        arrays = tf.nest.flatten(checked)
        if (size := sum(array.nbytes for array in arrays) / 2**20) > _MAX_MIB - 0.1:
            hint = "TFF takes no more; use fewer epochs, or the NumPy backend, which has no limit."
            raise InputError(f"client {client!r}", f"under {_MAX_MIB} MiB", f"{size:.0f} MiB", hint)
        has_nan_or_empty_batch = any(not len(array) or np.isnan(array.min()) for array in arrays)
        has_weights = any(SAMPLE_WEIGHT in fields_of(x) for x, _ in checked)
        batches = [
            _with_weights_apart(own_layers("TffBackend", recipe), *batch) for batch in checked
        ]
        if any(map(takes_seed, recipe.model.layers)):
            seed = seeds.derive(recipe.seed, round_number, client)
            batches = [
                ((x, np.array([seeds.derive(seed, index)], np.int64)), y, weights)
                for index, (x, y, weights) in enumerate(batches)
            ]
        examples = sum(len(y) for _, y in checked)
        yield Feed(client, examples, has_nan_or_empty_batch, has_weights, batches)


def _with_weights_apart(model: Model, x: Any, y: Array) -> tuple[Any, Array, Array]:
    """Without any, all labels have the weight 1."""
    fields = dict(fields_of(x))
    ones = np.broadcast_to(np.ones((), model.dtype), y.shape[: len(model.output_shape)])
    weights = fields.pop(SAMPLE_WEIGHT, ones)
    inputs = tuple(fields.values())
    return inputs if len(inputs) > 1 else inputs[0], y, weights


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
