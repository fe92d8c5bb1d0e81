"""Decisions that rounding can turn: a ReLU's input near its bend, or two near-equal pixels.

The gradient jumps at such a tie, so two correct programs can part there by far more than rounding.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refimpl.checking.judge import tolerances
from refimpl.checking.judge.comparison import peak
from refimpl.checking.judge.margins import Cells, bend_ties, pooling_ties
from refimpl.engine.layers import Output
from refimpl.engine.layers.activations import bent_relu, relu
from refimpl.engine.layers.dropout import dropout
from refimpl.engine.layers.pooling import max_pool
from refimpl.engine.steps import Step
from refimpl.weights import Array


@dataclass(frozen=True, eq=False)
class Tie:
    client: Hashable
    call: int  # counts the client's batches
    position: int  # among the steps
    margin: float  # as a share of the step's largest input
    stake: float  # roughly how much gradient a flip would move, as a share of the largest
    source: str | None  # the nearest tensor below, in whose last axis `channel` counts
    channel: int
    cells: Cells
    values: Array
    turned: Array

    def flipped(self) -> "Tie":
        return replace(self, values=self.turned, turned=self.values)


@dataclass
class Watcher:
    """Rewires clients' steps so that `held` ties keep their values.

    It also collects all ties in `found` or, given a `shake` seed, stirs up the rounding errors.
    """

    held: Sequence[Tie] = ()
    shake: int | None = None
    found: dict[Hashable, list[Tie]] = field(default_factory=dict)

    def __call__(self, client: Hashable, steps: list[Step]) -> list[Step]:
        self.found[client], source, watched = [], None, []
        rng = None if self.shake is None else np.random.default_rng(self.shake)
        for position, step in enumerate(steps):
            source = step.weights[0] if step.weights else source
            function = step.function
            if function in (relu, bent_relu, max_pool):
                function = self._deciding(client, position, step, source)
            if rng and function is not dropout:  # the network knows Dropout by its function
                function = _shaken(function, rng)
            watched.append(replace(step, function=function))
        return watched

    def _deciding(
        self, client: Hashable, position: int, step: Step, source: str | None
    ) -> Callable[..., Output]:
        calls, held = itertools.count(), dict[int, list[Tie]]()
        for tie in self.held:
            if (tie.client, tie.position) == (client, position):
                held.setdefault(tie.call, []).append(tie)
        find: Any = pooling_ties if step.function is max_pool else bend_ties

        def function(x: Array, **settings: Any) -> Output:
            if (call := next(calls)) in held:
                x = x.copy(order="K")
                for tie in held[call]:
                    x[tie.cells] = tie.values
            y, backward, _ = step.function(x, **settings)

            def looking(dy: Array) -> Array:
                """Only now is it known which decisions carry any gradient."""
                scale, flow = peak(x), peak(dy)
                reach = scale * tolerances.TIE_SEARCH[x.dtype.name]
                for gap, stake, cells, turned in find(x, y, dy, reach, **settings):
                    sizes, channel = (gap / scale, stake / flow), int(cells[-1][0])
                    tie = Tie(
                        client, call, position, *sizes, source, channel, cells, x[cells], turned
                    )
                    self.found[client].append(tie)
                return backward(dy)

            return y, looking if self.shake is None else backward, None

        return function


def _shaken(function: Callable[..., Output], rng: np.random.Generator) -> Callable[..., Output]:
    def shake(values: Array) -> Array:
        if values.dtype.kind != "f":
            return values
        noise = rng.random(values.size, values.dtype).reshape(values.shape) - 0.5
        step = 2 * tolerances.SHAKE_STEPS * float(np.finfo(values.dtype).eps)
        return values + values * noise * step

    def shaken(x: Array, *weights: Array, **settings: Any) -> Output:
        y, backward, gradient = function(shake(x), *weights, **settings)
        return y, lambda dy: backward(shake(dy)), gradient

    return shaken
