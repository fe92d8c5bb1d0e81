"""Which array of a weight set is which of a model's. A doubt is an error, never a guess."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.weight_reading.holders import WeightSet, has_pytorch_names
from refimpl.weight_reading.names import Words, natural_key, parse, plain_name
from refimpl.weight_reading.pairing import (
    Listing,
    Partners,
    Signatures,
    by_names,
    ordering_of,
    pair_layers,
)
from refimpl.weights import Array

_NAMES_SHOWN = 12
_KERAS_WEIGHTS = {"kernel", "embeddings", "gamma"}  # PyTorch calls all three "weight"
_RECURRENT_ARRAY = re.compile(r"(forward_|backward_)?(kernel|recurrent_kernel|bias)")


class Wanted(NamedTuple):
    """One array that a model needs."""

    name: str
    shape: Shape
    trainable: bool = True


def match_arrays(where: str, given: WeightSet, wanted: Sequence[Wanted]) -> list[Array]:
    """The given arrays in the order of `wanted`, each checked against the array it stands for."""
    by_name = given.order in ("saved", "none")
    if by_name:
        _refuse_pytorch_names(where, given, wanted)
    if len(given.arrays) != len(wanted):
        expected = f"{len(wanted)} arrays ({_some(each.name for each in wanted)})"
        found = f"{len(given.arrays)}" + (f" ({_some(given.arrays)})" if given.named else "")
        hint = "They are from another model; refimpl.diff shows what is missing or extra."
        raise InputError(where, expected, found, hint)
    if given.order == "trainable first":
        labels = _from_two_lists(where, given, wanted)
    elif by_name or (given.branches and given.named):
        labels = (
            _by_own_names(given, wanted)
            or _by_innermost_names(given, wanted)
            or _by_layers(where, given, wanted)
            or (_by_position(where, given, wanted) if by_name else list(given.arrays))
        )
    else:
        labels = list(given.arrays)
    names_tell_roles = _tells_roles(labels) and not _are_numbered(labels)
    for label, each in zip(labels, wanted, strict=True):
        _check_fit(f"{where}, {each.name}", label, given.arrays[label], each, names_tell_roles)
    return [given.arrays[label] for label in labels]


def _refuse_pytorch_names(where: str, given: WeightSet, wanted: Sequence[Wanted]) -> None:
    """Shapes would not catch them all: a square kernel also fits when it is transposed."""
    is_pytorch = has_pytorch_names(given.arrays)
    terms = {parse(each.name).term for each in wanted} if is_pytorch else set()
    if terms & _KERAS_WEIGHTS and "weight" not in terms:
        hint = (
            "Convert them with load_weights(..., model, layout='pytorch'); on the command line, "
            "--layout pytorch. If they are in Keras's layout already, pass them as a list."
        )
        raise InputError(where, "Keras's names and layout", "PyTorch's names", hint)


def _by_own_names(given: WeightSet, wanted: Sequence[Wanted]) -> list[str] | None:
    """The model's own names, in any spelling, and after any prefix that all of them have."""
    names = [each.name for each in wanted]
    if set(names) == set(given.arrays):
        return names
    layers = [{parse(name).layer for name in each} for each in (names, given.arrays)]
    return _labels_for(names, given, by_names(*layers) or {})


def _labels_for(names: list[str], given: WeightSet, partners: Partners) -> list[str] | None:
    """None unless the partners' arrays have just the roles that the layers need."""
    labels: dict[object, str] = {parse(label)[:2]: label for label in given.arrays}
    keys = [(partners.get(parse(name).layer), parse(name).role) for name in names]
    if len(labels) == len(keys) and set(labels) == set(keys):
        return [labels[key] for key in keys]
    return None


def _by_innermost_names(given: WeightSet, wanted: Sequence[Wanted]) -> list[str] | None:
    """Keras 3 puts the names of some of the models around a layer before its own."""

    def innermost(name: str) -> tuple[str, ...]:
        return tuple(plain_name(name).replace("/depthwise_kernel", "/kernel").split("/")[-2:])

    labels = {innermost(label): label for label in given.arrays}
    keys = [innermost(each.name) for each in wanted]
    if given.branches and len(labels) == len(keys) and set(labels) == set(keys):
        return [labels[key] for key in keys]
    return None


def _by_layers(where: str, given: WeightSet, wanted: Sequence[Wanted]) -> list[str] | None:
    """Each of the model's layers takes the given layer whose arrays have the same shapes."""
    names = [each.name for each in wanted]
    if not (_tells_roles(names) and _tells_roles(given.arrays)):
        return None
    ours = _signatures({each.name: each.shape for each in wanted})
    theirs = _signatures({label: array.shape for label, array in given.arrays.items()})
    if collections.Counter(ours.values()) != collections.Counter(theirs.values()):
        return None
    partners, doubts = pair_layers(Listing(ours), Listing(theirs, ordering_of(given)))
    if doubts:
        labels = {parse(label).layer: label for label in reversed(given.arrays)}
        raise cannot_tell_apart(where, [labels[layer] for layer in doubts[0]])
    return _labels_for(names, given, partners)


