"""Recurrent layers: one cell, run step by step, and then the chain rule back through time.

A cell is one step of a layer. σ is its `recurrent_activation`, and tanh its `activation`.

    cell(a, state, ...) -> (next state, backward)

`a` = x·K + b is the input's share of the gates, which is one product for all steps. A state's first
array, h, is also the step's output. `backward(dstate)` returns da, the earlier dstate, and each
pair (u, dv) for which the cell took v = u·R with its recurrent kernel R.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.descriptions.sequence_layers import GRU, LSTM, Bidirectional, Recurrent
from refimpl.engine.layers import Output, activations, branches
from refimpl.engine.layers.branches import Memory
from refimpl.engine.layers.dense import dense
from refimpl.engine.layers.sequences import unmasked
from refimpl.engine.primitives.products import ReusedMatrix, product, sum_per_channel
from refimpl.weights import Array

State = Sequence[Array]
Backward = Callable[[State], tuple[Array, State, list[tuple[Array, Array]]]]


def lstm(
    a: Array, state: State, kernel: ReusedMatrix, bias: Any, sigma: Any, tanh: Any
) -> tuple[State, Backward]:
    """Hochreiter and Schmidhuber 1997, with the forget gate of Gers et al. 2000.

    i, f, g, o = σ, σ, tanh, σ of the quarters of a + h·R;  c′ = f·c + i·g;  h′ = o·tanh(c′)
    """
    h, c = state
    z = a + h @ kernel
    third = np.s_[:, 2 * h.shape[1] : 3 * h.shape[1]]
    gates, through_sigma, _ = sigma(z)  # one call on all four is quicker than three calls
    i, f, _, o = _split(gates, 4)
    g, through_g, _ = tanh(z[third])
    next_c = f * c + i * g
    shown, through_tanh, _ = tanh(next_c)

    def backward(dstate: State) -> tuple[Array, State, list[tuple[Array, Array]]]:
        dh, dc = dstate
        dc = dc + through_tanh(dh * o)
        dg = dc * i
        da = through_sigma(np.concatenate([dc * g, dc * c, dg, dh * shown], axis=1))
        da[third] = through_g(dg)
        return da, (da @ kernel.T, dc * f), [(h, da)]

    return (o * shown, next_c), backward


def gru(
    a: Array, state: State, kernel: ReusedMatrix, bias: Any, sigma: Any, tanh: Any
) -> tuple[State, Backward]:
    """Keras's default, in which the reset gate acts after the product, which has a bias of its own.

    v = h·R + bias;  z = σ(a₁ + v₁);  r = σ(a₂ + v₂);  g = tanh(a₃ + r·v₃);  h′ = z·h + (1 − z)·g
    """
    (h,) = state
    (a1, a2, a3), (v1, v2, v3) = _split(a, 3), _split(h @ kernel + bias, 3)
    z, through_z, _ = sigma(a1 + v1)
    r, through_r, _ = sigma(a2 + v2)
    g, through_g, _ = tanh(a3 + r * v3)

    def backward(dstate: State) -> tuple[Array, State, list[tuple[Array, Array]]]:
        (dh,) = dstate
        da3 = through_g(dh * (1 - z))
        da12 = through_z(dh * (h - g)), through_r(da3 * v3)
        dv = np.concatenate([*da12, da3 * r], axis=1)
        return np.concatenate([*da12, da3], axis=1), (dh * z + dv @ kernel.T,), [(h, dv)]

    return (z * h + (1 - z) * g,), backward


def gru_reset_before(
    a: Array, state: State, kernel: ReusedMatrix, bias: Any, sigma: Any, tanh: Any
) -> tuple[State, Backward]:
    """Cho et al. 2014, in which the reset gate acts first.

    z = σ(a₁ + h·R₁);  r = σ(a₂ + h·R₂);  g = tanh(a₃ + (r·h)·R₃);  h′ = z·h + (1 − z)·g
    """
    (h,) = state
    (a1, a2, a3), (r1, r2, r3) = _split(a, 3), _split(kernel.matrix, 3)
    z, through_z, _ = sigma(a1 + h @ r1)
    r, through_r, _ = sigma(a2 + h @ r2)
    g, through_g, _ = tanh(a3 + (r * h) @ r3)

    def backward(dstate: State) -> tuple[Array, State, list[tuple[Array, Array]]]:
        (dh,) = dstate
        da3 = through_g(dh * (1 - z))
        dreset = da3 @ r3.T
        da1, da2 = through_z(dh * (h - g)), through_r(dreset * h)
        earlier = dh * z + dreset * r + da1 @ r1.T + da2 @ r2.T
        da = np.concatenate([da1, da2, da3], axis=1)
        return da, (earlier,), [(h, da1), (h, da2), (r * h, da3)]

    return (z * h + (1 - z) * g,), backward


def run_over_steps(
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array | None = None,
    *,
    layer: Recurrent,
    masks: Sequence[str],
    memory: Memory,
) -> Output:
    """y = h after the last step, or after each. With `go_backwards`, x is read from its end."""
    cell = lstm if isinstance(layer, LSTM) else gru
    cell = gru_reset_before if isinstance(layer, GRU) and not layer.reset_after else cell
    functions = [getattr(activations, it) for it in (layer.recurrent_activation, layer.activation)]
    # Steps come first here, so that each is one block of memory.
    order = slice(None, None, -1 if layer.go_backwards else 1)
    inputs, through_kernel, of_kernel = dense(x.swapaxes(0, 1)[order], kernel)
    biases = [0.0, 0.0] if bias is None else [*np.atleast_2d(bias), 0.0]
    inputs += biases[0]
    mask = unmasked(masks, memory)
    real = (
        [None] * len(inputs)
        if mask is None
        else [None if m.all() else m for m in mask.swapaxes(0, 1)[order]]
    )

    state: State = [np.zeros((len(x), layer.units), x.dtype)] * (
        2 if isinstance(layer, LSTM) else 1
    )
    reused = ReusedMatrix(recurrent_kernel)
    outputs = []
    tape = []
    for a, is_real in zip(inputs, real, strict=True):
        stepped, backward = cell(a, state, reused, biases[1], *functions)
        state = _where(is_real, stepped, state)  # padding leaves the state as it was
        outputs.append(state[0])
        tape.append(backward)

    @_once
    def through_time(dy: Array) -> tuple[Array, list[tuple[Array, Array]]]:
        """∂loss/∂a of all steps, and the pairs of all steps."""
        zeros = [np.zeros_like(each) for each in state]
        dstate: State = zeros
        found = []
        for t in reversed(range(len(tape))):
            if layer.return_sequences or t == len(tape) - 1:
                dstate = [dstate[0] + (dy[:, t] if layer.return_sequences else dy), *dstate[1:]]
            da, earlier, pairs = tape[t](_where(real[t], dstate, zeros))
            dstate = _where(real[t], earlier, dstate)
            found.append((da, pairs))
        das, pairs_by_step = zip(*reversed(found), strict=True)
        joined = [
            tuple(map(np.concatenate, zip(*it, strict=True)))
            for it in zip(*pairs_by_step, strict=True)
        ]
        return np.stack(das), joined  # type: ignore[return-value]

    def gradient(dy: Array, dkernel: Array, drecurrent: Array, dbias: Array | None = None) -> None:
        assert of_kernel
        da, pairs = through_time(dy)
        of_kernel(da, dkernel)
        drecurrent[...] = np.concatenate([product(u.T, dv) for u, dv in pairs], axis=1)
        if dbias is not None:
            for row, terms in zip(np.atleast_2d(dbias), (da, pairs[0][1]), strict=False):
                sum_per_channel(terms, row)

    y = np.stack(outputs).swapaxes(0, 1) if layer.return_sequences else state[0]
    return y, lambda dy: through_kernel(through_time(dy)[0])[order].swapaxes(0, 1), gradient


def run_both_ways(
    x: Array, *weights: Array, layer: Bidirectional, masks: Sequence[str], memory: Memory
) -> Output:
    """y joins a run from each end. Sequences are joined step by step, and are 0 at padding."""
    inner = layer.layer
    half = len(weights) // 2
    opposite = replace(inner, go_backwards=not inner.go_backwards)
    ahead = run_over_steps(x, *weights[:half], layer=inner, masks=masks, memory=memory)
    back = run_over_steps(x, *weights[half:], layer=opposite, masks=masks, memory=memory)
    order = slice(None, None, -1 if inner.return_sequences else 1)
    kept: Array | float = 1.0
    if inner.return_sequences and (mask := unmasked(masks, memory)) is not None:
        kept = mask[:, ::-1] if inner.go_backwards else mask

    both = [ahead[0] * kept, back[0][:, order] * kept]
    if layer.merge_mode == "concat":
        y, through_merge, _ = branches.concatenate(both, axis=-1)
    else:
        y, through_merge, _ = (branches.multiply if layer.merge_mode == "mul" else branches.add)(
            both
        )
    share = 0.5 if layer.merge_mode == "ave" else 1.0

    @_once
    def apart(dy: Array) -> tuple[Array, Array]:
        first, second = through_merge(share * dy)
        return first * kept, (second * kept)[:, order]

    def gradient(dy: Array, *out: Array) -> None:
        for (*_, each), part, arrays in zip(
            (ahead, back), apart(dy), (out[:half], out[half:]), strict=True
        ):
            assert each
            each(part, *arrays)

    return share * y, lambda dy: ahead[1](apart(dy)[0]) + back[1](apart(dy)[1]), gradient


def _split(array: Array, count: int) -> list[Array]:
    width = array.shape[1] // count
    return [array[:, start : start + width] for start in range(0, count * width, width)]


def _where(mask: Array | None, chosen: State, others: State) -> State:
    if mask is None:
        return chosen
    return [np.where(mask, one, other) for one, other in zip(chosen, others, strict=True)]


def _once(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`gradient` and `backward` are given the same dy, and share the work on it."""
    last: list[Any] = [None, None]

    def remembered(dy: Array) -> Any:
        if last[0] is not dy:
            last[:] = dy, function(dy)
        return last[1]

    return remembered
