"""Checks a recorded run against the reference, and names what went wrong."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from refimpl.checking.check import advice, caveats, thresholds
from refimpl.checking.check.across_rounds import MaskEvidence, with_noise_pooled
from refimpl.checking.check.causes import direct
from refimpl.checking.check.causes.noise import name_noise_faults
from refimpl.checking.check.examiner import Examiner, Finding
from refimpl.checking.check.layer_gap import Probe, first_layer_gap
from refimpl.checking.check.preparation import prepare
from refimpl.checking.check.report import CheckReport, Difference
from refimpl.checking.check.round_check import RoundCheck, describe_round, joined
from refimpl.checking.check.run import Half, Run
from refimpl.checking.check.trace import Trace
from refimpl.checking.findings import Cause
from refimpl.checking.judge.gaps import TensorGap
from refimpl.checking.judge.verdict import PASSING, Verdict, worst_verdict
from refimpl.descriptions.recipes import Recipe, Server, own_layers
from refimpl.engine.threads import engine_settings
from refimpl.errors import InputError, brief
from refimpl.files.weights import check_weights, label_weights
from refimpl.text import listing
from refimpl.weights import WeightsLike

CausesByRound = list[tuple[int, Cause]]

_LAYERS_AGREE = "The live model's layers agree with the reference's, so look outside the model."


def check(
    trace: Trace,
    recipe: Recipe | Server | None = None,
    *,
    start_weights: WeightsLike | None = None,
    probe: Probe | None = None,
    strict: bool = False,
    thorough: bool = False,
) -> CheckReport:
    """Says whether a recorded run followed its recipe and, if not, why.

    It replays each round from the recorded weights, and names a cause only if it removes the gap.
    `recipe` says what the run was meant to do; by default it is the trace's own. `start_weights`
    are those that it was meant to begin with. A `probe`, such as `tff_backend.probe(keras_model)`,
    narrows a gap to a layer. `strict` holds float64 to 1e-12, with no unstated conventions.
    `thorough` lets the search for causes take as long as it needs.

    >>> import refimpl as ri
    >>> recipe = ri.FedAvg(ri.Model([ri.Dense(1)], (1,)), ri.SGD(0.25), loss=ri.MeanSquaredError())
    >>> trace = ri.Trace([[[0.0]], [0.0]])
    >>> trace.add([[([[1.0]], [1.0])]], [[[0.5]], [0.5]])
    >>> check(trace, recipe).verdict
    'match'
    """
    if probe is not None and (not callable(probe) or hasattr(probe, "trainable_variables")):
        raise InputError("probe", "a probe", brief(probe), "Pass tff_backend.probe(your_model).")
    runs, notes = prepare(trace, recipe, strict)
    run = runs[0]
    if probe:
        own_layers("check(probe)", run.recipe)
    lost = []
    if start_weights is not None:
        if run.reader.converts or run.reader.unjudged:
            meant = run.reader.named("start_weights", label_weights("start_weights", start_weights))
        else:
            meant = check_weights(run.recipe.model, start_weights)
        lost = direct.start_gaps(meant, run.weights(0))

    parts: dict[int, list[RoundCheck]] = {}
    causes: CausesByRound = [(trace.first_round, direct.start_differs(lost))] if lost else []
    halves: dict[Half, Verdict] = {}
    for each in runs:
        examiner = Examiner(each, strict, thorough)
        with engine_settings():
            examined, found = _examine(examiner)
            if _needs_a_closer_look(examiner):
                examiner = Examiner(each, strict, thorough, allow_ties=True)
                examined, found = _examine(examiner)
            if _verdict(examined) == "mismatch" and (plain := _passing_plainly(examiner)):
                examiner = plain
                examined, found = _examine(examiner)
            noise = audited.report() if (audited := examiner.noise) else None
        for part in examined:
            parts.setdefault(part.round, []).append(part)
        causes += found
        notes += [*examiner.conventions.notes, *examiner.notes]
        halves |= {each.half: _verdict(examined)} if each.half else {}
    rounds = [joined(parts[number]) for number in sorted(parts)]
    verdict = "mismatch" if lost else worst_verdict(halves.values() or [_verdict(rounds)])

    first = _first_difference(rounds, lost, verdict)
    if probe and first and first.quantity in ("weights", "client delta") and run.half != "server":
        layer = first_layer_gap(run.variant(first.round - trace.first_round), probe)
        first = replace(first, layer=layer)
        notes += [] if layer else [_LAYERS_AGREE]
    causes.sort(key=lambda pair: pair[0])
    return CheckReport(
        verdict,
        tuple(advice.for_framework(cause, trace.framework) for cause in _merged(causes)),
        first,
        tuple(rounds),
        tuple(dict.fromkeys([*notes, *caveats.remarks(rounds)])),
        tuple(caveats.unobserved(runs, rounds, start_weights is not None)),
        halves,
        noise,
    )


def _needs_a_closer_look(examiner: Examiner) -> bool:
    """Ties that no single round shows beside its noise can still add up over many."""
    noise = examiner.noise
    if not noise or examiner.run.half or any(each.failures for each in noise.audits.values()):
        return False
    return any(failure.topic != "reuse" for failure in noise.failures)


def _passing_plainly(examiner: Examiner) -> Examiner | None:
    """A convention that hardly matters in one round can fit it by chance, and mislead later."""
    if not (barred := [each.name for each in examiner.conventions.adopted if each.steers]):
        return None

    def fresh() -> Examiner:
        again = Examiner(Run(run.trace, run.recipe, run.half), examiner.strict, thorough=False)
        again.conventions.bar(barred)
        return again

    run = examiner.run
    trial = fresh()
    trial.searches_left = 0
    passes = all(trial.examine(index).judgement.verdict != "mismatch" for index in run.indices)
    return fresh() if passes else None


def _examine(examiner: Examiner) -> tuple[list[RoundCheck], CausesByRound]:
    run = examiner.run
    rounds: list[RoundCheck] = []
    causes: CausesByRound = []
    unexplained_start = None
    masks = MaskEvidence()
    for index in _with_progress_bar(run.indices):
        number = run.trace.first_round + index
        if cause := direct.non_finite(run.weights(index)):
            rounds.append(RoundCheck(number, "mismatch"))
            causes.append((number, cause))
            continue
        outcome = examiner.examine(index)
        rounds.append(describe_round(outcome, run))
        masks.add(number, outcome.judgement)
        causes += [(number, cause) for cause in outcome.causes]
        is_unexplained = rounds[-1].verdict == "mismatch" and not (causes or outcome.explained)
        if index == 0 and is_unexplained and run.half != "server":
            unexplained_start = outcome.judgement.replay
        del outcome  # it may hold all of a round's deltas

    next_passes = len(rounds) > 1 and rounds[1].verdict in PASSING
    if unexplained_start and (cause := direct.started_elsewhere(unexplained_start, next_passes)):
        causes.append((rounds[0].round, cause))
    wrong = {each.round for each in rounds if each.verdict == "mismatch"}
    for finding in examiner.findings:
        if not (1 in wrong and _rests_on_a_first_step(finding, examiner)):
            causes += _causes_of(finding, examiner.notes)
    causes = direct.without_consequences(causes)

    if (noise := examiner.noise) and not examiner.findings:
        rounds = with_noise_pooled(rounds, noise)
        named, notes = name_noise_faults(noise, trains=run.half != "server")
        wrong = {each.round for each in rounds if each.verdict == "mismatch"}
        causes += [(number, cause) for cause in named for number in sorted(wrong)]
        examiner.notes += notes
    if not causes:
        rounds = masks.weighed(rounds)
    kinds: dict[int, tuple[str, ...]] = {}
    for number, cause in causes:
        kinds[number] = (*kinds.get(number, ()), cause.kind)
    return [replace(each, kinds=kinds.get(each.round, ())) for each in rounds], causes


def _rests_on_a_first_step(finding: Finding, examiner: Examiner) -> bool:
    """In a server optimizer's first step many mistakes look alike, so a later one must agree."""
    if finding.rounds != [0] or not examiner.run.fresh.server_optimizer.slots:
        return False
    later = [q for other in examiner.findings[1:] for q in other.explanations[0].questions]
    on_server = (q for q in finding.explanations[0].questions if q.half == "server")
    return any((q.subject or q.scales) and q not in later for q in on_server)


