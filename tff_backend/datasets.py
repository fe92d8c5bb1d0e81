"""Converts between TFF's datasets, `ClientData` and batches, and pairs of NumPy arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.backend import Batch
from refimpl.batch_checks import find_x_and_y, read_batches, split_batch
from refimpl.data.examples import Examples
from refimpl.errors import InputError, brief

_READ_BATCH_SIZE = 1024  # reading an unbatched dataset one example at a time is slow


def to_batches(dataset: tf.data.Dataset | Iterable[Batch]) -> list[Batch]:
    """One pass over a batched `tf.data.Dataset`, or a list of batches: a client for any backend."""
    return list(read_batches("dataset", dataset))


def to_examples(dataset: tf.data.Dataset, *, batched: bool | None = None) -> Examples:
    """All of a dataset's examples as two arrays. Its shapes usually tell if it is `batched`."""
    specs = split_batch("dataset", dataset.element_spec)
    if isinstance(specs[0], Mapping):
        hint = "For several inputs or sample weights, batch the dataset and use to_batches."
        raise InputError("dataset", "one array as x", f"the fields {brief(list(specs[0]))}", hint)
    if batched is None:
        x_rows, y_rows = (spec.shape.as_list()[:1] for spec in specs)
        batched = x_rows == y_rows == [None]
        if x_rows == y_rows and x_rows not in ([], [None]):
            found = f"x and y that both start with a size of {x_rows[0]}"
            hint = "Say which with batched=True or batched=False."
            raise InputError("dataset", "plainly batches or plainly examples", found, hint)
    if batches := to_batches(dataset if batched else dataset.batch(_READ_BATCH_SIZE)):
        return Examples.pool(Examples(*batch) for batch in batches)

    def no_rows(spec: tf.TensorSpec) -> np.ndarray:
        example_shape = spec.shape[1:] if batched else spec.shape
        return np.zeros((0, *example_shape), spec.dtype.as_numpy_dtype)

    return Examples(*map(no_rows, specs))


def to_clients(
    client_data: tff.simulation.datasets.ClientData,
    ids: Iterable[str] | None = None,
    preprocess: Callable[[tf.data.Dataset], tf.data.Dataset] = lambda dataset: dataset,
    *,
    batched: bool | None = None,
) -> dict[str, Examples]:
    """Each client of a `tff.simulation.datasets.ClientData`, or only `ids`, as arrays."""
    return {
        client: to_examples(
            preprocess(client_data.create_tf_dataset_for_client(client)), batched=batched
        )
        for client in (client_data.client_ids if ids is None else ids)
    }


def split_spec(spec: Any) -> tuple[tf.TensorSpec, tf.TensorSpec]:
    """The parts of a model's `input_spec` for x and y. If their names do not tell, x is first."""
    leaves = tf.nest.flatten(spec)
    if len(leaves) != 2 or not all(isinstance(leaf, tf.TensorSpec) for leaf in leaves):
        hint = "Only models with one input and one label can be inspected."
        raise InputError("input_spec", "two TensorSpecs, x and y", brief(spec), hint)
    return _split_declared(spec)


@tf.autograph.experimental.do_not_convert  # it is plain Python, which AutoGraph would mistranslate
def pack_batch(spec: Any, x: tf.Tensor, y: tf.Tensor) -> Any:
    """x and y in the structure of a model's `input_spec`."""
    x_position, _ = _split_declared(tf.nest.pack_sequence_as(spec, [0, 1]))
    return tf.nest.pack_sequence_as(spec, [x, y] if x_position == 0 else [y, x])


def _split_declared(structure: Any) -> tuple[Any, Any]:
    if isinstance(structure, Mapping) and not find_x_and_y(structure):
        structure = tuple(structure.values())
    return split_batch("input_spec", structure)
