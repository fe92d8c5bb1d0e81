"""One client's part of a round, for each algorithm."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from refimpl.backend import Batch, Metrics
from refimpl.batch_checks import check_batches
from refimpl.descriptions.recipes import FedAvg, FedProx, FedSGD
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.descent import Descent
from refimpl.engine.fedavg import WeightedMean, client_weight, is_finite, train_client
from refimpl.engine.metrics import Tally
from refimpl.engine.network import Network
from refimpl.weights import Array


@dataclass(frozen=True)
class Upload:
    """A `ClientUpdate` whose arrays are still single vectors."""

    client: Hashable
    delta: Array
    weight: float
    metrics: Metrics
    dropped: bool
    gradient: Array | None


def run_client(broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
    recipe, network, gradient = broadcast.recipe, broadcast.network(client), None
    batches = check_batches(recipe.model, recipe.loss, client, batches)
    with np.errstate(all="ignore"):  # what overflows is reported as a dropped client
        if isinstance(recipe, FedSGD):
            delta = full_gradient(broadcast, network, batches)
        elif isinstance(recipe, FedAvg | FedProx):
            descent = Descent(recipe.client_optimizer, broadcast.layout)
            delta = train_client(broadcast, network, descent, batches)
        else:
            batches = list(batches)
            gradient = full_gradient(broadcast, broadcast.network(client), batches)
            descent = _HeldDescent(
                recipe.base_optimizer, broadcast.layout, broadcast.base_optimizer
            )
            delta = train_client(broadcast, network, descent, batches)

    tally, dropped = network.tally, not is_finite(delta)
    if dropped:
        delta, tally = np.zeros_like(delta), Tally(recipe.loss)
        gradient = None if gradient is None else np.zeros_like(gradient)
    weight = client_weight(recipe.weighting, tally.examples, dropped)
    return Upload(client, delta, weight, tally.metrics(), dropped, gradient)


def full_gradient(broadcast: Broadcast, network: Network, batches: Iterable[Batch]) -> Array:
    """The gradient over all of a client's examples at the server's weights; zero without any."""
    mean = WeightedMean(network.w[broadcast.moving])
    for x, y in batches:
        mean.add(network.gradient(x, y)[broadcast.moving], len(x))
    return mean.result() if mean.weight else mean.total


class _HeldDescent(Descent):
    """Mime Lite's local step: it uses the server's optimizer state, and forgets what it added."""

    def step(self, w: Array, g: Array, rate: float) -> None:
        steps, slots = self.steps, self.slots
        self.slots = {name: slot.copy() for name, slot in slots.items()}
        super().step(w, g, rate)
        self.steps, self.slots = steps, slots
