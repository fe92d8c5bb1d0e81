"""`refimpl train`: run one backend."""

import contextlib
import dataclasses
from collections.abc import Iterator

import click

from refimpl.backend import Backend
from refimpl.cli.data_options import DataOptions, data_options
from refimpl.cli.groups import option_group
from refimpl.cli.model_options import ModelOptions, model_options
from refimpl.cli.output import json_option, print_json, report_option
from refimpl.cli.paths import LogOutput, Output
from refimpl.cli.recipe_options import RecipeOptions, recipe_options
from refimpl.cli.round_options import RoundOptions, round_options
from refimpl.cli.round_table import TRAINING_COLUMNS, RoundTable, run_facts
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.errors import InputError
from refimpl.extras import require
from refimpl.files.models import check_savable, save_model
from refimpl.training.checkpointing import CheckpointOptions, Interrupted
from refimpl.training.loop import EVALUATIONS, train
from refimpl.training.privacy import DELTA, privacy_spent

_COLUMNS = {
    **TRAINING_COLUMNS,
    "test_loss": ("test loss", ".4f"),
    "test_accuracy": ("test accuracy", ".1%"),
}

_checkpoint_options = option_group(
    "files",
    CheckpointOptions,
    click.option(
        "--checkpoint",
        metavar="FILE",
        type=Output(),
        help="Keep the run's whole state in this file.",
    ),
    click.option(
        "--resume",
        is_flag=True,
        help="Go on from --checkpoint, bit for bit. DP noise is drawn afresh.",
    ),
    click.option(
        "--log",
        "logs",
        metavar="PATH",
        type=LogOutput(),
        multiple=True,
        help="A .csv or .jsonl file, or a TensorBoard folder. May be repeated.",
    ),
)


@click.command()
@model_options
@data_options
@round_options
@recipe_options
@click.option("--backend", "backend_name", type=click.Choice(["numpy", "tff"]), default="numpy")
@click.option("--threads", type=click.IntRange(1), help="By default, as many as gain time.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the clients on this Dask scheduler.")
@click.option(
    "--eval-every",
    type=click.IntRange(1),
    help=f"Rounds between tests on held-out data. By default, about {EVALUATIONS} tests in all.",
)
@click.option(
    "--save", metavar="FILE", type=Output(), help="Write the trained model: .keras, .h5, .npz, ..."
)
@click.option(
    "--delta",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help=f"For dp: report epsilon at this delta. By default {DELTA:g}, or less for many clients.",
)
@_checkpoint_options
@report_option
@json_option
def command(
    model: ModelOptions,
    data: DataOptions,
    plan: RoundOptions,
    algorithm: RecipeOptions,
    files: CheckpointOptions,
    backend_name: str,
    threads: int | None,
    scheduler: str | None,
    eval_every: int | None,
    save: str | None,
    delta: float | None,
    report: str | None,
    as_json: bool,
) -> None:
    """Train on one backend. The default, NumPy, needs no TensorFlow.

    Training figures score each batch just before its step. Test figures score the round's
    result on held-out examples. Ctrl-C saves a checkpoint. The exit status is 1 for a run
    that diverged.

    \b
    Examples:
      refimpl train --rounds 50 --partition shards --report run.html
      refimpl train --data people.csv --client site --label outcome --save net.keras
    """
    if saved := files.saved_settings():
        data = data.resuming(saved)
    problem = model.load(data, plan.seed)
    recipe = algorithm.build(problem, plan)
    if save:
        check_savable(save, problem.model)
    facts = run_facts(recipe, problem.federation)
    privacy = privacy_spent(recipe.aggregator, problem.federation, plan, delta)
    table = RoundTable(facts, _COLUMNS, as_json)

    with _backend(recipe, backend_name, threads, scheduler) as backend:
        try:
            run = train(
                backend,
                problem.federation,
                plan,
                weights=problem.weights,
                eval_every=eval_every,
                files=files,
                settings=dataclasses.asdict(data),
                report=report,
                facts={"Data": facts["Data"], "Backend": backend_name},
                progress=table.rounds,
                on_round=table.add,
            )
        except Interrupted as stop:
            click.echo(
                f"Stopped before round {stop.round}. To go on, repeat the command with: "
                f"--checkpoint {stop.checkpoint} --resume",
                err=True,
            )
            raise SystemExit(130) from None

    if not run.rows:
        table.console.print(f"No round is left: the checkpoint has {run.state.round:,} already.")
    if privacy and run.rows:
        table.console.print(f"\nPrivacy: {privacy}")
    if save:
        save_model(save, problem.model, run.state.weights, preprocessing=problem.preprocessing)
    if as_json:
        spent = {"privacy": dataclasses.asdict(privacy)} if privacy and run.rows else {}
        print_json({"run": facts, "rounds": run.rows, "divergence": run.divergence} | spent)
    if run.divergence:
        raise click.ClickException(run.divergence)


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
