"""Which processes of a pool are training at the moment."""

import contextlib
import mmap
from collections.abc import Iterator

from refimpl.engine.primitives import spare_cores


class Busy:
    """A file with one byte for each process. The caller's is the first."""

    def __init__(self, descriptor: int, own: int) -> None:
        self.flags = mmap.mmap(descriptor, 0)
        self.own = own

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        self.flags[self.own] = 1
        try:
            with spare_cores.using(lambda: self.flags[:].count(0)):
                yield
        finally:
            self.flags[self.own] = 0
