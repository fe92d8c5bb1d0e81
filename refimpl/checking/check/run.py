"""A trace read through a recipe: its rounds, or one half of each, as the judge takes them."""

import collections
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from refimpl.backend import Batch, OptimizerState, State
from refimpl.batch_checks import check_batches
from refimpl.checking.check import thresholds
from refimpl.checking.check.recorded import Reader
from refimpl.checking.check.trace import Trace
from refimpl.checking.judge.noise.audit import NEXT_BOUND
from refimpl.checking.judge.observation import Observation, Quantity, tensors
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.aggregators import GaussianDP, Mean, is_noisy
from refimpl.descriptions.optimizers import SGD
from refimpl.descriptions.recipes import FedAvg, Recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.engine.fedavg import (
    Broadcast,
    Round,
    Upload,
    WeightedMean,
    is_finite,
    make_upload,
)
from refimpl.engine.objective import MetricSums
from refimpl.errors import InputError
from refimpl.files.reading import naming
from refimpl.weight_checks import check_state
from refimpl.weights import Array, Weights

Half = Literal["clients", "server"]
_OF_THE_SERVER = [
    "model",
    "server_optimizer",
    "aggregator",
    "weighting",
    "statistics",
    "conventions",
]


class PastRound(NamedTuple):
    """What the server's optimizer was given in an earlier round."""

    state: OptimizerState
    weights: Array
    delta: Array
    learning_rate: float


