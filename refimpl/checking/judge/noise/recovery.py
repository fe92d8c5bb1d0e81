"""The aggregate on which the server really stepped, worked back from what the step left."""

from typing import NamedTuple

import numpy as np

from refimpl.backend import OptimizerState
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.observation import Quantity
from refimpl.checking.judge.replay import Replay
from refimpl.engine.optimizers import VectorState
from refimpl.weights import Array


class Recovered(NamedTuple):
    delta: Array
    error: Array  # how far rounding can have moved each value, or the replay's own


def recover(replay: Replay) -> Recovered | None:
    """None if the step hides it: an adaptive step is all but a sign, unless its slots are seen."""
    assert replay.delta is not None
    round = replay.variant.round
    layout = round.server_optimizer.layout
    slots = list(round.server_optimizer.settings.slots)
    ones = np.ones_like(replay.delta)
    unit_step, unit_state = _step(replay, round.server_optimizer.initialize(), ones)

    # Under SGD a step is linear in the aggregate, and so is every optimizer's accumulator.
    weights = layout.pack(replay.target.observed.weights)[: layout.moving]
    missed = layout.pack(replay.result.state.weights)[: layout.moving] - weights
    delta = replay.delta + missed / unit_step
    error = replay.allowance_of_each[: layout.moving] / unit_step
    if round.server_optimizer.settings.adaptive:
        if (seen := _recorded_slot(replay, slots[0])) is None:
            return None
        part = slice(layout.trainable)
        if slots[0] == "accumulator":
            gain = unit_state.slots[0]
            own = layout.pack(replay.result.state.server_optimizer.slots["accumulator"])
            delta[part] = replay.delta[part] + (seen - own) / gain
            stored = seen
        else:
            gain = _gain_under(replay, seen)
            delta[part] = (round.broadcast.weights[part] - weights[part]) / gain
            stored = weights[part]
        ulps = tolerances.RECOVERY_ULPS * float(np.finfo(layout.dtype).eps)
        error[part] = ulps * (abs(stored) / gain + abs(weights[part]) + abs(delta[part]))
        for name, view in layout.views(error[part]).items():
            view += replay.mean_errors[name]
    return Recovered(delta, error) if np.isfinite(error).all() else None


def _step(replay: Replay, state: VectorState, delta: Array) -> tuple[Array, VectorState]:
    """How far `delta` moves weights of 0, on which weight decay has no hold."""
    w = np.zeros_like(delta)
    optimizer = replay.variant.round.server_optimizer
    after = optimizer.step(state, w, delta, replay.result.server_learning_rate)
    return -w, after


def _gain_under(replay: Replay, preconditioner: Array) -> Array:
    """Of Adagrad and RMSprop. Their slot shows a value's size, and so what the step divides by."""
    optimizer = replay.variant.round.server_optimizer
    before: OptimizerState = replay.variant.state.server_optimizer
    zeros = np.zeros_like(preconditioner)
    decayed = _step(replay, optimizer.pack(before), zeros)[1].slots[0]
    per_square = _step(replay, VectorState(0, (zeros.copy(),)), zeros + 1)[1].slots[0]
    smallest = np.finfo(zeros.dtype).tiny ** 0.5
    size = np.sqrt(np.maximum(preconditioner - decayed, 0) / per_square) + smallest
    return _step(replay, optimizer.pack(before), size)[0] / size


def _recorded_slot(replay: Replay, slot: str) -> Array | None:
    trainable = replay.variant.recipe.model.with_role("trainable")
    wanted = [Quantity(slot, p.name, "server_optimizer") for p in trainable]  # type: ignore[arg-type]
    seen = replay.target.seen
    if not all(quantity in seen for quantity in wanted):
        return None
    return np.concatenate([seen[quantity].ravel() for quantity in wanted])