def _with_progress_bar(rounds: Sequence[int]) -> Iterable[int]:
    if not (sys.stderr and sys.stderr.isatty()):
        return rounds
    from rich.console import Console
    from rich.progress import track

    return track(rounds, "Replaying rounds", console=Console(stderr=True), transient=True)


def _causes_of(finding: Finding, notes: list[str]) -> CausesByRound:
    """Where variation leaves several unlike explanations open, they become a note instead."""
    simplest, *rivals = finding.explanations
    causes = simplest.causes
    notes += [convention.note for convention in simplest.conventions]
    own = {cause.kind for cause in causes}
    rivals = [rival for rival in rivals if {cause.kind for cause in rival.causes} - own]
    if any(rival.distinct for rival in rivals):
        options = dict.fromkeys(c.evidence for each in (simplest, *rivals) for c in each.causes)
        notes.append(
            f"Round {listing(finding.rounds)} varies too much to name one cause. Any of these "
            f"would close the gap. {' Or: '.join(options)}"
        )
        return []
    doubts = [finding.later] if finding.later else []
    if others := {cause.kind for rival in rivals for cause in rival.causes} - own:
        doubts.append(f"This trace cannot tell that from {listing(sorted(others))}.")
    if simplest.either_half:
        doubts.append("This trace cannot tell whether that was on the server or on the clients.")
    last = replace(causes[-1], evidence=" ".join([causes[-1].evidence, *doubts]))
    return [(number, cause) for number in finding.rounds for cause in (*causes[:-1], last)]


