"""`refimpl doctor`: checks the model and data that `refimpl train` would run."""

from dataclasses import replace

import click

from refimpl.checking.doctor.doctor import doctor
from refimpl.checking.doctor.thresholds import TRIAL_CLIENTS
from refimpl.cli.data_options import DataOptions, data_options
from refimpl.cli.model_options import ModelOptions, model_options
from refimpl.cli.output import console, json_option, print_json
from refimpl.cli.recipe_options import RecipeOptions, recipe_options
from refimpl.cli.round_options import RoundOptions, round_options


@click.command("doctor")
@model_options
@data_options
@round_options
@recipe_options
@click.option(
    "--trial-clients",
    type=click.IntRange(0),
    default=TRIAL_CLIENTS,
    help="How many clients train, to show gradients and overflow. All clients' data is read.",
)
@json_option
def command(
    model: ModelOptions,
    data: DataOptions,
    plan: RoundOptions,
    algorithm: RecipeOptions,
    trial_clients: int,
    as_json: bool,
) -> None:
    """Find the faults of a model and its data, before training.

    It takes the options of train, and examines the first round with every client in it. The exit
    status is 1 for a fault, and 0 if there are only warnings.

    \b
    Examples:
      refimpl doctor --partition shards --client-rate 50
      refimpl doctor --model net.keras --data people.csv --client site --label outcome
    """
    problem = model.load(data, plan.seed)
    recipe = algorithm.build(problem, plan)
    federation = problem.federation
    cohort = replace(plan, cohort_size=None).cohort(federation, 0)
    report = doctor(recipe, cohort, problem.weights, trial_clients=trial_clients)
    report = replace(report, notes=(federation.description, *federation.notes, *report.notes))
    if as_json:
        print_json(report.to_dict())
    else:
        console().print(report)
    raise SystemExit(0 if report.ok else 1)
