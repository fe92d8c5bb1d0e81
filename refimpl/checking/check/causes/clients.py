"""Mistakes in how clients train. Trying one means training them again."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refimpl.backend import Batch
from refimpl.checking.check.causes.fitting import Guess, Mistake, fit_number
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.perturbation import has_dropout, without_dropout
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.recipes import FedAvg, FedProx
from refimpl.engine.algorithms import clip_gradient, pull_to_server
from refimpl.engine.fedavg import Broadcast, LocalStep, Round, Upload
from refimpl.engine.layers import Output
from refimpl.engine.objective import Layout
from refimpl.engine.optimizers import VectorState
from refimpl.engine.steps import Step
from refimpl.weights import Array

_GLOBAL_NORM = "tf.clip_by_global_norm(gradients, limit)"
PASS_THE_STATE_ON = (
    "Pass each round's state to the next, as in state = process.next(state, data).state, and "
    "check that the server's step is assigned to the weights that are returned."
)


def proximal_sign(base: Replay, run: Run) -> Guess | None:
    recipe = base.variant.recipe
    if not isinstance(recipe, FedProx) or not (strength := recipe.proximal_strength):
        return None

    def push_away(round: Round) -> Round:
        hooks = partial(pull_to_server, -strength), *round.broadcast.hooks
        return round.with_broadcast(hooks=hooks)

    seen = "The proximal term pushes clients away from the server's weights, as in stock TFF 0.87."
    fix = (
        "Add μ·(w − server's w) to each gradient in a client optimizer of your own, under plain "
        "FedAvg. tff_backend.TffBackend(FedProx(...)) does that."
    )
    variant = base.variant.with_recipe(proximal_strength=0.0).edited(push_away)
    return Guess(variant, Cause("proximal-sign", seen, fix))


def summed_loss(base: Replay, run: Run) -> Guess | None:
    def times_rows(x: Array) -> Output:
        return x, lambda dy: dy * len(dy), None

    variant = base.variant.with_all_steps(lambda steps: [*steps, Step(steps[-1].layer, times_rows)])
    seen = "Each gradient is larger by its batch's size: the loss is a sum, not a mean."
    fix = "Take the mean over the batch. A tape sums a loss that is left as one value a row."
    return Guess(variant, Cause("summed-loss", seen, fix))


def dropout_off(base: Replay, run: Run) -> Guess | None:
    if not has_dropout(base.variant):
        return None
    seen = "The clients trained without Dropout."
    fix = "Call the model with training=True in the training step."
    return Guess(without_dropout(base.variant), Cause("dropout-off", seen, fix))


def _chained(from_server: bool, base: Replay, run: Run) -> Guess | None:
    """A client's delta is then taken from the server's weights, or from its own start."""
    if len(base.variant.cohort) < 2 or not base.variant.recipe.client_optimizer:
        return None

    def chain(round: Round) -> Round:
        start = round.broadcast.weights.copy()

        def client_half(sent: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
            upload = round.client_half(replace(sent, weights=start), client, batches)
            moving = slice(len(upload.delta))
            start[moving] -= upload.delta
            total = sent.weights[moving] - start[moving]
            return replace(upload, delta=total) if from_server else upload

        return replace(round, client_half=client_half)

    seen = "Each client started from the weights at which the one before it had ended."
    fix = "Assign the server's weights to the model before every client, from a copy."
    return Guess(base.variant.edited(chain, in_turn=True), Cause("clients-chained", seen, fix))


@dataclass
class _KeptOptimizers:
    """A hook that hands each client the optimizer state that it, or anyone if `shared`, left."""

    shared: bool
    states: dict[Hashable, VectorState]

    def __call__(self, step: LocalStep) -> None:
        owner = None if self.shared else step.client
        if step.index == 0 and owner in self.states:
            step.optimizer_state = self.states[owner].copy()
        # The step that follows changes these slots in place.
        self.states[owner] = step.optimizer_state._replace(steps=step.optimizer_state.steps + 1)


def _optimizer_kept(shared: bool, base: Replay, run: Run) -> Guess | None:
    recipe = base.variant.recipe
    if not isinstance(recipe, FedAvg | FedProx) or not recipe.client_optimizer.slots:
        return None
    index = run.index_of(base.variant)
    if not (shared or index):
        return None
    # The states come from replaying the earlier rounds, each of them only once.
    done, before = run.kept_optimizers.get(shared, (0, {}))
    hook = _KeptOptimizers(shared, dict(before))
    for earlier in range(done, index):
        list(run.variant(earlier).edited(lambda r: r.with_hook(hook), in_turn=True).uploads())
    run.kept_optimizers[shared] = index, hook.states

    def keep(round: Round) -> Round:
        return round.with_hook(_KeptOptimizers(shared, dict(hook.states)))

    seen = "Each client's optimizer kept its state from that client's last round."
    if shared:
        seen = "All clients share one optimizer, whose state runs on from each to the next."
    fix = "Make a new optimizer, or reset its variables, for every client in every round."
    variant = base.variant.edited(keep, in_turn=True)
    return Guess(variant, Cause("optimizer-state-kept", seen, fix))


def clipping_missing(base: Replay, run: Run) -> Guess | None:
    if not (limit := getattr(base.variant.recipe, "gradient_clip_norm", None)):
        return None
    seen = f"The gradients were not clipped, though the recipe clips their norm to {limit:g}."
    fix = f"Apply what {_GLOBAL_NORM} returns; it does not work in place."
    variant = base.variant.with_recipe(gradient_clip_norm=None)
    return Guess(variant, Cause("gradient-clipping", seen, fix))


def clipping_each_tensor(base: Replay, run: Run) -> Guess | None:
    limit = getattr(base.variant.recipe, "gradient_clip_norm", None)
    return _clipped(base.variant, limit, each=True) if limit else None


def _clipped_parts(layout: Layout, each: bool) -> list[slice]:
    tensors = [place for place in layout.slices.values() if place.stop <= layout.trainable]
    return tensors if each else [slice(layout.trainable)]


def _clipped(variant: Variant, limit: float, each: bool) -> Guess:
    parts = _clipped_parts(variant.layout, each)

    def clip(step: LocalStep) -> None:
        for part in parts:
            clip_gradient(limit, part, step)

    seen = f"The gradients were clipped to a global norm of {limit:.4g}."
    fix = f"Remove or change the clipping, or give the recipe gradient_clip_norm={limit:.4g}."
    if each:
        seen = f"Each tensor's gradient was clipped by itself, to a norm of {limit:.4g}."
        fix = f"Keras's clipnorm and tf.clip_by_norm do that. For one norm, use {_GLOBAL_NORM}."
    variant = variant.with_recipe(gradient_clip_norm=None).edited(lambda r: r.with_hook(clip))
    return Guess(variant, Cause("gradient-clipping", seen, fix))


def _clipping_unexpected(each: bool, base: Replay, run: Run) -> Guess | None:
    if not isinstance(base.variant.recipe, FedAvg | FedProx):
        return None
    parts = _clipped_parts(base.variant.layout, each)
    norms = [0.0]

    def measure(step: LocalStep) -> None:
        norms.extend(float(np.linalg.norm(step.gradient[part])) for part in parts)

    def residual(limit: float) -> Array:
        variant = _clipped(base.variant, limit, each).variant
        return base.residual(variant.finish(variant.uploads()))

    unclipped = base.variant.with_recipe(gradient_clip_norm=None)
    list(unclipped.edited(lambda round: round.with_hook(measure)).uploads())
    if not 0 < (largest := float(np.nanmax(norms))) < np.inf:
        return None
    # Above the largest norm a limit does nothing, and a fit would have no slope to follow.
    limit = fit_number(residual, [largest * share for share in (0.9, 0.55, 0.3, 0.12)])
    return _clipped(base.variant, limit, each) if limit else None


def _stale_start(from_first: bool, base: Replay, run: Run) -> Guess | None:
    index = run.index_of(base.variant)
    if index < (1 if from_first else 2):  # in round 1 the two are the same
        return None
    stale = run.weights[0 if from_first else index - 1]
    origin = "the initial weights" if from_first else "where the round before it had started"
    seen = f"The round started again from {origin}, so no progress adds up."
    variant = replace(base.variant, state=replace(base.variant.state, weights=stale))
    return Guess(variant, Cause("weights-not-moving", seen, PASS_THE_STATE_ON))


KNOWN: list[Mistake] = [
    proximal_sign,
    summed_loss,
    dropout_off,
    clipping_missing,
    clipping_each_tensor,
    *(partial(_chained, from_server) for from_server in (True, False)),
    *(partial(_optimizer_kept, shared) for shared in (False, True)),
    *(partial(_stale_start, from_first) for from_first in (True, False)),
]
FITTED: list[Mistake] = [partial(_clipping_unexpected, each) for each in (False, True)]
