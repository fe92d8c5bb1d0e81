"""Decisions that rounding can turn: a ReLU's input near its bend, or two near-equal pixels.

The gradient jumps at such a tie, so two correct programs can part there by far more than rounding.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from refimpl.checking import tolerances
from refimpl.engine.layers import Output
from refimpl.engine.layers.activations import bent_relu, relu
from refimpl.engine.layers.dropout import dropout
from refimpl.engine.layers.pooling import max_pool
from refimpl.engine.layers.windows import Windows, filled
from refimpl.engine.steps import Step
from refimpl.weights import Array

_MOST_IN_A_STEP = 64  # the closest; more come only from inputs made of round numbers
Cells = tuple[Array, ...]  # an index into a step's input
Found = tuple[float, Cells, Array]  # the distance from a tie, where, and values that turn it


@dataclass(frozen=True, eq=False)
class Tie:
    client: Hashable
    call: int  # counts the client's batches
    position: int  # among the steps
    layer: str
    margin: float  # as a share of the step's largest input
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
        find: Any = _pooling_ties if step.function is max_pool else _bend_ties

        def function(x: Array, **settings: Any) -> Output:
            if (call := next(calls)) in held:
                x = x.copy(order="K")
                for tie in held[call]:
                    x[tie.cells] = tie.values
            y, backward, _ = step.function(x, **settings)

            def looking(dy: Array) -> Array:
                """Only now is it known which decisions carry any gradient."""
                scale = float(np.abs(x).max())
                reach = scale * tolerances.TIE_SEARCH[x.dtype.name]
                where = client, call, position, str(step.layer.name)
                self.found[client] += [
                    Tie(*where, gap / scale, source, int(cells[-1][0]), cells, x[cells], turned)
                    for gap, cells, turned in find(x, y, dy, reach, **settings)
                ]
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


def _bend_ties(
    x: Array, y: Array, dy: Array, reach: float, threshold: float = 0.0, **settings: float
) -> Iterator[Found]:
    for bend in {threshold, settings.get("ceiling", math.inf)} - {math.inf}:
        near = (np.abs(x - bend) < reach) & (dy != 0)
        if x.shape[-1] > 1 and near.any():
            near &= (x != bend).any(axis=-1, keepdims=True)  # a blank input is exact everywhere
        cells = np.nonzero(near)
        offsets = x[cells] - bend
        # Equal values in one channel come from equal inputs, and turn together.
        groups = sorted(set(zip(offsets, cells[-1], strict=True)), key=lambda it: abs(it[0]))
        for offset, channel in groups[:_MOST_IN_A_STEP]:
            members = (offsets == offset) & (cells[-1] == channel)
            above = offset > 0 or (offset == 0 and bend != threshold)
            beyond = max(abs(float(offset)), float(np.spacing(x.dtype.type(bend or reach))))
            turned = np.array(bend - beyond if above else bend + beyond, x.dtype)
            yield abs(float(offset)), tuple(axis[members] for axis in cells), turned


def _pooling_ties(x: Array, y: Array, dy: Array, reach: float, windows: Windows) -> Iterator[Found]:
    floor, rivals = y - reach, filled(x, windows.positions)
    for positions, pixels in windows.taps.values():
        rivals[positions] += x[pixels] > floor[positions]
    contested = rivals > 1
    if x.shape[-1] > 1:  # equal patches tie in every channel, and then either choice is the same
        contested &= ~contested.all(axis=-1, keepdims=True)
    found = [_contest(x, windows, *at) for at in np.argwhere(contested & (dy != 0))[:1024]]
    yield from sorted(found, key=lambda it: it[0])[:_MOST_IN_A_STEP]


def _contest(x: Array, windows: Windows, example: int, row: int, col: int, channel: int) -> Found:
    """The winner of one window and the runner-up, whose values are to change places."""
    spans = [
        range(max(first, 0), min(first + windows.size[axis], windows.image[axis]))
        for axis, at in enumerate((row, col))
        for first in [at * windows.strides[axis] - windows.before[axis]]
    ]
    pixels = [(example, i, j, channel) for i, j in itertools.product(*spans)]
    winner, second = sorted(pixels, key=lambda pixel: -x[pixel])[:2]
    turned = np.array([x[second], np.nextafter(x[winner], x.dtype.type(np.inf))])
    return float(x[winner] - x[second]), tuple(np.array([winner, second]).T), turned
