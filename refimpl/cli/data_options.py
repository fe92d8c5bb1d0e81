"""The options that choose a command's data, and the clients that they lead to."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import click

from refimpl.cli.groups import option_group
from refimpl.cli.paths import DataInput
from refimpl.data import partition as partitions
from refimpl.data.choices import MISSING, Choices
from refimpl.data.clients import EVERYONE, Clients
from refimpl.data.examples import Examples
from refimpl.data.federation import Federation, load_federation
from refimpl.descriptions.layers import Embedding, Rescaling
from refimpl.descriptions.model import Model
from refimpl.descriptions.shapes import Shape
from refimpl.errors import InputError

_CLIENTS = 10
_SOURCE = DataInput(names=("digits", "emnist"))


@dataclasses.dataclass(frozen=True)
class DataOptions(Choices):
    """Where the data is and how to deal it out, beside the choices of how to read it."""

    data: str = "digits"
    test_data: str | None = None
    split: str | None = None
    scale: bool = True
    clients: int | None = None
    partition: str | None = None
    alpha: float | None = None
    holdout: float = 0.2

    def load(
        self,
        seed: int = 0,
        *,
        model: Model | None = None,
        input_shape: Shape | None = None,
        partition: str = "iid",
    ) -> Federation:
        """Inputs fit `model`, if it is known. `partition` is the command's own default."""
        if self.alpha is not None and self.partition != "dirichlet":
            hint = "Add it, or leave --alpha out."
            raise InputError("--alpha", "--partition dirichlet", "another partition", hint)
        # Such a model expects raw values: pixels that it scales itself, or token numbers.
        wants_raw = model and any(isinstance(each, Rescaling | Embedding) for each in model.layers)
        return load_federation(
            self.data,
            self,
            functools.partial(self._deal, default=partition, seed=seed),
            test_source=self.test_data,
            split=self.split,
            holdout=self.holdout,
            scale=self.scale and not wants_raw,
            input_shape=model.input_shape if model else input_shape,
            seed=seed,
        )

    def _deal(self, found: Clients, default: str, seed: int) -> Mapping[Any, Examples]:
        if list(found) != [EVERYONE] and self.partition is None:
            if self.clients not in (None, len(found)):
                hint = "Leave --clients out, or add --partition to pool them and deal anew."
                expected = f"the {len(found):,} clients that {self.data} has"
                raise InputError("--clients", expected, str(self.clients), hint)
            return found
        settings = {} if self.alpha is None else {"alpha": self.alpha}
        split = getattr(partitions, self.partition or default)
        return split(Examples.pool(found.values()), self.clients or _CLIENTS, seed=seed, **settings)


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
    click.option("--client", metavar="COLUMN", help="The column that says whose each row is."),
    click.option("--label", metavar="COLUMN", help="The column to predict."),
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
        "--scale/--no-scale",
        default=DataOptions.scale,
        help="Standardize numeric columns, and divide pixels by 255.",
    ),
    click.option(
        "--clients",
        type=click.IntRange(1),
        help=f"How many clients to make of data that has none.  [default: {_CLIENTS}]",
    ),
    click.option(
        "--partition",
        type=click.Choice(["iid", "uneven", "dirichlet", "shards"]),
        help="How to deal the examples out to them.",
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
        help="The share of each client to test on, where there is no test data.",
    ),
)
