"""The options that choose a command's data."""

from typing import Any

import click

from refimpl.cli.groups import option_group
from refimpl.cli.paths import DataInput
from refimpl.data.federation import DEFAULT_CLIENT_COUNT, PARTITIONS, DataOptions
from refimpl.data.read_options import LABEL_TYPES, MISSING

__all__ = ["DataOptions", "data_options"]

_SOURCE = DataInput(names=("digits", "emnist"))


def _names(flag: str, help: str) -> Any:
    def split(context: Any, parameter: Any, values: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip() for value in values for name in value.split(",") if name.strip())

    return click.option(flag, metavar="A,B,...", multiple=True, callback=split, help=help)


# The command receives these as one argument, `data`.
data_options = option_group(
    "data",
    DataOptions,
    click.option(
        "--data",
        default=DataOptions.data,
        metavar="SOURCE",
        type=_SOURCE,
        help="digits, emnist, or a file or folder: CSV, Parquet, .npz, IDX, LEAF, TFF's formats.",
    ),
    click.option(
        "--test-data", metavar="SOURCE", type=_SOURCE, help="Test on this, encoded like --data."
    ),
    click.option("--split", metavar="NAME", help="The part to train on, such as all_train."),
    click.option("--client", metavar="COLUMN", help="The column that names each row's client."),
    click.option(
        "--label",
        metavar="COLUMN",
        help="The column to predict. In a file without a header, columns are numbered from 1.",
    ),
    click.option(
        "--label-type",
        type=click.Choice(LABEL_TYPES),
        help="A class, a quantity for regression, a class for each step of a sequence, a 0 or 1 "
        "for each tag, or an autoencoder's inputs. By default, text and whole numbers from 0 "
        "to 999 are classes.",
    ),
    _names("--features", "The columns to learn from.  [default: all others, except ids]"),
    _names("--ignore", "Columns to leave out."),
    _names("--categorical", "Columns of names, taken as written even if they look like numbers."),
    click.option(
        "--missing",
        type=click.Choice(MISSING),
        default=DataOptions.missing,
        help="For missing cells: stop, use the column's mean, or drop the row.",
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, if it is unclear."
    ),
    click.option(
        "--header/--no-header",
        default=None,
        help="Whether a CSV file's first row names the columns, if it is unclear.",
    ),
    click.option(
        "--scale/--no-scale",
        default=None,
        help="Standardize numeric columns, and bring pixels to 0 to 1 with a background of 0. "
        "By default, a new model's data is scaled, and trained weights keep the scaling they had.",
    ),
    click.option(
        "--clients",
        type=click.IntRange(1),
        help=f"How many clients to make of data that has none.  [default: {DEFAULT_CLIENT_COUNT}]",
    ),
    click.option(
        "--partition",
        type=click.Choice(PARTITIONS),
        help="How to split the examples among them.",
    ),
    click.option(
        "--alpha",
        type=click.FloatRange(0, min_open=True),
        help="For dirichlet: the smaller, the fewer classes a client has.  [default: 0.5]",
    ),
    click.option(
        "--holdout",
        type=click.FloatRange(0, 1, max_open=True),
        default=DataOptions.holdout,
        help="The fraction of each client to test on, where there is no test data.",
    ),
    click.option(
        "--defaults",
        type=click.IntRange(1, 2),
        default=DataOptions.defaults,
        help="1 shapes and scales data as version 0.1 did. A resumed run keeps its own.",
    ),
)
