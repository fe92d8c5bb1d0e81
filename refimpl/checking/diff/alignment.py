"""Which observed array is meant to be which expected one, going by names and positions alone."""

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from refimpl.checking.diff.entries import Entry, Side
from refimpl.checking.diff.names import is_fixed, pair_by_name, parse, stem
from refimpl.descriptions.model import Model
from refimpl.errors import InputError

_RUNS_WEIGHED = 64
_ORDERS = ["given", "trainable first", "none"]


def in_one_order(expected: Side, observed: Side) -> tuple[Side, Side]:
    """The side that knows less of the order of layers takes it from the other."""
    if _ORDERS.index(expected.order) > _ORDERS.index(observed.order):
        return _merged(expected, observed), observed
    return expected, _merged(observed, expected)


def _merged(side: Side, guide: Side) -> Side:
    """Interleaves the runs whose own order is known. Each keeps it, so a swap still shows."""
    if side.order == "given":
        return side
    runs: dict[Hashable, deque[Entry]] = defaultdict(deque)
    for entry in side.entries:
        layer = stem(parse(entry.label)[0]) if side.order == "none" else None
        runs[layer, is_fixed(entry) if side.order == "none" else entry.trainable].append(entry)
    merged: list[Entry] = []
    for wanted in guide.entries:
        if runs:
            fitting = (key for key in runs if runs[key][0].array.size == wanted.array.size)
            keys = list(itertools.islice(fitting if side.order == "none" else runs, _RUNS_WEIGHED))
            key = min(
                keys or itertools.islice(runs, 1),
                key=lambda key: _unlikeness(wanted, runs[key][0], merged[-1:]),
            )
            merged.append(runs[key].popleft())
            if not runs[key]:
                del runs[key]
    return Side([*merged, *itertools.chain(*runs.values())])


def _unlikeness(wanted: Entry, offered: Entry, last: list[Entry]) -> tuple[float, ...]:
    """Reasons against `offered` coming next, the strongest first."""
    other_list = (is_fixed(wanted) and offered.trainable) or (
        wanted.trainable and is_fixed(offered)
    )
    fits = wanted.array.size == offered.array.size
    same_layer = offered.named and any(parse(e.label)[0] == parse(offered.label)[0] for e in last)
    # Statistics that never moved are close to any small bias, so their values say nothing.
    idle = is_fixed(offered) and offered.constant is not None and not is_fixed(wanted)
    gap = np.abs(wanted.sample - offered.finite[wanted.probes]).sum() if fits else 0.0
    return bool(other_list), not fits, not same_layer, idle, float(gap)


def by_name(expected: Side, observed: Side) -> dict[int, int] | None:
    named = expected.named and observed.named
    return pair_by_name(expected.entries, observed.entries) if named else None


def by_position(expected: Side, observed: Side) -> dict[int, int]:
    """Lists of unequal length have no positions in common."""
    count = len(expected.entries)
    return {index: index for index in range(count)} if count == len(observed.entries) else {}


def as_model(side: Side, model: Model) -> Side:
    """The model's arrays out of `side`, in the model's order and under its names."""
    blanks = Side(
        [
            Entry(p.name, np.broadcast_to(np.float32(0), p.shape), True, p.role == "trainable", p)
            for p in model.parameters
        ]
    )
    side = _merged(side, blanks)
    pairs = by_name(blanks, side) or by_position(blanks, side)
    hint = "The first set must be the model's own weights; swap the two, or leave the model out."
    if not len(pairs) == len(blanks.entries) == len(side.entries):
        found = f"{len(side.entries)}, of which {len(pairs)} fit"
        raise InputError("expected", f"the model's {len(blanks.entries)} arrays", found, hint)
    entries = []
    for index, blank in enumerate(blanks.entries):
        array = side.entries[pairs[index]].array
        if array.shape != blank.array.shape:
            where = f"expected, {blank.label}"
            raise InputError(where, f"shape {blank.array.shape}", str(array.shape), hint)
        entries.append(replace(blank, array=array))
    return Side(entries)
