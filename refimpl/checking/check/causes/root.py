"""The round that the search starts from, and how near an answer comes to closing its gap."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from refimpl.checking.check import thresholds
from refimpl.checking.check.causes.budget import Budget
from refimpl.checking.check.causes.explanation import Explanation
from refimpl.checking.check.causes.questions import Guess, with_result
from refimpl.checking.check.run import Half
from refimpl.checking.judge.ensemble import Ensemble
from refimpl.checking.judge.replay import Replay, run_replay
from refimpl.checking.judge.statistics import NO_DROPOUT
from refimpl.checking.judge.variant import Variant
from refimpl.checking.judge.verdict import Judgement
from refimpl.descriptions.optimizers import SGD
from refimpl.engine.fedavg import Upload
from refimpl.text import listing
from refimpl.weights import Array


@dataclass(frozen=True)
class Root:
    """The recipe's own round, which does not give the observed weights."""

    replay: Replay
    ensemble: Ensemble | None
    # The run drew masks of its own, so the replay has each client's mean delta over many masks.
    other_masks: bool
    # Arrays that the round moved, and that are right, while others are wrong.
    right_arrays: Mapping[str, Array] = field(default_factory=dict)
    noisy: int = 0  # how many weights have an aggregator's noise, which no answer can remove

    def distance(self, explanation: Explanation) -> float:
        if "plain" not in explanation.distances:
            explanation.distances["plain"] = self.replay.distance(explanation.replay.result)
        return explanation.distances["plain"]

    @cached_property
    def gap(self) -> float:
        return self.replay.distance()

    @cached_property
    def wrong(self) -> int:
        """How many weights are."""
        return np.count_nonzero(abs(self.replay.residual()) > 1)

    def is_nearly_closed(self, explanation: Explanation) -> bool:
        if self.noisy:
            chance = thresholds.NOISE_LEFT * (2 * self.noisy) ** 0.5
            before, after = (it**2 - self.noisy for it in (self.gap, self.distance(explanation)))
            return (
                after
                < max(chance, thresholds.NEARLY_CLOSES**2 * before)
                < thresholds.NEARLY_CLOSES * before
            )
        if (left := self.distance(explanation) / self.gap) < thresholds.NEARLY_CLOSES:
            return True
        if not left < 1:
            return False
        still_wrong = np.count_nonzero(abs(self.replay.residual(explanation.replay.result)) > 1)
        return still_wrong <= thresholds.FEW_LEFT * self.wrong

    def is_exact(self, explanation: Explanation) -> bool:
        """Under an adaptive optimizer, an answer can widen allowances until they hide the gap."""
        if not (self.is_nearly_closed(explanation) and explanation.exact):
            return False
        widths = np.nan_to_num(explanation.replay.unit / self.replay.unit)
        as_wide = np.sqrt(np.mean(widths**2)) <= thresholds.AS_WIDE
        return bool(as_wide or self.distance(explanation) < thresholds.CLOSES * self.gap)

    def distance_at_any_scale(self, explanation: Explanation) -> float:
        """What is left once the update is stretched to fit, as a mistake on the server could."""
        if "at any scale" not in explanation.distances:
            root = self.replay
            residual = root.residual(explanation.replay.result)
            update: Array = root.update + root.residual() - residual
            left = np.linalg.norm(residual - update * (residual @ update) / (update @ update))
            explanation.distances["at any scale"] = float(np.nan_to_num(left, nan=np.inf))
        return explanation.distances["at any scale"]

    def accepts(self, explanation: Explanation) -> bool:
        """A cheap forecast of the judge's verdict, by the ensemble of the recipe's own round."""
        # With enough freedom, something always passes. That must nearly close the gap instead.
        is_free = explanation.is_rare or len(explanation.causes) > 1
        if not self.ensemble or is_free:
            return False
        if self.distance(explanation) > thresholds.AS_CLOSE * self.gap:
            return False
        return self.ensemble.strain(explanation.left_over_at(self.replay)) <= 1

    def suspects(self) -> Iterator[Root]:
        """For a mistake in one client alone: the root with the others held as they are."""
        replay = self.replay
        has_several = len(replay.uploads) > 1 and not replay.variant.kept
        if self.other_masks or not has_several or replay.delta is None:
            return
        unit = replay.unit[: len(replay.delta)]
        gap = replay.residual()[: len(unit)]

        def leaning(upload: Upload) -> float:
            delta = upload.delta / unit
            return float(abs(gap @ delta) / (np.linalg.norm(delta) or 1))

        for suspect in sorted(replay.uploads, key=leaning, reverse=True)[: thresholds.SUSPECTS]:
            yield self.holding_all_but([suspect.client])

    def holding_all_but(self, clients: Collection[Hashable]) -> Root:
        replay = self.replay
        kept = {upload.client: upload for upload in replay.uploads if upload.client not in clients}
        return replace(self, replay=replace(replay, variant=replace(replay.variant, kept=kept)))

    def replayed(self, variant: Variant, half: Half, before: Replay) -> Replay:
        if half == "server":
            return run_replay(variant, before.target, before.uploads)
        uploads = list(variant.uploads())
        replay = run_replay(variant, before.target, uploads)
        if variant.cohort is before.variant.cohort:
            return replay
        # A client that trains on other batches may still send the count that was meant.
        counts = {upload.client: before.variant.weight_of(upload) for upload in before.uploads}
        other = run_replay(replace(variant, shares=counts), before.target, uploads)
        return other if before.distance(other.result) <= before.distance(replay.result) else replay

    def confined(self, replay: Replay, guess: Guess, half: Half) -> tuple[Replay, Guess]:
        """A mistake on the server may be in some arrays only, and one on the clients in some."""
        variant = replay.variant
        only = None
        right = self.right_arrays if half == "server" else {}
        if right and not all(gap.ok for gap in replay.weight_gaps if gap.name in right):
            variant = with_result(lambda _: dict(self.right_arrays), variant)
            replay = run_replay(variant, replay.target, replay.uploads)
            only = listing([n for n in variant.state.weights.names if n not in self.right_arrays])
        elif half == "clients" and variant.kept and not variant.in_turn:
            only = "client " + listing([c for c in variant.cohort if c not in variant.kept])
        if not only or " That shows only in " in guess.cause.evidence:
            return replay, guess
        evidence = f"{guess.cause.evidence} That shows only in {only}."
        return replay, replace(guess, cause=replace(guess.cause, evidence=evidence))


