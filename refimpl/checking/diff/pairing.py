"""Which observed array really is which expected one: values outrank names and positions."""

from collections.abc import Callable, Hashable
from difflib import SequenceMatcher
from typing import Any

import numpy as np

from refimpl.checking.diff import alignment
from refimpl.checking.diff.entries import Entry, Side
from refimpl.checking.diff.matching import Match, match, rounding_floors
from refimpl.checking.diff.names import pair_by_key
from refimpl.checking.diff.values import Change

_CANDIDATES = 3
_NEAR = 0.01  # between profiles: about as far as eight bits move one


class Pairing:
    """`partners` maps expected positions to observed ones; `claims` is what the labels promised."""

    def __init__(self, expected: Side, observed: Side) -> None:
        self.expected, self.observed = expected.entries, observed.entries
        named = alignment.by_name(expected, observed)
        self.by_name = named is not None
        self.claims = alignment.by_position(expected, observed) if named is None else named
        self.partners: dict[int, int] = {}
        self._floors = rounding_floors(self.expected)
        self._matches: dict[tuple[int, int], Match | None] = {}

        self._add({i: j for i, j in self.claims.items() if self._equal(i, j)})
        self._pair_twins()
        self._search(self._proved)
        self._pair_small_multiples()
        self._pair_constants()
        if not self.by_name:
            self._pair_by_shape()
        self._add(self.claims)
        # What is left of a swap: an array whose own place was taken goes to the place left empty.
        self._add(self._free_by_key(lambda entry: entry.array.shape, among_claimed=True))

    def match(self, i: int, j: int) -> Match | None:
        if (i, j) not in self._matches:
            self._matches[i, j] = match(self.expected[i], self.observed[j], self._floors[i])
        return self._matches[i, j]

    def free(self) -> tuple[list[int], list[int]]:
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
            claimed = set(self.claims.values())
            return [i for i, j in pairs if self.claims.get(i, -1 if j in claimed else j) != j]
        in_order = sorted(self.partners.values())
        return [i for (i, j), place in zip(pairs, in_order, strict=True) if j != place]

    def _equal(self, i: int, j: int) -> bool:
        return np.array_equal(self.expected[i].array, self.observed[j].array)

    def _pair_twins(self) -> None:
        """Equal arrays come before any that are merely close, as two tiny biases would be."""

        def key(entry: Entry) -> Hashable:
            return (entry.array.shape, entry.extremes) if entry.constant is None else id(entry)

        self._add({i: j for i, j in self._free_by_key(key).items() if self._equal(i, j)})

    def _proved(self, i: int, j: int) -> bool:
        found = self.match(i, j)
        return found is not None and found.change.telling

    def _add(self, pairs: dict[int, int]) -> None:
        taken = set(self.partners.values())
        self.partners |= {
            i: j for i, j in pairs.items() if i not in self.partners and j not in taken
        }

    def _scaling(self, i: int, j: int) -> Change | None:
        found = self.match(i, j)
        scaled = found and "scaled" in found.effects and self.expected[i].constant is None
        return found.change if found and scaled else None

    def _pair_small_multiples(self) -> None:
        """A few values can be in proportion by accident: all must pair, or the factor recur."""
        sure = dict(self.partners)
        factors = [change.factor for pair in sure.items() if (change := self._scaling(*pair))]
        self._search(lambda i, j: self._scaling(i, j) is not None)
        if all(self.free()):
            self.partners = sure | {
                i: j
                for i, j in self.partners.items()
                if (change := self._scaling(i, j)) and any(map(change.scales_by, factors))
            }

    def _search(self, accept: Callable[[int, int], bool]) -> None:
        """Each array is tried against its claim, and then the few whose profile is nearest."""
        self._add({i: j for i, j in self.claims.items() if i not in self.partners and accept(i, j)})
        ours, theirs = self.free()
        places = np.array([j for j in theirs if self.observed[j].constant is None], int)
        sizes = np.array([self.observed[j].array.size for j in places], int)
        profiles = np.array([self.observed[j].profile for j in places]).reshape(-1, 3)
        for i in ours:
            entry = self.expected[i]
            if (
                entry.constant is None
                and (fitting := np.flatnonzero(sizes == entry.array.size)).size
            ):
                distances = np.abs(profiles[fitting] - entry.profile).sum(axis=1)
                nearest = np.argsort(distances, kind="stable")[:_CANDIDATES]
                for k in fitting[nearest[distances[nearest] <= max(distances.min(), _NEAR)]]:
                    if accept(i, int(places[k])):
                        self.partners[i], sizes[k] = int(places[k]), -1
                        break

    def _pair_constants(self) -> None:
        def key(entry: Entry) -> Hashable:
            return id(entry) if entry.constant is None else (entry.array.shape, entry.constant)

        self._add(self._free_by_key(key, among_claimed=True))

    def _pair_by_shape(self) -> None:
        """Arrays whose values say nothing keep their order, among those of their shape."""
        ours, theirs = ([_sizes(e) for e in side] for side in (self.expected, self.observed))
        if sorted(ours) != sorted(theirs):
            shuffled = bool(self.moved())
            for i, j in self.partners.items():
                ours[i] = theirs[j] = i
            if self.claims and not self.partners.items() - self.claims.items():
                return  # the same list, with some layer resized
            for i, j, run in SequenceMatcher(None, ours, theirs, False).get_matching_blocks():
                self._add({i + step: j + step for step in range(run)})
            if not shuffled:
                return
        self._add(self._free_by_key(_sizes))

    def _free_by_key(
        self, key: Callable[[Entry], Hashable], among_claimed: bool = False
    ) -> dict[int, int]:
        ours, theirs = self.free()
        if among_claimed:
            ours = [i for i in ours if i in self.claims]
            theirs = sorted(set(theirs).intersection(self.claims.values()))
        keys = (lambda i: key(self.expected[i])), (lambda j: key(self.observed[j]))
        return pair_by_key(ours, theirs, *keys)


def _sizes(entry: Entry) -> Any:
    return tuple(sorted(entry.array.shape))
