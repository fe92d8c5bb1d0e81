"""Any object that holds weights, unpacked into a flat set of arrays.

Frameworks are recognized by their attributes, so none is imported.
"""

import io
import itertools
import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from refimpl.descriptions.model import Model
from refimpl.errors import InputError, brief
from refimpl.weights import Array, Weights

MAX_ARRAYS = 5000
MAX_DEPTH = 32
# How TFF's two lists are named where they must be one mapping, as in a trace.
TRAINABLE = "trainable/"
NON_TRAINABLE = "non_trainable/"

_HINT = "Pass a list or mapping of arrays, a Keras model, TFF's ModelWeights, or a file's path."
# Attributes that lead to the weights: of a round's result, of TFF's state, and of our own.
_WRAPPERS = ("state", "global_model_weights", "weights")

Order = Literal[
    "layers",  # the model's own, as in a list or a Keras model
    "trainable first",  # TFF's: each of its two lists is in the order of the layers
    "saved",  # a mapping's, which is usually the model's
    "none",  # the format keeps no order
]


@dataclass(frozen=True)
class WeightSet:
    """Arrays as their holder gives them, before they are matched to any model."""

    arrays: dict[str, Array]
    order: Order
    named: bool = True  # if not, the keys are only labels for positions, such as "[3]"
    trainable: Mapping[str, bool] = field(default_factory=dict)  # where the holder says
    architecture: Model | dict[str, Any] | None = None  # a dict is Keras's configuration
    numbers_give_order: bool = True  # Keras's count when layers were made, not when they run
    branches: bool = False  # the layers of a model that branches can be listed in several orders


def from_tensor(value: Any) -> Any:
    """PyTorch's tensor may need gradients, lie on a GPU, or have a dtype that NumPy lacks."""
    if hasattr(value, "stype"):  # Flower's Array, which holds serialized bytes
        return value.numpy()
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return tensor.float() if "bfloat16" in str(tensor.dtype) else tensor


def as_numbers(where: str, value: Any) -> Array:
    hint = "Encode text and categories as numbers, and give every row the same length."
    try:
        array = np.asarray(from_tensor(value))
    except ValueError:
        raise InputError(where, "an array of numbers", "rows of unequal length", hint) from None
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return array.astype(np.float32)  # exact, and NumPy can compute with it
    if array.dtype.kind not in "fiub":
        raise InputError(where, "an array of numbers", f"dtype {array.dtype}", hint)
    return array


def unpack(where: str, holder: Any) -> WeightSet:
    """The arrays are shared with `holder` where they are NumPy's already."""
    if isinstance(holder, WeightSet):
        return holder
    if hasattr(holder, "state_dict"):
        raise InputError(where, "weights", "a PyTorch module", "Pass its state_dict().")
    for attribute in _WRAPPERS:
        inner = getattr(holder, attribute, None)
        # A record of (weights, bias) is no wrapper.
        if inner is not None and not _is_keras_model(holder) and not hasattr(inner, "shape"):
            holder = inner
    if _is_keras_model(holder):
        variables = holder.weights if getattr(holder, "built", True) else []
        trainable = set(map(id, holder.trainable_weights)) if variables else set()
        flags = [id(variable) in trainable for variable in variables]
        weights = _weight_set(where, _flatten(where, variables), "layers", flags)
        return replace(weights, branches=keras_model_branches(holder))
    for suffix in ("", "_variables"):  # TFF's ModelWeights, and its models
        if hasattr(holder, f"non_trainable{suffix}"):
            first = _flatten(where, getattr(holder, f"trainable{suffix}"))
            second = _flatten(where, getattr(holder, f"non_trainable{suffix}"))
            flags = [True] * len(first) + [False] * len(second)
            return _weight_set(where, first + second, "trainable first", flags)
    if hasattr(holder, "tensor_type"):  # Flower's Parameters
        holder = [_from_npy(where, content) for content in holder.tensors]
    if not isinstance(holder, Iterable) or isinstance(holder, str | bytes):
        raise InputError(where, "weights", brief(holder), _HINT)
    if isinstance(holder, Iterator | ItemsView | list):
        holder = _as_mapping_if_named(list(itertools.islice(holder, MAX_ARRAYS + 1)))
    if isinstance(holder, Mapping | Weights):
        return with_positions_read(_weight_set(where, _flatten(where, holder), "saved"))
    return _weight_set(where, _flatten(where, holder), "layers")


def _from_npy(where: str, content: bytes) -> Array:
    try:
        return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        hint = "Make them with Flower's ndarrays_to_parameters."
        raise InputError(where, "arrays in NumPy's format", str(error), hint) from None


def _as_mapping_if_named(items: list[Any]) -> Any:
    """PyTorch's named_parameters() gives pairs of a name and a tensor."""
    pairs = [it for it in items if isinstance(it, tuple) and len(it) == 2 and type(it[0]) is str]
    return dict(pairs) if items and len(dict(pairs)) == len(items) else items


def standard_names(weights: WeightSet) -> list[str]:
    """For a model that is not known yet: names that keep what is known of the order."""
    count = len(weights.arrays)
    if weights.order == "trainable first":
        first = sum(weights.trainable.values())
        names = [f"{TRAINABLE}{index}" for index in range(first)]
        return names + [f"{NON_TRAINABLE}{index}" for index in range(count - first)]
    return list(map(str, range(count))) if weights.order == "layers" else list(weights.arrays)


