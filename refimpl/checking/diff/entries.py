"""Any holder of weights, read as a flat list of arrays. Frameworks are known by duck typing."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refimpl.descriptions.model import Parameter
from refimpl.errors import InputError, brief
from refimpl.weight_checks import as_numbers
from refimpl.weights import Array, Weights

MAX_ARRAYS = 5000
MAX_DEPTH = 32
_SAMPLE = 512
_HINT = "Pass a list or mapping of arrays, a Keras model, TFF's ModelWeights, or a file's path."
# Attributes that lead to the weights: of a round's result, of TFF's state, and of our own.
_HOLDERS = ("state", "global_model_weights", "weights")


@dataclass(frozen=True, eq=False)
class Entry:
    """One array, with whatever its holder says about it."""

    label: str  # its name, or its position as "[3]"
    array: Array
    named: bool = False
    trainable: bool | None = None
    parameter: Parameter | None = None

    @cached_property
    def non_finite(self) -> int:
        return self.array.size - int(np.count_nonzero(np.isfinite(self.array)))

    @cached_property
    def finite(self) -> Array:
        """The flat values, with zeros for NaN and Inf."""
        flat = self.array.ravel()
        return np.where(np.isfinite(flat), flat, 0) if self.non_finite else flat

    @cached_property
    def extremes(self) -> tuple[float, float]:
        flat = self.finite
        return (float(flat.min()), float(flat.max())) if flat.size else (0.0, 0.0)

    @property
    def peak(self) -> float:
        return max(map(abs, self.extremes))

    @property
    def constant(self) -> float | None:
        """The value that fills the array, if one does."""
        low, high = self.extremes
        return low if low == high and not self.non_finite else None

    @cached_property
    def profile(self) -> Array:
        """Three numbers that no layout or scale changes, and that rounding changes little."""
        means = [flat.mean(dtype=np.float64) for flat in (self.finite, np.abs(self.finite))]
        return np.abs([sum(self.extremes), *means]) / (self.peak or 1.0)

    @cached_property
    def probes(self) -> Array:
        """Flat positions that stand for the array. The extremes speak for one that is sparse."""
        if (size := self.array.size) <= _SAMPLE:
            return np.arange(size)
        drawn = np.random.default_rng(0).integers(size, size=_SAMPLE)
        return np.append(drawn, [self.finite.argmin(), self.finite.argmax()])

    @cached_property
    def sample(self) -> Array:
        return self.finite[self.probes].astype(np.float64)


@dataclass(frozen=True)
class Side:
    """One of the two weight sets. `order` is "given", "trainable first" (TFF's) or "none"."""

    entries: list[Entry]
    order: str = "given"

    @property
    def named(self) -> bool:
        return all(entry.named for entry in self.entries)


def read_side(where: str, source: Any) -> Side:
    if isinstance(source, str | os.PathLike):
        from refimpl.files.model_reading import read_stored

        stored = read_stored(source)
        side = read_side(str(source), stored.arrays)
        return replace(side, order="none") if stored.order == "none" and side.named else side
    for holder in _HOLDERS:
        if not hasattr(source, "get_weights"):
            source = getattr(source, holder, source)
    leaves, flags, split = _leaves(where, source)
    if not leaves:
        hint = "An architecture holds none, and nor does a Keras model until it is built."
        raise InputError(where, "at least one array", "none", hint)
    names = [name for name, _ in leaves]
    named = all(names) and len(set(names)) == len(names)
    entries = [
        Entry(name if named else f"[{index}]", _array(f"{where}, {name or index}", value), named)
        for index, (name, value) in enumerate(leaves)
    ]
    if flags:
        entries = [replace(e, trainable=flag) for e, flag in zip(entries, flags, strict=True)]
    return Side(_by_number(entries), "trainable first" if split else "given")


def _leaves(where: str, source: Any) -> tuple[list[tuple[str, Any]], list[bool], bool]:
    """Each array with its name; which are trainable, if that is known; and if they come first."""
    if hasattr(source, "get_weights"):
        if not getattr(source, "built", True):
            return [], [], False
        trainable = set(map(id, source.trainable_weights))
        flags = [id(variable) in trainable for variable in source.weights]
        return _flatten(where, source.weights), flags, False
    for suffix in ("", "_variables"):
        if hasattr(source, f"non_trainable{suffix}"):
            first = _flatten(where, getattr(source, f"trainable{suffix}"))
            second = _flatten(where, getattr(source, f"non_trainable{suffix}"))
            return first + second, [True] * len(first) + [False] * len(second), True
    if not isinstance(source, Iterable):
        raise InputError(where, "weights", brief(source), _HINT)
    return _flatten(where, source), [], False


def _flatten(where: str, source: Any) -> list[tuple[str, Any]]:
    leaves: list[tuple[str, Any]] = []
    for leaf in [("", source)] if hasattr(source, "shape") else _walk(where, source, "", 0):
        if len(leaves) == MAX_ARRAYS:
            raise InputError(where, f"at most {MAX_ARRAYS:,} arrays", "more", "Compare a part.")
        leaves.append(leaf)
    return leaves


def _walk(where: str, holder: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise InputError(where, f"nesting of at most {MAX_DEPTH} levels", "more", _HINT)
    keyed = isinstance(holder, Mapping | Weights)
    for key, value in holder.items() if keyed else enumerate(holder):
        name = f"{path}/{key}" if path else str(key) if keyed else ""
        if _holds_arrays(value):
            yield from _walk(where, value, name, depth + 1)
        else:  # a variable in a list knows its own name: `path` in Keras 3
            yield name or str(getattr(value, "path", None) or getattr(value, "name", "")), value


def _holds_arrays(value: Any) -> bool:
    """A list of lists of numbers is one array; a list of arrays, such as a layer's, is not."""
    if isinstance(value, list | tuple):
        return all(getattr(item, "shape", None) or isinstance(item, Mapping) for item in value)
    return isinstance(value, Mapping | Weights)


def _array(where: str, value: Any) -> Array:
    if getattr(getattr(value, "dtype", None), "name", "") == "bfloat16":
        value = np.asarray(value).astype(np.float32)  # exact, and NumPy can compute with it
    return as_numbers(where, value)


def _by_number(entries: list[Entry]) -> list[Entry]:
    """Names such as np.savez's arr_0, arr_1, … are only positions."""
    numbers = [re.fullmatch(r"(?:arr_)?(\d{1,9})", entry.label) for entry in entries]
    if not all(numbers):
        return entries
    places = [int(number[1]) for number in numbers if number]
    return [replace(entries[index], named=False) for index in np.argsort(places)]
