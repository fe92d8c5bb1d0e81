"""The options that choose a command's data, and the clients that they lead to."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from refimpl.data import partition
from refimpl.data.digits import load_digits
from refimpl.data.federation import Federation, hold_out


@dataclasses.dataclass(frozen=True)
class DataOptions:
    data: str = "digits"
    clients: int | None = None
    partition: str | None = None
    holdout: float = 0.2

    def load(
        self, seed: int = 0, *, input_shape: tuple[int, ...] | None = None, partition: str = "iid"
    ) -> Federation:
        clients = _SPLITS[self.partition or partition](load_digits(), self.clients or 10, seed=seed)
        train, test = hold_out(clients, self.holdout, seed)
        return Federation(train, test, (8, 8, 1), 10, "UCI handwritten digits")


_SPLITS: dict[str, Any] = {
    name: getattr(partition, name) for name in ("iid", "uneven", "dirichlet", "shards")
}
_OPTIONS = [
    click.option("--data", default="digits"),
    click.option("--clients", type=click.IntRange(1)),
    click.option("--partition", type=click.Choice(list(_SPLITS))),
    click.option("--holdout", default=0.2),
]


def data_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options to a command, which receives them as one argument, `data`."""

    @functools.wraps(command)
    def gathered(*arguments: Any, **options: Any) -> Any:
        values = {field.name: options.pop(field.name) for field in dataclasses.fields(DataOptions)}
        return command(*arguments, data=DataOptions(**values), **options)

    return functools.reduce(lambda wrapped, add: add(wrapped), reversed(_OPTIONS), gathered)
