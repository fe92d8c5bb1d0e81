"""Turns a recipe into a `Round`. Each algorithm is FedAvg with hooks, or with another half."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.backend import Batch, RoundResult, State
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.recipes import FedAvg, FedProx, FedSGD, MimeLite, Recipe
from refimpl.descriptions.schedules import PerBatch
from refimpl.engine import fedavg
from refimpl.engine.aggregators import Context, make_aggregator
from refimpl.engine.conventions import apply_conventions
from refimpl.engine.external import ExternalObjective
from refimpl.engine.fedavg import Broadcast, LocalStep, Round, Upload, WeightedMean
from refimpl.engine.network import Network
from refimpl.engine.objective import Layout, MetricSums, Objective
from refimpl.engine.optimizers import Optimizer, VectorState
from refimpl.engine.schedules import rate_at
from refimpl.weights import Array


def make_objective(recipe: Recipe) -> Objective:
    model = recipe.model
    layout = Layout(model.parameters, recipe.moving, model.dtype)
    if isinstance(model, ExternalModel):
        return ExternalObjective(model, layout)
    return Network.of(recipe, layout)


def plan_round(recipe: Recipe, objective: Objective, state: State) -> Round:
    """The round that starts from `state`, with its learning rates worked out."""
    layout = objective.layout
    client = recipe.client_optimizer
    client_rate = rate_at(client.learning_rate, state.round) if client else None
    broadcast = Broadcast(
        layout.pack(state.weights),
        objective,
        Optimizer.of(client or recipe.server_optimizer, layout),  # FedSGD's clients never step
        client_rate or 0.0,
        recipe.weighting,
        recipe.seed,
        state.round,
    )
    round = Round(
        state,
        broadcast,
        make_aggregator(recipe.aggregator, Context(layout, recipe.seed, state.round)),
        Optimizer.of(recipe.server_optimizer, layout),
        client_rate,
        rate_at(recipe.server_optimizer.learning_rate, state.server_optimizer.steps),
    )
    return apply_conventions(recipe.conventions, ALGORITHMS[type(recipe)](recipe, round))


def _fedavg(recipe: FedAvg | FedProx, round: Round) -> Round:
    if recipe.gradient_clip_norm:
        trainable = slice(round.broadcast.objective.layout.trainable)
        round = round.with_hook(partial(clip_gradient, recipe.gradient_clip_norm, trainable))
    if isinstance(rate := recipe.client_optimizer.learning_rate, PerBatch):
        round = round.with_hook(partial(_set_batch_rate, rate))
    return round


def clip_gradient(limit: float, part: slice, step: LocalStep) -> None:
    """g ← g·min(1, limit/‖g‖). As in TensorFlow, a norm that overflows makes all of g NaN."""
    g = step.gradient[part]
    norm = float(np.linalg.norm(g))
    if not np.isfinite(norm):
        g[:] = np.nan
    elif norm > limit:
        g *= limit / norm


def _set_batch_rate(rate: PerBatch, step: LocalStep) -> None:
    step.learning_rate = rate_at(rate.schedule, step.index)


def _fedprox(recipe: FedProx, round: Round) -> Round:
    return _fedavg(recipe, round.with_hook(partial(pull_to_server, recipe.proximal_strength)))


def pull_to_server(strength: float, step: LocalStep) -> None:
    """g ← g + μ·(w − W), which is the gradient of μ/2·‖w − W‖² (Li et al. 2020)."""
    part = slice(step.broadcast.objective.layout.trainable)
    step.gradient[part] += strength * (step.weights[part] - step.broadcast.weights[part])


def _fedsgd(recipe: FedSGD, round: Round) -> Round:
    return replace(round, client_half=_send_gradient)


def _send_gradient(broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
    return fedavg.make_upload(broadcast, client, *_full_gradient(broadcast, client, batches))


def _full_gradient(
    broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]
) -> tuple[Array, MetricSums]:
    """The gradient over all of a client's examples at the server's weights; zero without any."""
    objective = broadcast.objective
    mean = WeightedMean()
    scores = MetricSums()
    for batch in batches:
        g, score = objective.gradient(broadcast.weights, batch, broadcast.key(client, scores))
        mean.add(g, score.examples)
        scores.add(score)
    gradient = mean.result()
    if gradient is None:
        gradient = np.zeros(objective.layout.moving, objective.layout.dtype)
    return gradient, scores


def _mime_lite(recipe: MimeLite, round: Round) -> Round:
    """Clients step with the server's optimizer state, which only the server advances."""
    shared = round.broadcast.optimizer.pack(round.state.base_optimizer)
    round = round.with_hook(partial(_use_shared_state, shared))
    return replace(round, client_half=_mime_client, server_half=_mime_server)


def _use_shared_state(shared: VectorState, step: LocalStep) -> None:
    step.optimizer_state = shared.copy()


def _mime_client(broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
    batches = list(batches)
    gradient, _ = _full_gradient(broadcast, client, batches)
    upload = fedavg.train_client(broadcast, client, batches)
    return replace(upload, gradient=np.zeros_like(gradient) if upload.dropped else gradient)


def _mime_server(round: Round, uploads: Iterable[Upload]) -> RoundResult:
    gradients = WeightedMean()

    def collecting_gradients() -> Iterator[Upload]:
        for upload in uploads:
            assert upload.gradient is not None
            gradients.add(upload.gradient, round.weight_of(upload))
            yield upload

    result = fedavg.run_server(round, collecting_gradients())
    if result.rejected or (gradient := gradients.result()) is None:
        return result

    # The shared state advances on the mean gradient. As in TFF, that step is on weights of 0.
    base = round.broadcast.optimizer
    w = np.zeros_like(round.broadcast.weights)  # so weight decay stays out of the momentum
    shared = base.step(base.pack(round.state.base_optimizer), w, gradient, 0.0)
    if not fedavg.is_finite(gradient, w, *shared.slots):
        unmoved = replace(round.state, round=result.state.round, estimates=result.state.estimates)
        return replace(result, state=unmoved, rejected=True)
    return replace(result, state=replace(result.state, base_optimizer=base.unpack(shared)))


ALGORITHMS: dict[type, Callable[[Any, Round], Round]] = {
    FedAvg: _fedavg,
    FedProx: _fedprox,
    FedSGD: _fedsgd,
    MimeLite: _mime_lite,
}
