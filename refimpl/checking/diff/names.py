"""Which names mean the same array: `cnn/conv2d/kernel:0`, `cnn_conv2d_kernel`, `conv1.weight`."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from refimpl.checking.diff.entries import Entry
from refimpl.weight_reading.names import Words, parse, words_of

Item = TypeVar("Item")
Layers = dict[Words, dict[str, int]]  # layer -> role -> position


def stem(layer: Words) -> Words:
    return tuple(word for word in layer if not word.isdecimal())


def is_fixed(entry: Entry) -> bool:
    """Whether the array is known not to be trainable."""
    return entry.trainable is False or parse(entry.label)[1] in ("mean", "variance")


def pair_by_key(
    left: Iterable[Item],
    right: Iterable[Item],
    left_key: Callable[[Item], Hashable],
    right_key: Callable[[Item], Hashable],
) -> dict[Item, Item]:
    """The first on the left with the first on the right that has its key, and so on."""
    waiting = defaultdict(list)
    for item in reversed(list(right)):
        waiting[right_key(item)].append(item)
    return {item: queue.pop() for item in left if (queue := waiting[left_key(item)])}


def pair_by_name(expected: Sequence[Entry], observed: Sequence[Entry]) -> dict[int, int] | None:
    """Positions in `observed` for those in `expected`, or None if the names say nothing."""
    ours, theirs = ([entry.label for entry in side] for side in (expected, observed))
    alike = pair_by_key(
        range(len(ours)),
        range(len(theirs)),
        lambda i: words_of(ours[i]),
        lambda j: words_of(theirs[j]),
    )
    if set(ours) == set(theirs):
        places = {name: place for place, name in enumerate(theirs)}
        return {index: places[name] for index, name in enumerate(ours)}
    if len(alike) == min(len(ours), len(theirs)):
        return alike
    # Part of the names can agree by accident: Keras's second model starts at dense_1 or later.
    left, right = _layers(expected), _layers(observed)
    if not left or not right:
        return alike or None
    pairs = {
        index: right[twin][role]
        for layer, twin in _pair_layers(left, right, expected, observed).items()
        for role, index in left[layer].items()
        if role in right[twin]
    }
    taken = set(pairs.values())
    return {i: j for i, j in alike.items() if j not in taken and not parse(ours[i])[1]} | pairs


def _layers(entries: Sequence[Entry]) -> Layers:
    """Layers in the order given, except that those of one stem go by number: 2 before 10."""
    layers: Layers = defaultdict(dict)
    for index, entry in enumerate(entries):
        layer, role, _ = parse(entry.label)
        if role:
            layers[layer].setdefault(role, index)

    def numbers(layer: Words) -> list[tuple[int, str]]:
        return [(len(word), word) for word in layer if word.isdecimal()]

    ordered = pair_by_key(layers, sorted(layers, key=numbers), stem, stem)
    return {layer: layers[layer] for layer in ordered.values()}


def _pair_layers(
    left: Layers, right: Layers, expected: Sequence[Entry], observed: Sequence[Entry]
) -> dict[Words, Words]:
    """By name if one side has all the other's. Else in order: like sizes, then like kinds."""
    if left.keys() <= right.keys() or right.keys() <= left.keys():
        return {layer: layer for layer in left if layer in right}
    ours, theirs = _main_shapes(left, expected), _main_shapes(right, observed)
    same_chain = list(map(len, ours.values())) == list(map(len, theirs.values()))
    if same_chain and sorted(ours.values()) != sorted(theirs.values()):  # some layer was resized
        return dict(zip(left, right, strict=True))
    pairs = pair_by_key(left, right, ours.__getitem__, theirs.__getitem__)
    taken = set(pairs.values())
    return pairs | pair_by_key(
        [layer for layer in left if layer not in pairs],
        [layer for layer in right if layer not in taken],
        lambda layer: len(ours[layer]),
        lambda layer: len(theirs[layer]),
    )


def _main_shapes(layers: Layers, entries: Sequence[Entry]) -> dict[Words, tuple[int, ...]]:
    """Each layer's largest shape, sorted, so that it is the same in any layout."""
    arrays = {layer: [entries[i].array for i in roles.values()] for layer, roles in layers.items()}
    return {layer: tuple(sorted(max(arrays[layer], key=np.ndim).shape)) for layer in layers}
