"""`refimpl parity`: train on both backends, and show that they match."""

import dataclasses
import statistics
from typing import Any

import click

from refimpl.checking.judge.lockstep import Lockstep, PairedRound
from refimpl.cli.data_options import DataOptions, data_options
from refimpl.cli.model_options import ModelOptions, model_options
from refimpl.cli.output import console, json_option, print_json, report_option
from refimpl.cli.recipe_options import RecipeOptions, recipe_options
from refimpl.cli.round_options import RoundOptions, round_options
from refimpl.cli.round_table import TRAINING_COLUMNS, RoundTable, run_facts
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.report.history import History
from refimpl.training.rounds import round_row

_COLUMNS = {
    **TRAINING_COLUMNS,
    "gap": ("gap", ".1e"),
    "allowance": ("allowance", ".1e"),
    "numpy_seconds": ("NumPy s", ".3f"),
    "tff_seconds": ("TFF s", ".3f"),
}
_STYLES = {"mismatch": "bold red", "inconclusive": "bold yellow", "match": "bold green"}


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

    \b
    Examples:
      refimpl parity
      refimpl parity --model story000 --dtype float32 --rounds 3
      refimpl parity --model net.keras --data people.csv --client site --label outcome
    """
    model = dataclasses.replace(model, dtype=model.dtype or "float64")
    problem = model.load(data, plan.seed, partition="uneven")
    recipe, federation = algorithm.build(problem, plan.seed, decay=0.95), problem.federation
    with console(stderr=True).status("Loading TensorFlow Federated"):
        from tff_backend import TffBackend

    pair = Lockstep(NumpyBackend(recipe), TffBackend(recipe), problem.weights)
    facts, rows = run_facts(recipe, federation), []
    table, history = RoundTable(facts, _COLUMNS, as_json), History(recipe, rounds=plan.rounds)
    for round in table.rounds(0, plan.rounds):
        cohort = plan.cohort(federation, round)
        paired = pair.next(cohort)
        rows.append(_row(paired))
        table.add(rows[-1])
        if report:
            gaps = {tensor.name: (tensor.gap, tensor.allowance) for tensor in paired.tensors}
            history.add(paired.start, cohort, paired.expected, tff=paired.observed, gaps=gaps)

    verdict, findings = _conclusion(rows, pair.free_running)
    table.console.print(f"\n{verdict.upper()}: {findings[0]}", style=_STYLES[verdict])
    table.console.print(*findings[1:], sep="\n")
    if report:
        page_facts = {"Data": facts["Data"]}
        history.write(
            report, title="NumPy against TFF", verdict=verdict, findings=findings, facts=page_facts
        )
    if as_json:
        print_json({"verdict": verdict, "findings": findings, "run": facts, "rounds": rows})
    raise SystemExit(int(verdict != "match"))


def _row(paired: PairedRound) -> dict[str, Any]:
    return round_row(paired.expected) | {
        "tff_client_learning_rate": paired.observed.client_learning_rate,
        "tff_server_learning_rate": paired.observed.server_learning_rate,
        "verdict": paired.verdict,
        "tensor": paired.worst.name,
        "gap": paired.worst.gap,
        "allowance": paired.worst.allowance,
        "numpy_seconds": paired.seconds[0],
        "tff_seconds": paired.seconds[1],
        "differences": list(paired.differences),
    }


def _conclusion(rows: list[dict[str, Any]], free_running: bool) -> tuple[str, list[str]]:
    for verdict in ("mismatch", "inconclusive"):
        if row := next((row for row in rows if row["verdict"] == verdict), None):
            advice = "float64 settles what float32 cannot." if verdict == "inconclusive" else ""
            return verdict, [f"in round {row['round']}, {'; '.join(row['differences'])}.", advice]
    if all(row["rejected"] for row in rows):
        finding = "both backends rejected every round, so no update was compared."
        return "inconclusive", [finding, "Lower --client-rate, or run refimpl doctor."]
    free = free_running and not any(row["differences"] for row in rows)
    how = "each backend running on its own" if free else "compared a round at a time"
    numpy, tff = (
        statistics.median(row[f"{x}_seconds"] for row in rows[1:] or rows) for x in ("numpy", "tff")
    )
    count = f"{len(rows)} round{'s' * (len(rows) > 1)}"
    return "match", [
        f"weights, rates and losses agree over {count}, {how}.",
        f"Largest gap {max(row['gap'] for row in rows):.1e}. "
        f"A typical round took {numpy:.3f} s in NumPy and {tff:.3f} s in TFF.",
    ]
