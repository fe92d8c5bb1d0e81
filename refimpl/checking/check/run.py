"""A trace read through a recipe: its rounds as the judge takes them."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from refimpl.backend import Batch, State
from refimpl.batch_checks import check_batches
from refimpl.checking.check.trace import Trace
from refimpl.checking.judge.observation import Observation, Quantity, tensors
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.engine.fedavg import Upload, is_finite
from refimpl.engine.optimizers import VectorState
from refimpl.errors import InputError
from refimpl.weight_checks import check_arrays
from refimpl.weights import Array, Weights


class Run:
    """Rounds are addressed by their index in the trace. `weights[i]` is where round i starts."""

    def __init__(self, trace: Trace, recipe: Recipe) -> None:
        self.trace = trace
        self.recipe = recipe
        self.weights = [named("initial_weights", trace.initial_weights, recipe.model)]
        for number, recorded in enumerate(trace.rounds, trace.first_round):
            self.weights.append(named(f"round {number}, weights", recorded.weights, recipe.model))
        self.fresh = NumpyBackend(recipe).initialize(self.weights[0].map(np.zeros_like))
        self._batches: dict[int, list[Batch]] = {}
        # What clients' optimizers would hold had they never been reset, and after how many rounds.
        self.kept_optimizers: dict[bool, tuple[int, dict[Hashable, VectorState]]] = {}
        if trace.first_round and self.has_server_state:
            found = f"one from round {trace.first_round}"
            hint = "This recipe's server carries a state, which only the earlier rounds can give."
            raise InputError("trace", "a trace from round 0", found, hint)

    @property
    def has_server_state(self) -> bool:
        """Whether more than the weights passes from one round to the next."""
        fresh = self.fresh
        return bool(fresh.server_optimizer.slots or fresh.base_optimizer.slots or fresh.estimates)

    def variant(self, index: int, carried: State | None = None) -> Variant:
        """The recipe's own round, from the recorded weights and the `carried` optimizer states."""
        number = self.trace.first_round + index
        state = carried or replace(
            self.fresh, server_optimizer=replace(self.fresh.server_optimizer, steps=number)
        )
        recorded = self.trace.rounds[index].cohort
        cohort = {client: self._checked(number, client, recorded[client]) for client in recorded}
        return Variant(
            self.recipe, replace(state, weights=self.weights[index], round=number), cohort
        )

    def _checked(self, round: int, client: Hashable, batches: Sequence[Batch]) -> list[Batch]:
        """A trace holds data that comes back only once, and so does this."""
        if id(batches) not in self._batches:
            try:
                checked = list(check_batches(self.recipe.model, self.recipe.loss, client, batches))
            except InputError as error:
                where = f"round {round}, {error.where}"
                raise InputError(where, error.expected, error.found, error.hint) from None
            self._batches[id(batches)] = checked
        return self._batches[id(batches)]

    def index_of(self, variant: Variant) -> int:
        return variant.state.round - self.trace.first_round

    def batches_before(self, index: int, client: Hashable) -> int:
        return sum(len(recorded.cohort.get(client, ())) for recorded in self.trace.rounds[:index])

    def arrays(self, variant: Variant, uploads: Sequence[Upload]) -> Observation:
        """The recorded weights, and the recorded deltas of the clients in `uploads`."""
        deltas: dict[Quantity, Array] = {}
        agreement = 0.0
        for upload, recorded in self._deltas(self.index_of(variant), uploads):
            expected = variant.layout.unpack(upload.delta)
            shared = Weights((name, delta) for name, delta in recorded.items() if name in expected)
            deltas |= tensors("delta", shared, upload.client)
            agreement += np.sign(sum(np.vdot(expected[name], d) for name, d in shared.items()))
        if agreement < 0:  # TFF's delta is start minus end, and its simple_fedavg's the reverse
            deltas = {quantity: -delta for quantity, delta in deltas.items()}
        return Observation(tensors("weights", self.weights[self.index_of(variant) + 1]) | deltas)

    def _deltas(self, index: int, uploads: Sequence[Upload]) -> Iterator[tuple[Upload, Weights]]:
        model = self.recipe.model
        for upload in uploads:
            if (recorded := self.trace.rounds[index].deltas.get(upload.client)) is None:
                continue
            if upload.dropped and not is_finite(*recorded):  # recorded before it was zeroed
                continue
            options = model.with_role("trainable"), model.parameters
            parameters = next((p for p in options if len(p) == len(recorded)), self.recipe.moving)
            where = f"round {self.trace.first_round + index}, client {upload.client!r}, delta"
            yield upload, named(where, recorded, model, parameters)

    def figures(self, index: int) -> Observation:
        """The recorded rates and counts."""
        recorded = self.trace.rounds[index]
        batches = [batch for client in recorded.cohort.values() for batch in client]
        # Programs differ on whether a dropped client's examples count, so the full count passes.
        full = {"num_examples": sum(len(y) for _, y in batches), "num_batches": len(batches)}
        counts = {
            name: int(count) if count.is_integer() else count
            for name, count in recorded.figures.items()
            if name in full and count != full[name]
        }
        rates = {n: r for n, r in recorded.figures.items() if n in ("client_rate", "server_rate")}
        return Observation({}, rates, counts)


def named(
    where: str, arrays: Weights, model: Model, parameters: Sequence[Parameter] | None = None
) -> Weights:
    """Recorded arrays under the model's names, in its order and dtype."""
    with np.errstate(over="ignore"):  # what does not fit the dtype is reported as infinite
        return check_arrays(where, arrays, parameters or model.parameters, model.dtype)
