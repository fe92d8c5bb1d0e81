"""The interface that both backends offer, and the plain records that cross it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from refimpl.descriptions.recipes import Recipe
from refimpl.display import Displayed
from refimpl.weights import Array, Weights, WeightsLike

Batch = tuple[Array, Array]  # (x, y)
Cohort = Mapping[Any, Iterable[Batch]] | Iterable[Iterable[Batch]]  # in a list, ids are positions
Metrics = dict[str, float]  # loss, accuracy (where the loss has one), num_examples, num_batches


@dataclass(frozen=True)
class OptimizerState:
    steps: int = 0
    slots: Mapping[str, Weights] = field(default_factory=dict)


@dataclass(frozen=True)
class State(Displayed):
    """All that the server keeps between rounds. A state from one backend runs on the other."""

    weights: Weights
    round: int = 0  # the next one
    server_optimizer: OptimizerState = OptimizerState()
    base_optimizer: OptimizerState = OptimizerState()  # Mime Lite's
    estimates: Mapping[str, float] = field(default_factory=dict)  # of adaptive aggregators


@dataclass(frozen=True)
class ClientUpdate(Displayed):
    """What one client sends back. Edit it with `dataclasses.replace`."""

    client: Hashable
    delta: Weights  # start minus end, as in TFF, so it points like a gradient
    weight: float
    metrics: Metrics
    dropped: bool = False  # its delta was not finite, and is now zero with weight 0
    gradient: Weights | None = None  # Mime Lite's: over all examples, at the server's weights


@dataclass(frozen=True)
class RoundResult(Displayed):
    """The server's next `state`, with the round's training metrics and learning rates.

    `dropped` lists the clients whose delta was not finite, and `empty` those without examples.
    A round is `rejected` if it had no finite update; its weights are then unchanged.
    """

    state: State
    metrics: Metrics  # from training: each batch is scored just before its own step
    client_learning_rate: float | None  # the first batch's under PerBatch; None for FedSGD
    server_learning_rate: float
    measurements: Mapping[str, float]  # the aggregator's
    dropped: tuple[Hashable, ...]  # clients whose delta was not finite
    empty: tuple[Hashable, ...]  # clients without examples
    rejected: bool  # there was no finite update, so weights and optimizer states are as before


@dataclass(frozen=True)
class Evaluation(Displayed):
    """Scores of fixed weights in inference mode, unlike a round's training metrics."""

    pooled: Metrics
    clients: Mapping[Hashable, Metrics]


class Backend(Protocol):
    """The methods that `NumpyBackend` and `TffBackend` share."""

    recipe: Recipe

    def initialize(self, weights: WeightsLike | None = None) -> State:
        """The state before round 0, from a copy of `weights` or from the recipe's seed."""

    def next(self, state: State, cohort: Cohort) -> RoundResult:
        """One round. It equals `server_update(state, client_updates(state, cohort))`."""

    def client_updates(self, state: State, cohort: Cohort) -> Iterator[ClientUpdate]:
        """The first half of a round: each client's update, in cohort order."""

    def server_update(self, state: State, updates: Iterable[ClientUpdate]) -> RoundResult:
        """The second half: aggregate the updates and take the server's step."""

    def evaluate(self, weights: WeightsLike, cohort: Cohort) -> Evaluation:
        """Scores fixed weights on the cohort in inference mode, pooled and for each client."""