def _tells_roles(names: Iterable[str]) -> bool:
    """Whether each name gives a layer and a role, and no two give the same."""
    keys = [(parse(name).layer, parse(name).role) for name in names]
    return all(role for _, role in keys) and len(set(keys)) == len(keys)


def _signatures(shapes: Mapping[str, Shape]) -> dict[Words, Signatures]:
    """The roles and shapes of each layer's arrays."""
    arrays = collections.defaultdict(set)
    for name, shape in shapes.items():
        arrays[parse(name).layer].add((parse(name).role, shape))
    return {layer: (frozenset(each),) for layer, each in arrays.items()}


def cannot_tell_apart(where: str, layers: Sequence[str]) -> InputError:
    found = " and ".join(layers[:_NAMES_SHOWN]) + ", alike"
    hint = "Give the model's layers those names, or pass the arrays as a list in the model's order."
    return InputError(where, "names or shapes that tell layers apart", found, hint)


def _by_position(where: str, given: WeightSet, wanted: Sequence[Wanted]) -> list[str]:
    labels = list(given.arrays)
    if given.numbers_give_order and _are_numbered(labels):
        return sorted(labels, key=natural_key)
    names = [each.name for each in wanted]
    shapes_differ = len({each.shape for each in wanted}) == len(wanted)
    # If only some of the names are the model's, the others are probably mistyped.
    if (ordering_of(given).is_kept or shapes_differ) and set(names).isdisjoint(labels):
        return labels
    expected = "the names " + _some(f"{each.name!r} {each.shape}" for each in wanted)
    found = _some(f"{label!r} {array.shape}" for label, array in given.arrays.items())
    hint = "Check the model's sizes, and use its names or pass a list in its order."
    raise InputError(where, expected, found, hint)


def _are_numbered(labels: Iterable[str]) -> bool:
    """Whether they differ only in a number at the end, as weights_0, weights_1 do."""
    patterns = {re.sub(r"\d+$", "#", label) for label in labels}
    return len(patterns) == 1 and patterns.pop().endswith("#")


def _from_two_lists(where: str, given: WeightSet, wanted: Sequence[Wanted]) -> list[str]:
    """Interleaves TFF's trainable and non-trainable arrays, as `assign_weights_to` does."""
    first = [label for label in given.arrays if given.trainable[label]]
    second = [label for label in given.arrays if not given.trainable[label]]
    as_in_the_model = [each.trainable for each in wanted]
    with_nothing_frozen = [not parse(each.name).is_statistic for each in wanted]
    for flags in (as_in_the_model, with_nothing_frozen):
        if sum(flags) == len(first):
            return [(first if flag else second).pop(0) for flag in flags]
    hint = (
        "TFF lists the trainable arrays apart, so their places depend on which layers are frozen. "
        "Freeze the same ones, or pass the Keras model that holds these weights."
    )
    raise InputError(where, f"{sum(as_in_the_model)} trainable arrays", str(len(first)), hint)


def _check_fit(where: str, label: str, array: Array, wanted: Wanted, by_role: bool) -> None:
    source = "" if label == wanted.name else f" in {label}"
    if array.shape != wanted.shape:
        hint = "Check the arrays' order and the model; refimpl.diff finds such faults."
        if sorted(array.shape) == sorted(wanted.shape):
            hint = (
                "Kernels are ([height, width,] inputs, outputs); transpose it. If PyTorch made it, "
                "use load_weights with layout='pytorch'."
            )
        raise InputError(where, f"shape {wanted.shape}", f"{array.shape}{source}", hint)
    if by_role and _roles_conflict(label, wanted.name):
        hint = "The shape fits, but the name is another array's. Check the order and the model."
        raise InputError(where, f"a layer's {parse(wanted.name).term}", label, hint)
    check_not_quantized(where, array, source)


def check_not_quantized(where: str, array: Array, source: str = "") -> None:
    # Whole numbers that someone typed arrive as int32 or int64, and mean what they say.
    if array.dtype.kind != "f" and array.dtype.itemsize < 4:
        hint = (
            "Quantized weights mean nothing without their scale. Convert them first: "
            "scale * (array.astype('float32') - zero_point)."
        )
        raise InputError(where, "floating-point weights", f"dtype {array.dtype}{source}", hint)


def _roles_conflict(first: str, second: str) -> bool:
    """A bias is no kernel, and in Keras's own terms neither are embeddings."""
    a, b = parse(first), parse(second)
    if a.role and b.role and a.role != b.role:
        return True
    arrays = {plain_name(name).rpartition("/")[2] for name in (first, second)}
    if len(arrays) == 2 and all(map(_RECURRENT_ARRAY.fullmatch, arrays)):
        return True
    return a.term != b.term and {a.term, b.term} <= _KERAS_WEIGHTS


def _some(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
