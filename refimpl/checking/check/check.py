"""Checks a recorded run against the reference, and names what went wrong."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.checking.check import caveats
from refimpl.checking.check.causes import evident
from refimpl.checking.check.investigation import Episode, Investigation
from refimpl.checking.check.layer_gap import Probe, first_layer_gap
from refimpl.checking.check.report import CheckReport, Difference
from refimpl.checking.check.round_check import RoundCheck, describe_round
from refimpl.checking.check.run import Run, named
from refimpl.checking.check.trace import Trace, copy_weights
from refimpl.checking.findings import Cause, listing
from refimpl.checking.judge import conventions
from refimpl.checking.judge.comparison import TensorGap, worst_of
from refimpl.checking.judge.replay import Verdict
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine.threads import one_blas_thread
from refimpl.errors import InputError, brief, check_kind

Named = list[tuple[int, Cause]]  # with the round that it explains

_LAYERS_AGREE = "The live model's layers agree with the reference's, so look outside the model."


def check(
    trace: Trace,
    recipe: Recipe | None = None,
    *,
    start_weights: Any = None,
    probe: Probe | None = None,
    strict: bool = False,
) -> CheckReport:
    """Replays each round from the recorded weights. A cause is named only if it removes the gap.

    `recipe` says what the run was meant to do; by default it is the trace's own. `start_weights`
    are those that it was meant to begin with. A `probe`, such as `tff_backend.probe(keras_model)`,
    narrows a gap to a layer. `strict` forgives float64 nothing, not even float32 hyperparameters.

    >>> import refimpl as ri
    >>> recipe = ri.FedAvg(ri.Model([ri.Dense(1)], (1,)), ri.SGD(0.25), loss=ri.MeanSquaredError())
    >>> trace = ri.Trace([[[0.0]], [0.0]])
    >>> trace.add([[([[1.0]], [1.0])]], [[[0.5]], [0.5]])
    >>> check(trace, recipe).verdict
    'match'
    """
    recipe, notes = _recipe_for(trace, recipe), []
    if probe is not None and (not callable(probe) or hasattr(probe, "trainable_variables")):
        raise InputError("probe", "a probe", brief(probe), "Pass tff_backend.probe(your_model).")
    if not strict and conventions.ran_in_float32(trace, recipe):
        recipe = replace(recipe, model=replace(recipe.model, dtype="float32"))
        notes.append(conventions.FLOAT32_RUN)
    run, lost = Run(trace, recipe), []
    if start_weights is not None:
        supplied = named(
            "start_weights", copy_weights("start_weights", start_weights), recipe.model
        )
        lost = evident.start_gaps(supplied, run.weights[0])

    investigation = Investigation(run, strict)
    with one_blas_thread, np.errstate(all="ignore"):  # what overflows shows as a gap
        rounds, causes = _examine(investigation)
    if lost:
        causes.insert(0, (trace.first_round, evident.start_differs(lost)))
    verdict = "mismatch" if lost else _verdict(rounds)
    first = _first_difference(rounds, lost, verdict)
    if probe and first and first.quantity != "start weights":
        layer = first_layer_gap(run.variant(first.round - trace.first_round), probe)
        first, notes = replace(first, layer=layer), notes + [_LAYERS_AGREE] * (not layer)
    return CheckReport(
        verdict,
        tuple(_merged(causes)),
        first,
        tuple(rounds),
        tuple(dict.fromkeys([*notes, *investigation.notes, *caveats.remarks(rounds)])),
        tuple(caveats.unobserved(run, rounds, start_weights is not None)),
    )


def _recipe_for(trace: Any, recipe: Recipe | None) -> Recipe:
    check_kind("trace", trace, (Trace,), "Make one with Trace(weights), or Trace.load(path).")
    if not trace.rounds:
        hint = "Call trace.add(cohort, weights_after) after each round."
        raise InputError("trace", "at least one round", "none", hint)
    if recipe is None and trace.recipe is None:
        hint = "Pass the recipe that the run was meant to follow, or record it with the trace."
        raise InputError("recipe", "a recipe", "none, and the trace has none", hint)
    return check_recipe(trace.recipe if recipe is None else recipe)


def _examine(investigation: Investigation) -> tuple[list[RoundCheck], Named]:
    run, rounds, causes, opening = investigation.run, list[RoundCheck](), [], None
    for index, number in enumerate(
        range(run.trace.first_round, run.trace.first_round + len(run.trace))
    ):
        if cause := evident.non_finite(run.weights[index]):
            rounds.append(RoundCheck(number, "mismatch"))
            causes.append((number, cause))
            continue
        outcome = investigation.examine(index)
        rounds.append(describe_round(run, index, outcome))
        causes += [(number, cause) for cause in outcome.causes]
        if not (index or outcome.replay.fits or outcome.causes or outcome.explained):
            opening = outcome.replay
    next_matches = len(rounds) > 1 and rounds[1].verdict == "match"
    if opening and (cause := evident.started_elsewhere(opening, next_matches)):
        causes.append((rounds[0].round, cause))
        rounds[0] = replace(rounds[0], verdict="mismatch", reason=None)
    causes += [pair for episode in investigation.episodes for pair in _named_in(episode)]
    kinds: dict[int, tuple[str, ...]] = {}
    for number, cause in causes:
        kinds[number] = (*kinds.get(number, ()), cause.kind)
    rounds = [replace(each, kinds=kinds.get(each.round, ())) for each in rounds]
    return rounds, sorted(causes, key=lambda pair: pair[0])


def _named_in(episode: Episode) -> Iterator[tuple[int, Cause]]:
    (_, causes, _), *rivals = episode.rivals
    others = {cause.kind for _, each, _ in rivals for cause in each} - {c.kind for c in causes}
    if others:
        doubt = f" This trace cannot tell that from {listing(sorted(others))}."
        causes = (*causes[:-1], replace(causes[-1], evidence=causes[-1].evidence + doubt))
    return ((number, cause) for number in episode.rounds for cause in causes)


def _merged(causes: Named) -> Iterator[Cause]:
    """Each kind once, as it first appeared, with all the rounds that it explains."""
    for kind in dict.fromkeys(cause.kind for _, cause in causes):
        alike = [(number, cause) for number, cause in causes if cause.kind == kind]
        yield replace(alike[0][1], where=tuple(dict.fromkeys(f"round {n}" for n, _ in alike)))


def _verdict(rounds: Sequence[RoundCheck]) -> Verdict:
    verdicts = {each.verdict for each in rounds}
    if "mismatch" in verdicts:
        return "mismatch"
    moved = any(gap.update > gap.allowance for each in rounds for gap in each.tensors)
    return "match" if moved and "inconclusive" not in verdicts else "inconclusive"


def _first_difference(
    rounds: Sequence[RoundCheck], lost: Sequence[TensorGap], verdict: Verdict
) -> Difference | None:
    def at(number: int, quantity: str, gap: TensorGap, client: Any = None) -> Difference:
        return Difference(number, quantity, gap.name, gap.gap, gap.allowance, client)

    if lost:
        return at(rounds[0].round, "start weights", max(lost, key=lambda gap: gap.gap))
    if verdict == "match" or not (off := next((r for r in rounds if r.verdict == verdict), None)):
        return None
    if not off.tensors:
        return Difference(off.round, "start weights", "an array", float("inf"), 0.0)
    if wrong := [(c.gap, c.client) for c in off.clients if c.gap and not c.gap.ok]:
        return at(off.round, "client delta", *max(wrong, key=lambda pair: pair[0].excess))
    return at(off.round, "weights", worst_of(off.tensors))