def make_root(judgement: Judgement, budget: Budget) -> Root:
    """With the weights as the only target, and in float64 with room for float32 settings."""
    replay = judgement.replay
    ensemble = judgement.ensemble
    budget.charge_for(ensemble)
    failed = {statistic.name for statistic in ensemble.failures} if ensemble else set()
    is_dropout_off = (
        NO_DROPOUT in failed if replay.variant.recipe.model.layers else failed == {NO_DROPOUT}
    )
    if judgement.suspicious or is_dropout_off:
        ensemble = None  # other masks are not what sets this round apart
    other_masks = bool(ensemble and ensemble.masks)
    variant = replay.variant
    if variant.recipe.model.dtype == "float64":
        adaptive = variant.recipe.adaptive
        slack = thresholds.FLOAT32_SETTINGS_ADAPTIVE if adaptive else thresholds.FLOAT32_SETTINGS
        variant = replace(variant, slack=slack)

    # Where deltas were recorded, the clients that were right need not be trained again.
    deltas = [(q.owner, gap.ok) for q, gap in replay.gaps.items() if q.kind == "delta"]
    right = {client for client, _ in deltas} - {client for client, ok in deltas if not ok}
    if right != set(variant.cohort):
        variant = replace(variant, kept={u.client: u for u in replay.uploads if u.client in right})

    moved = [gap for gap in replay.weight_gaps if gap.update > thresholds.MOVED * gap.allowance]
    right_arrays = {gap.name: replay.result.state.weights[gap.name] for gap in moved if gap.ok}
    if replay.weights_match:
        right_arrays = {}
    spread: dict[str, Array | float] = dict(ensemble.spread_of_each if ensemble else {})
    noisy = 0
    if judgement.audit and judgement.audit.failures:
        noisy = judgement.audit.evidence.size.count
        optimizer = variant.recipe.server_optimizer
        gain = replay.result.server_learning_rate
        gain *= (
            1 + (optimizer.momentum or 0)
            if isinstance(optimizer, SGD) and optimizer.nesterov
            else 1
        )
        spread |= {name: gain * scale for name, scale in judgement.audit.scales.items()}
    target = replace(
        replay.target,
        observed=replay.target.observed.weights_alone(),
        fixed=False,
        earlier_errors=replay.mean_errors,  # an answer that shrinks the deltas keeps their errors
        spread=spread | dict.fromkeys(right_arrays, np.inf),
    )
    uploads = ensemble.centre.uploads if ensemble and other_masks else replay.uploads
    root = run_replay(variant.edited(budget.counted), target, uploads)
    return Root(root, ensemble, other_masks, right_arrays, noisy)
