"""Mistakes in how clients train. Trying one means training them again."""

from dataclasses import replace
from functools import partial

import numpy as np

from refimpl.checking.check.causes.fitting import Guess, Suspect, fit_number
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.attempt import Attempt
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.optimizers import slot_names
from refimpl.descriptions.recipes import FedAvg, FedProx
from refimpl.engine.gradient_rules import clip_by_norm
from refimpl.engine.layers import Output
from refimpl.engine.network import Network
from refimpl.engine.steps import Step
from refimpl.weights import Array

_GLOBAL_NORM = "tf.clip_by_global_norm(gradients, limit)"


def proximal_sign(base: Attempt, run: Run) -> Guess | None:
    recipe = base.variant.recipe
    if not isinstance(recipe, FedProx) or not (strength := recipe.proximal_strength):
        return None

    def push(network: Network, start: Array) -> None:
        trainable = slice(network.layout.trainable)
        network.g[trainable] += strength * (start[trainable] - network.w[trainable])

    seen = "The proximal term pushes clients away from the server's weights, as in stock TFF 0.87."
    fix = (
        "Add μ·(w − server's w) to each gradient in a client optimizer of your own, under plain "
        "FedAvg. tff_backend.TffBackend(FedProx(...)) does that."
    )
    variant = replace(base.variant.with_recipe(proximal_strength=0.0), edit=push)
    return Guess(variant, Cause("proximal-sign", seen, fix))


def summed_loss(base: Attempt, run: Run) -> Guess | None:
    def times_rows(x: Array) -> Output:
        return x, lambda dy: dy * len(dy), None

    def rewire(steps: list[Step]) -> list[Step]:
        return [*steps, Step(steps[-1].layer, times_rows)]

    seen = "Each gradient is larger by its batch's size: the loss is a sum, not a mean."
    fix = "Take the mean over the batch. A tape sums a loss that is left as one value a row."
    return Guess(replace(base.variant, rewire=rewire), Cause("summed-loss", seen, fix))


def _chained(start: str, base: Attempt, run: Run) -> Guess | None:
    if len(base.variant.cohort) < 2 or not base.variant.recipe.client_optimizer:
        return None
    seen = "Each client started from the weights at which the one before it had ended."
    fix = "Assign the server's weights to the model before every client, from a copy."
    return Guess(replace(base.variant, chained=start), Cause("clients-chained", seen, fix))


def _optimizer_kept(shared: bool, base: Attempt, run: Run) -> Guess | None:
    recipe = base.variant.recipe
    if not isinstance(recipe, FedAvg | FedProx) or not slot_names(recipe.client_optimizer):
        return None
    if not (kept := run.kept_optimizers(run.index_of(base.variant), shared)):
        return None
    seen = "Each client's optimizer kept its state from that client's last round."
    if shared:
        seen = "All clients share one optimizer, whose state runs on from each to the next."
    fix = "Make a new optimizer, or reset its variables, for every client in every round."
    return Guess(replace(base.variant, kept=kept), Cause("optimizer-state-kept", seen, fix))


def clipping_missing(base: Attempt, run: Run) -> Guess | None:
    if not (limit := getattr(base.variant.recipe, "gradient_clip_norm", None)):
        return None
    seen = f"The gradients were not clipped, though the recipe clips their norm to {limit:g}."
    fix = f"Apply what {_GLOBAL_NORM} returns; it does not work in place."
    variant = base.variant.with_recipe(gradient_clip_norm=None)
    return Guess(variant, Cause("gradient-clipping", seen, fix))


def clipping_each_tensor(base: Attempt, run: Run) -> Guess | None:
    limit = getattr(base.variant.recipe, "gradient_clip_norm", None)
    return _clipped(base.variant, limit, each=True) if limit else None


def _clipped(variant: Variant, limit: float, each: bool) -> Guess:
    if not each:
        seen = f"The gradients were clipped to a global norm of {limit:.4g}."
        fix = f"Remove or change the clipping, or give the recipe gradient_clip_norm={limit:.4g}."
        variant = variant.with_recipe(gradient_clip_norm=limit)
        return Guess(variant, Cause("gradient-clipping", seen, fix))
    recipe, pull = variant.recipe, getattr(variant.recipe, "proximal_strength", 0.0)

    def clip(network: Network, start: Array) -> None:
        for parameter in recipe.model.with_role("trainable"):
            place = network.layout.slices[parameter.name]
            network.g[place] += pull * (network.w[place] - start[place])
            clip_by_norm(network.g[place], limit)

    seen = f"Each tensor's gradient was clipped by itself, to a norm of {limit:.4g}."
    fix = f"Keras's clipnorm and tf.clip_by_norm do that. To clip all together, use {_GLOBAL_NORM}."
    plain = variant.with_recipe(gradient_clip_norm=None)
    plain = plain.with_recipe(proximal_strength=0.0) if pull else plain
    return Guess(replace(plain, edit=clip), Cause("gradient-clipping", seen, fix))


def _clipping_unexpected(each: bool, base: Attempt, run: Run) -> Guess | None:
    if not isinstance(base.variant.recipe, FedAvg | FedProx) or base.variant.edit:
        return None
    norms = [0.0]

    def measure(network: Network, start: Array) -> None:
        tensors = [network.gradients[p.name] for p in network.layout.model.with_role("trainable")]
        parts = tensors if each else [network.g[: network.layout.trainable]]
        norms.append(max(float(np.linalg.norm(part)) for part in parts))

    def residual(limit: float) -> Array:
        variant = _clipped(base.variant, limit, each).variant
        return base.residual(variant.finish(variant.uploads()))

    base.variant.finish(replace(base.variant, edit=measure).uploads())
    if not 0 < (largest := float(np.nanmax(norms))) < np.inf:
        return None
    # Above the largest norm a limit does nothing, and a fit would have no slope to follow.
    limit = fit_number(residual, [largest * share for share in (0.97, 0.8, 0.55, 0.35, 0.2, 0.1)])
    return _clipped(base.variant, limit, each) if limit else None


def _stale_start(from_first: bool, base: Attempt, run: Run) -> Guess | None:
    if not (index := run.index_of(base.variant)):
        return None
    stale = run.weights[0 if from_first else index - 1]
    origin = "the initial weights" if from_first else "where the round before it had started"
    seen = f"The round started again from {origin}, so no progress adds up."
    variant = replace(base.variant, state=replace(base.variant.state, weights=stale))
    return Guess(variant, Cause("weights-not-moving", seen, PASS_THE_STATE_ON))


PASS_THE_STATE_ON = (
    "Pass each round's state to the next, as in state = process.next(state, data).state, and "
    "check that the server's step is assigned to the weights that are returned."
)

KNOWN: list[Suspect] = [
    proximal_sign,
    summed_loss,
    clipping_missing,
    clipping_each_tensor,
    *(partial(_chained, start) for start in ("server", "own")),
    *(partial(_optimizer_kept, shared) for shared in (False, True)),
    *(partial(_stale_start, from_first) for from_first in (True, False)),
]
FITTED: list[Suspect] = [partial(_clipping_unexpected, each) for each in (False, True)]
