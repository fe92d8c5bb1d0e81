"""refimpl's records written into TFF's states, and read out of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.backend import OptimizerState, State
from refimpl.descriptions.optimizers import Optimizer
from refimpl.descriptions.recipes import MimeLite, Recipe
from refimpl.weights import Array, Weights
from tff_backend.schedules import round_rates
from tff_backend.tff_models import weight_names


class Translator:
    """TFF lists the trainable arrays first; `Weights` follow Keras's order."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.moving, self.fixed = weight_names(recipe)

    def to_tff(self, weights: Weights) -> Any:
        fixed = [weights[name] for name in self.fixed]
        return tff.learning.models.ModelWeights(self.to_delta(weights), fixed)

    def to_delta(self, delta: Weights) -> list[Array]:
        return [delta[name] for name in self.moving]

    def named(self, trainable: Sequence[Array], non_trainable: Sequence[Array] = ()) -> Weights:
        arrays = dict(zip(self.moving, trainable, strict=False))  # slots skip the statistics
        arrays.update(zip(self.fixed, non_trainable, strict=False))
        names = (parameter.name for parameter in self.recipe.model.parameters)
        return Weights((name, np.array(arrays[name])) for name in names if name in arrays)

    def write_state(self, blank: Any, state: State) -> Any:
        """Fills in a stock learning process's state, except for its aggregator's."""
        client_rate, server_rate = round_rates(self.recipe, state)
        write_optimizer(blank.finalizer, server_rate, state.server_optimizer)
        if isinstance(self.recipe, MimeLite):
            write_optimizer(blank.client_work[0], client_rate, state.base_optimizer)
        elif client_rate is not None:
            write_optimizer(blank.client_work, client_rate)
        return blank._replace(global_model_weights=self.to_tff(state.weights))

    def read_step(self, before: State, weights: Any, server: Any, base: Any = None) -> State | None:
        """`before`, with what a step changed. None if it made a NaN or Inf: TFF would keep that."""
        leaves = tf.nest.flatten([weights, server, base])
        if not all(np.isfinite(leaf).all() for leaf in leaves if leaf is not None):
            return None
        steps = before.server_optimizer.steps + 1
        changes: dict[str, Any] = {
            name: self.read_optimizer(getattr(self.recipe, name), tff_state, steps)
            for name, tff_state in [("server_optimizer", server), ("base_optimizer", base)]
            if tff_state is not None
        }
        return replace(before, weights=self.named(*weights), **changes)

    def read_optimizer(self, optimizer: Optimizer, tff_state: Any, steps: int) -> OptimizerState:
        """`steps` serves the optimizers that do not count their own."""
        slots = {name: self.named(tff_state[name]) for name in optimizer.slots}
        return OptimizerState(int(tff_state.get("step", steps)), slots)


def write_optimizer(blank: Any, rate: float | None, state: OptimizerState | None = None) -> Any:
    """Fills in an optimizer's state, or a client's hyperparameters, and returns it."""
    if "learning_rate" in blank:  # a schedule over batches has none
        blank["learning_rate"] = blank["learning_rate"].dtype.type(rate)
    if state:
        blank.update({name: slot.to_list() for name, slot in state.slots.items()})
        if "step" in blank:
            blank["step"] = np.int32(state.steps)
    return blank
