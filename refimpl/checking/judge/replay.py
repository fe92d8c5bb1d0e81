"""The verdict on one round: replay it on the reference, from the same weights, and compare."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from refimpl.backend import Cohort, RoundResult, State
from refimpl.batch_checks import check_batches, clients_of
from refimpl.checking.judge.attempt import Attempt, Target, attempt
from refimpl.checking.judge.comparison import TensorGap, worst_of
from refimpl.checking.judge.rounding import settle
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine.threads import one_blas_thread
from refimpl.files.weights import check_weights
from refimpl.weight_checks import check_state

Verdict = Literal["match", "mismatch", "inconclusive"]


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    tensors: tuple[TensorGap, ...]
    result: RoundResult  # the reference's, with any flips
    flips: int = 0  # ties that went the other way in the observed run
    reason: str | None = None  # why it is inconclusive

    @property
    def worst(self) -> TensorGap:
        return worst_of(self.tensors)


def judge_round(
    recipe: Recipe, state: State, cohort: Cohort, observed_weights: Any, *, strict: bool = True
) -> Judgement:
    """Whether a round from `state` on `cohort` could have ended at `observed_weights`.

    `strict` holds float64 to its fixed allowance, however sensitive the round is.
    """
    state, model = check_state(check_recipe(recipe), state), recipe.model
    clients = {
        client: list(check_batches(model, recipe.loss, client, batches))
        for client, batches in clients_of(cohort)
    }
    target = Target(check_weights(model, observed_weights), strict)
    with one_blas_thread, np.errstate(all="ignore"):  # what overflows shows as a gap
        return judgement_of(*settle(attempt(Variant(recipe, state, clients), target)))


def judgement_of(replay: Attempt, doubt: str | None = None) -> Judgement:
    verdict: Verdict = "inconclusive" if doubt else "match" if replay.fits else "mismatch"
    return Judgement(verdict, replay.gaps, replay.result, len(replay.flips), doubt)
