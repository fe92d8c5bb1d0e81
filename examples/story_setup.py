"""What the story examples share: their flags, and clients with 28 × 28 images of digits."""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass

import refimpl as ri
from refimpl.data.federation import DataOptions


@dataclass(frozen=True)
class Setup:
    backend: type  # NumpyBackend or TffBackend: nothing else in a story depends on which
    train: dict[str, ri.Examples]
    test: ri.Examples
    rounds: int

    def accuracy(self, backend: ri.Backend, state: ri.State) -> float:
        return backend.evaluate(state, [self.test.batches(500)]).pooled["accuracy"]


def setup(about: str | None, shape: tuple[int, ...], rounds: int, clients: int = 10) -> Setup:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--backend", choices=["numpy", "tff"], default="numpy")
    parser.add_argument(
        "--data", help="writers with train and test splits; default: bundled digits"
    )
    parser.add_argument("--rounds", type=int, default=rounds)
    flags = parser.parse_args()

    backend: type = ri.NumpyBackend
    if flags.backend == "tff":
        from tff_backend import TffBackend as backend  # type: ignore[no-redef]

    train, test = _writers(flags.data) if flags.data else _bundled()
    chosen = [client for client in train if len(train[client])][:clients]

    def shaped(examples: ri.Examples) -> ri.Examples:
        return ri.Examples(examples.x.reshape(-1, *shape), examples.y)

    pooled = ri.Examples.pool(test.values())
    return Setup(backend, {c: shaped(train[c]) for c in chosen}, shaped(pooled), flags.rounds)


def _writers(source: str) -> list[Mapping[str, ri.Examples]]:
    """The digits among EMNIST's 62 classes, with ink as 1: EMNIST has paper as 1."""
    splits = (ri.load_clients(source, split=split) for split in ("train", "test"))
    return [
        {name: ri.Examples(1 - e.x, e.y)[e.y < 10] for name, e in split.items()} for split in splits
    ]


def _bundled() -> list[Mapping[str, ri.Examples]]:
    federation = DataOptions(clients=12).load(input_shape=ri.zoo.IMAGE, partition="uneven")
    return [federation.train, federation.test]
