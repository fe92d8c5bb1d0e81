"""Finds the near-ties in one step's input: values close to a bend, and rivals in a window."""

import math
from collections.abc import Iterator

import numpy as np

from refimpl.checking.judge.comparison import peak
from refimpl.engine.layers.windows import Windows, filled
from refimpl.weights import Array

Cells = tuple[Array, ...]  # an index into the input
# The distance from a tie, the gradient at stake, where it is, and the values that turn it.
Found = tuple[float, float, Cells, Array]

_MOST_IN_A_STEP = 64  # the closest


def bend_ties(
    x: Array, y: Array, dy: Array, reach: float, threshold: float = 0.0, **settings: float
) -> Iterator[Found]:
    for bend in {threshold, settings.get("ceiling", math.inf)} - {math.inf}:
        near = (np.abs(x - bend) < reach) & (dy != 0)
        if x.shape[-1] > 1 and near.any():
            near &= (x != bend).any(axis=-1, keepdims=True)  # a blank input is exact everywhere
        cells = _where(near)
        offsets = x[cells] - bend
        for members in _closest_groups(np.abs(offsets), offsets, cells[-1]):
            offset = float(offsets[members[0]])
            above = offset > 0 or (offset == 0 and bend != threshold)
            beyond = max(abs(offset), float(np.spacing(x.dtype.type(bend or reach))))
            turned = np.array(bend - beyond if above else bend + beyond, x.dtype)
            place = tuple(axis[members] for axis in cells)
            yield abs(offset), float(np.abs(dy[place]).sum()), place, turned


def pooling_ties(x: Array, y: Array, dy: Array, reach: float, windows: Windows) -> Iterator[Found]:
    """Equal patches, as in a blank background, tie all the time; either choice is then the same."""
    contested = _where(_contested(x, y - reach, windows) & (dy != 0))
    example, *position, channel = contested
    cells = np.indices(windows.size).reshape(2, -1)
    rows, columns = (  # each [contests, cells]
        (position[axis] * windows.strides[axis] - windows.before[axis])[:, None] + cells[axis]
        for axis in (0, 1)
    )
    inside = (rows >= 0) & (rows < x.shape[1]) & (columns >= 0) & (columns < x.shape[2])
    at = example[:, None], rows * inside, columns * inside
    values = np.where(inside, x[(*at, channel[:, None])], -np.inf)
    contests, winner = np.arange(len(values)), values.argmax(axis=1)
    top = values[contests, winner]
    gaps = top[:, None] - values
    gaps[contests, winner] = np.inf
    if x.shape[-1] > 1:  # equal patches agree in all channels, and so in any blend of them
        blend = (x @ np.cos(np.arange(x.shape[-1], dtype=x.dtype)))[at]
        gaps[np.abs(blend - blend[contests, winner][:, None]) < reach / 30] = np.inf
    rival, gap = gaps.argmin(axis=1), gaps.min(axis=1)
    if (gap == 0).any():  # where a ReLU has flattened both, neither passes a gradient on
        gap[(gap == 0) & (top == x.min(axis=(0, 1, 2))[channel])] = np.inf
    real, flow, scale = np.flatnonzero(gap < reach), np.abs(dy[contested]), peak(x)
    for members in _closest_groups(gap[real], top[real], channel[real]):
        both = np.tile(real[members], 2)
        pair = np.concatenate([winner[real[members]], rival[real[members]]])
        turned = np.array([top[both[0]], np.nextafter(top[both[0]], x.dtype.type(np.inf))])
        place = example[both], rows[both, pair], columns[both, pair], channel[both]
        # The gradient only moves from one patch to the other, so little changes if they are alike.
        unlike = np.ptp(x[place[:3]], axis=0).max() / scale if x.shape[-1] > 1 else 1.0
        yield (
            float(gap[both[0]]),
            float(unlike * flow[real[members]].sum()),
            place,
            turned.repeat(len(members)),
        )


def _contested(x: Array, floor: Array, windows: Windows) -> Array:
    rivals = filled(x, windows.positions)
    for positions, pixels in windows.taps.values():
        rivals[positions] += x[pixels] > floor[positions]
    if x.shape[-1] == 1:
        return rivals > 1
    # Most windows with rivals are blank throughout, and leaving them out here saves time.
    return (rivals > 1) & (rivals.min(axis=-1, keepdims=True) < len(windows.taps))


def _where(mask: Array) -> Cells:
    """`np.nonzero`, several times as fast on many axes."""
    return np.unravel_index(np.flatnonzero(mask), mask.shape)


def _closest_groups(gaps: Array, values: Array, channels: Array) -> list[Array]:
    """Equal values in one channel come from equal inputs, so they turn together."""
    order = np.lexsort([channels, values, gaps])
    keys = np.stack([gaps, values, channels])[:, order]
    starts = np.flatnonzero((keys[:, 1:] != keys[:, :-1]).any(axis=0))[:_MOST_IN_A_STEP] + 1
    return np.split(order, starts)[:_MOST_IN_A_STEP] if len(order) else []
