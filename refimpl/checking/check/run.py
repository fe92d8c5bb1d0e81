"""A trace read through a recipe: its weights under the model's names, and its rounds as replays."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from refimpl.backend import OptimizerState, State
from refimpl.batch_checks import check_batches
from refimpl.checking.check.trace import NON_TRAINABLE, TRAINABLE, Trace
from refimpl.checking.judge.variant import EVERYONE, KeptUpload, Variant
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.errors import InputError
from refimpl.weight_checks import check_arrays
from refimpl.weights import Weights

Kept = dict[Hashable, OptimizerState | None]


class Run:
    """Rounds are addressed by their index in the trace. `weights[i]` is where round i starts."""

    def __init__(self, trace: Trace, recipe: Recipe) -> None:
        self.trace, self.recipe, model = trace, recipe, recipe.model
        self.weights = [named("initial_weights", trace.initial_weights, model)]
        for number, recorded in enumerate(trace.rounds, trace.first_round):
            self.weights.append(named(f"round {number}, weights", recorded.weights, model))
        self.fresh = NumpyBackend(recipe).initialize(self.weights[0].map(np.zeros_like))
        self._kept: dict[bool, tuple[int, Kept]] = {}
        if trace.first_round and self.remembers:
            expected, found = "a trace from round 0", f"one from round {trace.first_round}"
            hint = "This recipe's server carries a state, which only the earlier rounds can give."
            raise InputError("trace", expected, found, hint)

    @property
    def remembers(self) -> bool:
        """Whether more than the weights passes from one round to the next."""
        fresh = self.fresh
        return bool(fresh.server_optimizer.slots or fresh.base_optimizer.slots or fresh.estimates)

    def variant(self, index: int, carried: State | None = None) -> Variant:
        """The recipe's own round, from the recorded weights and the `carried` optimizer states."""
        number, recipe = self.trace.first_round + index, self.recipe
        state = carried or replace(
            self.fresh, server_optimizer=replace(self.fresh.server_optimizer, steps=number)
        )
        try:
            cohort = {
                client: list(check_batches(recipe.model, recipe.loss, client, batches))
                for client, batches in self.trace.rounds[index].cohort.items()
            }
        except InputError as error:
            where = f"round {number}, {error.where}"
            raise InputError(where, error.expected, error.found, error.hint) from None
        return Variant(recipe, replace(state, weights=self.weights[index], round=number), cohort)

    def index_of(self, variant: Variant) -> int:
        return variant.state.round - self.trace.first_round

    def batches_before(self, index: int, client: Hashable) -> int:
        return sum(len(recorded.cohort.get(client, ())) for recorded in self.trace.rounds[:index])

    def kept_optimizers(self, index: int, shared: bool) -> Kept:
        """What the clients' optimizers would hold before this round, had they never been reset."""
        done, kept = self._kept.get(shared, (0, {EVERYONE: None} if shared else {}))
        for earlier in range(done, index):
            for upload in replace(self.variant(earlier), kept=kept).uploads():
                assert isinstance(upload, KeptUpload)
                kept = kept | {EVERYONE if shared else upload.client: upload.optimizer}
        self._kept[shared] = index, kept
        return kept


def named(
    where: str, arrays: Weights, model: Model, parameters: Sequence[Parameter] | None = None
) -> Weights:
    """By name if the names are the model's, in TFF's order if they are TFF's, else in Keras's."""
    parameters = parameters or model.parameters
    order = parameters
    if arrays.names and arrays.names[0].startswith((TRAINABLE, NON_TRAINABLE)):
        order = sorted(parameters, key=lambda parameter: parameter.role != "trainable")
    with np.errstate(over="ignore"):  # what does not fit the dtype is reported as infinite
        checked = check_arrays(where, arrays, order, model.dtype)
    return Weights((parameter.name, checked[parameter.name]) for parameter in parameters)
