"""Mistakes on the server. Each can be tried without training the clients again."""

from collections.abc import Hashable, Iterable
from dataclasses import replace

from refimpl.checking.check import thresholds
from refimpl.checking.check.causes.fitting import (
    Guess,
    Mistake,
    closest,
    coefficients,
    fit_number,
    same_number,
)
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.descriptions.aggregators import users_rule
from refimpl.engine.schedules import rate_at
from refimpl.text import listing
from refimpl.weights import Array

_TRIED_AT_EACH_END = 8  # of the cohort, where slices and loops lose clients


def weights_in_mean(replay: Replay) -> dict[Hashable, float]:
    return {upload.client: replay.variant.weight_of(upload) for upload in replay.uploads}


def unweighted_mean(base: Replay, run: Run) -> Guess | None:
    """Or the reverse, where the recipe asks for equal weights."""
    if base.variant.recipe.weighting != "examples":
        seen = "The server weighted the clients by their examples, where the recipe weights alike."
        fix = 'Take the plain mean, or give the recipe weighting="examples".'
        shares = {u.client: float(u.metrics["num_examples"]) for u in base.uploads}
        return Guess(replace(base.variant, shares=shares), Cause("weighted-by-examples", seen, fix))
    seen = "Every client counted the same, whatever its number of examples."
    fix = (
        "Weight each client by its examples, as in tff.federated_mean(deltas, weight=counts). "
        'If a plain mean is meant, give the recipe weighting="uniform".'
    )
    variant = replace(base.variant, shares=dict.fromkeys(base.variant.cohort, 1.0))
    return Guess(variant, Cause("unweighted-mean", seen, fix))


def weighted_by_batches(base: Replay, run: Run) -> Guess | None:
    shares = {client: float(len(batches)) for client, batches in base.variant.cohort.items()}
    seen = "Each client counted by its number of batches."
    fix = "Add up the rows of each batch, len(y); the length of a batched dataset counts batches."
    return Guess(replace(base.variant, shares=shares), Cause("weighted-by-batches", seen, fix))


def client_dropped(base: Replay, run: Run) -> Guess | None:
    shares = weights_in_mean(base)

    def without(clients: list[Hashable]) -> Guess:
        seen = f"The mean left out client {listing(clients)}, and was taken over the others."
        fix = "Look for a slice, a zip or a filter that loses it, or an error that is swallowed."
        variant = replace(base.variant, shares=shares | dict.fromkeys(clients, 0.0))
        return Guess(variant, Cause("client-dropped", seen, fix))

    ratios = _ratios(base)
    faint = [
        client
        for client, ratio in ratios.items()
        if ratio < thresholds.LEFT_OUT * max(ratios.values())
    ]
    groups = [[client] for client in _to_try(base, faint[:1], bool(ratios))]
    if len(faint) > 1:
        groups.append(faint)
    return closest(base, map(without, groups))


def one_client_wins(base: Replay, run: Run) -> Guess | None:
    def alone(client: Hashable) -> Guess:
        seen = f"Only client {client} counted: the others' deltas were lost."
        fix = (
            "Add each client's result to a sum instead of overwriting it, and copy its weights "
            "before the next client trains."
        )
        variant = replace(
            base.variant, shares=dict.fromkeys(base.variant.cohort, 0.0) | {client: 1.0}
        )
        return Guess(variant, Cause("one-client-wins", seen, fix))

    ratios = _ratios(base)
    return closest(
        base, map(alone, _to_try(base, sorted(ratios, key=ratios.__getitem__)[-1:], bool(ratios)))
    )


def _ratios(base: Replay) -> dict[Hashable, float]:
    shares = weights_in_mean(base)
    fitted = coefficients(base) or {}
    return {client: abs(c) / shares[client] for client, c in fitted.items() if shares[client]}


def _to_try(base: Replay, likeliest: list[Hashable], fitted: bool) -> Iterable[Hashable]:
    """Where no coefficients could be `fitted` to point at a client, each is simply tried."""
    counted = [client for client, share in weights_in_mean(base).items() if share]
    # A user's own rule, such as Krum, may refuse a smaller cohort than the run ever gave it.
    if len(counted) < 2 or users_rule(base.variant.recipe.aggregator):
        return []
    if fitted:
        return likeliest
    return dict.fromkeys([*counted[:_TRIED_AT_EACH_END], *counted[-_TRIED_AT_EACH_END:]])


def server_state_lost(base: Replay, run: Run) -> Guess | None:
    fresh = run.fresh.server_optimizer
    if not (fresh.slots and base.variant.state.server_optimizer.steps):
        return None
    seen = "The server's optimizer started afresh, without what earlier rounds had put in it."
    fix = "Create it once, keep its state in the server's state, and pass that to the next round."
    on_schedule = base.variant.edited(
        lambda round: replace(round, state=replace(round.state, server_optimizer=fresh))
    )
    restarted = on_schedule.with_server_rate(rate_at(run.recipe.server_optimizer.learning_rate, 0))
    cause = Cause("server-state-lost", seen, fix)
    return closest(base, [Guess(restarted, cause), Guess(on_schedule, cause)])


def mean_scaled(base: Replay, run: Run) -> Guess | None:
    def residual(scale: float) -> Array:
        return base.residual(replace(base.variant, delta_scale=scale).finish(base.uploads))

    shares = [share for share in weights_in_mean(base).values() if share]
    hints = {
        -1.0: "The sign is wrong: a delta is start minus end, and is subtracted.",
        sum(shares): "The weighted sum was never divided by the sum of the weights.",
        len(shares): "That is the number of clients: the sum was not divided by it.",
        1 / (len(shares) or 1): "That is one over the number of clients: it was divided twice.",
        sum(shares) / (len(shares) or 1): "It was divided by the clients, not by their examples.",
    }
    scales = [*hints, fit_number(residual, [1.0, 0.5], positive=False)]

    def scaled(scale: float) -> Guess:
        familiar = (k for k in hints if same_number(k, scale))
        hint = hints.get(next(familiar, 0.0))
        seen = f"The clients' proportions are right, but the mean is multiplied by {scale:.6g}."
        fix = hint or "Check the mean's divisor, and the server's and the clients' learning rates."
        return Guess(replace(base.variant, delta_scale=scale), Cause("update-scaled", seen, fix))

    best = closest(base, (scaled(scale) for scale in scales if scale))
    return None if not best or same_number(best.variant.delta_scale, 1.0) else best


KNOWN: list[Mistake] = [
    unweighted_mean,
    weighted_by_batches,
    one_client_wins,
    client_dropped,
    server_state_lost,
]
