"""Which clients take part in a round, and in what order they see their examples."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from refimpl import seeds
from refimpl.backend import Batch
from refimpl.data.examples import Examples
from refimpl.errors import InputError, brief, check_count

Value = TypeVar("Value")


class LazyClients(Mapping[Any, Value]):
    """A mapping that makes each client's value when it is read, and keeps none."""

    def __init__(self, ids: Iterable[Any], make: Callable[[Any], Value]) -> None:
        self._ids = dict.fromkeys(ids)
        self._make = make

    def __getitem__(self, client: Any) -> Value:
        if client not in self._ids:
            raise KeyError(client)
        return self._make(client)

    def __contains__(self, client: object) -> bool:
        return client in self._ids

    def __iter__(self) -> Iterator[Any]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"<{len(self)} clients, read on demand>"


def sample_cohort(
    clients: Mapping[Any, Examples],
    round: int = 0,
    *,
    size: int | None = None,
    batch_size: int | None = 20,
    epochs: int = 1,
    seed: int = 0,
    shuffle: bool = True,
) -> Mapping[Any, Sequence[Batch]]:
    """`size` clients (or all), drawn without replacement, each as shuffled batches.

    The cohort depends only on the seed and the round, so a resumed run sees the same one.

    >>> clients = {name: Examples(np.zeros((3, 2)), np.arange(3)) for name in "abcde"}
    >>> len(sample_cohort(clients, round=7, size=2))
    2
    """
    if not isinstance(clients, Mapping):
        hint = "For a list, pass dict(enumerate(clients))."
        raise InputError("clients", "a mapping from ids to Examples", brief(clients), hint)
    ids = list(clients)
    round = check_count("round", round, 0)
    if size is not None:
        if check_count("size", size) > len(ids):
            hint = "Clients are drawn without replacement; ask for fewer."
            raise InputError("the cohort's size", f"at most {len(ids)} clients", str(size), hint)
        rng = np.random.default_rng(seeds.derive(seed, round))
        ids = [ids[index] for index in sorted(rng.choice(len(ids), size, replace=False))]

    def batches(client: Any) -> Sequence[Batch]:
        if not isinstance(examples := clients[client], Examples):
            hint = "Wrap its arrays as Examples(x, y)."
            raise InputError(f"client {client!r}", "Examples", brief(examples), hint)
        order = seeds.derive(seed, round, client, "order") if shuffle else None
        return examples.batches(batch_size, epochs=epochs, seed=order)

    return LazyClients(ids, batches)
