"""The one reader of the cohorts and batches that users hand over, and their checks against a model.

A cohort is a list or mapping of clients. A client is any iterable of batches, such as a list or a
batched `tf.data.Dataset`. A batch is a pair (x, y), or a mapping or named tuple with such fields.
A third part, or a field `sample_weight`, travels on in x: that becomes a mapping with such a key.
"""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refimpl.backend import Batch, Cohort
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.losses import Loss, SparseCategoricalCrossentropy
from refimpl.descriptions.model import Model, ModelInput
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError, brief
from refimpl.weight_reading.holders import as_numbers, from_tensor
from refimpl.weights import Array

_NESTING = (
    "A cohort is a list of clients, and a client a list of batches: [[(x, y)], [(x, y)]]. "
    "refimpl.sample_cohort makes one."
)
_PICK = "Pick the two, as in dataset.map(lambda e: (e['features'], e['outcome']))."
_ENDLESS = -1  # tf.data.INFINITE_CARDINALITY

# In order of preference. TFF's own datasets say "pixels" or "image", and "label".
_INPUT_NAMES = ("x", "pixels", "image")
_LABEL_NAMES = ("y", "label", "labels", "target", "targets")
# Further fields, such as an id, are ignored; but not one such as FedJAX's __mask__.
_CHANGES_THE_LOSS = re.compile("weight|mask")
SAMPLE_WEIGHT = "sample_weight"


def clients_of(cohort: Cohort) -> Iterator[tuple[Hashable, Iterable[Batch]]]:
    """Each client's id and batches, taken from the cohort only when they are asked for."""
    if isinstance(cohort, Mapping):
        return iter(cohort.items())
    if not isinstance(cohort, Iterable):
        raise InputError("cohort", "a list or mapping of clients", brief(cohort), _NESTING)
    return enumerate(cohort)


def iterate_batches(where: str, client: Any) -> Iterator[Any]:
    """A client's batches, each in the form that it was given."""
    if is_dataset(client):
        if client.cardinality() == _ENDLESS:
            hint = "Give repeat() a count, or add take()."
            raise InputError(where, "a dataset that ends", "an endless one", hint)
        return client.as_numpy_iterator()
    if not isinstance(client, Iterable):
        raise InputError(where, "a list of batches", brief(client), _NESTING)
    return iter(client)


def read_batches(where: str, client: Any) -> Iterator[Batch]:
    """A client's batches as pairs of arrays, one at a time. Their contents are not checked."""
    for index, batch in enumerate(iterate_batches(where, client)):
        # Every batch of training passes here, and nearly all are plain pairs of arrays already.
        if type(batch) is tuple and len(batch) == 2:
            x, y = batch
            if type(x) is type(y) is np.ndarray:
                yield x, y
                continue
        place = f"{where}, batch {index}"
        x, y = split_batch(place, batch)
        if isinstance(x, Mapping):
            x = {name: _as_array(f"{place}, x[{name!r}]", value) for name, value in x.items()}
        else:
            x = _as_array(f"{place}, x", x)
        yield x, _as_array(f"{place}, y", y)


def fields_of(x: Any) -> Mapping[Any, Array]:
    """An input's arrays by name. One that is a single array has the name None."""
    return {None: x} if isinstance(x, np.ndarray) or not isinstance(x, Mapping) else x


def map_inputs(function: Callable[[Array], Array], x: Any) -> Any:
    return (
        {name: function(part) for name, part in x.items()}
        if isinstance(x, Mapping)
        else function(x)
    )


def join_batches(batches: Sequence[Batch]) -> Batch:
    first = batches[0][0]
    inputs = {
        name: np.concatenate([fields_of(x)[name] for x, _ in batches]) for name in fields_of(first)
    }
    x: Any = inputs if isinstance(first, Mapping) else inputs[None]
    return x, np.concatenate([y for _, y in batches])


def take_rows(batch: Batch, rows: Array) -> Batch:
    return map_inputs(lambda array: array[rows], batch[0]), batch[1][rows]


def is_dataset(value: object) -> bool:
    """Whether it is a `tf.data.Dataset`, without importing TensorFlow."""
    return hasattr(value, "as_numpy_iterator") and hasattr(value, "cardinality")


def split_batch(where: str, batch: object) -> tuple[Any, Any]:
    """A batch's x and y as they are, whether arrays, tensors or specs."""
    fields = batch._asdict() if hasattr(batch, "_asdict") else batch
    if isinstance(fields, Mapping) and (names := find_x_and_y(fields)):
        for name in fields.keys() - {*names, SAMPLE_WEIGHT}:
            if _CHANGES_THE_LOSS.search(str(name)):
                hint = f"Name a mask or weights {SAMPLE_WEIGHT!r}. If it is neither: {_PICK}"
                raise InputError(where, "examples that count alike", f"the field {name!r}", hint)
        return _weighted(fields[names[0]], fields.get(SAMPLE_WEIGHT)), fields[names[1]]
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return batch[0], batch[1]
    if type(batch) is tuple and len(batch) == 3 and not isinstance(batch[2], tuple | Mapping):
        return _weighted(batch[0], batch[2]), batch[1]
    if isinstance(fields, Mapping):
        raise InputError(where, "fields named x and y", f"the fields {brief(list(fields))}", _PICK)
    raise InputError(where, "a pair (x, y)", brief(batch), _NESTING)


