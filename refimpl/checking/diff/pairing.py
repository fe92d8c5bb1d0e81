"""Which observed array is which expected one.

Names or positions say which it is meant to be. Values say which it is, and they decide.
"""

import itertools
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TypeVar

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.checking.diff.entries import Entry, Side, are_equal
from refimpl.checking.diff.transforms import (
    Transform,
    ValueChange,
    find_transform,
    rounding_floors,
)
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError
from refimpl.weight_reading.holders import WeightSet
from refimpl.weight_reading.names import Words, series, unwrapped, words_of
from refimpl.weight_reading.pairing import Listing, ordering_of, pair_layers

Item = TypeVar("Item")
Pairs = dict[int, int]  # expected position -> observed position
Layers = dict[Words, dict[str, int]]  # layer -> role -> position

# How much each order says about that of the layers.
_ORDER_KNOWN = {"layers": 2, "saved": 2, "trainable first": 1, "none": 0}


class Pairing:
    """`intended` has the pairs that names or positions promise, and `partners` the real ones."""

    def __init__(self, expected: Side, observed: Side, *, by_labels: bool = False) -> None:
        """`by_labels`: an array's partner has its very label, or else it has none."""
        if _ORDER_KNOWN[expected.order] < _ORDER_KNOWN[observed.order]:
            expected = _ordered_like(observed, expected)
        else:
            observed = _ordered_like(expected, observed)
        self.expected = expected.entries
        self.observed = observed.entries
        self.intended, self.by_name = (
            (_same_labels(self.expected, self.observed), True)
            if by_labels
            else _intended_pairs(expected, observed)
        )
        self.partners: Pairs = {}
        self._floors = rounding_floors(self.expected)
        self._transforms: dict[tuple[int, int], Transform | None] = {}

        # From the strongest evidence to the weakest.
        self._add({i: j for i, j in self.intended.items() if self._equal(i, j)})
        self._pair_equal_arrays()
        self._search(self._is_proved)
        self._pair_small_multiples()
        self._pair_constants()
        if not self.by_name:
            self._pair_by_shape()
        self._add(self.intended)
        # After a swap, the array whose own place was taken goes to the place that was left empty.
        self._add(self._unpaired_by_key(lambda entry: entry.array.shape, only_intended=True))

    def transform(self, i: int, j: int) -> Transform | None:
        if (i, j) not in self._transforms:
            found = find_transform(self.expected[i], self.observed[j], self._floors[i])
            self._transforms[i, j] = found
        return self._transforms[i, j]

    def unpaired(self) -> tuple[list[int], list[int]]:
        """The expected and the observed positions that have no partner."""
        taken = set(self.partners.values())
        return (
            [i for i in range(len(self.expected)) if i not in self.partners],
            [j for j in range(len(self.observed)) if j not in taken],
        )

    def moved(self) -> list[int]:
        """The expected arrays that turned up under another's name, or out of order."""
        pairs = sorted(self.partners.items())
        if self.by_name:
            promised = set(self.intended.values())
            return [
                i
                for i, j in pairs
                if (self.intended[i] != j if i in self.intended else j in promised)
            ]
        in_order = sorted(self.partners.values())
        return [i for (i, j), place in zip(pairs, in_order, strict=True) if j != place]

    def _add(self, pairs: Pairs) -> None:
        taken = set(self.partners.values())
        self.partners |= {
            i: j for i, j in pairs.items() if i not in self.partners and j not in taken
        }

    def _equal(self, i: int, j: int) -> bool:
        return are_equal(self.expected[i].array, self.observed[j].array)

    def _is_proved(self, i: int, j: int) -> bool:
        found = self.transform(i, j)
        return found is not None and found.change.conclusive

    def _scaling(self, i: int, j: int) -> ValueChange | None:
        found = self.transform(i, j)
        if found and "scaled" in found.effects and self.expected[i].constant is None:
            return found.change
        return None

    def _pair_equal_arrays(self) -> None:
        """They come before any that are merely close, as two tiny biases would be."""

        def key(entry: Entry) -> Hashable:
            return (entry.array.shape, entry.extremes) if entry.constant is None else id(entry)

        self._add({i: j for i, j in self._unpaired_by_key(key).items() if self._equal(i, j)})

    def _search(self, accept: Callable[[int, int], bool]) -> None:
        """Tries each array with its intended partner, and then with those of nearest profile."""
        intended = self.intended.items()
        self._add({i: j for i, j in intended if i not in self.partners and accept(i, j)})
        expected, observed = self.unpaired()
        places = np.array([j for j in observed if self.observed[j].constant is None], int)
        sizes = np.array([self.observed[j].array.size for j in places], int)
        profiles = np.array([self.observed[j].profile for j in places]).reshape(-1, 3)
        available = np.ones(len(places), bool)
        for i in expected:
            entry = self.expected[i]
            candidates = np.flatnonzero(available & (sizes == entry.array.size))
            if entry.constant is not None or not candidates.size:
                continue
            distances = np.abs(profiles[candidates] - entry.profile).sum(axis=1)
            nearest = np.argsort(distances, kind="stable")[: thresholds.PARTNERS_TRIED]
            limit = max(distances.min(), thresholds.PROFILE_DISTANCE)
            for k in candidates[nearest[distances[nearest] <= limit]]:
                if accept(i, int(places[k])):
                    self.partners[i] = int(places[k])
                    available[k] = False
                    break

    def _pair_small_multiples(self) -> None:
        """Short arrays can be in proportion by accident. Such pairs stand only if they complete
        one side, or if a proved pair has the same factor."""
        proved = dict(self.partners)
        factors = [change.factor for pair in proved.items() if (change := self._scaling(*pair))]
        self._search(lambda i, j: self._scaling(i, j) is not None)
        if all(self.unpaired()):
            self.partners = proved | {
                i: j
                for i, j in self.partners.items()
                if (change := self._scaling(i, j)) and any(map(change.scales_by, factors))
            }

    def _pair_constants(self) -> None:
        def key(entry: Entry) -> Hashable:
            return id(entry) if entry.constant is None else (entry.array.shape, entry.constant)

        self._add(self._unpaired_by_key(key, only_intended=True))

    def _pair_by_shape(self) -> None:
        """Arrays whose values say nothing keep their order, among those of their shape."""
        expected: list[Hashable] = [_sorted_shape(entry) for entry in self.expected]
        observed: list[Hashable] = [_sorted_shape(entry) for entry in self.observed]
        if Counter(expected) != Counter(observed):
            if self.intended and self.partners.items() <= self.intended.items():
                return  # the same list, with some layer resized
            # Arrays are missing or extra, so align the lists as a text diff does.
            shuffled = bool(self.moved())
            for i, j in self.partners.items():
                expected[i] = observed[j] = i
            matcher = SequenceMatcher(None, expected, observed, autojunk=False)
            for i, j, length in matcher.get_matching_blocks():
                self._add({i + step: j + step for step in range(length)})
            if not shuffled:
                return
        self._add(self._unpaired_by_key(_sorted_shape))

    def _unpaired_by_key(
        self, key: Callable[[Entry], Hashable], only_intended: bool = False
    ) -> Pairs:
        expected, observed = self.unpaired()
        if only_intended:
            expected = [i for i in expected if i in self.intended]
            observed = sorted(set(observed).intersection(self.intended.values()))
        return _pair_by_key(
            expected, observed, lambda i: key(self.expected[i]), lambda j: key(self.observed[j])
        )


