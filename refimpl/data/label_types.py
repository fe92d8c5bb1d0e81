"""Examples with several labels: a class for each step, a 0 or 1 for each tag, or their inputs."""

import functools
from dataclasses import replace

import numpy as np

from refimpl.data.clients import Clients
from refimpl.data.examples import Examples
from refimpl.data.labels import class_numbers, count_classes, is_zero_or_one, step_classes
from refimpl.data.scaling import sample
from refimpl.errors import InputError

_WANTED = {
    "sequence": "a class number for each step, in the shape (n, steps)",
    "tags": "a 0 or 1 for each tag, in the shape (n, tags)",
}


def evident_label_type(clients: Clients) -> str | None:
    """None unless the labels are rows of tags, or rows of tokens like the inputs."""
    if len(clients.label_shape) != 1 or clients.label_shape == (1,):
        return None
    examples = Examples.pool(clients.values()) if clients.info.in_memory else sample(clients)
    x, y = examples.x, examples.y
    if is_zero_or_one(y):
        return "tags" if class_numbers(y) is None else None  # one-hot rows are classes
    are_alike = x.shape == y.shape and {x.dtype.kind, y.dtype.kind} <= {"i", "u"}
    return "sequence" if are_alike and count_classes(np.append(x, y)) else None


def with_label_type(clients: Clients, label_type: str) -> Clients:
    """The same clients, with labels that are checked and converted when they are read."""
    info = clients.info
    if label_type == info.preprocessing.label_type:
        return clients

    def convert(examples: Examples) -> Examples:
        y = examples.y
        if label_type == "inputs":  # they replace `y` after scaling; until then it can partition
            return examples
        if label_type == "quantity":
            return Examples(examples.x, y.astype(np.result_type(y.dtype, np.float32)))
        if label_type == "sequence" and (numbers := step_classes(y)) is not None:
            return Examples(examples.x, numbers)
        if label_type == "tags" and y.ndim == 2 and is_zero_or_one(y):
            return Examples(examples.x, y.astype(np.float32))
        shape = str(("n", *y.shape[1:])).replace("'", "")
        found = f"labels of shape {shape} from {y.min(initial=0):g} to {y.max(initial=0):g}"
        hint = "Choose a model, and a --label-type if any, that suits these labels."
        raise InputError(info.where, _WANTED[label_type], found, hint)

    def count() -> int | None:
        if label_type == "sequence":
            return 1 + max(_largest_token(convert(examples)) for examples in clients.values())
        return clients.label_shape[0] if label_type == "tags" else None

    if first := next(filter(len, clients.values()), None):
        convert(first)  # labels of another type are refused now, and not in some later round
    recorded = None if label_type == "quantity" else label_type
    preprocessing = replace(info.preprocessing, label_type=recorded)
    return clients.map(convert, count_classes=functools.cache(count), preprocessing=preprocessing)


def _largest_token(examples: Examples) -> int:
    """A token that only ever begins a row is in `x` alone, and a model needs it too."""
    arrays = [examples.x, examples.y] if examples.x.ndim == 2 else [examples.y]
    return max(int(np.nan_to_num(array).max(initial=0)) for array in arrays)
