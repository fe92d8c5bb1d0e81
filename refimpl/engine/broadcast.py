"""What the server sends to every client of a round."""

from collections.abc import Hashable
from dataclasses import dataclass

from refimpl import seeds
from refimpl.backend import OptimizerState
from refimpl.descriptions.recipes import Recipe
from refimpl.descriptions.schedules import PerBatch
from refimpl.engine.layout import Layout, size_of
from refimpl.engine.network import Network
from refimpl.engine.schedules import rate_at
from refimpl.engine.steps import Step
from refimpl.weights import Array


@dataclass(frozen=True)
class Broadcast:
    recipe: Recipe
    steps: list[Step]
    layout: Layout
    weights: Array  # W, as one vector
    round: int
    rate: float | None  # the clients'; under PerBatch, that of their first batch
    base_optimizer: OptimizerState

    @property
    def moving(self) -> slice:
        """The part of the vector that a round changes."""
        return slice(size_of(self.recipe.moving))

    def network(self, client: Hashable) -> Network:
        seed = seeds.derive(self.recipe.seed, self.round, client)
        return Network(self.steps, self.layout, self.recipe.loss, self.weights, seed)

    def rate_of(self, batch: int) -> float:
        optimizer = self.recipe.client_optimizer
        if optimizer and isinstance(optimizer.learning_rate, PerBatch):
            return rate_at(optimizer.learning_rate, self.round, batch)
        return self.rate or 0.0