def _weighted(x: Any, weights: Any) -> Any:
    if weights is None:
        return x
    return {**(x if isinstance(x, Mapping) else {"x": x}), SAMPLE_WEIGHT: weights}


def find_x_and_y(names: Collection[Any]) -> tuple[Any, Any] | None:
    """The names of the input and the label among a batch's fields, if they are plain.

    >>> find_x_and_y(["id", "label", "pixels"]), find_x_and_y(["target", "tokens"])
    (('pixels', 'label'), ('tokens', 'target'))
    """
    y = next((name for name in _LABEL_NAMES if name in names), None)
    if y is None:
        return None
    others = [name for name in names if name not in (y, SAMPLE_WEIGHT)]
    if len(others) == 1 and others[0] not in _LABEL_NAMES:
        return others[0], y
    return next(((x, y) for x in _INPUT_NAMES if x in others), None)


def _as_array(where: str, value: ArrayLike) -> Array:
    hint = "Give one array, with the same length in every row."
    try:
        array = np.asarray(from_tensor(value))
    except ValueError:
        raise InputError(where, "an array", "rows of unequal length", hint) from None
    if array.dtype == object and not array.ndim:  # a mapping or a sparse matrix, say
        raise InputError(where, "an array", f"a {type(value).__name__}", hint)
    return array


def copy_batches(where: str, client: Any) -> list[Batch]:
    """Copies of the batches that a client has trained on, checked as far as no model is needed."""
    copies: list[Batch] = []
    for index, (x, y) in enumerate(read_batches(where, client)):
        place = f"{where}, batch {index}"
        _check_rows(place, x, y)
        if copies and fields_of(x).keys() != fields_of(copies[0][0]).keys():
            found = f"the fields {brief(list(fields_of(x)))}"
            raise InputError(place, "the first batch's fields", found, "Give all the same.")
        copies.append((map_inputs(partial(_copy, f"{place}, x"), x), _copy(f"{place}, y", y)))
    if not copies and isinstance(client, Iterator):
        hint = "Training has used it up. Make it a list first, and give that list to both."
        raise InputError(where, "the batches that it trained on", "an empty iterator", hint)
    return copies


def _copy(where: str, array: Array) -> Array:
    """Text is kept for models that read it, in a dtype that a file can hold without pickling."""
    if array.dtype == object and all(isinstance(item, str | bytes) for item in array.flat):
        array = np.array(array.tolist())
    return (array if array.dtype.kind in "SU" else as_numbers(where, array)).copy(order="C")


def _check_rows(where: str, x: Any, y: Array) -> None:
    for part in fields_of(x).values():
        if not part.ndim or part.shape[:1] != y.shape[:1]:
            found = f"x of shape {part.shape} and y of shape {y.shape}"
            raise InputError(where, "one label for each row", found, _NESTING)


def check_batches(
    model: Model | ExternalModel, loss: Loss, client: Hashable, batches: Any
) -> Iterator[Batch]:
    """The batches in the model's dtype, with class labels as (n,) and others as (n, outputs).

    A sequence's steps come after n.
    """
    where = f"client {client!r}"
    for index, (x, y) in enumerate(read_batches(where, batches)):
        if isinstance(model, ExternalModel):  # only its own code knows what it takes
            _check_rows(f"{where}, batch {index}", x, y)
            yield x, y
            continue
        place = f"{where}, batch {index}"
        inputs = _check_each_input(f"{place}, x", x, model)
        outputs = _output_shape(f"{place}, x", inputs, model)
        rows = len(next(iter(fields_of(inputs).values())))
        labels = _check_labels(f"{place}, y", y, (rows, *outputs), model, loss)
        if isinstance(x, Mapping) and SAMPLE_WEIGHT in x:
            shape = labels.shape[: len(model.output_shape)]
            weights = _check_weights(f"{place}, {SAMPLE_WEIGHT}", x[SAMPLE_WEIGHT], shape)
            inputs = _weighted(inputs, weights.astype(model.dtype))
        yield inputs, labels


def check_inputs(where: str, value: Any, model: Model) -> Any:
    """One array or, for a model with several inputs, a mapping by their names."""
    x = _check_each_input(where, value, model)
    _output_shape(where, x, model)
    return x


