"""Examples held in arrays: one pair, a pair for each client, or named arrays as in an .npz."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.data.grouping import ClientColumn, Rows, group
from refimpl.data.labels import count_classes
from refimpl.data.read_options import ReadOptions, name_key, name_list, option
from refimpl.data.splits import split_of, without_split
from refimpl.descriptions.preprocessing import Preprocessing
from refimpl.errors import InputError, brief
from refimpl.weights import Array

_USUAL_NAMES = {
    "features": ("x", "pixels", "images", "image", "features", "inputs", "data", "arr_0"),
    "label": ("y", "label", "labels", "target", "targets", "arr_1"),
    "client": ("client", "client_id", "client_ids", "clients", "writer", "user", "user_id"),
}


def from_arrays(
    where: str,
    x: Any,
    y: Any,
    client_column: ClientColumn | None,
    options: ReadOptions,
    like: Preprocessing | None,
) -> Clients:
    examples = paired(where, x, y)
    x, y = examples.x, examples.y
    names = None
    if client_column and client_column.codes.shape != (len(y),):
        expected = f"a client id for each of {len(y):,} rows"
        raise InputError(where, expected, brief(client_column.codes), "Give one id a row.")
    if y.dtype.kind == "U" and options.label_type == "quantity":
        y = _array(f"{where}, y", y, np.float64)
    elif y.dtype.kind == "U":
        y, names = _number_classes(where, y, like)
    elif _stand_for_classes(y, options, like):
        y, names = _name_numbers(where, y, like)
    required = {"y": _has_nan(y), **({"client": client_column.codes < 0} if client_column else {})}
    preprocessing = Preprocessing(class_names=names)
    rows = Rows(where, Examples(x, y), client_column, {"x": _has_nan(x)}, required, preprocessing)
    return group(rows, options)


def from_parts(
    where: str, parts: Mapping[Any, Examples], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    """From each client's own arrays."""
    if not (filled := {client: part for client, part in parts.items() if len(part)}):
        raise InputError(where, "at least one example", "none", "Check that the export finished.")
    first = next(iter(filled))
    for client, part in filled.items():
        if _form(part) != _form(filled[first]):
            expected = f"{_form(filled[first])}, as client {first!r} has"
            hint = "Store all clients' examples in the same way."
            raise InputError(f"{where}, client {client!r}", expected, _form(part), hint)
    pooled = Examples.pool(filled.values())
    client_column = ClientColumn.of_sizes({client: len(part) for client, part in parts.items()})
    return from_arrays(where, pooled.x, pooled.y, client_column, options, like)


def from_named(
    where: str, arrays: Mapping[str, Array], options: ReadOptions, like: Preprocessing | None
) -> Clients:
    options.allow(where, "client", "label", "features")
    # A second source, such as a central test set, need not have a client array.
    wanted = None if like and options.client not in arrays else options.client
    client_column = None
    if name := pick(where, "client", wanted, arrays):
        # Beside `writer`, an array `writers` gives the ids that its numbers stand for.
        client_column = read_client_column(f"{where}, {name}", arrays[name], arrays.get(f"{name}s"))
    examples = examples_from(where, arrays, options)
    return from_arrays(where, examples.x, examples.y, client_column, options, like)


def examples_from(where: str, arrays: Mapping[str, Any], options: ReadOptions) -> Examples:
    """The inputs and labels among named arrays. Several inputs are laid side by side."""
    y = arrays[pick(where, "label", options.label, arrays)]
    wanted: Sequence[str | None] = options.features or [None]
    parts = [paired(where, arrays[pick(where, "features", name, arrays)], y) for name in wanted]
    if len(parts) == 1:
        return parts[0]
    return Examples(np.hstack([part.x.reshape(len(part), -1) for part in parts]), parts[0].y)


def by_split(arrays: Mapping[str, Array]) -> dict[str, dict[str, Array]]:
    """Names such as `x_train` or `test_label` put an array into one split. Others are in all."""
    splits = sorted({split_of(name) for name in arrays} - {""}, reverse=True) or ["train"]
    common = {name: array for name, array in arrays.items() if not split_of(name)}
    return {
        split: common | {without_split(n): a for n, a in arrays.items() if split_of(n) == split}
        for split in splits
    }


def pick(where: str, role: str, wanted: str | None, names: Collection[str]) -> str:
    """The name that the user chose for `role`, or else a usual one. A client is optional."""
    keys = {name_key(name): name for name in names}
    candidates = [name_key(without_split(wanted))] if wanted else _USUAL_NAMES[role]
    exact = wanted and wanted in names
    found = wanted if exact else next((keys[k] for k in candidates if k in keys), "")
    if not found and (wanted or role != "client"):
        expected = f"an array named {wanted or ' or '.join(candidates[:2])}"
        raise InputError(
            where, expected, name_list(names) or "none", f"Pass {option(role, 'NAME')}."
        )
    return found or ""


