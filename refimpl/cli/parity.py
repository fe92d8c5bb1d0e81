"""`refimpl parity`: train on both backends, and show that they match."""

import dataclasses
import statistics
from typing import Any

import click

from refimpl.backend import Cohort
from refimpl.checking.check.noise import NoiseReport, RunNoise
from refimpl.checking.judge.gaps import worst_of
from refimpl.checking.judge.lockstep import Lockstep, PairedRound
from refimpl.checking.judge.noise.audit import Audit
from refimpl.checking.judge.verdict import PASSING, Verdict, worst_verdict
from refimpl.cli.data_options import DataOptions, data_options
from refimpl.cli.model_options import ModelOptions, model_options
from refimpl.cli.output import console, json_option, print_json, report_option
from refimpl.cli.recipe_options import RecipeOptions, recipe_options
from refimpl.cli.round_options import RoundOptions, round_options
from refimpl.cli.round_table import TRAINING_COLUMNS, RoundTable, run_facts
from refimpl.descriptions.aggregators import Aggregator, GaussianDP, Quantized, innermost, is_noisy
from refimpl.engine.threads import engine_settings
from refimpl.report.history import History
from refimpl.text import plural
from refimpl.training.rounds import round_row

_COLUMNS = {
    **TRAINING_COLUMNS,
    "gap": ("gap", ".1e"),
    "allowance": ("allowance", ".1e"),
    "free_gap": ("free gap", ".1e"),
    "numpy_seconds": ("NumPy s", ".3f"),
    "tff_seconds": ("TFF s", ".3f"),
}
_STYLES = {
    "match": "bold green",
    "consistent": "bold green",
    "inconclusive": "bold yellow",
    "mismatch": "bold red",
}


@click.command()
@model_options
@data_options
@round_options
@recipe_options
@report_option
@json_option
def command(
    model: ModelOptions,
    data: DataOptions,
    plan: RoundOptions,
    algorithm: RecipeOptions,
    report: str | None,
    as_json: bool,
) -> None:
    """Train in NumPy and in real TFF, side by side, and compare every round.

    By default: a small float64 CNN on the bundled digits, split unevenly among 10 clients, with
    a client rate that decays by 5% a round. The gap is the largest difference in any weight.
    Optimizer states, learning rates, counts and losses are compared too.

    \b
    Examples:
      refimpl parity
      refimpl parity --model story000 --dtype float32 --rounds 3
      refimpl parity --model net.keras --data people.csv --client site --label outcome
    """
    model = dataclasses.replace(model, dtype=model.dtype or "float64")
    problem = model.load(data, plan.seed, partition="uneven")
    recipe = algorithm.build(problem, plan, decay=0.95)
    with console(stderr=True).status("Loading TensorFlow Federated"):
        from tff_backend import TffBackend

    pair = Lockstep(recipe, TffBackend(recipe), problem.weights)
    facts = run_facts(recipe, problem.federation)
    columns = {k: v for k, v in _COLUMNS.items() if k != "free_gap" or not pair.free_running}
    table = RoundTable(facts, columns, as_json)
    history = History(recipe, rounds=plan.rounds, class_names=problem.federation.class_names)
    rows = []
    audits: dict[int, Audit] = {}
    for round in table.rounds(0, plan.rounds):
        cohort = plan.cohort(problem.federation, round)
        paired = pair.next(cohort)
        rows.append(_row(paired))
        table.add(rows[-1])
        if report:
            _add(history, cohort, paired)
            if audit := paired.judgement.audit:
                audits[round] = audit

    verdict, findings = _conclusion(rows, pair.free_running, is_noisy(recipe.aggregator))
    table.console.print(f"\n{verdict.upper()}: {findings[0]}", style=_STYLES[verdict])
    table.console.print(*findings[1:], sep="\n")
    if report:
        history.write(
            report,
            title="NumPy against TFF",
            verdict=verdict,
            findings=findings,
            facts={"Data": facts["Data"]},
            noise=_measured_noise(innermost(recipe.aggregator), audits),
        )
    if as_json:
        print_json({"verdict": verdict, "findings": findings, "run": facts, "rounds": rows})
    raise SystemExit(0 if verdict in PASSING else 1)


def _add(history: History, cohort: Cohort, paired: PairedRound) -> None:
    history.add(
        paired.start,
        cohort,
        paired.expected,
        tff=paired.observed,
        gaps={tensor.name: (tensor.gap, tensor.allowance) for tensor in paired.tensors},
        verdict=paired.judgement.verdict,
        remarks=paired.remarks,
    )


def _measured_noise(aggregator: Aggregator, audits: dict[int, Audit]) -> NoiseReport | None:
    if not (audits and isinstance(aggregator, GaussianDP | Quantized)):
        return None
    with engine_settings():
        return RunNoise(aggregator, audits).report()


def _row(paired: PairedRound) -> dict[str, Any]:
    worst = worst_of(paired.tensors)
    return round_row(paired.expected) | {
        "tff_client_learning_rate": paired.observed.client_learning_rate,
        "tff_server_learning_rate": paired.observed.server_learning_rate,
        "verdict": paired.judgement.verdict,
        "tensor": worst.name,
        "gap": worst.gap,
        "allowance": worst.allowance,
        "free_gap": paired.free_gap,
        "numpy_seconds": paired.reference_seconds,
        "tff_seconds": paired.other_seconds,
        "differences": paired.remarks,
    }


def _conclusion(
    rows: list[dict[str, Any]], free_running: bool, noisy: bool
) -> tuple[Verdict, list[str]]:
    verdict = worst_verdict(row["verdict"] for row in rows)
    apart = (
        f"Each running on its own, they were at most {max(r['free_gap'] for r in rows):.1e} apart."
    )
    first = next(row for row in rows if row["verdict"] == verdict)
    if verdict not in PASSING:
        return verdict, [f"in round {first['round']}, {'; '.join(first['differences'])}.", apart]
    if all(row["rejected"] for row in rows):
        finding = "both backends rejected every round, so no update was compared."
        return "inconclusive", [finding, "Lower --client-rate, or run refimpl doctor."]

    count = plural(len(rows), "round")
    how = "each backend running on its own" if free_running else "compared a round at a time"
    finding = f"weights, optimizer states, rates and losses agree over {count}, {how}."
    if verdict == "consistent":
        why = "the aggregator's noise explains" if noisy else "training magnifies rounding"
        finding = f"over {count} the backends differ only as far as {why}."
    numpy, tff = (
        statistics.median(row[f"{x}_seconds"] for row in rows[1:] or rows) for x in ("numpy", "tff")
    )
    largest = apart if free_running else f"Largest gap {max(r['gap'] for r in rows):.1e}. {apart}"
    timing = f"A typical round took {numpy:.3f} s in NumPy and {tff:.3f} s in TFF."
    return verdict, [finding, largest, timing]
