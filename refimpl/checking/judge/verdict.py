"""The verdict on one round: replay it on the reference, and compare all that was observed.

match          every value is within rounding of the replay
consistent     the run varies in ways that cannot be replayed, and passes tests against them
inconclusive   those tests could not even have caught a halved or doubled update
mismatch       something differs by more than rounding or that variation explains
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from refimpl.backend import Cohort, State
from refimpl.batch_checks import check_batches, clients_of
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.ensemble import Ensemble, History
from refimpl.checking.judge.gaps import TensorGap
from refimpl.checking.judge.noise.audit import Audit, audit_round
from refimpl.checking.judge.noise.mechanisms import mechanism_of
from refimpl.checking.judge.noise.recovery import recover
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.perturbation import Perturbation, has_dropout, server_magnifies_rounding
from refimpl.checking.judge.replay import Replay, Target, run_replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.aggregators import GaussianDP, innermost, is_noisy, without_noise
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.threads import engine_settings
from refimpl.weight_checks import check_state

Verdict = Literal["match", "consistent", "inconclusive", "mismatch"]
VERDICTS: tuple[Verdict, ...] = ("match", "consistent", "inconclusive", "mismatch")  # best first
PASSING = VERDICTS[:2]

ROUNDING = "rounding, which ReLU, max-pooling and adaptive optimizers can magnify"
MASKS = "Dropout's masks, which are not the reference's"
NOISE = "the aggregator's noise"
HIDDEN_NOISE = "the aggregator's noise, which the server's step hides"
_TO_SETTLE = {
    NOISE: "There are too few weights to measure the noise, and it drowns the clients' deltas. "
    "Record a round with a larger model, more clients or less noise.",
    HIDDEN_NOISE: "The noise cannot be worked back from an adaptive server's weights. Record its "
    "state after each round, as in trace.add(..., state=state), or a run with SGD on the server.",
    ROUNDING: "This round is so sensitive that rounding alone changes its update. Lower the "
    "learning rate or the number of local steps, or run both sides in float64.",
    MASKS: "Dropout's masks change this round's update too much. Record more examples in a "
    "round, or a round with Dropout's rate at 0 on both sides.",
}


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    replay: Replay
    differences: tuple[str, ...] = ()  # of a mismatch, the worst first
    ensemble: Ensemble | None = None  # whose tests decided, if the replay alone did not
    # The round passed only against other masks, though it seems to have drawn the reference's.
    suspicious: bool = False
    has_outside_evidence: bool = False  # for a mismatch, such as a cause or a recorded rate
    # Under a noisy aggregator: its audit, and the replay with the run's own noise put in.
    audit: Audit | None = None
    with_noise: Replay | None = None
    noise_is_hidden: bool = False

    @property
    def ok(self) -> bool:
        return self.verdict in PASSING

    @property
    def varies(self) -> str | None:
        """What could not be replayed."""
        if self.noise_is_hidden or self.audit:
            return NOISE if self.audit else HIDDEN_NOISE
        if not self.ensemble:
            return None
        return MASKS if self.ensemble.masks else ROUNDING

    @property
    def smallest_error(self) -> float | None:
        tests = self.audit or self.ensemble
        return tests.smallest_error if tests else None

    @property
    def reason(self) -> str | None:
        """Why it is inconclusive, and what would settle it."""
        return _TO_SETTLE[str(self.varies)] if self.verdict == "inconclusive" else None

    @property
    def differing(self) -> list[Quantity]:
        """What is off by more than rounding, and than any variation that was allowed for."""
        if self.noise_is_hidden:
            return []
        if self.audit and self.audit.failures:
            names = (failure.array for failure in self.audit.failures if failure.array)
            return [Quantity("weights", name) for name in dict.fromkeys(names)]
        if not self.ensemble:
            return [quantity for quantity, gap in self.replay.gaps.items() if not gap.ok]
        return list(dict.fromkeys(t.quantity for t in self.ensemble.failures if t.quantity))

    @property
    def weights_differ(self) -> bool:
        if self.noise_is_hidden or (self.audit and self.audit.failures):
            return not self.noise_is_hidden
        if not self.ensemble:
            return not self.replay.weights_match
        return any(test.of_weights for test in self.ensemble.failures)

    def as_mismatch(self, differences: Sequence[str] = ()) -> "Judgement":
        """For evidence from outside the judge. A suspicious round's masks then excuse nothing."""
        judgement = judge_exactly(self.replay) if self.suspicious and not differences else self
        return replace(
            judgement,
            verdict="mismatch",
            differences=(*judgement.differences, *differences),
            has_outside_evidence=True,
        )


