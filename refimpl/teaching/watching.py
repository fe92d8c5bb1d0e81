"""Looks over a client's shoulder while the engine trains it. There is no second training loop."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from refimpl.backend import Batch
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.client import Upload, run_client
from refimpl.engine.network import Network
from refimpl.engine.threads import one_blas_thread
from refimpl.weights import Array

# (network, x, y). `network.g` is the batch's gradient at `network.w`; the engine reuses both.
Observer = Callable[[Network, Array, Array], None]


def watch_client(
    broadcast: Broadcast, client: Hashable, batches: Iterable[Batch], observe: Observer
) -> Upload:
    """`run_client`, calling `observe` after each gradient and before the step that follows it."""
    with one_blas_thread:
        return run_client(_WatchedBroadcast(**vars(broadcast), observe=observe), client, batches)


@dataclass(frozen=True)
class _WatchedBroadcast(Broadcast):
    observe: Observer

    def network(self, client: Hashable) -> Any:
        return _WatchedNetwork(super().network(client), self.observe)


@dataclass(frozen=True)
class _WatchedNetwork:
    network: Network
    observe: Observer

    def gradient(self, x: Array, y: Array) -> Array:
        g = self.network.gradient(x, y)
        self.observe(self.network, x, y)
        return g

    def __getattr__(self, name: str) -> Any:
        return getattr(self.network, name)
