"""A network is a list of small functions, each run on the output of the one before."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from refimpl.batch_checks import SAMPLE_WEIGHT
from refimpl.descriptions.layers import Layer
from refimpl.engine.layers import Output
from refimpl.engine.objective import BatchKey
from refimpl.weights import Array


@dataclass(frozen=True)
class Step:
    """A function that follows the contract in layers/__init__.py, and what to call it with."""

    layer: Layer
    function: Callable[..., Output]
    weights: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    random: bool = False  # the function also takes the batch's `key`
    remembers: bool = False  # it also takes the pass's `memory`, as in layers/branches.py
    monotone: bool = False  # the largest pixel of a channel stays the largest
    takes_largest: bool = False  # it is max-pooling


def forward(
    steps: Iterable[Step], x: Any, weights: Mapping[str, Array], key: BatchKey
) -> Iterator[tuple[Step, Output]]:
    """Runs the steps in turn. Training, prediction and every probe go through here."""
    memory: dict[Any, Array] = {}
    if isinstance(x, Mapping):
        memory.update(x)
        x = next(part for name, part in x.items() if name != SAMPLE_WEIGHT)
    for step in steps:
        settings = step.settings | {"key": key} if step.random else step.settings
        settings = settings | {"memory": memory} if step.remembers else settings
        output = step.function(x, *map(weights.get, step.weights), **settings)
        yield step, output
        x = output[0]


def pool_early(steps: list[Step]) -> list[Step]:
    """Moves max-pooling ahead of a bias and a ReLU, which then see a quarter of the pixels.

    Neither changes which pixel of a channel is largest, so the result is the same.
    """
    ordered: list[Step] = []
    for step in steps:
        place = len(ordered)
        if step.takes_largest:
            while place and ordered[place - 1].monotone:
                place -= 1
        ordered.insert(place, step)
    return ordered
