"""Which rule combined the deltas, and what was done to each before: clipped, zeroed or rounded?"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.check.causes.questions import (
    Guess,
    Question,
    after_aggregating,
    closest,
    fitted,
    known,
)
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.aggregators import (
    AdaptiveNorm,
    Aggregator,
    Clipping,
    Mean,
    Median,
    TrimmedMean,
    Zeroing,
    built_in_parts,
    innermost,
)
from refimpl.engine.bounds import bound_of
from refimpl.engine.fedavg import Aggregate, Estimates, Round, Upload, server_step
from refimpl.engine.objective import Layout
from refimpl.summaries import short
from refimpl.weights import Array

# (a client's delta, the server's weights, their layout) -> the delta that takes its place
Treatment = Callable[[Array, Array, Layout], Array]
_CLIP = "Scale each client's whole delta by min(1, bound/norm), and then take the mean."


def questions(run: Run) -> Iterator[Question]:
    fix = "Send them at full precision: the rounding is large beside a round's update."
    for name, rounded in ROUNDINGS.items():
        treatments = {"weights": _of_weights(rounded), "deltas": _of_delta(rounded)}
        for what in ["weights"] if rounded is np.trunc else treatments:
            seen = f"The clients' {what} were rounded to {name} on their way."
            change = partial(_treating, treatments[what])
            yield replace(known("server", change, "precision-lost", seen, fix), rare=True)

    aggregator = run.recipe.aggregator
    if run.half != "clients":
        yield Question(_other_rule, "server")
        seen = "The server stepped after each client's upload, and not once on their mean."
        fix = "Gather all of a round's uploads first."
        for weighted in (True, False) if run.recipe.server_optimizer.slots else ():
            change = partial(_stepping_for_each, weighted)
            yield replace(known("server", change, "step-for-each-client", seen, fix), rare=True)
    bounds = [part for part in built_in_parts(aggregator) if isinstance(part, Clipping | Zeroing)]
    for part in bounds:
        yield from _about_bound(part)
    if not any(isinstance(part, Clipping) for part in bounds):
        unasked = fitted("server", _with_clipping, _clipped_unasked, _within_the_norms)
        yield replace(unasked, rare=True)


def _other_rule(base: Replay, run: Run) -> Guess | None:
    own = innermost(run.recipe.aggregator)
    clients = sum(bool(upload.weight) for upload in base.uploads)
    others: list[Aggregator] = [Mean()]
    if clients > 2:  # of fewer, the middle is the plain mean
        trimmed = {int(share * clients): TrimmedMean(share) for share in (0.4, 0.3, 0.25, 0.1, 0.2)}
        others += [Median(), *(it for cut, it in trimmed.items() if 0 < cut < (clients - 1) // 2)]

    def guess(other: Aggregator) -> Guess:
        seen = f"The deltas were combined by {short(other)}, not by {short(own)}."
        cause = Cause("other-aggregator", seen, "Check which aggregator the server is given.")
        change = partial(_replacing, own, other)
        return Guess(change(base.variant), cause, change)

    return closest(base, (guess(other) for other in others if other != own))


def _stepping_for_each(weighted: bool, variant: Variant) -> Variant:
    def edit(round: Round) -> Round:
        def server_half(current: Round, uploads: Iterable[Upload]) -> RoundResult:
            uploads = list(uploads)
            result = round.server_half(current, uploads)
            total = sum(map(current.weight_of, uploads))
            for upload in uploads:
                share = current.weight_of(upload) / total if weighted else 1.0
                state = server_step(current, share * upload.delta) or current.state
                weights = current.broadcast.objective.layout.pack(state.weights)
                current = replace(current.with_broadcast(weights=weights), state=state)
            return replace(result, state=replace(current.state, round=result.state.round))

        return replace(round, server_half=server_half)

    return variant.edited(edit)


def _about_bound(part: Clipping | Zeroing) -> Iterator[Question]:
    kind = f"update-{part.name}"
    without = partial(_replacing, part, part.inner)
    seen = f"The recipe's {part.name} of the clients' deltas had no effect."
    yield known("server", without, kind, seen, "Aggregate what it returns, not what it was given.")

    def with_bound(bound: float, variant: Variant) -> Variant:
        return _replacing(part, replace(part, norm=bound), variant)

    def cause(bound: float) -> Cause:
        seen = f"The bound for {part.name} the clients' deltas was {bound:.6g}, not the recipe's."
        return Cause(kind, seen, "Check the bound, and how it moves between rounds.")

    yield fitted("server", with_bound, cause, partial(_within_the_norms, order=part.norm_order))
    if isinstance(part.norm, AdaptiveNorm):
        yield Question(partial(_bound_reversed, part.name, part.norm), "server")
    if isinstance(part, Clipping):
        for treatment, what in _other_clippings():
            change = partial(_clipping_otherwise, part, treatment)
            yield known("server", change, kind, f"Clipping went wrong: {what}.", _CLIP)
        seen = "Clipping went wrong: the mean was clipped, and not each client's delta."
        yield known("server", partial(_clipping_the_mean, part), kind, seen, _CLIP)


def _other_clippings() -> Iterator[tuple[Callable[[float], Treatment], str]]:
    def by_factor(factor: Callable[[Array, float], float]) -> Callable[[float], Treatment]:
        return lambda bound: _of_delta(lambda delta: delta * factor(delta, bound))

    def each_array(bound: float) -> Treatment:
        def treatment(delta: Array, start: Array, layout: Layout) -> Array:
            delta = delta.copy()
            for view in layout.views(delta).values():
                view[...] = _shrunk(bound, view)
            return delta

        return treatment

    yield each_array, "each array of a delta was clipped by itself"
    yield (
        (lambda b: _of_weights(partial(_shrunk, b))),
        "the norm of the weights was clipped, not of their change",
    )
    yield (lambda b: _of_weights(lambda w: w.clip(-b, b))), "the weights' values were clipped"
    yield (
        (lambda b: _of_delta(lambda d: d.clip(-b, b))),
        "a delta's values were clipped, not its norm",
    )
    yield (
        by_factor(lambda d, b: b / (_norm(d) or b)),
        "short deltas were stretched to the bound too",
    )
    yield by_factor(lambda d, b: max(1, b / (_norm(d) or b))), "the factor is max(1, bound/norm)"
    yield by_factor(lambda d, b: min(1, b / (_norm(d) ** 2 or b))), "the norm was left squared"
    yield by_factor(lambda d, b: min(1, b / (_norm(d, 1) or b))), "the norm is L1, not Euclidean"


def _norm(array: Array, order: float = 2) -> float:
    return float(np.linalg.norm(array.ravel(), order))


def _shrunk(bound: float, array: Array) -> Array:
    return array * (bound / max(_norm(array), bound))


def _of_delta(function: Callable[[Array], Array]) -> Treatment:
    return lambda delta, start, layout: function(delta)


def _of_weights(function: Callable[[Array], Array]) -> Treatment:
    return lambda delta, start, layout: start - function(start - delta)


def _treating(treatment: Treatment, variant: Variant) -> Variant:
    def edit(round: Round) -> Round:
        def server_half(current: Round, uploads: Iterable[Upload]) -> RoundResult:
            layout = current.broadcast.objective.layout
            start = current.broadcast.weights[: layout.moving]
            treated = (replace(u, delta=treatment(u.delta, start, layout)) for u in uploads)
            return round.server_half(current, treated)

        return replace(round, server_half=server_half)

    return variant.edited(edit)


def _replacing(old: Aggregator, new: Aggregator, variant: Variant) -> Variant:
    def replaced(part: Aggregator) -> Aggregator:
        if part == old:
            return new
        is_wrapper = isinstance(part, Clipping | Zeroing)
        return replace(part, inner=replaced(part.inner)) if is_wrapper else part  # type: ignore[type-var,union-attr]

    return variant.with_recipe(aggregator=replaced(variant.recipe.aggregator))


def _clipping_otherwise(
    part: Clipping, treatment: Callable[[float], Treatment], variant: Variant
) -> Variant:
    return _treating(
        treatment(bound_of(part, variant.state.estimates)), _replacing(part, part.inner, variant)
    )


def _clipping_the_mean(part: Clipping, variant: Variant) -> Variant:
    def clip(estimates: Estimates, result: Aggregate) -> Aggregate:
        if result.delta is None:
            return result
        return result._replace(delta=_shrunk(bound_of(part, variant.state.estimates), result.delta))

    return _replacing(part, part.inner, variant).edited(partial(after_aggregating, clip))


def _with_clipping(bound: float, variant: Variant) -> Variant:
    return variant.with_recipe(aggregator=Clipping(bound, variant.recipe.aggregator))


def _clipped_unasked(bound: float) -> Cause:
    seen = f"Each client's delta was clipped to a norm of {bound:.6g}."
    fix = f"Remove that, or give the recipe aggregator=Clipping({bound:.6g})."
    return Cause("update-clipping", seen, fix)


def _within_the_norms(base: Replay, order: float = 2) -> list[float]:
    """Above the largest norm a bound does nothing, and a fit would have no slope to follow."""
    norms = sorted(norm for upload in base.uploads if (norm := _norm(upload.delta, order)) > 0)
    middles = {norms[0], norms[len(norms) // 2], norms[-1]} if norms else set()
    return [0.95 * norm for norm in sorted(middles)] + [0.5 * norm for norm in norms[:1]]


def _bound_reversed(name: str, norm: AdaptiveNorm, base: Replay, run: Run) -> Guess:
    """The estimate follows the share of norms above it, where that below it is due."""

    def reversed_move(before: float, after: float, rounds: int) -> float:
        drift = norm.learning_rate * rounds * (1 - 2 * norm.target_quantile)
        return before * before / after * math.exp(-drift)

    def change(estimates: Estimates, result: Aggregate) -> Aggregate:
        moved = reversed_move(estimates[name], result.estimates[name], 1)
        return result._replace(estimates={**result.estimates, name: moved})

    def lasting(variant: Variant) -> Variant:
        return variant.edited(partial(after_aggregating, change))

    state = base.variant.state
    due = state.estimates[name]
    used = reversed_move(run.start.estimates[name], due, run.index_of(base.variant))
    variant = replace(base.variant, state=replace(state, estimates={**state.estimates, name: used}))
    seen = (
        f"The adaptive bound for {name} follows the share of clients that exceeded it, and not the "
        f"share that did not, so it moves the wrong way: it is {used:.4g}, where {due:.4g} is due."
    )
    fix = "Count the clients whose norm is at most the bound (Andrew et al. 2021)."
    return Guess(lasting(variant), Cause(f"update-{name}", seen, fix), lasting)


def _as_bfloat16(array: Array) -> Array:
    bits = array.astype(np.float32).view(np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) & np.uint32(
        0xFFFF0000
    )
    return nearest.view(np.float32).astype(array.dtype)


ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "float16": lambda array: array.astype(np.float16).astype(array.dtype),
    "bfloat16": _as_bfloat16,
    "whole numbers": np.trunc,
}
