"""Where did each client start, and what did it carry over from an earlier client or round?"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.checking.check.causes.questions import OPTIMIZER_OF, Guess, Question, known
from refimpl.checking.check.causes.steps import epoch_lengths, has_epochs
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.recipes import FedAvg, FedProx
from refimpl.engine.fedavg import Broadcast, LocalStep, Round, Upload

PASS_THE_WEIGHTS_ON = (
    "Check that the clients' steps change the weights that they upload, that the server's step is "
    "stored, and that the next round starts from it."
)
_LOAD = "Load a copy of the server's latest weights before every client, in every round."

Memory = dict[Hashable, Any]  # what was left behind, by its owner
Owner = Callable[[Round, Hashable], Hashable]
Carry = Callable[[Memory, Owner, Round], Round]


@dataclass(frozen=True)
class _Scope:
    """Which trainings share what one of them leaves behind."""

    owner: Owner
    words: str
    across_rounds: bool


_ONE_CLIENT = _Scope(lambda round, client: (round.state.round, client), "batch to batch", False)
_ONE_ROUND = _Scope(lambda round, client: round.state.round, "each client to the next", False)
_OWN = _Scope(lambda round, client: client, "a client's last round to its next", True)
_ALL = _Scope(lambda round, client: None, "each client to the next, through all rounds", True)


def questions(run: Run) -> Iterator[Question]:
    recipe = run.recipe
    if not recipe.client_optimizer:
        return

    def carried(carry: Carry, scope: _Scope, kind: str, seen: str, fix: str) -> Question:
        cause = Cause(kind, seen.format(scope.words), fix)
        return Question(partial(_ask, carry, scope, cause), "clients")

    chained = "Each client started from the weights at which the one before it had ended."
    own = "Each client went on from its own last weights, and ignored the server's."
    for from_server in (True, False):
        weights = partial(_carrying_weights, from_server, False)
        yield carried(weights, _ONE_ROUND, "clients-chained", chained, _LOAD)
        yield carried(
            weights, _ALL, "clients-chained", f"{chained} None loads the server's.", _LOAD
        )
        yield carried(weights, _OWN, "broadcast-ignored", own, _LOAD)
    yield Question(_one_shared_model, "clients")
    for from_first in (True, False):
        for who in ("round", "weights", "delta"):
            yield Question(partial(_stale_start, from_first, who), "clients")
    if any(parameter.role == "statistic" for parameter in recipe.moving):
        yield Question(_fresh_statistics, "clients")
        seen = "BatchNorm's statistics are not loaded from the server, and run on from {}."
        for scope in (_ONE_ROUND, _ALL, _OWN):
            statistics = partial(_carrying_weights, True, True)
            yield carried(statistics, scope, "broadcast-ignored", seen, "Load all the arrays.")
    if not isinstance(recipe, FedAvg | FedProx):
        return
    fix = "Clear them before each batch."
    seen = "The gradients are never set back to zero, and add up from {}."
    for scope in (_ONE_CLIENT, _ONE_ROUND, _ALL, _OWN):
        yield carried(_carrying_gradients, scope, "gradients-accumulate", seen, fix)
    if has_epochs(run):
        seen = "The gradients are set back to zero only once an epoch, and add up within it."
        yield known("clients", _accumulating_in_epochs, "gradients-accumulate", seen, fix)
    seen = "The clients' optimizer is not made anew, and its state runs on from {}."
    fix = "Make a new optimizer, or reset its variables, for every client in every round."
    for scope in (_OWN, _ALL, _ONE_ROUND) if recipe.client_optimizer.slots else ():
        # The kept slots are those of the recipe's optimizer, and would not fit another.
        kept = carried(_carrying_the_optimizer, scope, "optimizer-state-kept", seen, fix)
        yield replace(kept, subject=OPTIMIZER_OF["clients"])
    # Momentum that is lost at every batch is simply no momentum.
    units = ["batch"] * recipe.client_optimizer.adaptive + ["epoch"] * has_epochs(run)
    for unit in units if recipe.client_optimizer.slots else ():
        seen = f"The clients' optimizer is made anew for every {unit}, and loses its state."
        change = partial(_with_new_optimizers, unit)
        yield known(
            "clients", change, "optimizer-state-lost", seen, "Make it once for each client."
        )


def _ask(carry: Carry, scope: _Scope, cause: Cause, base: Replay, run: Run) -> Guess | None:
    index = run.index_of(base.variant)
    if scope is _OWN and not index:
        return None
    # What the earlier rounds left comes from replaying them, each only once.
    done, memory = run.memories.get((carry, scope), (0, {}))
    for earlier in range(done, index) if scope.across_rounds else ():
        variant = base.variant.in_round(run.variant(earlier))
        list(variant.edited(partial(carry, memory, scope.owner), in_turn=True).uploads())
    run.memories[carry, scope] = max(done, index), memory

    def edit(round: Round) -> Round:
        return carry(dict(memory), scope.owner, round)

    return Guess(base.variant.edited(edit, in_turn=True), cause)


def _one_shared_model(base: Replay, run: Run) -> Guess | None:
    """Any mean of one array with itself is that array."""
    if len(clients := list(base.variant.cohort)) < 2:
        return None
    seen = (
        "The clients trained one set of weights in turn, and the last one's became the server's. "
        "So it goes when all of them change the same arrays in place."
    )
    cause = Cause("clients-chained", seen, _LOAD)
    chained = _ask(_FROM_THE_LAST_CLIENT, _ONE_ROUND, cause, base, run)
    assert chained
    shares = dict.fromkeys(clients, 0.0) | {clients[-1]: 1.0}
    return Guess(replace(chained.variant, shares=shares), cause)


def _starting_from(
    start: Callable[[Broadcast, Hashable], Any], from_server: bool, round: Round
) -> Round:
    """A client's delta is then taken from the server's weights, or from its own start."""

    def client_half(sent: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
        w = start(sent, client)
        upload = round.client_half(replace(sent, weights=w), client, batches)
        if not from_server:
            return upload
        return replace(upload, delta=upload.delta + (sent.weights - w)[: len(upload.delta)])

    return replace(round, client_half=client_half)


def _carrying_weights(
    from_server: bool, statistics_only: bool, memory: Memory, owner: Owner, round: Round
) -> Round:
    part = slice(round.broadcast.objective.layout.trainable if statistics_only else 0, None)

    def start(sent: Broadcast, client: Hashable) -> Any:
        w = sent.weights.copy()
        w[part] = memory.get(owner(round, client), w)[part]
        return w

    def remembering(sent: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
        upload = round.client_half(sent, client, batches)
        end = memory[owner(round, client)] = sent.weights.copy()
        end[: len(upload.delta)] -= upload.delta
        return upload

    return _starting_from(start, from_server, replace(round, client_half=remembering))


_FROM_THE_LAST_CLIENT = partial(_carrying_weights, True, False)


def _carrying_gradients(memory: Memory, owner: Owner, round: Round) -> Round:
    part = slice(round.broadcast.objective.layout.trainable)

    def accumulate(step: LocalStep) -> None:
        step.gradient[part] += memory.get(owner(round, step.client), 0)
        memory[owner(round, step.client)] = np.array(step.gradient[part])

    return round.with_hook(accumulate)


def _accumulating_in_epochs(variant: Variant) -> Variant:
    lengths = epoch_lengths(variant)

    def edit(round: Round) -> Round:
        memory: Memory = {}

        def forget(step: LocalStep) -> None:
            if step.index % lengths[step.client] == 0:
                memory.clear()

        return _carrying_gradients(memory, _ALL.owner, round.with_hook(forget))

    return variant.edited(edit, in_turn=True)


def _carrying_the_optimizer(memory: Memory, owner: Owner, round: Round) -> Round:
    def keep(step: LocalStep) -> None:
        key = owner(round, step.client)
        if step.index == 0 and key in memory:
            step.optimizer_state = memory[key].copy()
        # The step that follows changes these slots in place.
        memory[key] = step.optimizer_state._replace(steps=step.optimizer_state.steps + 1)

    return round.with_hook(keep)


def _with_new_optimizers(unit: str, variant: Variant) -> Variant:
    lengths = epoch_lengths(variant) if unit == "epoch" else {}

    def renew(step: LocalStep) -> None:
        if step.index % lengths.get(step.client, 1) == 0:
            step.optimizer_state = step.broadcast.optimizer.initialize()

    return variant.edited(lambda round: round.with_hook(renew))


def _fresh_statistics(base: Replay, run: Run) -> Guess:
    variant = base.variant
    w = variant.round.broadcast.weights.copy()
    part = slice(variant.layout.trainable, variant.layout.moving)
    w[part] = variant.layout.pack(run.weights(0))[part]
    seen = "BatchNorm's statistics are not loaded from the server, and start afresh in every round."
    variant = variant.edited(partial(_starting_from, lambda sent, client: w, True))
    return Guess(variant, Cause("broadcast-ignored", seen, "Load all the arrays."))


def _stale_start(from_first: bool, who: str, base: Replay, run: Run) -> Guess | None:
    """The whole "round" starts over, or only the clients, who send their "weights" or "delta"."""
    index = run.index_of(base.variant)
    if not index or (who == "round" and run.half):
        return None
    stale = run.weights(0 if from_first else index - 1)
    origin = "the initial weights" if from_first else "the weights of the round before"
    variant: Variant = base.variant
    if who == "round":
        seen = f"The round started again from {origin}, so no progress adds up."
        variant = replace(variant, state=replace(variant.state, weights=stale))
        return Guess(variant, Cause("weights-not-moving", seen, PASS_THE_WEIGHTS_ON))
    w = variant.layout.pack(stale)
    variant = variant.edited(partial(_starting_from, lambda sent, client: w, who == "weights"))
    seen = f"The clients started from {origin}, and not from the server's latest."
    return Guess(variant, Cause("broadcast-ignored", seen, _LOAD))
