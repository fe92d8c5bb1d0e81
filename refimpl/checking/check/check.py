"""Checks a recorded run against the reference, and names what went wrong."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from refimpl.checking.check import caveats, conventions, thresholds
from refimpl.checking.check.causes import direct
from refimpl.checking.check.examiner import Examiner, Finding
from refimpl.checking.check.layer_gap import Probe, first_layer_gap
from refimpl.checking.check.report import CheckReport, Difference
from refimpl.checking.check.round_check import RoundCheck, describe_round
from refimpl.checking.check.run import Run
from refimpl.checking.check.trace import Trace
from refimpl.checking.findings import Cause
from refimpl.checking.judge.gaps import TensorGap
from refimpl.checking.judge.verdict import PASSING, Verdict, worst_verdict
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine.threads import engine_settings
from refimpl.errors import InputError, brief, check_kind
from refimpl.files.weights import check_weights
from refimpl.text import listing
from refimpl.weights import WeightsLike

CausesByRound = list[tuple[int, Cause]]

_LAYERS_AGREE = "The live model's layers agree with the reference's, so look outside the model."


def check(
    trace: Trace,
    recipe: Recipe | None = None,
    *,
    start_weights: WeightsLike | None = None,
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
    recipe = _recipe_for(trace, recipe)
    if probe is not None and (not callable(probe) or hasattr(probe, "trainable_variables")):
        raise InputError("probe", "a probe", brief(probe), "Pass tff_backend.probe(your_model).")
    notes = []
    if not strict and conventions.ran_in_float32(trace, recipe):
        recipe = replace(recipe, model=replace(recipe.model, dtype="float32"))
        notes.append(conventions.FLOAT32_RUN)
    run = Run(trace, recipe)
    lost = []
    if start_weights is not None:
        lost = direct.start_gaps(check_weights(recipe.model, start_weights), run.weights[0])

    examiner = Examiner(run, strict)
    with engine_settings():
        rounds, causes = _examine(examiner)
    if lost:
        causes.insert(0, (trace.first_round, direct.start_differs(lost)))
    verdict = "mismatch" if lost else _verdict(rounds)
    first = _first_difference(rounds, lost, verdict)
    if probe and first and first.quantity in ("weights", "client delta"):
        layer = first_layer_gap(run.variant(first.round - trace.first_round), probe)
        first = replace(first, layer=layer)
        if not layer:
            notes.append(_LAYERS_AGREE)
    notes += [*examiner.conventions.notes, *examiner.notes, *caveats.remarks(rounds)]
    return CheckReport(
        verdict,
        tuple(_merged(causes)),
        first,
        tuple(rounds),
        tuple(dict.fromkeys(notes)),
        tuple(caveats.unobserved(run, rounds, start_weights is not None)),
    )


def _recipe_for(trace: Trace, recipe: Recipe | None) -> Recipe:
    check_kind("trace", trace, (Trace,), "Make one with Trace(weights), or Trace.load(path).")
    if not trace.rounds:
        hint = "Call trace.add(cohort, weights_after) after each round."
        raise InputError("trace", "at least one round", "none", hint)
    if recipe is None and trace.recipe is None:
        hint = "Pass the recipe that the run was meant to follow, or record it with the trace."
        raise InputError("recipe", "a recipe", "none, and the trace has none", hint)
    return check_recipe(trace.recipe if recipe is None else recipe)


def _examine(examiner: Examiner) -> tuple[list[RoundCheck], CausesByRound]:
    run = examiner.run
    rounds: list[RoundCheck] = []
    causes: CausesByRound = []
    unexplained_start = None
    for index in _with_progress_bar(range(len(run.trace))):
        number = run.trace.first_round + index
        if cause := direct.non_finite(run.weights[index]):
            rounds.append(RoundCheck(number, "mismatch"))
            causes.append((number, cause))
            continue
        outcome = examiner.examine(index)
        rounds.append(describe_round(outcome, run.trace.rounds[index].figures))
        causes += [(number, cause) for cause in outcome.causes]
        if index == 0 and rounds[0].verdict == "mismatch" and not (causes or outcome.explained):
            unexplained_start = outcome.judgement.replay

    next_passes = len(rounds) > 1 and rounds[1].verdict in PASSING
    if unexplained_start and (cause := direct.started_elsewhere(unexplained_start, next_passes)):
        causes.append((rounds[0].round, cause))
    for finding in examiner.findings:
        causes += _causes_of(finding)

    kinds: dict[int, tuple[str, ...]] = {}
    for number, cause in causes:
        kinds[number] = (*kinds.get(number, ()), cause.kind)
    rounds = [replace(each, kinds=kinds.get(each.round, ())) for each in rounds]
    return rounds, sorted(causes, key=lambda pair: pair[0])


def _with_progress_bar(rounds: range) -> Iterable[int]:
    if not (sys.stderr and sys.stderr.isatty()):
        return rounds
    from rich.console import Console
    from rich.progress import track

    return track(rounds, "Replaying rounds", console=Console(stderr=True), transient=True)


def _causes_of(finding: Finding) -> CausesByRound:
    simplest, *rivals = finding.explanations
    causes = simplest.causes
    others = {cause.kind for rival in rivals for cause in rival.causes} - {c.kind for c in causes}
    if others:
        doubt = f" This trace cannot tell that from {listing(sorted(others))}."
        causes = (*causes[:-1], replace(causes[-1], evidence=causes[-1].evidence + doubt))
    return [(number, cause) for number in finding.rounds for cause in causes]


def _merged(causes: CausesByRound) -> Iterator[Cause]:
    """Each kind once, as it first appeared, with all the rounds that it explains."""
    for kind in dict.fromkeys(cause.kind for _, cause in causes):
        alike = [(number, cause) for number, cause in causes if cause.kind == kind]
        yield replace(alike[0][1], where=tuple(dict.fromkeys(f"round {n}" for n, _ in alike)))


def _verdict(rounds: Sequence[RoundCheck]) -> Verdict:
    verdict = worst_verdict(each.verdict for each in rounds)
    # A mistake in a program shows in the rounds that can tell, so a few that cannot do no harm.
    unclear = sum(each.verdict == "inconclusive" for each in rounds)
    if verdict == "inconclusive" and unclear < thresholds.UNCLEAR_ROUNDS * len(rounds):
        verdict = "consistent"
    # A run in which nothing trains would match any recipe, so it does not pass.
    moved = any(gap.update > gap.allowance for each in rounds for gap in each.tensors)
    return "inconclusive" if verdict in PASSING and not moved else verdict


def _first_difference(
    rounds: Sequence[RoundCheck], lost: Sequence[TensorGap], verdict: Verdict
) -> Difference | None:
    if lost:
        return Difference.of(rounds[0].round, "start weights", max(lost, key=lambda gap: gap.gap))
    first = next((each for each in rounds if each.verdict == verdict), None)
    if verdict in PASSING or not first:
        return None
    if not (worst := first.worst):
        return Difference(first.round, "start weights", "an array", float("inf"), 0.0)
    if wrong := [(c.gap, c.client) for c in first.clients if c.gap and c.differs]:
        gap, client = max(wrong, key=lambda pair: pair[0].excess)
        return Difference.of(first.round, "client delta", gap, client)
    if first.kinds == (direct.MISRECORDED,):
        return Difference.of(first.round, "recorded figures", worst)
    return Difference.of(first.round, "weights", worst)
