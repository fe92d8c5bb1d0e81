"""refimpl's records written into TFF's states, and read out of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow_federated as tff

from refimpl.backend import OptimizerState
from refimpl.optimizers import Optimizer, slot_names
from refimpl.recipes import Recipe
from refimpl.weights import Array, Weights
from tff_backend.tff_models import weight_names


class Translator:
    """TFF lists the trainable arrays first; `Weights` follow Keras's order."""

    def __init__(self, recipe: Recipe) -> None:
        self.model = recipe.model
        self.moving, self.fixed = weight_names(recipe)

    def to_tff(self, weights: Weights) -> Any:
        return tff.learning.models.ModelWeights(
            self.to_delta(weights), [weights[name] for name in self.fixed]
        )

    def to_delta(self, delta: Weights) -> list[Array]:
        return [delta[name] for name in self.moving]

    def named(self, trainable: Sequence[Array], non_trainable: Sequence[Array] = ()) -> Weights:
        arrays = dict(zip(self.moving, trainable, strict=False))  # slots skip the statistics
        arrays.update(zip(self.fixed, non_trainable, strict=False))
        return Weights(
            (p.name, np.array(arrays[p.name])) for p in self.model.parameters if p.name in arrays
        )

    def read_optimizer(self, optimizer: Optimizer, tff_state: Any, steps: int) -> OptimizerState:
        slots = {name: self.named(tff_state[name]) for name in slot_names(optimizer)}
        return OptimizerState(int(tff_state.get("step", steps)), slots)


def write_optimizer(tff_state: Any, rate: float, state: OptimizerState | None = None) -> Any:
    """Fills in a blank optimizer state, or a client's hyperparameters, and returns it."""
    if "learning_rate" in tff_state:  # a schedule over batches has none
        tff_state["learning_rate"] = tff_state["learning_rate"].dtype.type(rate)
    if state and "step" in tff_state:
        tff_state["step"] = np.int32(state.steps)
    slots: Mapping[str, Weights] = state.slots if state else {}
    tff_state.update({name: slot.to_list() for name, slot in slots.items()})
    return tff_state
