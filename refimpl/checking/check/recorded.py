"""A trace's arrays under a model's names, in its order, layout and dtype."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from refimpl.backend import Batch, State
from refimpl.checking.check.trace import Trace
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.recipes import Recipe
from refimpl.layouts.architecture import arrays_for_model
from refimpl.weight_checks import check_arrays
from refimpl.weight_reading.holders import has_pytorch_names, unpack
from refimpl.weight_reading.names import names_a_statistic
from refimpl.weights import Weights


class Reader:
    def __init__(self, trace: Trace, model: Model | ExternalModel) -> None:
        self.trace = trace
        self.model = model
        start = trace.initial_weights
        # In a list, only BatchNorm's counter gives PyTorch away.
        has_counter = sum(not a.ndim for a in start) > sum(not p.shape for p in model.parameters)
        is_pytorch = has_pytorch_names(start.names) or has_counter
        self.converts = isinstance(model, Model) and is_pytorch
        self.unjudged = unjudged_arrays(model)

    def weights(self, index: int) -> Weights:
        """Those with which round `index` starts."""
        if not index:
            return self.named("initial_weights", self.trace.initial_weights)
        where = f"round {self.trace.first_round + index - 1}, weights"
        return self.named(where, self.trace.rounds[index - 1].weights)

    def upload(self, index: int, client: Hashable) -> Weights:
        uploads = self.trace.rounds[index].uploads or {}
        return self.named(self._place(index, client), uploads[client])

    def delta(self, index: int, client: Hashable, start: Weights, recipe: Recipe) -> Weights | None:
        recorded = self.trace.rounds[index]
        if recorded.uploads:
            trained = self.upload(index, client)
            return Weights((name, w - trained[name]) for name, w in start.items())
        if (delta := recorded.deltas.get(client)) is None:
            return None
        options = self.model.with_role("trainable"), recipe.moving
        parameters = next((each for each in options if len(each) == len(delta)), None)
        return self.named(f"{self._place(index, client)}, delta", delta, parameters)

    def in_models_layout(self, state: State) -> State:
        """Its optimizers' slots are recorded in the layout of the weights."""
        trainable = self.model.with_role("trainable")
        for name in ("server_optimizer", "base_optimizer"):
            optimizer = getattr(state, name)
            slots = {
                slot: self.named(f"state, {slot}", _subset(arrays, trainable), trainable)
                for slot, arrays in optimizer.slots.items()
            }
            state = replace(state, **{name: replace(optimizer, slots=slots)})
        return state

    def batches(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """PyTorch's images have their channels first."""
        if not (self.converts and isinstance(self.model, Model)):
            return batches
        *sides, channels = self.model.input_shape
        return [
            (np.moveaxis(x, 1, -1) if np.shape(x)[1:] == (channels, *sides) else x, y)
            for x, y in batches
        ]

    def named(
        self, where: str, arrays: Weights, parameters: Sequence[Parameter] | None = None
    ) -> Weights:
        parameters = parameters or self.model.parameters
        loaded: object = Weights(arrays.items())
        if self.converts and isinstance(self.model, Model):
            given = unpack(where, loaded)
            loaded = arrays_for_model(where, given, "pytorch", self.model, parameters)
        with np.errstate(over="ignore"):  # what does not fit the dtype is reported as infinite
            weights = check_arrays(where, loaded, parameters, self.model.dtype)
        if not isinstance(self.model, ExternalModel):
            return weights
        constant = {n: self.model.weights[n].astype(self.model.dtype) for n in self.unjudged}
        return Weights((name, constant.get(name, array)) for name, array in weights.items())

    def _place(self, index: int, client: Hashable) -> str:
        return f"round {self.trace.first_round + index}, client {client!r}"


def unjudged_arrays(model: Model | ExternalModel) -> list[str]:
    """Counters, and BatchNorm's statistics where the gradient function does not give them."""
    if not isinstance(model, ExternalModel):
        return []
    frozen = [parameter.name for parameter in model.with_role("frozen")]
    return [name for name in frozen if name in model.counters or names_a_statistic(name)]


def _subset(arrays: Weights, parameters: Sequence[Parameter]) -> Weights:
    names = [parameter.name for parameter in parameters]
    is_superset = len(arrays) > len(names) and all(name in arrays for name in names)
    return Weights((name, arrays[name]) for name in names) if is_superset else arrays