def _output_shape(where: str, x: Any, model: Model) -> Shape:
    """Open lengths are known only now, and may be too short for a window or unequal at a merge."""
    if isinstance(x, np.ndarray) and x.shape[1:] == model.input_shape:
        return model.output_shape
    pairs = zip(model.inputs, fields_of(x).values(), strict=True)
    shapes = {each.name: array.shape[1:] for each, array in pairs}
    try:
        return model.output_shape_for(shapes)
    except InputError as error:
        hint = "Pad the sequences, or give the model's inputs a length."
        raise InputError(f"{where}, at {error.where}", error.expected, error.found, hint) from None


def _check_each_input(where: str, value: Any, model: Model) -> Any:
    if isinstance(value, np.ndarray) and len(model.inputs) == 1:
        return _check_input(where, value, model.inputs[0])
    given = {name: part for name, part in fields_of(value).items() if name != SAMPLE_WEIGHT}
    if len(model.inputs) == len(given) == 1:
        return _check_input(where, next(iter(given.values())), model.inputs[0])
    names = [each.name for each in model.inputs]
    if len(names) == 1 or not given.keys() >= set(names):
        expected = f"a mapping with the keys {names}" if len(names) > 1 else "an array"
        found = f"the keys {list(given)}" if isinstance(value, Mapping) else brief(value)
        raise InputError(where, expected, found, "A model has one key for each of its Inputs.")
    x = {it.name: _check_input(f"{where}[{it.name!r}]", given[it.name], it) for it in model.inputs}
    if len(rows := set(map(len, x.values()))) > 1:
        raise InputError(where, "as many rows in every input", str(sorted(rows)), _NESTING)
    return x


def _check_input(where: str, value: ArrayLike, wanted: ModelInput) -> Array:
    x = as_numbers(where, value)
    if x.shape[1:] != wanted.shape and not _fits(x.shape[1:], wanted.shape):
        sizes = ", ".join(str(size or "steps") for size in wanted.shape)
        hint = f"Reshape it, as in x.reshape(-1, {sizes}), or change the model's input_shape."
        raise InputError(where, f"shape (n, {sizes})", str(x.shape), hint)
    if wanted.vocabulary:
        _check_indices(where, x, wanted.vocabulary, "Raise the Embedding's input_dim, or renumber.")
    return np.ascontiguousarray(x, wanted.dtype)


def _fits(shape: Shape, wanted: Shape) -> bool:
    """An open length takes any number of steps but 0."""
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(size and it in (size, None) for size, it in pairs)


def _check_labels(where: str, value: Array, output: Shape, model: Model, loss: Loss) -> Array:
    y = as_numbers(where, value)
    rows, *steps, outputs = output
    sparse = isinstance(loss, SparseCategoricalCrossentropy)
    width = 1 if sparse else outputs
    found = y.shape
    if width == 1 and y.ndim == len(steps) + 1:
        y = y[..., None]
    if y.shape != (rows, *steps, width):
        wanted = (rows, *steps) if width == 1 else (rows, *steps, width)
        hint = (
            f"Give one label a {'step' if steps else 'row'}: class numbers for "
            "SparseCategoricalCrossentropy, one value an output for the other losses."
        )
        hint += " For one label an example, add a Flatten to the model." if steps else ""
        raise InputError(where, f"shape {wanted} for {type(loss).__name__}", str(found), hint)
    if isinstance(loss, SparseCategoricalCrossentropy):
        hint = f"The model has {outputs} outputs; number the classes from 0, or add outputs."
        ignored = loss.ignore_class
        _check_indices(where, y if ignored is None else y * (y != ignored), outputs, hint)
        return y[..., 0].astype(np.int32, copy=False)
    if loss.has_accuracy and (outside := y[(y < 0) | (y > 1)]).size:
        hint = "For class numbers, use SparseCategoricalCrossentropy."
        raise InputError(where, "labels from 0 to 1", brief(outside[0]), hint)
    return y.astype(model.dtype, copy=False)


def _check_weights(where: str, value: ArrayLike, labels: Shape) -> Array:
    """One for each example or for each label, as an array of the labels' shape."""
    weights = as_numbers(where, value)
    if weights.shape not in (labels[:1], (labels[0], 1), labels):
        hint = "Give one weight for each example, or for each label."
        raise InputError(where, f"shape {labels}", str(weights.shape), hint)
    if (weights < 0).any():
        raise InputError(where, "weights of at least 0", brief(weights.min()), "Check them.")
    if weights.shape != labels:
        weights = weights.reshape(labels[0], *[1] * (len(labels) - 1))
    return np.broadcast_to(weights, labels)


def _check_indices(where: str, values: Array, count: int, hint: str) -> None:
    usable = (values >= 0) & (values < count)
    if values.dtype.kind == "f":
        usable &= values == np.floor(values)
    if np.count_nonzero(usable) < values.size:
        found = f"{values[~usable][0]} in row {np.argwhere(~usable)[0][0]}"
        raise InputError(where, f"whole numbers from 0 to {count - 1}", found, hint)
