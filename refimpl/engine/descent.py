"""An optimizer at work on a weight vector: its slots, its step count, and the step itself."""

import numpy as np

from refimpl.backend import OptimizerState
from refimpl.descriptions.optimizers import Optimizer, slot_names
from refimpl.engine.layout import Layout
from refimpl.engine.optimizers import RULES
from refimpl.weights import Array

_BLOCK = 2**16  # weights at a time, so that a rule's temporaries stay in the cache


class Descent:
    """Starts afresh, or from a copy of `state`."""

    def __init__(
        self, optimizer: Optimizer, layout: Layout, state: OptimizerState | None = None
    ) -> None:
        self.optimizer, self.layout = optimizer, layout
        self.steps = state.steps if state else 0
        self.slots = {
            name: layout.pack(state.slots[name]) if state else self._fresh(name)
            for name in slot_names(optimizer)
        }

    def _fresh(self, slot: str) -> Array:
        value = getattr(self.optimizer, f"initial_{slot}_value", 0.0)
        return np.full(self.layout.trainable, value, self.layout.model.dtype)

    def step(self, w: Array, g: Array, rate: float) -> None:
        """Moves `w` in place. Beyond the trainable weights, `g` is the statistics' own step."""
        self.steps += 1
        rule, trainable = RULES[type(self.optimizer)], self.layout.trainable
        for start in range(0, trainable, _BLOCK):
            block = slice(start, min(start + _BLOCK, trainable))
            slots = [slot[block] for slot in self.slots.values()]
            w[block] -= rule(self.optimizer, rate, self.steps, w[block], g[block], *slots)
        if len(g) > trainable:
            w[trainable : len(g)] -= g[trainable:]

    def state(self) -> OptimizerState:
        slots = {name: self.layout.unpack(slot) for name, slot in self.slots.items()}
        return OptimizerState(self.steps, slots)
