"""Recipes, models and their parts as plain JSON, through a fixed table of classes."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, get_args

import numpy as np

from refimpl.descriptions import aggregators
from refimpl.descriptions.conventions import Conventions
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.initializers import Initializer
from refimpl.descriptions.layer_names import DEFAULT_NAMES
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.model import MAX_VALUES, Model
from refimpl.descriptions.optimizers import Optimizer
from refimpl.descriptions.recipes import Recipe, Server
from refimpl.descriptions.regularizers import L1L2
from refimpl.descriptions.schedules import PerBatch, Schedule
from refimpl.errors import InputError, brief

MAX_DEPTH = 32  # a recipe's deepest part, a layer's initializer, lies at 4


@dataclasses.dataclass(frozen=True)
class UnstoredFunction:
    """Stands where a user's Python function was. A file keeps its name, and never its code."""

    name: str

    def __call__(self, *arguments: Any) -> NoReturn:
        raise InputError(
            "the saved recipe",
            f"the Python function {self.name}",
            "only its name",
            "A file cannot hold code; pass the recipe itself.",
        )


_CLASSES = {
    kind.__name__: kind
    for kind in (
        *(Model, Server, Conventions, L1L2, PerBatch, UnstoredFunction, *DEFAULT_NAMES),
        aggregators.AdaptiveNorm,
        *get_args(Recipe | aggregators.BuiltIn | Optimizer | Schedule | Loss | Initializer),
    )
}


def _external_model(gradient: Any, arrays: Any, roles: Any) -> ExternalModel:
    """A file keeps only its arrays' names and shapes."""
    if (size := sum(math.prod(shape) for _, shape, _ in arrays)) > MAX_VALUES:
        raise InputError("arrays", f"at most {MAX_VALUES:,} values", f"{size:,}", "")
    zeros = {name: np.broadcast_to(np.zeros((), dtype), shape) for name, shape, dtype in arrays}
    return ExternalModel(gradient, zeros, roles=roles)


_MAKERS: dict[str, Callable[..., Any]] = {**_CLASSES, "ExternalModel": _external_model}


def to_json(description: Any) -> Any:
    """Dicts, lists, text and finite numbers. A field that `repr` hides is secret, and left out.

    >>> from refimpl import RMSprop
    >>> to_json(RMSprop(0.1))
    {'class': 'RMSprop', 'learning_rate': 0.1, 'decay': 0.9, 'epsilon': 1e-07}
    """
    kind = type(description)
    if _CLASSES.get(kind.__name__) is kind:
        fields = (field.name for field in dataclasses.fields(description) if field.repr)
        return {"class": kind.__name__} | {f: to_json(getattr(description, f)) for f in fields}
    if isinstance(description, ExternalModel):
        arrays = [[name, a.shape, a.dtype.name] for name, a in description.weights.items()]
        roles = [p.role for p in description.parameters] if description.roles_known else None
        stored = {"gradient": description.gradient, "arrays": arrays, "roles": roles}
        return {"class": "ExternalModel"} | {key: to_json(it) for key, it in stored.items()}
    if isinstance(description, tuple | list):
        return [to_json(item) for item in description]
    if callable(description):
        return to_json(UnstoredFunction(getattr(description, "__name__", kind.__name__)))
    if hasattr(description, "item"):  # a NumPy scalar
        return to_json(description.item())
    if description is None or isinstance(description, str | int | float):
        return {"class": "Infinity"} if description == math.inf else description
    hint = "Use the class that it derives from."
    raise InputError("saving", "one of refimpl's own descriptions", f"a {kind.__name__}", hint)


def from_json(data: Any, where: str = "description", depth: int = 0) -> Any:
    """The reverse of `to_json`. Every field is checked, as if it had been typed."""
    hint = "The file is damaged, or a newer refimpl wrote it."
    if depth > MAX_DEPTH:
        raise InputError(where, f"at most {MAX_DEPTH} levels of nesting", "more", hint)
    if isinstance(data, list):
        return tuple(from_json(item, where, depth + 1) for item in data)
    if not isinstance(data, dict):
        return data
    if (name := data.get("class")) == "Infinity":
        return math.inf
    if not isinstance(name, str) or name not in _MAKERS:
        raise InputError(where, "one of refimpl's descriptions", brief(name), hint)
    fields = {key: from_json(data[key], where, depth + 1) for key in data if key != "class"}
    try:
        return _MAKERS[name](**fields)
    except InputError as error:
        raise InputError(f"{where}, {error.where}", error.expected, error.found, hint) from error
    except TypeError as error:
        raise InputError(where, f"the fields of {name}", brief(fields), hint) from error


def differences(old: Any, new: Any, path: str = "") -> Iterator[tuple[str, str, str]]:
    """(where, old, new) for each place in which two JSON values differ."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class") == new.get("class"):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from differences(before, after, f"{path}[{index}]")
    elif old != new and (old == old or new == new):  # NaN is no different from NaN
        yield path, _shown(old), _shown(new)


def _shown(data: Any) -> str:
    if isinstance(data, list):
        return "[" + ", ".join(map(_shown, data[:20])) + (", ...]" if len(data) > 20 else "]")
    if isinstance(data, dict) and "class" in data:
        return str(data["class"]).replace(UnstoredFunction.__name__, "a Python function")
    return repr(data) if isinstance(data, str) else brief(data)
