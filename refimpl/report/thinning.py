"""An evenly spaced sample of a stream whose length may be unknown."""

from collections.abc import Callable
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Thinned(Generic[Item]):
    """Keeps every `stride`-th item. Past `limit`, it drops every other one and doubles the stride.

    >>> sample = Thinned(limit=4)
    >>> for number in range(10):
    ...     sample.offer(lambda: number)
    >>> sample.kept
    [0, 4, 8]
    """

    def __init__(self, limit: int, stride: int = 1) -> None:
        self.limit, self.stride, self.offered = limit, stride, 0
        self.kept: list[Item] = []

    def offer(self, make: Callable[[], Item]) -> None:
        """`make` is called only for an item that is wanted."""
        if self.offered % self.stride == 0:
            self.kept.append(make())
        self.offered += 1
        if len(self.kept) > self.limit:
            self.kept, self.stride = self.kept[::2], 2 * self.stride
