"""`doctor` on models with several inputs, on sequences, and with sample weights."""

import numpy as np
import pytest

import refimpl as ri

RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1, 9, (12, 5))
PADDED = TOKENS * (np.arange(5) < 3)
X = {"numbers": RNG.normal(size=(12, 3)), "words": TOKENS}
Y = np.arange(12) % 2

TWO_INPUTS = ri.Model(
    [
        ri.Input((3,), name="numbers"),
        ri.Input((None,), name="words"),
        ri.Embedding(9, 4, inputs="words"),
        ri.GRU(4, name="read"),
        ri.Dense(4, "tanh", inputs="numbers", name="scored"),
        ri.Add(inputs=["read", "scored"]),
        ri.Dense(2, "softmax"),
    ]
)


def next_token(mask_zero=False, **loss):
    words = ri.Embedding(9, 4, mask_zero=mask_zero)
    model = ri.Model([words, ri.LSTM(4, return_sequences=True), ri.Dense(9, "softmax")], (None,))
    return ri.FedAvg(model, loss=ri.SparseCategoricalCrossentropy(**loss))


MAE = ri.FedAvg(ri.Model([ri.Dense(1)], (3,)), loss=ri.MeanAbsoluteError())
CASES = {
    "two inputs": (TWO_INPUTS, (X, Y), []),
    "weighted": (TWO_INPUTS, (X, Y, np.linspace(0, 1, 12)), []),
    "sequence": (next_token(), (TOKENS, TOKENS), []),
    "ignored labels": (next_token(ignore_class=-1), (TOKENS, np.where(PADDED, TOKENS, -1)), []),
    "absolute error": (MAE, (X["numbers"], 5 + Y), []),
    "padding that is ignored": (next_token(True, ignore_class=0), (PADDED, PADDED), []),
    "padding without weight": (next_token(True), (PADDED, PADDED, PADDED > 0), []),
    "padding": (next_token(True), (PADDED, PADDED), ["padding-in-loss"]),
    "an input is missing": (TWO_INPUTS, (X["numbers"], Y), ["input-shape"]),
    "one too many": (MAE, (X, Y), ["input-shape"]),
    "a wrong shape": (TWO_INPUTS, (X | {"numbers": TOKENS}, Y), ["input-shape"]),
    "unequal rows": (TWO_INPUTS, (X | {"words": TOKENS[:5]}, Y), ["label-form"]),
    "a large token": (TWO_INPUTS, (X | {"words": TOKENS + 1}, Y), ["tokens-out-of-range"]),
    "large numbers": (TWO_INPUTS, (X | {"numbers": X["numbers"] * 99}, Y), ["unscaled-features"]),
    "NaN": (TWO_INPUTS, (X | {"numbers": X["numbers"] * np.nan}, Y), ["non-finite"]),
    "one label a sequence": (next_token(), (TOKENS, Y), ["label-form"]),
    "a large label": (next_token(), (TOKENS, TOKENS + 1), ["labels-out-of-range"]),
    "fewer labels than steps": (next_token(), (TOKENS, TOKENS[:, 1:]), ["forward-pass-fails"]),
    "negative weights": (TWO_INPUTS, (X, Y, -np.ones(12)), ["forward-pass-fails"]),
}


@pytest.mark.parametrize("name", CASES)
def test_it_finds_the_fault_and_no_other(name):
    model, batch, kinds = CASES[name]
    assert ri.doctor(model, [[batch]]).kinds == kinds


def test_the_report_names_the_input():
    (cause,) = ri.doctor(TWO_INPUTS, [[(X | {"words": TOKENS + 1}, Y)]]).causes
    assert "x['words'] holds 9" in cause.evidence


def test_clipped_steps_are_counted_one_by_one():
    recipe = next_token(ignore_class=0)
    weights = dict(ri.NumpyBackend(recipe).initialize().weights.items())
    weights["dense/bias"] = np.float32([-50, -50, *[0] * 7])
    (cause,) = ri.doctor(recipe, [[(TOKENS, PADDED)]], weights).causes
    assert cause.kind == "clipped-gradient"
    assert f"For {np.sum(PADDED == 1)} of 60 " in cause.evidence
