"""Federated averaging (McMahan et al. 2017, algorithm 1), in TFF's form.

    each client k:   w = W;  for each batch:  w ← w − rate·∇loss(w);  Δₖ = W − w
    the server:      Δ = Σ nₖ·Δₖ / Σ nₖ;  W ← W − server rate·Δ

At server rate 1, W − Δ is the paper's weighted average of the clients' weights. Treating Δ as a
gradient lets the server use any optimizer (Reddi et al. 2021). All weights are one vector here.
"""

from collections.abc import Iterable

import numpy as np

from refimpl.backend import Batch
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.descent import Descent
from refimpl.engine.gradient_rules import adjust
from refimpl.engine.network import Network
from refimpl.weights import Array


def train_client(
    broadcast: Broadcast, network: Network, descent: Descent, batches: Iterable[Batch]
) -> Array:
    """Δₖ: where the client's weights started, minus where its batches took them."""
    start, w = broadcast.weights[broadcast.moving], network.w[broadcast.moving]
    for index, (x, y) in enumerate(batches):
        g = network.gradient(x, y)[broadcast.moving]
        adjust(broadcast, w, g)  # FedProx and gradient clipping; plain FedAvg changes nothing
        descent.step(w, g, broadcast.rate_of(index))
    return np.subtract(start, w, out=w)


def client_weight(weighting: str, examples: int, dropped: bool) -> float:
    """nₖ. A client whose delta is not finite is dropped, so that it cannot ruin the mean."""
    if dropped:
        return 0.0
    return float(examples) if weighting == "examples" else 1.0


class WeightedMean:
    """Σ nₖ·Δₖ / Σ nₖ. Deltas are added as they arrive, so only one is ever held."""

    def __init__(self, like: Array) -> None:
        self.total, self.weight = np.zeros_like(like), 0.0

    def add(self, delta: Array, weight: float) -> None:
        self.total += weight * delta
        self.weight += weight

    def result(self) -> Array:
        """NaN if no client had any weight; the server then rejects the round."""
        return self.total / self.weight


def server_step(weights: Array, descent: Descent, delta: Array, rate: float) -> Array | None:
    """The next W, or None to reject a round that would leave anything non-finite behind."""
    stepped = weights.copy()
    descent.step(stepped, delta, rate)
    return stepped if all(map(is_finite, [delta, stepped, *descent.slots.values()])) else None


def is_finite(vector: Array) -> bool:
    return bool(np.isfinite(vector).all())
