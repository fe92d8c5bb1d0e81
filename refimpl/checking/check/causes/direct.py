"""Mistakes that show directly in what was recorded, and need no search."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from refimpl.checking.check import thresholds
from refimpl.checking.check.causes.carried import PASS_THE_WEIGHTS_ON
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.gaps import TensorGap, peak, tensor_gap
from refimpl.checking.judge.replay import Replay, run_replay
from refimpl.checking.judge.verdict import Judgement
from refimpl.engine.initial_weights import initial_weights
from refimpl.text import listing
from refimpl.weights import Weights

_WARM_START = "Load them before the first round, and after anything that initializes the model."
_INVERSIONS = 12
MISRECORDED = "misrecorded"


def non_finite(weights: Weights) -> Cause | None:
    if not (names := [name for name, array in weights.items() if not np.isfinite(array).all()]):
        return None
    fix = (
        "Leave out a client whose delta is not finite, and reject a round whose mean is not. "
        "refimpl.doctor finds the first batch and layer that overflow."
    )
    return Cause("non-finite", f"There is NaN or Inf in {listing(names)}.", fix)


def not_moving(run: Run, replay: Replay) -> Cause | None:
    if replay.weights_match:
        return None
    index = run.index_of(replay.variant)
    after = replay.target.observed.weights
    for earlier in dict.fromkeys([*range(index, -1, -1)[: thresholds.PAST_ROUNDS], 0]):
        if all(map(_same, after, run.weights(earlier))):
            origin = f"that round {run.trace.first_round + earlier - 1} had returned"
            origin = "that it was given" if earlier == index else origin
            origin = "that the run began with" if earlier == 0 < index else origin
            who = "Each client" if run.half == "clients" else "The round"
            seen = f"{who} returned the very weights {origin}."
            return Cause("weights-not-moving", seen, PASS_THE_WEIGHTS_ON)
    return None


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    """A mean of equal arrays is rounded too."""
    ulps = thresholds.UNMOVED_ULPS * float(np.finfo(first.dtype).eps)
    return all(
        np.allclose(a, b, ulps, 0) for a, b in [(first.flat[0], second.flat[0]), (first, second)]
    )


def statistics_left_behind(replay: Replay) -> Cause | None:
    before = replay.variant.state.weights
    names = [parameter.name for parameter in replay.variant.recipe.model.with_role("statistic")]
    if all(gap.ok for gap in replay.weight_gaps if gap.name in names):
        return None
    if not all(
        np.array_equal(before[name], replay.target.observed.weights[name]) for name in names
    ):
        return None
    seen = f"BatchNorm's statistics never came back from the clients: {listing(names)}."
    fix = (
        "Upload and average them with the other weights, or the model is evaluated with stale "
        'ones. To accept it, give the recipe statistics="frozen".'
    )
    return Cause("statistics-left-behind", seen, fix)


def frozen_arrays_moved(replay: Replay) -> Cause | None:
    moving = {parameter.name for parameter in replay.variant.recipe.moving}
    if not (names := [g.name for g in replay.weight_gaps if not g.ok and g.name not in moving]):
        return None
    seen = f"The run changed {listing(names)}, which the recipe never does."
    fix = (
        "Freeze the same arrays in both. If they are BatchNorm's statistics and the model is an "
        "ExternalModel, return them from the gradient function, in a BatchResult."
    )
    return Cause("frozen-arrays-moved", seen, fix)


def without_consequences(causes: list[tuple[int, Cause]]) -> list[tuple[int, Cause]]:
    """BatchNorm in inference mode has no statistics to leave behind."""
    if not any(cause.kind == "batch-norm-in-inference" for _, cause in causes):
        return causes
    return [pair for pair in causes if pair[1].kind != "statistics-left-behind"]


def figures_misrecorded(differences: Sequence[str]) -> Cause:
    seen = f"The weights pass as the recipe's, but by the trace {'; '.join(differences)}."
    fix = "Record the value that the round really used. If that is the recorded one, it is ignored."
    return Cause(MISRECORDED, seen, fix)


def deltas_misrecorded(judgement: Judgement) -> Cause:
    clients = list(dict.fromkeys(quantity.owner for quantity in judgement.differing))
    seen = (
        f"The weights follow the recipe, but the delta that was recorded for client "
        f"{listing(clients)} is not the one that its batches give."
    )
    fix = (
        "Record start minus end, in cohort order, before any clipping or weighting, and from a "
        "copy if the arrays are used again."
    )
    return Cause(MISRECORDED, seen, fix)


def start_gaps(supplied: Weights, recorded: Weights) -> list[TensorGap]:
    """The tensors that differ by more than a cast to float32 could cause."""
    gaps = (
        tensor_gap(name, w, recorded[name], tolerances.FLOAT32_ULP * peak(w) + 1e-300, 0.0)
        for name, w in supplied.map(lambda array: array.astype(np.float64)).items()
    )
    return [gap for gap in gaps if not gap.ok]


def start_differs(gaps: list[TensorGap]) -> Cause:
    seen = (
        f"The run began with other weights than those supplied, in "
        f"{listing([gap.name for gap in gaps])}. refimpl.diff says how they differ."
    )
    return Cause("start-weights-lost", seen, _WARM_START)


def started_elsewhere(root: Replay, next_round_passes: bool) -> Cause | None:
    """For a first round that leaps from the trace's initial weights to unrelated ones.

    Some start leads to any weights, so finding one proves little. It must also have the values
    that the model's initializers fix, or else the next round must be right.
    """
    model = root.variant.recipe.model
    before = root.variant.state.weights
    observed = root.target.observed.weights
    fresh = initial_weights(model, root.variant.recipe.seed)
    size = np.linalg.norm(root.in_allowances(before, before.map(np.zeros_like)))
    # Beside weights that start at zero, any gap would be a leap.
    if root.distance() < thresholds.LEAP * max(size, np.linalg.norm(root.update)):
        return None
    fixed = [p.name for p in model.parameters if getattr(p.initializer, "seed", 0) is not None]
    for held in (fresh.names, fixed, []) if model.layers else [[]]:
        if not held and not next_round_passes:
            continue
        start = Weights((name, (fresh if name in held else observed)[name]) for name in fresh.names)
        if _leads_there(root, start, held):
            origin = "freshly initialized" if held else "other"
            seen = f"The round started from {origin} weights, not from the trace's initial ones."
            return Cause("start-weights-lost", seen, _WARM_START)
    return None


def _leads_there(root: Replay, start: Weights, held: list[str]) -> bool:
    """Runs the round backwards, by correcting the free tensors of `start` for each miss."""
    variant = root.variant
    observed = root.target.observed.weights
    whole = _squared(root, start.names)
    for _ in range(1 if len(held) == len(start) else _INVERSIONS):
        replay = run_replay(
            replace(variant, state=replace(variant.state, weights=start)), root.target
        )
        largest = max(gap.update for gap in replay.weight_gaps)
        if all(gap.ok or gap.gap < thresholds.INVERTED * largest for gap in replay.weight_gaps):
            return True
        # Adam's step is all but a sign, which cannot be run backwards; then the leap must do.
        leap, left = (_squared(it, held or start.names) for it in (root, replay))
        if (
            left < thresholds.INVERTED**2 * leap
            and _squared(replay, start.names) < (2 * thresholds.INVERTED) ** 2 * whole
        ):
            return True
        end = replay.result.state.weights
        start = Weights(
            (name, w if name in held else w + (observed[name] - end[name]))
            for name, w in start.items()
        )
    return False


def _squared(replay: Replay, names: list[str]) -> float:
    ours, theirs = replay.result.state.weights, replay.target.observed.weights
    return sum(float(np.sum((ours[name] - theirs[name]) ** 2)) for name in names)
