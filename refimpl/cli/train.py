"""`refimpl train`: run one backend."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import click

from refimpl.backend import Backend
from refimpl.cli.data_options import DataOptions, data_options
from refimpl.cli.keeping import Keeper, KeepOptions, keep_options
from refimpl.cli.model_options import ModelOptions, model_options
from refimpl.cli.output import json_option, print_json, report_option
from refimpl.cli.paths import Output
from refimpl.cli.recipe_options import RecipeOptions, recipe_options
from refimpl.cli.round_options import RoundOptions, round_options
from refimpl.cli.round_table import TRAINING_COLUMNS, RoundTable, round_row, run_facts
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.models import check_savable, save_model
from refimpl.report.history import History

_COLUMNS = {
    **TRAINING_COLUMNS,
    "test_loss": ("test loss", ".4f"),
    "test_accuracy": ("test accuracy", ".1%"),
}
_EVALUATIONS = 20


@click.command()
@model_options
@data_options
@round_options
@recipe_options
@click.option("--backend", "name", type=click.Choice(["numpy", "tff"]), default="numpy")
@click.option("--threads", type=click.IntRange(1), help="By default, as many as gain time.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the clients on this Dask scheduler.")
@click.option(
    "--eval-every",
    type=click.IntRange(1),
    help=f"Rounds between tests on held-out data. By default, about {_EVALUATIONS} tests in all.",
)
@click.option(
    "--save", metavar="FILE", type=Output(), help="Write the trained model: .keras, .h5, .npz, ..."
)
@keep_options
@report_option
@json_option
def command(
    model: ModelOptions,
    data: DataOptions,
    plan: RoundOptions,
    algorithm: RecipeOptions,
    keep: KeepOptions,
    eval_every: int | None,
    save: str | None,
    report: str | None,
    as_json: bool,
    **where: Any,
) -> None:
    """Train on one backend. The default, NumPy, needs no TensorFlow.

    Training figures score each batch just before its step. Test figures score the round's
    result on held-out examples. Ctrl-C saves a checkpoint.

    \b
    Examples:
      refimpl train --rounds 50 --partition shards --report run.html
      refimpl train --data people.csv --client site --label outcome --save net.keras
    """
    problem = model.load(data, plan.seed)
    recipe, federation = algorithm.build(problem, plan.seed), problem.federation
    if save:
        check_savable(save, recipe.model)
    settings = dataclasses.asdict(data) | dataclasses.asdict(plan)
    del settings["rounds"]  # a finished run may be extended
    keeper, history = Keeper(keep, recipe, settings), History(recipe, rounds=plan.rounds)
    every = eval_every or max(1, plan.rounds // _EVALUATIONS)

    with _backend(recipe, **where) as backend:
        state = keeper.resumed_state() or backend.initialize(problem.weights)
        facts, rows = run_facts(recipe, federation), []
        with keeper.keeping(state):
            table = RoundTable(facts, _COLUMNS, as_json)
            for round in table.rounds(state.round, plan.rounds):
                cohort = plan.cohort(federation, round)
                result = backend.next(state, cohort)
                if report:
                    history.add(state, cohort, result)
                state, row = result.state, round_row(result)
                due = state.round % every == 0 or state.round == plan.rounds
                if due:
                    scores = backend.evaluate(state, plan.test_cohort(federation))
                    history.add_evaluation(state, scores)
                    if scores.pooled["num_examples"]:
                        row |= {f"test_{name}": value for name, value in scores.pooled.items()}
                keeper.add(state, row)
                table.add(row, show=due)
                rows.append(row)

    if save:
        save_model(save, recipe.model, state.weights)
    if report:
        history.write(report, facts={"Data": facts["Data"], "Backend": where["name"]})
    if as_json:
        print_json({"run": facts, "rounds": rows})
    if not state.server_optimizer.steps:
        raise click.ClickException("every round was rejected; refimpl doctor can say why.")


@contextlib.contextmanager
def _backend(
    recipe: Recipe, name: str, threads: int | None, scheduler: str | None
) -> Iterator[Backend]:
    if name == "tff":
        if threads or scheduler:
            hint = "They are for the NumPy backend; leave them out."
            raise InputError("--backend tff", "no --threads or --scheduler", "one", hint)
        from tff_backend import TffBackend

        yield TffBackend(recipe)
    elif scheduler:
        with require("distributed", "dask").Client(scheduler, timeout=10) as client:
            yield NumpyBackend(recipe, executor=client)
    else:
        yield NumpyBackend(recipe, threads=threads)