def _sorted_shape(entry: Entry) -> Shape:
    """The same in any layout."""
    return tuple(sorted(entry.array.shape))


def _pair_by_key(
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


# Sets that do not keep the order of the layers.


def _ordered_like(guide: Side, side: Side) -> Side:
    """`side` in the order of `guide`, as far as its own order leaves that open.

    The order within each of TFF's lists, and within a series such as fc1, fc2, is known. It is
    kept, so that a swap there still shows.
    """
    if side.order in ("layers", "saved"):
        return side
    queues: dict[Hashable, deque[Entry]] = defaultdict(deque)
    for entry in side.entries:
        if side.order == "none":
            queues[series(entry.name.layer), entry.non_trainable].append(entry)
        else:
            queues[entry.trainable].append(entry)
    ordered: list[Entry] = []
    for wanted in guide.entries[: len(side.entries)]:
        keys: Iterable[Hashable] = queues
        if side.order == "none":
            keys = (key for key in queues if queues[key][0].array.size == wanted.array.size)
        candidates = list(itertools.islice(keys, thresholds.SERIES_TRIED)) or [next(iter(queues))]
        previous = ordered[-1] if ordered else None
        best = min(candidates, key=lambda key: _objections(wanted, queues[key][0], previous))
        ordered.append(queues[best].popleft())
        if not queues[best]:
            del queues[best]
    return Side([*ordered, *itertools.chain(*queues.values())])


def _objections(wanted: Entry, offered: Entry, previous: Entry | None) -> tuple[float, ...]:
    """Reasons against `offered` taking the place of `wanted`, the strongest first."""
    wrong_list = (wanted.non_trainable and offered.trainable) or (
        wanted.trainable and offered.non_trainable
    )
    fits = wanted.array.size == offered.array.size
    same_layer = offered.named and previous and previous.name.layer == offered.name.layer
    # Statistics that never moved are close to any small bias, so their values say nothing.
    unmoved = offered.non_trainable and offered.constant is not None and not wanted.non_trainable
    gap = np.abs(wanted.sample - offered.finite[wanted.sample_positions]).sum() if fits else 0.0
    return bool(wrong_list), not fits, not same_layer, unmoved, float(gap)


# The pairs that names or positions promise.


def _intended_pairs(expected: Side, observed: Side) -> tuple[Pairs, bool]:
    """The pairs, and whether names gave them. Lists of unequal length promise none."""
    if expected.named and observed.named:
        pairs = pair_by_name(expected.entries, observed.entries)
        if pairs is not None:
            return pairs, True
    if len(expected.entries) != len(observed.entries):
        return {}, False
    return {index: index for index in range(len(expected.entries))}, False


def _same_labels(expected: Sequence[Entry], observed: Sequence[Entry]) -> Pairs:
    places = {entry.label: j for j, entry in enumerate(observed)}
    return {i: places[entry.label] for i, entry in enumerate(expected) if entry.label in places}


def pair_by_name(expected: Sequence[Entry], observed: Sequence[Entry]) -> Pairs | None:
    """None if the names say nothing."""
    if len(pairs := _same_labels(expected, observed)) == len(expected) == len(observed):
        return pairs
    same_words = _pair_by_key(
        range(len(expected)),
        range(len(observed)),
        lambda i: words_of(unwrapped(expected[i].label)),
        lambda j: words_of(unwrapped(observed[j].label)),
    )
    if len(same_words) == min(len(expected), len(observed)):
        return same_words
    # Part of the names can agree by accident: Keras's second model starts at dense_1 or later.
    left = _layers(expected)
    right = _layers(observed)
    if not left or not right:
        return same_words or None

    def distance(ours: Words, theirs: Words) -> float:
        a, b = _main(left[ours], expected), _main(right[theirs], observed)
        return math.dist(a.extremes, b.extremes)

    partners = pair_layers(_listing(left, expected), _listing(right, observed), distance).partners
    pairs = {
        i: right[partner][role]
        for layer, partner in partners.items()
        for role, i in left[layer].items()
        if role in right[partner]
    }
    taken = set(pairs.values())
    others = {i: j for i, j in same_words.items() if j not in taken and not expected[i].name.role}
    return others | pairs


def _layers(entries: Sequence[Entry]) -> Layers:
    layers: Layers = defaultdict(dict)
    for index, entry in enumerate(entries):
        if entry.name.role:
            layers[entry.name.layer].setdefault(entry.name.role, index)
    return dict(layers)


def _main(roles: dict[str, int], entries: Sequence[Entry]) -> Entry:
    return max((entries[index] for index in roles.values()), key=lambda entry: entry.array.ndim)


def _listing(layers: Layers, entries: Sequence[Entry]) -> Listing:
    """A layer's partner has its sorted shape or, if it was resized, at least its rank."""
    shapes = {layer: _sorted_shape(_main(roles, entries)) for layer, roles in layers.items()}
    ordering = ordering_of(WeightSet({entry.label: entry.array for entry in entries}, "saved"))
    return Listing({layer: (shape, len(shape)) for layer, shape in shapes.items()}, ordering)


def named_after(model: Model, side: Side) -> Side:
    """The expected set in the model's order, under its names and with its initializers."""
    # Zeros that take no memory stand for the values.
    own = Side(
        [
            Entry(p.name, np.broadcast_to(np.float32(0), p.shape), True, p.role == "trainable", p)
            for p in model.parameters
        ]
    )
    side = _ordered_like(own, side)
    pairs = _intended_pairs(own, side)[0]
    hint = "The first set must be the model's own weights; swap the two, or leave the model out."
    if not len(pairs) == len(own.entries) == len(side.entries):
        found = f"{len(side.entries)}, of which {len(pairs)} fit"
        raise InputError("expected", f"the model's {len(own.entries)} arrays", found, hint)
    entries = []
    for index, entry in enumerate(own.entries):
        array = side.entries[pairs[index]].array
        if array.shape != entry.array.shape:
            where = f"expected, {entry.label}"
            raise InputError(where, f"shape {entry.array.shape}", str(array.shape), hint)
        entries.append(replace(entry, array=array))
    return Side(entries)
