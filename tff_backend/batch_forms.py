"""A batch of any nesting, as TFF declares it, to and from the (x, y) that a trace holds."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.backend import Batch
from refimpl.batch_checks import SAMPLE_WEIGHT, fields_of, find_x_and_y, split_batch
from refimpl.errors import InputError, brief
from refimpl.weight_reading.holders import from_tensor
from refimpl.weights import Array

Path = tuple[str | int, ...]
_AS_DECLARED = "Give batches in the form of the model's input_spec."


class BatchForm:
    """y is the first array of labels, and x holds all the others: alone, or in a flat mapping.

    Masks, sample weights and further labels are thus part of x. Without labels, y is zeros.
    """

    def __init__(self, spec: Any) -> None:
        self.spec = _as_spec(spec)
        self.leaves = dict(_leaves(self.spec))
        for path, leaf in self.leaves.items():
            if not isinstance(leaf, tf.TensorSpec) or leaf.shape.rank == 0:
                hint = "Batch the data, and pad what is ragged or sparse."
                where = f"a batch's field {_name(path)!r}"
                raise InputError(where, "a tensor with a row for each example", str(leaf), hint)
        self.label = _label_path(self.spec)
        inputs = [path for path in self.leaves if path != self.label]
        in_one_field = len({path[:1] for path in inputs}) == 1
        self.inputs = {path: _name(path[in_one_field:]) for path in inputs}

    @property
    def is_pair(self) -> bool:
        return len(self.leaves) == 2 and all(len(path) == 1 for path in self.leaves)

    @property
    def pair_spec(self) -> tuple[Any, tf.TensorSpec]:
        """Of what `read` returns."""
        fields = {name: self.leaves[path] for path, name in self.inputs.items()}
        first = next(iter(fields.values()))
        no_labels = tf.TensorSpec(first.shape[:1], tf.int8)
        y = no_labels if self.label is None else self.leaves[self.label]
        return (first if len(fields) == 1 else fields), y

    def read(self, where: str, given: Any) -> Batch:
        """A user's batch, in the declared dtypes and shapes."""
        if self.is_pair and not _has_the_fields(given, self.spec):
            x, y = split_batch(where, given)
            found = dict(zip([*self.inputs, self.label], (x, y), strict=True))
        else:
            found = dict(_picked(where, self.spec, given))
        arrays = {
            path: _as_declared(f"{where}, {self._shown(path)}", found[path], leaf)
            for path, leaf in self.leaves.items()
        }
        fields = {name: arrays[path] for path, name in self.inputs.items()}
        first = next(iter(fields.values()))
        y = np.zeros(len(first), np.int8) if self.label is None else arrays[self.label]
        return (first if len(fields) == 1 else fields), y  # type: ignore[return-value]

    def element(self, x: Any, y: Any) -> Any:
        """The reverse of `read`."""
        parts = {path: x[name] if len(self.inputs) > 1 else x for path, name in self.inputs.items()}
        return _filled(self.spec, parts | {self.label: y})

    def _shown(self, path: Path) -> str:
        return ("y" if path == self.label else "x") if self.is_pair else _name(path)


def is_plain_with_extras(spec: Any) -> bool:
    """Whether a batch has an x, a y, and sample weights or fields that no loss would read."""
    try:
        x, y = split_batch("", spec)
    except InputError:
        return False
    parts = [*fields_of(x).values(), y] if SAMPLE_WEIGHT in fields_of(x) else [x, y]
    return len(spec) > 2 and all(isinstance(part, tf.TensorSpec) for part in parts)


def _as_spec(declared: Any) -> Any:
    if isinstance(declared, tff.TensorType):
        is_text = np.dtype(declared.dtype).kind in "SUO"
        return tf.TensorSpec(declared.shape, tf.string if is_text else declared.dtype)
    if not isinstance(declared, tff.StructType):
        return declared
    if declared.python_container in (tf.RaggedTensor, tf.SparseTensor):
        return declared.python_container.__name__
    fields = [(name, _as_spec(kind)) for name, kind in tff.structure.iter_elements(declared)]
    if all(name for name, _ in fields):
        return collections.OrderedDict(fields)
    return tuple(spec for _, spec in fields)


