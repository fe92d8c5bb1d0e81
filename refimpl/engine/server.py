"""The server's part of a round: take in the uploads, step, and say what happened."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from refimpl.backend import RoundResult, State
from refimpl.descriptions.recipes import MimeLite
from refimpl.engine.aggregation import Aggregation
from refimpl.engine.broadcast import Broadcast
from refimpl.engine.client import Upload
from refimpl.engine.descent import Descent
from refimpl.engine.fedavg import WeightedMean, server_step
from refimpl.engine.metrics import Tally
from refimpl.engine.schedules import rate_at
from refimpl.weights import Array


def run_server(broadcast: Broadcast, state: State, uploads: Iterable[Upload]) -> RoundResult:
    recipe = broadcast.recipe
    rate = rate_at(recipe.server_optimizer.learning_rate, state.server_optimizer.steps)
    aggregation, tally = Aggregation(broadcast, state), Tally(recipe.loss)
    gradients = WeightedMean(aggregation.mean.total) if isinstance(recipe, MimeLite) else None
    dropped: list[Hashable] = []
    empty: list[Hashable] = []

    for upload in uploads:
        weight = 1.0 if recipe.weighting == "unweighted" else upload.weight
        aggregation.add(upload.delta, weight)
        if gradients and upload.gradient is not None:
            gradients.add(upload.gradient, weight)
        tally.pool(upload.metrics)
        if upload.dropped:
            dropped.append(upload.client)
        elif not upload.metrics["num_examples"]:
            empty.append(upload.client)

    stepped = _step(broadcast, state, aggregation.result(), rate, gradients)
    return RoundResult(
        replace(stepped or state, round=state.round + 1, estimates=aggregation.estimates()),
        tally.metrics(),
        broadcast.rate,
        rate,
        aggregation.measurements(),
        tuple(dropped),
        tuple(empty),
        rejected=stepped is None,
    )


def _step(
    broadcast: Broadcast, state: State, delta: Array, rate: float, gradients: WeightedMean | None
) -> State | None:
    recipe, layout = broadcast.recipe, broadcast.layout
    descent = Descent(recipe.server_optimizer, layout, state.server_optimizer)
    weights = server_step(broadcast.weights, descent, delta, rate)
    if weights is None:
        return None
    if gradients and isinstance(recipe, MimeLite):
        # The shared optimizer state advances on the mean gradient; its step is thrown away.
        base = Descent(recipe.base_optimizer, layout, state.base_optimizer)
        if server_step(weights, base, gradients.result(), 0.0) is None:
            return None
        state = replace(state, base_optimizer=base.state())
    return replace(state, weights=layout.unpack(weights), server_optimizer=descent.state())
