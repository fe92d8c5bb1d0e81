"""Checks on the cohorts and batches that users hand to either backend."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from refimpl.backend import Batch, Cohort
from refimpl.descriptions.layers import Embedding
from refimpl.descriptions.losses import Loss, MeanSquaredError, SparseCategoricalCrossentropy
from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief
from refimpl.weight_reading.holders import as_numbers
from refimpl.weights import Array

_NESTING = (
    "A cohort is a list of clients, and a client a list of batches: [[(x, y)], [(x, y)]]. "
    "refimpl.sample_cohort makes one."
)


def clients_of(cohort: Cohort) -> Iterator[tuple[Hashable, Iterable[Batch]]]:
    """Each client's id and batches, taken from the cohort only when they are asked for."""
    if isinstance(cohort, Mapping):
        return iter(cohort.items())
    if not isinstance(cohort, Iterable):
        raise InputError("cohort", "a list or mapping of clients", brief(cohort), _NESTING)
    return enumerate(cohort)


def check_batches(model: Model, loss: Loss, client: Hashable, batches: Any) -> Iterator[Batch]:
    """The batches in the model's dtype, with class labels as (n,) and others as (n, outputs)."""
    if not isinstance(batches, Iterable):
        raise InputError(f"client {client!r}", "a list of batches", brief(batches), _NESTING)
    for index, batch in enumerate(batches):
        where = f"client {client!r}, batch {index}"
        if isinstance(batch, tuple | list) and len(batch) == 2:
            x, y = batch
        elif isinstance(batch, Mapping) and set(batch) == {"x", "y"}:
            x, y = batch["x"], batch["y"]
        else:
            raise InputError(where, "a pair (x, y)", brief(batch), _NESTING)
        x = check_inputs(f"{where}, x", x, model)
        yield x, _check_labels(f"{where}, y", y, len(x), model, loss)


def check_inputs(where: str, value: Any, model: Model) -> Array:
    x = as_numbers(where, value)
    if x.shape[1:] != model.input_shape:
        sizes = ", ".join(map(str, model.input_shape))
        hint = f"Reshape it, as in x.reshape(-1, {sizes}), or change the model's input_shape."
        raise InputError(where, f"shape (n, {sizes})", str(x.shape), hint)
    if isinstance(first := model.layers[0], Embedding):
        _check_indices(where, x, first.input_dim, "Raise the Embedding's input_dim, or renumber.")
    return np.ascontiguousarray(x, model.input_dtype)


def _check_labels(where: str, value: Any, rows: int, model: Model, loss: Loss) -> Array:
    y = as_numbers(where, value)
    (outputs,) = model.output_shape
    sparse = isinstance(loss, SparseCategoricalCrossentropy)
    width = 1 if sparse else outputs
    if y.shape != (rows, width) and not (width == 1 and y.shape == (rows,)):
        expected = f"shape {(rows,) if width == 1 else (rows, width)} for {type(loss).__name__}"
        hint = (
            "Give one label a row: class numbers for SparseCategoricalCrossentropy, "
            "one value an output for the other losses."
        )
        raise InputError(where, expected, str(y.shape), hint)
    if sparse:
        hint = f"The model has {outputs} outputs; number the classes from 0, or add outputs."
        _check_indices(where, y, outputs, hint)
        return y.reshape(rows).astype(np.int32, copy=False)
    if not isinstance(loss, MeanSquaredError) and (outside := y[(y < 0) | (y > 1)]).size:
        hint = "For class numbers, use SparseCategoricalCrossentropy."
        raise InputError(where, "labels from 0 to 1", brief(outside[0]), hint)
    return y.reshape(rows, width).astype(model.dtype, copy=False)


def _check_indices(where: str, values: Array, count: int, hint: str) -> None:
    usable = (values >= 0) & (values < count)
    if values.dtype.kind == "f":
        usable &= values == np.floor(values)
    if np.count_nonzero(usable) < values.size:
        found = f"{values[~usable][0]} in row {np.argwhere(~usable)[0][0]}"
        raise InputError(where, f"whole numbers from 0 to {count - 1}", found, hint)