def nesting_of(holder: Any, count: int) -> Any:
    """Its dicts and lists, with each array's position in place of the array. `fill` reverses it."""
    positions = iter(range(count))

    def copy(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: leaf_or_copy(value) for key, value in part.items()}
        return [leaf_or_copy(value) for value in part]

    def leaf_or_copy(value: Any) -> Any:
        return copy(value) if _holds_arrays(value) else next(positions)

    is_plain = type(holder) in (list, tuple) or isinstance(holder, Mapping)
    return copy(holder) if is_plain else list(positions)


def fill(nesting: Any, arrays: Sequence[Array]) -> Any:
    if isinstance(nesting, dict):
        return {key: fill(part, arrays) for key, part in nesting.items()}
    return arrays[nesting] if isinstance(nesting, int) else [fill(it, arrays) for it in nesting]


def with_positions_read(weights: WeightSet) -> WeightSet:
    """Some names are only positions: "3", numpy.savez's "arr_3", and a trace's "trainable/3"."""
    pattern = re.compile(rf"(|arr_|{TRAINABLE}|{NON_TRAINABLE})(\d{{1,9}})")
    places = {}
    for name in weights.arrays:
        if not (found := pattern.fullmatch(name)):
            return weights
        places[name] = found[1] == NON_TRAINABLE, int(found[2])
    arrays = {name: weights.arrays[name] for name in sorted(places, key=places.__getitem__)}
    if any(name.startswith((TRAINABLE, NON_TRAINABLE)) for name in arrays):
        trainable = {name: name.startswith(TRAINABLE) for name in arrays}
        return WeightSet(arrays, "trainable first", named=False, trainable=trainable)
    return replace(weights, arrays=arrays, order="layers", named=False)


def framework_of(holder: Any) -> str | None:
    """Whose weights these are, where that is plain."""
    if _is_keras_model(holder):
        return "keras"
    if hasattr(holder, "non_trainable") or hasattr(holder, "global_model_weights"):
        return "tff"
    names = list(holder) if isinstance(holder, Mapping) else getattr(holder, "names", [])
    return "pytorch" if has_pytorch_names(names) else None


def has_pytorch_names(names: Iterable[Any]) -> bool:
    pattern = r"(^|[./])(weight|weight_hh(_l\d+)?|in_proj_weight)$"
    return any(re.search(pattern, str(name)) for name in names)


def keras_model_branches(model: Any) -> bool:
    """Whether two calls in a live model, or in one inside it, are equally far from the output."""
    layers = model._flatten_layers() if hasattr(model, "_flatten_layers") else []
    levels = (getattr(layer, "_nodes_by_depth", None) or {} for layer in layers)
    return any(len(nodes) > 1 for each in levels for nodes in each.values())


def _is_keras_model(holder: Any) -> bool:
    return hasattr(holder, "get_weights") and hasattr(holder, "trainable_weights")


def _weight_set(
    where: str, leaves: list[tuple[str, Any]], order: Order, trainable: Iterable[bool] = ()
) -> WeightSet:
    names = [name for name, _ in leaves]
    named = all(names) and len(set(names)) == len(names)
    labels = names if named else [f"[{index}]" for index in range(len(names))]
    arrays = {
        label: as_numbers(f"{where}, {label}", value)
        for label, (_, value) in zip(labels, leaves, strict=True)
    }
    return WeightSet(arrays, order, named, dict(zip(labels, trainable, strict=False)))


def _flatten(where: str, holder: Any) -> list[tuple[str, Any]]:
    """Each array with its name, which is empty if it has none."""
    # np.array(model.get_weights(), dtype=object) is a list, though it has a shape.
    if hasattr(holder, "shape") and not _is_object_vector(holder):
        return [("", holder)]
    leaves: list[tuple[str, Any]] = []
    for leaf in _walk(where, holder, "", 0):
        if len(leaves) == MAX_ARRAYS:
            raise InputError(where, f"at most {MAX_ARRAYS:,} arrays", "more", "Pass a part.")
        leaves.append(leaf)
    return leaves


def _is_object_vector(holder: Any) -> bool:
    return isinstance(holder, np.ndarray) and holder.dtype == object and holder.ndim == 1


def _walk(where: str, holder: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if depth > MAX_DEPTH:
        raise InputError(where, f"nesting of at most {MAX_DEPTH} levels", "more", _HINT)
    keyed = isinstance(holder, Mapping | Weights)
    for key, value in holder.items() if keyed else enumerate(holder):
        name = f"{path}/{key}" if path else str(key)
        if not keyed and not path:
            name = ""
        if _holds_arrays(value):
            yield from _walk(where, value, name, depth + 1)
        else:  # a variable in a list knows its own name: `path` in Keras 3
            yield name or str(getattr(value, "path", None) or getattr(value, "name", "")), value


def _holds_arrays(value: Any) -> bool:
    """A list of lists of numbers is one array; a list of arrays, such as a layer's, is not."""
    if isinstance(value, list | tuple):
        return all(getattr(item, "shape", None) or isinstance(item, Mapping) for item in value)
    return isinstance(value, Mapping | Weights)
