"""What happened to each gradient before its step: was it stale, pulled, penalized or clipped?"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from refimpl.checking.check.causes.questions import Question, fitted, known
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.recipes import FedAvg, FedProx
from refimpl.engine.algorithms import clip_gradient, pull_to_server
from refimpl.engine.fedavg import Hook, LocalStep, Round
from refimpl.engine.objective import Layout


def questions(run: Run) -> Iterator[Question]:
    recipe = run.recipe
    if isinstance(recipe, FedAvg | FedProx):
        seen = "Every gradient was taken at the server's weights, not at the client's latest."
        fix = "Step inside the loop over batches, on the model that makes the forward pass."
        yield known("clients", _at_the_start, "stale-gradients", seen, fix)
        seen = "Every step began at the server's weights, so only a client's last one counts."
        fix = "Subtract each step from the client's own latest weights."
        yield known("clients", _never_moving_on, "local-steps", seen, fix)
        yield from _about_the_proximal_term(getattr(recipe, "proximal_strength", 0.0), run)
        yield fitted("clients", _with_kernel_penalty, _kernel_penalty, [1e-3], own=0.0)
        yield from _about_clipping(recipe.gradient_clip_norm)


def _at_the_start(variant: Variant) -> Variant:
    start = variant.round.broadcast.weights
    return variant.with_gradient(lambda gradient, w, batch, key: gradient(start, batch, key))


def _never_moving_on(variant: Variant) -> Variant:
    def go_back(step: LocalStep) -> None:
        step.weights[:] = step.broadcast.weights

    return variant.edited(lambda round: round.with_hook(go_back))


def _with_proximal_term(hook: Hook | None, variant: Variant) -> Variant:
    def edit(round: Round) -> Round:
        return round.with_broadcast(hooks=(*([hook] if hook else []), *round.broadcast.hooks))

    if isinstance(variant.recipe, FedProx):
        variant = variant.with_recipe(proximal_strength=0.0)
    return variant.edited(edit)


def _about_the_proximal_term(own: float, run: Run) -> Iterator[Question]:
    fix = "Add μ·(w − server's w) to each gradient, with a copy of the server's weights."

    def with_strength(strength: float, variant: Variant) -> Variant:
        return _with_proximal_term(partial(pull_to_server, strength), variant)

    def cause(strength: float) -> Cause:
        due = f"has {own:g}" if own else "has no proximal term"
        seen = f"The proximal strength was {strength:.6g}, where the recipe {due}."
        seen += " The term is μ/2·‖w − server's w‖², with the half." if strength == 2 * own else ""
        return Cause("proximal-term", seen, fix)

    def by_the_norm(each: bool, step: LocalStep) -> None:
        for part in _parts(step.broadcast.objective.layout, each):
            away = step.weights[part] - step.broadcast.weights[part]
            step.gradient[part] += own / 2 * away / (np.linalg.norm(away) or 1)

    def to_zero(step: LocalStep) -> None:
        part = slice(step.broadcast.objective.layout.trainable)
        step.gradient[part] += own * step.weights[part]

    def without_own_weights(step: LocalStep) -> None:
        part = slice(step.broadcast.objective.layout.trainable)
        step.gradient[part] -= own * step.broadcast.weights[part]

    def to_earlier(from_first: bool, variant: Variant) -> Variant:
        index = 0 if from_first else max(run.index_of(variant) - 1, 0)
        anchor = variant.layout.pack(run.weights(index))[: variant.layout.trainable]

        def pull(step: LocalStep) -> None:
            step.gradient[: len(anchor)] += own * (step.weights[: len(anchor)] - anchor)

        return _with_proximal_term(pull, variant)

    if own:
        seen = (
            "The proximal term pushes clients away from the server's weights, as in stock TFF 0.87."
        )
        yield known("clients", partial(with_strength, -own), "proximal-sign", seen, fix)
        for hook, what in [
            (None, "had no effect: the run is plain FedAvg. Its anchor may be the live weights"),
            (partial(by_the_norm, True), "is the norm of each array's change, not its square"),
            (partial(by_the_norm, False), "is the norm of the change, not its square"),
            (without_own_weights, "has the gradient −μ·(server's w), and lacks μ·w"),
            (to_zero, "pulls towards zero, not towards the server's weights"),
        ]:
            change = partial(_with_proximal_term, hook)
            yield known("clients", change, "proximal-term", f"The proximal term {what}.", fix)
        for from_first, what in [(True, "the initial weights"), (False, "the round before's")]:
            seen = f"The proximal term pulls towards {what}, not the server's latest."
            yield known("clients", partial(to_earlier, from_first), "proximal-term", seen, fix)
    yield fitted("clients", with_strength, cause, [2 * own or 0.1], own=own)


def _parts(layout: Layout, each: bool) -> list[slice]:
    arrays = [place for place in layout.slices.values() if place.stop <= layout.trainable]
    return arrays if each else [slice(layout.trainable)]


def _with_clipping(how: str, limit: float, variant: Variant) -> Variant:
    parts = _parts(variant.layout, how == "each")

    def clip(step: LocalStep) -> None:
        for part in parts:
            if how == "values":
                np.clip(step.gradient[part], -limit, limit, out=step.gradient[part])
            else:
                clip_gradient(limit, part, step)

    return variant.with_recipe(gradient_clip_norm=None).edited(lambda round: round.with_hook(clip))


def _clipping(how: str, limit: float) -> Cause:
    seen = {
        "global": f"The gradients were clipped to a global norm of {limit:.4g}.",
        "each": f"Each tensor's gradient was clipped by itself, to a norm of {limit:.4g}.",
        "values": f"Each value of the gradients was clipped to ±{limit:.4g}.",
    }
    fix = "The recipe's gradient_clip_norm bounds one norm of all the gradients, before each step."
    return Cause("gradient-clipping", seen[how], fix)


def _below_the_largest(how: str, base: Replay) -> list[float]:
    """Above the largest norm a limit does nothing, and a fit would have no slope to follow."""
    recipe = base.variant.recipe
    only_shortens = not (recipe.adaptive or getattr(recipe, "gradient_clip_norm", None))
    if only_shortens and base.residual() @ base.update > 0:
        return []
    parts = _parts(base.variant.layout, how == "each")
    order = np.inf if how == "values" else 2
    norms = [0.0]

    def measure(step: LocalStep) -> None:
        norms.extend(float(np.linalg.norm(step.gradient[part], order)) for part in parts)

    unclipped = base.variant.with_recipe(gradient_clip_norm=None)
    list(unclipped.edited(lambda round: round.with_hook(measure)).uploads())
    largest = float(np.nanmax(norms))
    return [largest * share for share in (0.8, 0.4, 0.12)] if 0 < largest < np.inf else []


def _about_clipping(own: float | None) -> Iterator[Question]:
    if own:
        seen = f"The gradients were not clipped, though the recipe clips their norm to {own:g}."
        fix = "Clip after the gradients are made and before the step, and step on the result."
        unclipped = partial(Variant.with_recipe, gradient_clip_norm=None)
        yield known("clients", unclipped, "gradient-clipping", seen, fix)
        for how in ("each", "values"):
            cause = _clipping(how, own)
            change = partial(_with_clipping, how, own)
            yield known("clients", change, cause.kind, cause.evidence, cause.fix)
    for how in ("global", "each", "values"):
        starts = partial(_below_the_largest, how)
        yield fitted("clients", partial(_with_clipping, how), partial(_clipping, how), starts)


def _with_kernel_penalty(strength: float, variant: Variant) -> Variant:
    def penalize(step: LocalStep) -> None:
        weights = variant.layout.views(step.weights)
        for name, g in variant.layout.views(step.gradient).items():
            g += 2 * strength * weights[name] * (g.ndim > 1)

    return variant.edited(lambda round: round.with_hook(penalize))


def _kernel_penalty(strength: float) -> Cause:
    seen = f"The loss had a further L2 penalty of {strength:.6g} on the kernels."
    return Cause("layer-setting", seen, "Give both models the same regularizers.")