def _parts(nested: Any) -> dict[Any, Any] | None:
    """By name or position. None for a leaf."""
    nested = nested._asdict() if hasattr(nested, "_asdict") else nested
    if isinstance(nested, Mapping):
        return dict(nested)
    return dict(enumerate(nested)) if isinstance(nested, list | tuple) else None


def _leaves(nested: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (parts := _parts(nested)) is None:
        yield path, nested
    for key, part in (parts or {}).items():
        yield from _leaves(part, (*path, key))


def _filled(spec: Any, values: Mapping[Any, Any], path: Path = ()) -> Any:
    if (parts := _parts(spec)) is None:
        return values[path]
    filled = {key: _filled(part, values, (*path, key)) for key, part in parts.items()}
    if isinstance(spec, Mapping):
        return collections.OrderedDict(filled) if type(spec) is not dict else filled
    return type(spec)(**filled) if hasattr(spec, "_asdict") else type(spec)(filled.values())


def _name(path: Path) -> str:
    return "/".join(map(str, path))


def _label_path(spec: Any) -> Path | None:
    fields = _parts(spec) or {}
    if len(fields) < 2:
        return None
    names = find_x_and_y(fields)
    field = names[1] if names else list(fields)[1]
    return next(_leaves(fields[field], (field,)))[0]


def _has_the_fields(given: Any, spec: Any) -> bool:
    return (_parts(given) or {}).keys() == (_parts(spec) or {}).keys()


def _picked(where: str, spec: Any, given: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """By name where both have names, and else by position."""
    if (wanted := _parts(spec)) is None:
        yield path, given
        return
    parts = _parts(given) or {}
    are_named = all(isinstance(key, str) for key in [*wanted, *parts])
    if not (parts.keys() >= wanted.keys() if are_named else len(parts) == len(wanted)):
        found = f"the fields {brief(list(parts))}" if parts else brief(given)
        place = f"{where}, {_name(path)}" if path else where
        raise InputError(place, f"the fields {brief(list(wanted))}", found, _AS_DECLARED)
    values = [parts[key] for key in wanted] if are_named else parts.values()
    for (key, part), value in zip(wanted.items(), values, strict=True):
        yield from _picked(where, part, value, (*path, key))


def _as_declared(where: str, value: Any, declared: tf.TensorSpec) -> Array:
    expected = f"{declared.dtype.name} of shape {declared.shape}"
    if isinstance(value, Mapping):
        raise InputError(where, expected, f"a {type(value).__name__}", _AS_DECLARED)
    try:
        array = np.asarray(from_tensor(value))
    except ValueError:
        hint = "Give one array, with the same length in every row."
        raise InputError(where, "an array", "rows of unequal length", hint) from None
    sizes = declared.shape[1:]
    if sizes.is_fully_defined() and array.ndim and np.prod(array.shape[1:]) == sizes.num_elements():
        array = array.reshape(len(array), *sizes)
    if not array.ndim or not declared.shape.is_compatible_with(array.shape):
        raise InputError(where, expected, f"shape {array.shape}", "Batch or reshape it.")
    if (declared.dtype == tf.string) != (array.dtype.kind in "SUO"):
        raise InputError(where, expected, f"dtype {array.dtype}", "Convert it first.")
    if declared.dtype == tf.string:
        return _as_bytes(where, array)
    with np.errstate(invalid="ignore"):  # NaN as an integer, which is refused just below
        cast = array.astype(declared.dtype.as_numpy_dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise InputError(where, expected, "values that it cannot hold", "Convert them first.")
    return cast


def _as_bytes(where: str, array: Array) -> Array:
    items = [item.encode() if isinstance(item, str) else item for item in array.ravel().tolist()]
    # NumPy's strings would silently lose a zero at their end.
    if not all(isinstance(item, bytes) and not item.endswith(b"\0") for item in items):
        hint = "Decode binary records before the model sees them."
        raise InputError(where, "text", "other objects, or bytes that end in a zero", hint)
    return np.array(items, "S").reshape(array.shape)