def judge_round(
    recipe: Recipe, state: State, cohort: Cohort, observed: Observation, *, fixed: bool = False
) -> Judgement:
    """Whether a backend's round from `state` on `cohort` is the recipe's.

    Both backends draw the same Dropout masks, so masks excuse nothing here. `fixed` asks for the
    proof's fixed allowances.
    """
    clients = {
        client: list(check_batches(recipe.model, recipe.loss, client, batches))
        for client, batches in clients_of(cohort)
    }
    variant = Variant(recipe, check_state(recipe, state), clients)
    with engine_settings():
        uploads = list(variant.uploads()) if is_noisy(recipe.aggregator) else None
        replay = run_replay(variant, Target(observed, fixed), uploads)
        if missing := replay.expected.values.keys() - observed.values.keys():
            return Judgement("mismatch", replay, tuple(sorted(f"{q} is missing" for q in missing)))
        return judge(replay, same_masks=True)


def judge(replay: Replay, *, same_masks: bool = False, history: History | None = None) -> Judgement:
    """Unless `same_masks` is known, the observed run may have drawn Dropout masks of its own."""
    if has_noise(replay):
        return _judge_with_noise(replay.with_uploads(), same_masks, history)
    return _judge_plainly(replay, same_masks, history)


def has_noise(replay: Replay) -> bool:
    stepped = replay.delta is not None and not (replay.result.rejected or replay.contradictions)
    return stepped and is_noisy(replay.variant.recipe.aggregator)


def _judge_with_noise(replay: Replay, same_masks: bool, history: History | None) -> Judgement:
    if not (mechanism := mechanism_of(replay)).scales:  # no array is large enough to be quantized
        plain = replay.variant.with_recipe(
            aggregator=without_noise(replay.variant.recipe.aggregator)
        )
        return _judge_plainly(replace(replay, variant=plain), same_masks, history)
    if not (recovered := recover(replay)):
        if isinstance(innermost(replay.variant.recipe.aggregator), GaussianDP):
            return Judgement("inconclusive", replay, noise_is_hidden=True)
        return _judge_plainly(replay, same_masks, history)  # members then draw their own rounding

    masks = has_dropout(replay.variant) and not same_masks
    audit, with_noise = audit_round(replay, mechanism, recovered, masks)
    if audit.failures:
        differences = tuple(dict.fromkeys(failure.sentence for failure in audit.failures))
        return Judgement("mismatch", replay, differences, audit=audit, with_noise=with_noise)
    rest = _judge_plainly(with_noise, same_masks, history)
    verdict: Verdict = (
        "consistent" if audit.evidence.is_conclusive(audit.surprise) else "inconclusive"
    )
    verdict = "mismatch" if rest.verdict == "mismatch" else verdict
    return replace(rest, verdict=verdict, audit=audit, with_noise=with_noise)


def _judge_plainly(replay: Replay, same_masks: bool, history: History | None) -> Judgement:
    can_vary = replay.variant.trains or server_magnifies_rounding(replay.variant)
    if replay.matches or replay.contradictions or not can_vary:
        return judge_exactly(replay)
    if same_masks or not has_dropout(replay.variant):
        return _judge_by(Ensemble(replay, False, history))

    if not _drew_the_same_masks(replay):
        return _judge_by(Ensemble(replay, True, history))
    if (judgement := _judge_by(Ensemble(replay, False, history))).ok:
        return judgement
    # TFF's iterator loop draws the reference's masks for some batches only, so that is no proof.
    return replace(_judge_by(Ensemble(replay, True, history)), suspicious=True)


def _drew_the_same_masks(replay: Replay) -> bool:
    other = Perturbation(0, masks=True).apply(replay.variant)
    weights = other.finish(other.uploads()).state.weights
    ours = replay.result.state.weights
    observed = replay.target.observed.weights
    ratios = [
        np.linalg.norm(observed[name] - w) / np.linalg.norm(weights[name] - w)
        for name, w in ours.items()
        if not np.array_equal(weights[name], w)
    ]
    return bool(ratios and np.median(ratios) < tolerances.SAME_MASKS)


def judge_exactly(replay: Replay) -> Judgement:
    """A match or a mismatch, with no allowance for variation."""
    beyond = sorted(
        (pair for pair in replay.gaps.items() if not pair[1].ok), key=lambda pair: -pair[1].excess
    )
    differences = [*replay.contradictions.values(), *(_gap_sentence(*pair) for pair in beyond)]
    return Judgement("mismatch" if differences else "match", replay, tuple(differences))


def worst_verdict(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=VERDICTS.index)


def _judge_by(ensemble: Ensemble) -> Judgement:
    replay = ensemble.replay
    if failures := ensemble.failures:
        differences = dict.fromkeys(
            _gap_sentence(test.quantity, replay.gaps[test.quantity])
            if test.quantity and not ensemble.masks
            else f"the round differs {test.name}"
            for test in failures
        )
        return Judgement("mismatch", replay, tuple(differences), ensemble)
    # A round whose weights all match leaves no doubt about its update.
    conclusive = replay.weights_match or ensemble.is_conclusive
    return Judgement("consistent" if conclusive else "inconclusive", replay, (), ensemble)


def _gap_sentence(quantity: Quantity, gap: TensorGap) -> str:
    return f"{quantity} is off by {gap.gap:.2g}"
