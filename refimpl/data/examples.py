"""One client's examples, and their batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.errors import InputError, check_count
from refimpl.weights import Array


@dataclass(frozen=True, eq=False, repr=False)
class Examples:
    """Inputs `x` and labels `y`, row for row. Indexing selects rows.

    >>> examples = Examples(np.zeros((5, 3)), np.arange(5))
    >>> [y.tolist() for x, y in examples.batches(2)]
    [[0, 1], [2, 3], [4]]
    """

    x: Array
    y: Array

    def __post_init__(self) -> None:
        x, y = np.asarray(self.x), np.asarray(self.y)
        if not x.ndim or x.shape[:1] != y.shape[:1]:
            found = f"x of shape {x.shape} and y of shape {y.shape}"
            raise InputError("Examples", "one label for each row", found, "Rows come first.")
        object.__setattr__(self, "x", x)
        object.__setattr__(self, "y", y)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Array | list[int]) -> "Examples":
        return Examples(self.x[rows], self.y[rows])

    __iter__: Any = None  # rows are not batches; this makes mistaking them a clear error

    def __repr__(self) -> str:
        x, y = self.x, self.y
        return f"Examples(x: {x.dtype}{list(x.shape)}, y: {y.dtype}{list(y.shape)})"

    @staticmethod
    def pool(clients: Iterable["Examples"]) -> "Examples":
        """All the clients' examples in one."""
        xs, ys = zip(*((client.x, client.y) for client in clients), strict=True)
        return Examples(np.concatenate(xs), np.concatenate(ys))

    def batches(
        self, batch_size: int | None, *, epochs: int = 1, seed: int | None = None
    ) -> Sequence[Batch]:
        """`epochs` passes, each ending in a short batch if need be; None puts all in one batch.

        With a `seed`, each pass has its own random order. Without, the rows keep theirs.
        """
        size = max(len(self), 1) if batch_size is None else check_count("batch_size", batch_size)
        rng = None if seed is None else np.random.default_rng(check_count("seed", seed, 0))
        selections: list[Any] = []
        for _ in range(check_count("epochs", epochs)):
            cuts = [slice(start, start + size) for start in range(0, len(self), size)]
            selections += map(rng.permutation(len(self)).__getitem__, cuts) if rng else cuts
        return _Batches(self, selections)


@dataclass(frozen=True)
class _Batches(Sequence[Batch]):
    """Rows are copied only when their batch is read, so epochs do not multiply the data."""

    examples: Examples
    selections: list[Any]

    def __len__(self) -> int:
        return len(self.selections)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Batches(self.examples, self.selections[index])
        rows = self.selections[index]
        return self.examples.x[rows], self.examples.y[rows]
