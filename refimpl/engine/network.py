"""A neural network as an objective: run its steps forward, then the chain rule backward."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from refimpl.backend import Batch
from refimpl.descriptions.losses import BinaryCrossentropy, Loss
from refimpl.descriptions.recipes import Recipe, own_layers
from refimpl.engine import losses, pieces
from refimpl.engine.layers.activations import sigmoid, softmax
from refimpl.engine.objective import BatchKey, Layout, MetricSums
from refimpl.engine.plan import as_float32, layer_steps
from refimpl.engine.steps import Step, forward, pool_early
from refimpl.weights import Array

Arrays = dict[str, Array]


@dataclass(frozen=True)
class Network:
    steps: Sequence[Step]
    layout: Layout
    loss: Loss
    metric_names: Sequence[str]
    rows_at_once: int | None = None  # of a batch that is much larger

    @classmethod
    def of(cls, recipe: Recipe, layout: Layout) -> "Network":
        conventions = recipe.conventions
        model = own_layers("Network", recipe)
        steps = layer_steps(model, training=True, variance=conventions.variance)
        loss = recipe.loss
        if conventions.probabilities == "unclipped" and ends_in_probabilities(steps, loss):
            steps, loss = steps[:-1], replace(loss, from_logits=True)  # type: ignore[arg-type]
        rows = pieces.rows_at_once(model, steps, loss)
        return cls(pool_early(steps), layout, loss, recipe.metric_names, rows)

    def gradient(self, w: Array, batch: Batch, key: BatchKey) -> tuple[Array, MetricSums]:
        if (rows := self.rows_at_once) and len(batch[1]) >= 2 * rows:
            return pieces.in_pieces(lambda piece: self.gradient(w, piece, key), batch, rows)
        g = np.empty_like(w)
        weights = self.layout.views(w)
        gradients = self.layout.views(g)
        if len(batch[1]):
            score = self._backpropagate(weights, gradients, batch, key)
        else:  # TFF takes a step even on a batch of no rows
            g[:] = 0
            score = MetricSums(batches=1)
        self._add_penalties(weights, gradients)
        return g[: self.layout.moving], score

    def _backpropagate(
        self, weights: Arrays, gradients: Arrays, batch: Batch, key: BatchKey
    ) -> MetricSums:
        tape: list[tuple[Step, Callable[..., Array], Callable[..., object] | None]] = []
        for step, (y, backward, gradient) in forward(self.steps, batch[0], weights, key):  # noqa: B007
            learns = gradient if step.layer.trainable else None
            if learns or tape:  # nothing below the first weights needs a backward pass
                tape.append((step, backward, learns))

        score, dy = losses.score_and_gradient(self.loss, y, batch)

        while tape:
            step, backward, gradient = tape.pop()
            if gradient:
                gradient(dy, *map(gradients.get, step.weights))
            if tape:
                dy = backward(dy)
        return score

    def _add_penalties(self, weights: Arrays, gradients: Arrays) -> None:
        """g += l1·sign(w) + 2·l2·w, for each trainable array that has a regularizer."""
        for parameter in self.layout.parameters:
            if (penalty := parameter.regularizer) and parameter.role == "trainable":
                w, g = weights[parameter.name], gradients[parameter.name]
                if penalty.l1:
                    g += as_float32(penalty.l1) * np.sign(w)
                if penalty.l2:
                    g += 2 * as_float32(penalty.l2) * w


def ends_in_probabilities(steps: Sequence[Step], loss: Loss) -> bool:
    """Whether the last step and the loss could be one loss on logits, as plain Keras makes them."""
    last = sigmoid if isinstance(loss, BinaryCrossentropy) else softmax
    return loss.has_accuracy and not loss.from_logits and steps[-1].function is last