class Run:
    """Rounds are addressed by their index in the trace. `weights(i)` is where round i starts.

    For the `half` "server", the recorded uploads stand in for training. For "clients", the server
    takes the plain step to their mean, so that only their own work can differ.
    """

    def __init__(self, trace: Trace, recipe: Recipe, half: Half | None = None) -> None:
        if half == "clients":
            recipe = replace(recipe, server_optimizer=SGD(1.0), aggregator=Mean())
        elif half == "server":  # whatever the clients' algorithm, this half is FedAvg's
            recipe = FedAvg(**{name: getattr(recipe, name) for name in _OF_THE_SERVER})
        self.trace = trace
        self.recipe = recipe
        self.half = half
        self.reader = Reader(trace, recipe.model)
        self.weights = functools.lru_cache(2)(self.reader.weights)
        self.fresh = NumpyBackend(recipe).initialize(self.weights(0).map(np.zeros_like))
        self.start = self._start()
        self.past: collections.deque[PastRound] = collections.deque(maxlen=thresholds.PAST_ROUNDS)
        self.memories: dict[Hashable, Any] = {}  # of causes that replay earlier rounds
        self._batches: dict[int, list[Batch]] = {}

    @property
    def indices(self) -> list[int]:
        """The rounds that hold what this half needs."""
        rounds = enumerate(self.trace.rounds)
        return [i for i, each in rounds if self.half != "clients" or each.cohort is not None]

    @property
    def has_server_state(self) -> bool:
        """Whether more than the weights passes from one round to the next."""
        fresh = self.fresh
        return bool(fresh.server_optimizer.slots or fresh.base_optimizer.slots or fresh.estimates)

    def _start(self) -> State:
        fresh = self.fresh
        first = self.trace.first_round
        held = self.trace.initial_state
        if not self.has_server_state or not (first or held):
            return replace(fresh, server_optimizer=replace(fresh.server_optimizer, steps=first))
        parts: dict[str, Any] = {}
        for name in self.recipe.kept_optimizers:
            given = getattr(held, name, OptimizerState())
            wanted = getattr(fresh, name).slots
            slots = {slot: given.slots[slot] for slot in wanted if slot in given.slots}
            parts[name] = OptimizerState(given.steps or first, slots)
        estimates = {n: held.estimates[n] for n in fresh.estimates if held and n in held.estimates}
        start = replace(fresh, estimates=estimates, **parts)
        needed, found = (_parts_of(state) for state in (fresh, start))
        if missing := [part for part in needed if part not in found]:
            expected = "a trace from round 0, or one with the server's state"
            hint = "This recipe's server keeps that between rounds: Trace(weights, state=state)."
            raise InputError("trace", expected, f"one without {', '.join(missing)}", hint)
        return check_state(self.recipe, self.reader.in_models_layout(start))

    def variant(self, index: int, carried: State | None = None) -> Variant:
        """The recipe's own round, from the recorded weights and the `carried` optimizer states."""
        number = self.trace.first_round + index
        state = replace(carried or self.start, weights=self.weights(index), round=number)
        recorded = self.trace.rounds[index]
        if self.half == "server":
            cohort = recorded.cohort or dict.fromkeys(recorded.clients, ())
            edit = functools.partial(self._with_recorded_uploads, index)
            return Variant(self.recipe, state, cohort, (edit,), trains=False)
        return Variant(self.recipe, state, self.cohort(index))

    def cohort(self, index: int) -> dict[Hashable, list[Batch]]:
        """A trace holds data that comes back only once, and so does this."""
        recipe = self.recipe
        recorded = self.trace.rounds[index].cohort or {}
        for client, batches in recorded.items():
            if id(batches) not in self._batches:
                with naming(f"round {self.trace.first_round + index}"):
                    checked = check_batches(
                        recipe.model, recipe.loss, client, self.reader.batches(batches)
                    )
                    self._batches[id(batches)] = list(checked)
        return {client: self._batches[id(batches)] for client, batches in recorded.items()}

    def _with_recorded_uploads(self, index: int, round: Round) -> Round:
        def client_half(broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
            layout = broadcast.objective.layout
            w = layout.pack(self.reader.upload(index, client))
            delta = np.subtract(broadcast.weights, w, out=w)[: layout.moving]
            count = self.trace.rounds[index].examples[client]
            return make_upload(broadcast, client, delta, MetricSums(examples=count))  # type: ignore[arg-type]

        return replace(round, client_half=client_half)

    def index_of(self, variant: Variant) -> int:
        return variant.state.round - self.trace.first_round

    def has_deltas(self, index: int) -> bool:
        recorded = self.trace.rounds[index]
        return self.half != "server" and bool(recorded.deltas or recorded.uploads)

    def arrays(self, variant: Variant, uploads: Sequence[Upload]) -> Observation:
        """The recorded weights, and the recorded deltas of the clients in `uploads`."""
        index = self.index_of(variant)
        deltas: dict[Quantity, Array] = {}
        agreement = 0.0
        for upload, recorded in self._deltas(index, uploads):
            expected = variant.layout.unpack(upload.delta)
            shared = Weights((name, delta) for name, delta in recorded.items() if name in expected)
            deltas |= tensors("delta", shared, upload.client)
            agreement += np.sign(sum(np.vdot(expected[name], d) for name, d in shared.items()))
        # TFF's delta is start minus end, and its simple_fedavg's the reverse.
        if agreement < 0 and not self.trace.rounds[index].uploads:
            deltas = {quantity: -delta for quantity, delta in deltas.items()}
        after = self._mean(variant, uploads) if self.half == "clients" else self.weights(index + 1)
        return Observation(tensors("weights", after) | deltas)

    def _deltas(self, index: int, uploads: Sequence[Upload]) -> Iterator[tuple[Upload, Weights]]:
        for upload in uploads:
            recorded = self.reader.delta(index, upload.client, self.weights(index), self.recipe)
            if recorded and (is_finite(*recorded) or not upload.dropped):  # else it was zeroed
                yield upload, recorded

    def _mean(self, variant: Variant, uploads: Sequence[Upload]) -> Weights:
        """Of the recorded uploads, counted as the recipe counts."""
        layout = variant.layout
        start = variant.round.broadcast.weights
        mean = WeightedMean()
        for upload in uploads:
            trained = layout.pack(self.reader.upload(self.index_of(variant), upload.client))
            mean.add(0 * start if upload.dropped else start - trained, variant.weight_of(upload))
        delta = mean.result()
        if delta is None:
            return variant.state.weights
        for parameter in self.recipe.model.with_role("statistic"):
            if parameter not in self.recipe.moving:  # clients may track what the server ignores
                delta[layout.slices[parameter.name]] = 0
        return layout.unpack(start - delta)

    def clues(self, index: int) -> dict[Quantity, Array]:
        """The server's recorded state after the round, which shows a noisy aggregator's noise."""
        state = self.trace.rounds[index].state
        if state is None or not is_noisy(self.recipe.aggregator):
            return {}
        clues = {}
        if GaussianDP.name in state.estimates:
            clues[NEXT_BOUND] = np.array([state.estimates[GaussianDP.name]])
        # A slot shows a round's aggregate only beside the slot that the round began with.
        if index < self._rounds_with_slots:
            for slot, arrays in self.reader.in_models_layout(state).server_optimizer.slots.items():
                clues |= tensors(slot, arrays, "server_optimizer")  # type: ignore[arg-type]
        return clues

    @functools.cached_property
    def _rounds_with_slots(self) -> int:
        rounds = self.trace.rounds
        lacking = (
            i for i, it in enumerate(rounds) if not (it.state and it.state.server_optimizer.slots)
        )
        return next(lacking, len(rounds))

    def figures(self, index: int) -> Observation:
        """The recorded rates and counts that concern this half."""
        recorded = self.trace.rounds[index]
        sides = {"clients": ["client_rate"], "server": ["server_rate"]}
        names = sides[self.half] if self.half else ["client_rate", "server_rate"]
        rates = {name: recorded.figures[name] for name in names if name in recorded.figures}
        if self.half == "server":
            return Observation({}, rates)
        batches = [batch for client in self.cohort(index).values() for batch in client]
        # Programs differ on whether a dropped client's examples count, so the full count passes.
        full = {"num_examples": sum(len(y) for _, y in batches), "num_batches": len(batches)}
        counts = {
            name: int(count) if count.is_integer() else count
            for name, count in recorded.figures.items()
            if name in full and count != full[name]
        }
        return Observation({}, rates, counts)


def _parts_of(state: State) -> list[str]:
    slots = [*state.server_optimizer.slots, *state.base_optimizer.slots]
    return [*(f"its {slot}" for slot in slots), *(f"its {name} bound" for name in state.estimates)]
