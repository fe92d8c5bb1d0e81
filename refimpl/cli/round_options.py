"""The options that say how many rounds run, and what each one's cohort is."""

import click

from refimpl.cli.groups import option_group
from refimpl.training.rounds import RoundOptions

round_options = option_group(
    "plan",
    RoundOptions,
    click.option("--rounds", type=click.IntRange(1), default=RoundOptions.rounds),
    click.option("--cohort-size", type=click.IntRange(1), help="Clients a round; by default all."),
    click.option(
        "--batch-size",
        type=click.IntRange(0),
        default=RoundOptions.batch_size,
        help="0 is a whole client.",
    ),
    click.option(
        "--epochs",
        type=click.IntRange(1),
        default=RoundOptions.epochs,
        help="Local passes a round.",
    ),
    click.option("--seed", type=click.IntRange(0), default=RoundOptions.seed),
)
