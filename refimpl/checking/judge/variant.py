"""One round on the reference, as the recipe says or with a suspected mistake put in."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.backend import Batch, OptimizerState, RoundResult, State
from refimpl.batch_checks import check_batches
from refimpl.descriptions.recipes import Recipe
from refimpl.engine import parallel
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.client import Upload, run_client
from refimpl.engine.descent import Descent
from refimpl.engine.fedavg import client_weight, train_client
from refimpl.engine.network import Network
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.engine.server import run_server
from refimpl.engine.steps import Step
from refimpl.engine.threads import threads_worth_using
from refimpl.weights import Array

Watch = Callable[[Hashable, list[Step]], list[Step]]  # rewires one client's steps for one run
EVERYONE = object()  # the key of an optimizer that all clients share


@dataclass(frozen=True)
class KeptUpload(Upload):
    optimizer: OptimizerState  # as the client left it


@dataclass(frozen=True)
class Variant:
    """A round's inputs. With the other fields left alone, it is exactly the recipe's round."""

    recipe: Recipe
    state: State
    cohort: Mapping[Hashable, Sequence[Batch]]

    rewire: Callable[[list[Step]], list[Step]] | None = None
    edit: Callable[[Network, Array], None] | None = None  # changes a gradient; also gets W
    client_rate: Callable[[Hashable, int], float] | None = None  # by client and batch
    chained: str | None = None  # deltas are then taken from the "server"'s or their "own" start
    kept: Mapping[Hashable, OptimizerState | None] | None = None  # clients' optimizers from before

    shares: Mapping[Hashable, float] | None = None  # the clients' weights in the mean
    delta_scale: float = 1.0
    slack: float = 0.0  # relative, for a rate that is only known to float32

    @functools.cached_property
    def broadcast(self) -> Broadcast:
        return NumpyBackend(self.recipe).broadcast(self.state)

    @property
    def coupled(self) -> bool:
        """Whether a client depends on those before it."""
        return bool(self.chained) or EVERYONE in (self.kept or {})

    def with_recipe(self, **changes: Any) -> "Variant":
        return replace(self, recipe=replace(self.recipe, **changes))

    def with_client_rate(self, rate: float) -> "Variant":
        return replace(self, client_rate=lambda client, batch: rate)

    def with_server_rate(self, rate: float) -> "Variant":
        optimizer = replace(self.recipe.server_optimizer, learning_rate=rate)
        return self.with_recipe(server_optimizer=optimizer)

    def uploads(self, watch: Watch | None = None) -> Iterator[Upload]:
        if self.coupled:
            return self._one_after_another(watch)
        clients = list(self.cohort.items())
        threads = threads_worth_using(self.recipe.model, clients[:1])
        return parallel.on_threads(lambda _, id, __: self.upload(id, watch), None, clients, threads)

    def upload(self, client: Hashable, watch: Watch | None = None) -> Upload:
        return self._train(client, watch, self.broadcast.weights, (self.kept or {}).get(client))

    def share_of(self, upload: Upload) -> float:
        """The client's weight in the mean."""
        if self.shares is not None:
            return self.shares[upload.client] * (not upload.dropped)
        return 1.0 if self.recipe.weighting == "unweighted" else upload.weight

    def finish(self, uploads: Iterable[Upload]) -> RoundResult:
        if self.shares is not None:
            uploads = (replace(u, weight=self.share_of(u)) for u in uploads)
        if self.delta_scale != 1:
            uploads = (replace(u, delta=self.delta_scale * u.delta) for u in uploads)
        result = run_server(self.broadcast, self.state, uploads)
        if self.client_rate and self.cohort:
            rate = self.client_rate(next(iter(self.cohort)), 0)
            return replace(result, client_learning_rate=rate)
        return result

    def _one_after_another(self, watch: Watch | None) -> Iterator[Upload]:
        server, moving = self.broadcast.weights, self.broadcast.moving
        start, optimizer = server.copy(), (self.kept or {}).get(EVERYONE)
        for client in self.cohort:
            upload = self._train(client, watch, start, optimizer)
            if isinstance(upload, KeptUpload) and EVERYONE in (self.kept or {}):
                optimizer = upload.optimizer
            if self.chained:
                start[moving] -= upload.delta
            if self.chained == "server":
                upload = replace(upload, delta=server[moving] - start[moving])
            yield upload

    def _train(
        self, client: Hashable, watch: Watch | None, start: Array, optimizer: OptimizerState | None
    ) -> Upload:
        recipe, batches, steps = self.recipe, self.cohort[client], self.broadcast.steps
        steps = self.rewire(steps) if self.rewire else steps
        changes = {"steps": watch(client, steps) if watch else steps, "weights": start}
        broadcast = _Altered(**vars(self.broadcast) | changes, variant=self, client=client)
        if self.kept is None or not recipe.client_optimizer:
            return run_client(broadcast, client, batches)
        network = broadcast.network(client)
        descent = Descent(recipe.client_optimizer, broadcast.layout, optimizer)
        with np.errstate(all="ignore"):
            checked = check_batches(recipe.model, recipe.loss, client, batches)
            delta = train_client(broadcast, network, descent, checked)
        weight = client_weight(recipe.weighting, network.tally.examples, dropped=False)
        metrics = network.tally.metrics()
        return KeptUpload(client, delta, weight, metrics, False, None, descent.state())


@dataclass(frozen=True)
class _Altered(Broadcast):
    variant: Variant
    client: Hashable

    def rate_of(self, batch: int) -> float:
        rate = self.variant.client_rate
        return rate(self.client, batch) if rate else super().rate_of(batch)

    def network(self, client: Hashable) -> Network:
        network = super().network(client)
        if edit := self.variant.edit:
            return _Editing(network, lambda editing: edit(editing, self.weights))
        return network


class _Editing(Network):
    def __init__(self, plain: Network, edit: Callable[[Network], None]) -> None:
        super().__init__(plain.steps, plain.layout, plain.loss, plain.w, plain.seed)
        self.edit = edit

    def gradient(self, x: Array, y: Array) -> Array:
        super().gradient(x, y)
        self.edit(self)
        return self.g