def read_client_column(where: str, column: Any, lookup: Array | None = None) -> ClientColumn:
    values = np.asarray(column)
    blank = np.array([value is None or value != value for value in values.ravel().tolist()], bool)
    values = values.ravel()[~blank]
    distinct, found = np.unique(_as_text(values), return_inverse=True)
    if lookup is not None and distinct.dtype.kind in "iu":
        if lookup.ndim != 1 or ((distinct < 0) | (distinct >= len(lookup))).any():
            expected = f"positions in the list of {lookup.size} ids beside it"
            raise InputError(where, expected, name_list(distinct), "Save the ids themselves.")
        distinct, merged = np.unique(_as_text(lookup)[distinct], return_inverse=True)
        found = merged[found]
    codes = np.full(len(blank), -1)
    codes[~blank] = found
    return ClientColumn(distinct.tolist(), codes)


def paired(where: str, x: Any, y: Any) -> Examples:
    """Inputs that are numbers, and one label for each."""
    x, y = _array(f"{where}, x", x), _array(f"{where}, y", y)
    if x.dtype.kind == "U":
        x = _array(f"{where}, x", x, np.float64)  # JSON often has numbers in quotes
    if not x.ndim or x.shape[:1] != y.shape[:1]:
        found = f"x of shape {x.shape} and y of shape {y.shape}"
        raise InputError(where, "one label for each row", found, "Rows come first in both.")
    if x.dtype.kind not in "biuf" or y.dtype.kind not in "biufU":
        found = f"x of type {x.dtype} and y of type {y.dtype}"
        raise InputError(where, "numbers, or text as labels", found, "Convert them.")
    return Examples(x[:, None] if x.ndim == 1 else x, y)


def _array(where: str, value: Any, dtype: Any = None) -> Array:
    try:
        array = np.asarray(value, dtype)
        if array.dtype.kind == "O":
            is_text = all(isinstance(item, str) for item in array.flat)
            array = array.astype(str if is_text else np.float64)  # None becomes NaN
    except (ValueError, TypeError, OverflowError) as error:
        hint = "Turn text into token numbers, or pass a table, whose categories are encoded."
        found = f"others ({str(error)[:120]})"
        raise InputError(where, "equally long rows of numbers", found, hint) from error
    if array.dtype.kind == "f" and array.ndim and np.isinf(array).any():
        found = f"infinity in row {np.argwhere(np.isinf(array))[0][0]}"
        raise InputError(where, "finite numbers", found, "Write NaN for a missing value.")
    return _as_text(array)


def _as_text(array: Array) -> Array:
    if array.dtype.kind == "S":
        return np.char.decode(array, errors="backslashreplace")
    return np.array(array.tolist()) if array.dtype.kind == "O" else array


def _has_nan(array: Array) -> Array:
    if array.dtype.kind != "f":
        return np.zeros(len(array), bool)
    return np.isnan(array).any(axis=tuple(range(1, array.ndim)))


def _form(examples: Examples) -> str:
    x, y = examples.x, examples.y
    inputs = "bytes" if x.dtype == np.uint8 else "inputs"  # only bytes are scaled as pixels
    labels = "text" if y.dtype.kind == "U" else "numeric"
    return f"{inputs} of shape {x.shape[1:]} with {labels} labels of shape {y.shape[1:]}"


def _stand_for_classes(y: Array, options: ReadOptions, like: Preprocessing | None) -> bool:
    """Whether numbers such as 0.5 or −3 are the names of classes."""
    if options.label_type != "class" or y.shape[1:] not in ((), (1,)):
        return False
    return bool(like.class_names) if like else count_classes(y[~_has_nan(y)]) is None


def _name_numbers(
    where: str, y: Array, like: Preprocessing | None
) -> tuple[Array, tuple[str, ...] | None]:
    present = ~np.isnan(y)
    distinct, codes = np.unique(y[present], return_inverse=True)
    texts = np.array([str(value).removesuffix(".0") for value in distinct])
    known = like or Preprocessing(class_names=tuple(texts.tolist()))
    numbers = np.full(y.shape, np.nan)
    numbers[present] = _number_classes(where, texts, known)[0][codes]
    return (numbers if not present.all() else numbers.astype(np.int32)), known.class_names


def _number_classes(
    where: str, y: Array, like: Preprocessing | None
) -> tuple[Array, tuple[str, ...] | None]:
    distinct, codes = np.unique(y, return_inverse=True)
    texts = distinct.tolist()
    if not (like and like.class_names) and all(
        text.isdecimal() and len(text) < 9 for text in texts
    ):
        return distinct.astype(np.int32)[codes].reshape(y.shape), None
    names = (like.class_names or ()) if like else tuple(texts)
    numbers = {name: number for number, name in enumerate(names)}
    if unknown := [text for text in texts if text not in numbers]:
        expected = f"the labels of the training data ({name_list(names) or 'numbers'})"
        raise InputError(where, expected, name_list(unknown), "Leave those examples out.")
    return np.array([numbers[text] for text in texts], np.int32)[codes].reshape(y.shape), names
