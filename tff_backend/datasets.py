"""TFF's datasets and `ClientData` as NumPy arrays."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.backend import Batch
from refimpl.data.examples import Examples
from refimpl.errors import InputError

_FIELD_NAMES = [("x", "y"), ("pixels", "label"), ("image", "label")]


def _pair(element: Any) -> tuple[Any, Any]:
    element = element._asdict() if hasattr(element, "_asdict") else element
    if isinstance(element, Mapping):
        for x, y in _FIELD_NAMES:
            if x in element and y in element:
                return element[x], element[y]
    elif isinstance(element, tuple | list) and len(element) == 2:
        return element[0], element[1]
    found = (
        f"the fields {list(element)}" if isinstance(element, Mapping) else type(element).__name__
    )
    hint = "Pick the two with dataset.map(lambda e: (e['features'], e['target']))."
    raise InputError("dataset", "elements (x, y), or fields named x and y", found, hint)


def to_batches(dataset: Any) -> list[Batch]:
    """One pass over a batched `tf.data.Dataset`, or a list of batches: a client for any backend."""
    if isinstance(dataset, tf.data.Dataset):
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            hint = "Give repeat() a count, or add take()."
            raise InputError("dataset", "a dataset that ends", "an endless one", hint)
        dataset = dataset.as_numpy_iterator()
    return [(np.asarray(x), np.asarray(y)) for x, y in map(_pair, dataset)]


def to_examples(dataset: Any, *, batched: bool | None = None) -> Examples:
    """All of a dataset's examples as two arrays. Its shapes usually tell if it is `batched`."""
    specs = _pair(dataset.element_spec)
    if batched is None:
        x_rows, y_rows = (spec.shape.as_list()[:1] for spec in specs)
        batched = x_rows == y_rows == [None]
        if x_rows == y_rows and x_rows not in ([], [None]):
            found = f"x and y that both start with a size of {x_rows[0]}"
            hint = "Say which with batched=True or batched=False."
            raise InputError("dataset", "plainly batches or plainly examples", found, hint)
    if batches := to_batches(dataset if batched else dataset.batch(1024)):
        return Examples.pool(Examples(*batch) for batch in batches)
    return Examples(
        *(np.zeros((0, *s.shape[int(batched) :]), s.dtype.as_numpy_dtype) for s in specs)
    )


def to_clients(
    client_data: Any,
    ids: Iterable[str] | None = None,
    preprocess: Callable[[Any], Any] = lambda dataset: dataset,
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
