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


def to_examples(dataset: Any) -> Examples:
    """All of a dataset's examples as two arrays, whether or not it is batched."""
    x_spec, y_spec = _pair(dataset.element_spec)
    # Only unbatched examples can have a label without axes, or of another length than x.
    first_axes = [spec.shape.as_list()[:1] for spec in (x_spec, y_spec)]
    batched = first_axes[0] == first_axes[1] != []
    batches = to_batches(dataset if batched else dataset.batch(1024))
    if batches:
        return Examples(*map(np.concatenate, zip(*batches, strict=True)))
    shapes = [(0, *spec.shape[int(batched) :]) for spec in (x_spec, y_spec)]
    return Examples(
        *(
            np.zeros(shape, spec.dtype.as_numpy_dtype)
            for shape, spec in zip(shapes, (x_spec, y_spec), strict=True)
        )
    )


def to_clients(
    client_data: Any,
    ids: Iterable[str] | None = None,
    preprocess: Callable[[Any], Any] = lambda dataset: dataset,
) -> dict[str, Examples]:
    """Each client of a `tff.simulation.datasets.ClientData`, or only `ids`, as arrays."""
    return {
        client: to_examples(preprocess(client_data.create_tf_dataset_for_client(client)))
        for client in (client_data.client_ids if ids is None else ids)
    }
