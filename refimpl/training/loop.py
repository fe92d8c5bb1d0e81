"""The training loop, with its tests, checkpoints, logs and report."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from refimpl.backend import Backend, State
from refimpl.data.federation import Federation
from refimpl.files.atomic import check_writable
from refimpl.report.history import History
from refimpl.training.checkpointing import Checkpointer, CheckpointOptions, Interrupted
from refimpl.training.divergence import explain_divergence
from refimpl.training.rounds import RoundOptions, Row, round_row
from refimpl.weights import Weights

EVALUATIONS = 20  # in a run, by default


@dataclass(frozen=True)
class TrainedRun:
    state: State
    rows: list[Row]  # of the rounds that this call ran
    history: History  # of the whole run
    divergence: str | None  # what happened, why, and what to try


def train(
    backend: Backend,
    federation: Federation,
    plan: RoundOptions,
    *,
    weights: Weights | None = None,
    eval_every: int | None = None,
    files: CheckpointOptions | None = None,
    settings: Mapping[str, Any] | None = None,
    report: str | None = None,
    facts: Mapping[str, object] | None = None,
    progress: Callable[[int, int, str], Iterable[int]] = lambda start, stop, _: range(start, stop),
    on_round: Callable[[Row, bool], None] = lambda row, tested: None,
) -> TrainedRun:
    """Trains until `plan.rounds`, from `weights` or from the checkpoint that `files` resumes.

    A resumed run must have the same `settings`. `report` names a page about the whole run, which
    also lists the `facts`. Ctrl-C saves a checkpoint and the page, and raises `Interrupted`.
    """
    every = eval_every or max(1, plan.rounds // EVALUATIONS)
    history = History(
        backend.recipe,
        rounds=plan.rounds,
        details=report is not None,
        class_names=federation.class_names,
    )
    settings = {**(settings or {}), **asdict(plan)}
    del settings["rounds"]  # a finished run may be extended
    checkpointer = Checkpointer(
        files or CheckpointOptions(), backend.recipe, federation, settings, history
    )

    def is_tested(state: State) -> bool:
        return state.round % every == 0 or state.round == plan.rounds

    def run_round(state: State, history: History) -> tuple[State, Row]:
        cohort = plan.cohort(federation, state.round)
        result = backend.next(state, cohort)
        history.add(state, cohort, result)
        row = round_row(result)
        if is_tested(result.state):
            test = plan.test_cohort(federation.test, backend.recipe)
            scores = backend.evaluate(result.state, test)
            history.add_evaluation(result.state, scores)
            if scores.pooled["num_examples"]:
                row |= {f"test_{name}": value for name, value in scores.pooled.items()}
        return result.state, row

    start = backend.initialize(weights)
    rows: list[Row] = []
    notes: list[str] = []
    recorded = False  # whether the history has every round so far
    try:
        with checkpointer.running(start) as state:
            if report:
                check_writable(report)  # only now, since a log may have made its folder
            if report and len(history.record.rounds) < state.round:  # as in checkpoints of 0.1.0
                again = start
                earlier = History(backend.recipe, rounds=plan.rounds)
                for _ in progress(0, state.round, "Earlier rounds, for the report"):
                    again, _row = run_round(again, earlier)
                history.record = earlier.record
                notes.append(_repeated(state, again))
            recorded = True

            for _ in progress(state.round, plan.rounds, "Rounds"):
                state, row = run_round(state, history)
                checkpointer.add(state, row)
                on_round(row, is_tested(state))
                rows.append(row)

            divergence = explain_divergence(backend, federation, plan, start, state, history.record)
            if report:
                _write_report(report, history, [divergence, *notes] if divergence else notes, facts)
    except Interrupted as stop:
        if report and recorded and stop.round:
            stopped = f"Ctrl-C stopped the run before round {stop.round}."
            _write_report(report, history, [stopped, *notes], facts)
        raise
    return TrainedRun(state, rows, history, divergence)


def _repeated(saved: State, again: State) -> str:
    pairs = zip(saved.weights, again.weights, strict=True)
    gap = max(float(np.abs(one - other).max()) for one, other in pairs)
    return (
        f"The checkpoint had no history, so the rounds before {saved.round} were run again. "
        f"Their largest gap from its weights was {gap:.2g}."
    )


def _write_report(
    path: str, history: History, notes: list[str], facts: Mapping[str, object] | None
) -> None:
    if 0 not in history.record.details:
        notes = [*notes, "Clients' paths are shown only for rounds that were run with a report."]
    history.write(path, findings=[history.summary(), *notes], facts=facts)
