"""Recurrent layers, an example and a step at a time."""

import numpy as np

import refimpl as ri
from parity_tests.oracles.functions import ACTIVATIONS


def _step(layer, w, x, h, c):
    """The next (h, c). A GRU has no use for c."""
    sigma, tanh = ACTIVATIONS[layer.recurrent_activation], ACTIVATIONS[layer.activation]
    bias = w.get("bias", np.zeros(w["kernel"].shape[1]))
    input_bias, state_bias = bias if bias.ndim == 2 else (bias, 0 * bias)

    def columns(gate):
        return slice(gate * layer.units, (gate + 1) * layer.units)

    def of_input(gate):
        return (x @ w["kernel"] + input_bias)[columns(gate)]

    def of_state(gate, state=h):
        return (state @ w["recurrent_kernel"] + state_bias)[columns(gate)]

    def opening(gate):
        return sigma(of_input(gate) + of_state(gate))

    if isinstance(layer, ri.LSTM):
        c = opening(1) * c + opening(0) * tanh(of_input(2) + of_state(2))
        return opening(3) * tanh(c), c
    update, reset = opening(0), opening(1)
    remembered = reset * of_state(2) if layer.reset_after else of_state(2, reset * h)
    return update * h + (1 - update) * tanh(of_input(2) + remembered), c


def run(layer, w, x, real, *, turned=False, zero_at_padding=False):
    """`real` says which steps are no padding. Outputs come in the order in which they were made."""
    steps = range(x.shape[1])
    y = np.zeros((len(x), len(steps), layer.units))
    for row in range(len(x)):
        h = c = np.zeros(layer.units)
        for made, t in enumerate(reversed(steps) if layer.go_backwards != turned else steps):
            if real[row, t]:
                h, c = _step(layer, w, x[row, t], h, c)
            if real[row, t] or not zero_at_padding:
                y[row, made] = h
    return y if layer.return_sequences else y[:, -1]


def run_both_ways(layer, w, x, real):
    inner = layer.layer
    first, second = (
        run(
            inner,
            {name.removeprefix(way): array for name, array in w.items()},
            x,
            real,
            turned=way == "backward_",
            zero_at_padding=inner.return_sequences,
        )
        for way in ("forward_", "backward_")
    )
    if inner.return_sequences:
        second = second[:, ::-1]
    return {
        "concat": np.concatenate([first, second], axis=-1),
        "sum": first + second,
        "mul": first * second,
        "ave": (first + second) / 2,
    }[layer.merge_mode]
