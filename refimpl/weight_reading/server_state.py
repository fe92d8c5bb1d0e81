"""What a server's state holds besides its weights: ours, or TFF's, known by its attributes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from refimpl.backend import OptimizerState, State
from refimpl.descriptions.aggregators import Clipping, GaussianDP, SecureMean, Zeroing
from refimpl.weight_reading.holders import unpack
from refimpl.weights import Weights

_SLOTS = ("accumulator", "preconditioner")
_COUNTERS = ("step", "round_num")
_BOUNDS = {
    "clipping_norm": Clipping.name,
    "zeroing_norm": Zeroing.name,
    "query_state": GaussianDP.name,
}


def read_server_state(where: str, holder: Any) -> State | None:
    """A copy, without the weights. None if `holder` is no server's state."""
    holder = getattr(holder, "state", holder)  # of a round's result, or a checkpoint
    if isinstance(holder, State):
        optimizers: dict[str, Any] = {
            name: _optimizer(where, optimizer.steps, optimizer.slots)
            for name in ("server_optimizer", "base_optimizer")
            if (optimizer := getattr(holder, name))
        }
        return replace(holder, weights=Weights({}), estimates=dict(holder.estimates), **optimizers)
    if not hasattr(holder, "finalizer"):
        return None
    server, base = (_tff_optimizer(where, it) for it in (holder.finalizer, holder.client_work))
    # The builders with a schedule count rounds, the rejected ones too, at the start of client_work.
    work = holder.client_work
    counter = work[0] if type(work) in (tuple, list) and work else work
    rounds = int(counter) if isinstance(counter, Integral) else max(server.steps, base.steps)
    return State(Weights({}), rounds, server, base, read_estimates(holder.aggregator))


def read_parts(where: str, nested: Any) -> State | None:
    """What a state of the user's own holds under TFF's names. None if nothing."""
    server, estimates = _tff_optimizer(where, nested), read_estimates(nested)
    if not (server.steps or server.slots or estimates):
        return None
    return State(Weights({}), server.steps, server, estimates=estimates)


def has_begun(state: State) -> bool:
    """Whether it shows that some round has run. TFF counts rounds only where it needs them."""
    slots = [*state.server_optimizer.slots.values(), *state.base_optimizer.slots.values()]
    values = [[end for a in slot if a.size for end in (a.min(), a.max())] for slot in slots]
    # A first estimate is a number that someone typed, and a later one has all of its digits.
    adapted = (np.float32(it) != np.float32(f"{it:.4g}") for it in state.estimates.values())
    return state.round > 0 or any(len(set(each)) > 1 for each in values) or any(adapted)


def read_estimates(aggregator_state: Any) -> dict[str, float]:
    """Of the adaptive bounds in a TFF aggregator's state."""
    parts = _parts(aggregator_state)
    return {name: float(part) for path, part in parts if (name := estimate_at(path))}


def estimate_at(path: tuple[Any, ...]) -> str | None:
    """Whose estimate lies at this place in TFF's state, if any. A secure sum's has no name."""
    if path[-1:] != ("current_estimate",):
        return None
    return next((name for part, name in _BOUNDS.items() if part in path), SecureMean.name)


def _tff_optimizer(where: str, part: Any) -> OptimizerState:
    fields = _fields(part)
    steps = next((int(fields[name]) for name in _COUNTERS if name in fields), 0)
    return _optimizer(where, steps, {name: fields[name] for name in _SLOTS if name in fields})


def _optimizer(where: str, steps: int, slots: Mapping[str, Any]) -> OptimizerState:
    def copied(slot: Any) -> Weights:
        arrays = unpack(where, slot).arrays
        names = slot.names if isinstance(slot, Weights) else map(str, range(len(arrays)))
        return Weights(zip(names, map(np.array, arrays.values()), strict=True))

    return OptimizerState(int(steps), {name: copied(slot) for name, slot in slots.items()})


def _fields(nested: Any) -> dict[str, Any]:
    """Every named part, however deep. Wrappers, such as a schedule, nest an optimizer's state."""
    return {path[-1]: part for path, part in _parts(nested)}


def _parts(nested: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Each named part, with the names that lead to it."""
    nested = nested._asdict() if hasattr(nested, "_asdict") else nested
    if hasattr(nested, "__attrs_attrs__"):
        nested = {field.name: getattr(nested, field.name) for field in nested.__attrs_attrs__}
    elif hasattr(nested, "__dataclass_fields__"):
        nested = {name: getattr(nested, name) for name in nested.__dataclass_fields__}
    if isinstance(nested, Mapping):
        for name, part in nested.items():
            yield (*path, name), part
            yield from () if name in _SLOTS else _parts(part, (*path, name))
    elif isinstance(nested, list | tuple):
        for part in nested:
            yield from _parts(part, path)
