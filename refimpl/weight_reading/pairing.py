"""Which layer of one set is which of another: by names, then by shapes and order.

This is the one pairing behind loading, `convert` and `diff`. It reports what it cannot tell.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import NamedTuple

from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import Words, layer_key, series

Signatures = tuple[Hashable, ...]  # what a partner must share, from the strictest to the loosest
Partners = dict[Words, Words]  # ours to theirs
Distance = Callable[[Words, Words], float]
_MAX_COMPARED = 300  # layers alike, of which each is compared with each


@dataclass(frozen=True)
class Ordering:
    """What a set says about the order in which its layers run."""

    is_kept: bool = True
    numbers_give_order: bool = False
    branches: bool = False
    runs_before: Callable[[Words, Words], bool] | None = None  # where the graph is known
    follows: Mapping[Words, Words] = field(default_factory=dict)  # what each normalization reads


class Listing(NamedTuple):
    signatures: Mapping[Words, Signatures]
    ordering: Ordering = Ordering()


class LayerPairs(NamedTuple):
    partners: Partners
    doubts: list[list[Words]]  # groups of theirs that were paired by a guess


def ordering_of(weights: WeightSet) -> Ordering:
    """A mapping that is sorted by name, as JAX's and safetensors' are, has lost its order."""
    if weights.order in ("layers", "trainable first"):
        return Ordering(branches=weights.branches)
    labels = list(weights.arrays)
    is_sorted = labels in (sorted(labels), sorted(labels, key=lambda label: label.split("/")))
    is_kept = weights.order == "saved" and not is_sorted
    return Ordering(is_kept, weights.numbers_give_order, weights.branches)


def by_names(ours: Collection[Words], theirs: Collection[Words]) -> Partners | None:
    """If both have the same names, after any prefix that all the names of one side share."""
    if len(ours) == len(theirs):
        left, right = _without_prefixes(ours), _without_prefixes(theirs)
        for a, b in [*product(left[:1], right), *product(left[1:], right[:1])]:
            if a.keys() == b.keys():
                return {layer: b[name] for name, layer in a.items()}
    return None


def _without_prefixes(layers: Collection[Words]) -> list[dict[Words, Words]]:
    cuts = range(min(map(len, layers), default=0) + 1)
    shared = [cut for cut in cuts if len({layer[:cut] for layer in layers}) <= 1]
    return [{layer[cut:]: layer for layer in layers} for cut in shared]


def pair_layers(ours: Listing, theirs: Listing, distance: Distance | None = None) -> LayerPairs:
    """`distance` compares two layers' values, and is asked only where all else leaves a doubt."""
    left, right = ours.signatures, theirs.signatures
    if left.keys() <= right.keys() or right.keys() <= left.keys():
        return LayerPairs({layer: layer for layer in left if layer in right}, [])
    if named := by_names(left, right):
        return LayerPairs(named, [])
    partners: Partners = {}
    open_groups = []
    for a, b in _groups(left, right):
        sure, a, b = _pair_alike(a, b, ours.ordering, theirs.ordering)
        partners |= sure
        open_groups += [(a, b)] if a and b else []
    doubts = []
    # Normalizations come last, since the layers that they read can tell them apart.
    for a, b in sorted(open_groups, key=lambda group: group[0][0] in ours.ordering.follows):
        found = _by_neighbours(a, b, ours.ordering, theirs.ordering, partners)
        doubts += [b] if not found and len(a) == len(b) else []
        partners |= found or _by_distance(a, b, distance)
    return LayerPairs(partners, doubts)


def _groups(
    left: Mapping[Words, Signatures], right: Mapping[Words, Signatures]
) -> list[tuple[list[Words], list[Words]]]:
    """Layers alike, as many on each side. What is left over then goes by whatever it shares."""
    groups = []
    rest = dict(left), dict(right)
    levels = range(len(next(iter(left.values()))))
    for must_be_even, level in product((True, False), levels):
        found: dict[Hashable, tuple[list[Words], list[Words]]] = defaultdict(lambda: ([], []))
        for side, layers in enumerate(rest):
            for layer, signatures in layers.items():
                found[signatures[level]][side].append(layer)
        for a, b in found.values():
            if a and b and (len(a) == len(b) or not must_be_even):
                groups.append((a, b))
                for layers, taken in zip(rest, (a, b), strict=True):
                    for layer in taken:
                        del layers[layer]
    return groups


def _pair_alike(
    a: list[Words], b: list[Words], ours: Ordering, theirs: Ordering
) -> tuple[Partners, list[Words], list[Words]]:
    """The pairs that are sure, and the layers that remain on each side."""
    # Part of a series can agree by accident: Keras's second model starts at dense_1 or later.
    unlike = set(map(series, set(a) ^ set(b)))
    named = {layer: layer for layer in a if series(layer) not in unlike}
    a, a_is_sure = _in_order([layer for layer in a if layer not in named], ours)
    b, b_is_sure = _in_order([layer for layer in b if layer not in named], theirs)
    # An order of branches is no evidence, unless the layers' numbers bear it out.
    is_rebuilt = (ours.branches or theirs.branches) and _numbering(a) == _numbering(b)
    if len(a) == len(b) and ((a_is_sure and b_is_sure) or is_rebuilt):
        return named | dict(zip(a, b, strict=True)), [], []
    return named, a, b


def _in_order(layers: list[Words], ordering: Ordering) -> tuple[list[Words], bool]:
    """The layers as they run, and whether that is known."""
    if len(layers) < 2:
        return layers, True
    if ordering.runs_before:
        return layers, all(ordering.runs_before(*pair) for pair in pairwise(layers))
    if ordering.branches:
        return layers, False
    if ordering.numbers_give_order and len(set(map(series, layers))) == 1:
        is_believed = ordering.is_kept and layers != sorted(layers)  # text puts 10 before 2
        return layers if is_believed else sorted(layers, key=layer_key), True
    return layers, ordering.is_kept


def _numbering(layers: list[Words]) -> list[tuple[Words, int]]:
    """Each layer's series and its rank there, which are the same each time a model is built."""
    ranked: dict[Words, dict[Words, int]] = defaultdict(dict)
    for layer in sorted(layers, key=lambda layer: [int(it) for it in layer if it.isdecimal()]):
        ranked[series(layer)][layer] = len(ranked[series(layer)])
    return [(series(layer), ranked[series(layer)][layer]) for layer in layers]


def _by_neighbours(
    a: Sequence[Words], b: Sequence[Words], ours: Ordering, theirs: Ordering, partners: Partners
) -> Partners | None:
    """Each goes with the layer that it reads, if that accounts for all of them."""
    readers = {theirs.follows[layer]: layer for layer in b if layer in theirs.follows}
    read = {layer: partners.get(ours.follows[layer]) for layer in a if layer in ours.follows}
    found = {layer: readers[other] for layer, other in read.items() if other in readers}
    return found if len(set(found.values())) == len(a) == len(b) else None


def _by_distance(a: Sequence[Words], b: Sequence[Words], distance: Distance | None) -> Partners:
    """The nearest first. Without values to compare, in order."""
    if distance is None or max(len(a), len(b)) > _MAX_COMPARED:
        return dict(zip(a, b, strict=False))
    partners: Partners = {}
    taken = set()
    for ours, theirs in sorted(product(a, b), key=lambda pair: distance(*pair)):
        if ours not in partners and theirs not in taken:
            partners[ours] = theirs
            taken.add(theirs)
    return partners
