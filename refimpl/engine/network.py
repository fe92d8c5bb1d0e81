"""Backpropagation: run a chain of steps forward, then the chain rule backward."""

from collections.abc import Callable

import numpy as np

from refimpl.descriptions.losses import Loss
from refimpl.engine import losses, penalties
from refimpl.engine.layers.dropout import Moment, dropout
from refimpl.engine.layout import Layout
from refimpl.engine.metrics import Tally
from refimpl.engine.steps import Step
from refimpl.weights import Array


class Network:
    """One client's own copy of the model: weights `w`, and room for their gradient `g`."""

    def __init__(self, steps: list[Step], layout: Layout, loss: Loss, w: Array, seed: int) -> None:
        self.steps, self.layout, self.loss, self.seed = steps, layout, loss, seed
        self.w, self.g = w.copy(), np.empty_like(w)
        self.weights, self.gradients = layout.unpack(self.w), layout.unpack(self.g)
        self.tally = Tally(loss)

    def gradient(self, x: Array, y: Array) -> Array:
        """∂(the batch's mean loss)/∂w, which the next call overwrites. It also scores the batch."""
        if len(x):
            self._backpropagate(x, y)
        else:
            self.g[:] = 0
        self.tally.batches += 1
        penalties.add(self.layout, self.weights, self.gradients)
        return self.g

    def _backpropagate(self, x: Array, labels: Array) -> None:
        tape: list[tuple[Step, Callable[..., Array], Callable[..., object] | None]] = []
        for step in self.steps:
            settings = step.settings
            if step.function is dropout:
                moment = Moment(self.seed, self.tally.batches, self.tally.examples)
                settings = settings | {"moment": moment}
            weights = [self.weights[name] for name in step.weights]
            x, backward, gradient = step.function(x, *weights, **settings)
            learns = gradient if step.layer.trainable else None
            if learns or tape:  # nothing below the first weights needs a backward pass
                tape.append((step, backward, learns))

        loss, dy = losses.loss_and_gradient(self.loss, x, labels)
        self.tally.add(loss, x, labels)

        while tape:
            step, backward, gradient = tape.pop()
            if gradient:
                gradient(dy, *[self.gradients[name] for name in step.weights])
            if tape:
                dy = backward(dy)
