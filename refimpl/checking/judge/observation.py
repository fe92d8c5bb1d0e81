"""All that was seen of a round, under names that are the same whoever ran it."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from refimpl.backend import ClientUpdate, RoundResult
from refimpl.weights import Array, Weights

Kind = Literal["weights", "delta", "gradient", "accumulator", "preconditioner", "metric"]


class Quantity(NamedTuple):
    """The name of an array or a number that rounding can change."""

    kind: Kind
    name: str  # of the tensor or the metric
    owner: Hashable = None  # a client's id, or an optimizer's name in the state

    def __str__(self) -> str:
        if self.kind == "weights" or (self.kind == "metric" and self.owner is None):
            return self.name
        if self.kind in ("accumulator", "preconditioner"):
            return f"the {str(self.owner).replace('_', ' ')}'s {self.kind} of {self.name}"
        what = self.name if self.kind == "metric" else f"{self.kind} of {self.name}"
        return f"client {self.owner}'s {what}"


@dataclass(frozen=True)
class Observation:
    """The judge compares what is here, so a trace may hold less than a backend shows."""

    values: Mapping[Quantity, Array]
    rates: Mapping[str, float] = field(default_factory=dict)
    facts: Mapping[str, object] = field(default_factory=dict)  # no rounding can change these

    @classmethod
    def of(cls, result: RoundResult, updates: Iterable[ClientUpdate] = ()) -> "Observation":
        """The whole next state, all that the round reports, and any updates that were kept."""
        state = result.state
        values = tensors("weights", state.weights)
        facts: dict[str, object] = {
            "the next round's number": state.round,
            "the list of dropped clients": result.dropped,
            "the list of empty clients": result.empty,
            "whether the round was rejected": result.rejected,
        }
        for owner in ("server_optimizer", "base_optimizer"):
            optimizer = getattr(state, owner)
            facts[f"the {owner.replace('_', ' ')}'s step count"] = optimizer.steps
            for slot, arrays in optimizer.slots.items():
                values |= tensors(slot, arrays, owner)

        def add_numbers(numbers: Mapping[str, float], client: Hashable = None) -> None:
            for name, number in numbers.items():
                quantity = Quantity("metric", name, client)
                if name.startswith("num_") or name.endswith("_count"):
                    facts[str(quantity)] = number
                else:
                    values[quantity] = np.array([number], np.float64)

        add_numbers({**result.metrics, **result.measurements})
        add_numbers({f"{name} estimate": value for name, value in state.estimates.items()})
        for update in updates:
            values |= tensors("delta", update.delta, update.client)
            values |= tensors("gradient", update.gradient or Weights({}), update.client)
            add_numbers(update.metrics, update.client)
            facts[f"client {update.client}'s weight"] = update.weight
            facts[f"whether client {update.client} was dropped"] = update.dropped

        rates = {
            "client_rate": result.client_learning_rate,
            "server_rate": result.server_learning_rate,
        }
        return cls(values, {name: rate for name, rate in rates.items() if rate is not None}, facts)

    @property
    def weights(self) -> Weights:
        return Weights((q.name, array) for q, array in self.values.items() if q.kind == "weights")

    @property
    def has_updates(self) -> bool:
        return any(quantity.kind == "delta" for quantity in self.values)

    def weights_alone(self) -> "Observation":
        return Observation(tensors("weights", self.weights))


def tensors(kind: Kind, arrays: Weights, owner: Hashable = None) -> dict[Quantity, Array]:
    return {Quantity(kind, name, owner): array for name, array in arrays.items()}