def _merged(causes: CausesByRound) -> Iterator[Cause]:
    """Each kind once, as it first appeared, with all the rounds that it explains."""
    for kind in dict.fromkeys(cause.kind for _, cause in causes):
        alike = [(number, cause) for number, cause in causes if cause.kind == kind]
        yield replace(alike[0][1], where=tuple(dict.fromkeys(f"round {n}" for n, _ in alike)))


def _verdict(rounds: Sequence[RoundCheck]) -> Verdict:
    verdict = worst_verdict(each.verdict for each in rounds)
    # A mistake in a program shows in the rounds that can tell, so a few that cannot do no harm.
    unclear = [each for each in rounds if each.verdict == "inconclusive"]
    are_few = len(unclear) < thresholds.UNCLEAR_ROUNDS * len(rounds)
    if verdict == "inconclusive" and are_few and not any(each.differences for each in unclear):
        verdict = "consistent"
    # A run in which nothing trains would match any recipe, so it does not pass.
    moved = any(gap.update > gap.allowance for each in rounds for gap in each.tensors)
    return "inconclusive" if verdict in PASSING and not moved else verdict


def _first_difference(
    rounds: Sequence[RoundCheck], lost: Sequence[TensorGap], verdict: Verdict
) -> Difference | None:
    if lost:
        return Difference.of(rounds[0], "start weights", max(lost, key=lambda gap: gap.gap))
    first = next((each for each in rounds if each.verdict == verdict), None)
    if verdict in PASSING or not first:
        return None
    if not (worst := first.worst):
        return Difference(first.round, "start weights", "an array", float("inf"), 0.0)
    if wrong := [(c.gap, c.client) for c in first.clients if c.gap and c.differs]:
        gap, client = max(wrong, key=lambda pair: pair[0].excess)
        return Difference.of(first, "client delta", gap, client)
    if verdict == "mismatch" and not first.weights_differ:
        return Difference.of(first, "recorded figures", worst)
    return Difference.of(first, "weights", worst)
