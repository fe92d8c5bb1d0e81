"""What converters get wrong in a layer, each as the arrays that it would leave."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refimpl.checking.diff import thresholds
from refimpl.layouts.conversion import LayerConversion, length_of
from refimpl.layouts.table import (
    GATES,
    PROJECTIONS,
    Arrays,
    blocks_in_order,
    form_of,
    merged_biases,
)
from refimpl.weights import Array

_GATE_NAMES = {
    "lstm": ("input", "forget", "candidate", "output"),
    "gru": ("update", "reset", "candidate"),
}
_BIASES = ("bias", "recurrent_bias")


class Mistake(NamedTuple):
    kind: str
    seen: str


Attempt = tuple[Mistake, Arrays]
RESET_AFTER = Mistake("reset-after", "Keras's GRU has one bias, so its reset_after is False")


def as_stored(each: LayerConversion, neutral: Arrays) -> Arrays:
    """By the target's labels. Its two biases may share their sum in any way that it likes."""
    written = each.write(neutral)
    if each.lacks_reset_after:
        return written
    ours, theirs = merged_biases(each.kind, neutral), merged_biases(each.kind, _in_target(each))
    if each.target and "recurrent_bias" in ours and "recurrent_bias" in theirs:
        a, b = (np.concatenate([arrays[term] for term in _BIASES]) for arrays in (ours, theirs))
        if a.shape == b.shape and np.abs(a - b).max() <= thresholds.ROUNDING * np.abs(a).max():
            own = each.target.arrays
            written |= {each.target.labels[term]: own[term] for term in own if "bias" in term}
    return written


def _in_target(each: LayerConversion) -> Arrays:
    """The biases of a recurrent target, in the neutral form."""
    if each.kind not in GATES or not each.target or each.target.kind != each.kind:
        return {}
    # Only the biases count, so a corner of each kernel stands for it.
    axis = int(each.layouts[1] == "pytorch")
    arrays = {t: it if "bias" in t else it.take([0], axis) for t, it in each.target.arrays.items()}
    return form_of(each.kind, each.layouts[1]).read(arrays)


def attempts(each: LayerConversion) -> Iterator[Attempt]:
    """Made one at a time, since each is as large as the layer."""
    assert each.target
    neutral = each.read()
    found = [_bias_mistakes(each, neutral)]
    if each.flattened:
        positions, channels, _ = each.flattened
        seen = f"the inputs are {positions} pixels of {channels} channels, left in their old order"
        unordered = replace(each, flattened=None)
        yield Mistake("flatten-order", seen), unordered.write(unordered.read())
    # The others only move values, and so keep their length.
    lengths = length_of(each.source), length_of(each.target)
    size = sum(array.size for array in neutral.values())
    tolerance = thresholds.SAME_LENGTH / math.sqrt(size)
    if each.kind in _MISTAKES and math.isclose(*lengths, rel_tol=tolerance):
        found.append(_MISTAKES[each.kind](each, neutral))
    for mistake, wrong in itertools.chain(*found):
        yield mistake, as_stored(each, wrong)


def _dense(each: LayerConversion, neutral: Arrays) -> Iterator[Attempt]:
    kernel = neutral["weight"]
    if kernel.shape == kernel.T.shape:
        yield Mistake("transposed", "rows and columns exchanged"), neutral | {"weight": kernel.T}


def _convolution(each: LayerConversion, neutral: Arrays) -> Iterator[Attempt]:
    kernel = neutral["weight"]
    if 1 < kernel.shape[-2] <= thresholds.MAX_COLOUR_CHANNELS:
        mistake = Mistake("channel-order", "the input channels are reversed, as from RGB to BGR")
        yield mistake, neutral | {"weight": kernel[..., ::-1, :]}
    if each.kind == "convolution":
        mistake = Mistake("transposed", "input and output channels exchanged")
        yield mistake, neutral | {"weight": kernel.swapaxes(-1, -2)}
    if kernel.ndim == 4:
        mistake = Mistake("transposed", "height and width exchanged, as by .T")
        yield mistake, neutral | {"weight": kernel.swapaxes(0, 1)}


def _normalization(each: LayerConversion, neutral: Arrays) -> Iterator[Attempt]:
    if neutral.keys() >= {"mean", "variance"}:
        exchanged = {"mean": neutral["variance"], "variance": neutral["mean"]}
        yield Mistake("statistics-exchanged", "mean and variance exchanged"), neutral | exchanged


def _gates(each: LayerConversion, neutral: Arrays) -> Iterator[Attempt]:
    names = _GATE_NAMES[each.kind]
    for order in list(itertools.permutations(range(len(names))))[1:]:
        moved = [f"{names[b]} in place of {names[a]}" for a, b in enumerate(order) if a != b]
        mistake = Mistake("gate-order", f"the gates are mixed up, with {', '.join(moved)}")
        yield mistake, {term: blocks_in_order(array, order) for term, array in neutral.items()}
    if each.layouts == ("pytorch", "flax"):  # with an array for each gate, no single one shows this
        kernels = {term: array for term, array in neutral.items() if "kernel" in term}
        poured = {term: array.T.reshape(array.shape) for term, array in kernels.items()}
        yield Mistake("reshaped", "the kernels were reshaped, not transposed"), neutral | poured


def _bias_mistakes(each: LayerConversion, neutral: Arrays) -> Iterator[Attempt]:
    if "recurrent_bias" not in neutral:
        return
    first, second = (neutral[term] for term in _BIASES)
    zeros, total = np.zeros_like(first), first + second
    ways = {
        "the recurrent bias (PyTorch's bias_hh) was left out": (first, zeros),
        "the input bias (PyTorch's bias_ih) was left out": (zeros, second),
        "the whole bias was put in both places, which doubles it": (total, total),
        "the two biases were averaged": (first / 2, second / 2),
        "the two biases were added, though the candidate's must stay apart": (total, zeros),
        "the two biases were exchanged": (second, first),
    }
    theirs = _in_target(each)
    for term in _BIASES:
        if term in theirs and total.any() and np.array_equal(theirs[term], total):
            seen = "one bias has the sum, but the other was not set to zero"
            ways.setdefault(seen, (theirs["bias"], theirs["recurrent_bias"]))
    if each.kind == "gru":  # a converter may rightly add the first two gates', and stop there
        merged = merged_biases("gru", neutral)["bias"]
        ways["the candidate's recurrent bias was left out"] = merged, zeros
    for seen, biases in ways.items():
        if any(bias.any() for bias in biases):  # all zeros is a bias that never arrived
            yield Mistake("recurrent-bias", seen), neutral | dict(zip(_BIASES, biases, strict=True))


def _attention(each: LayerConversion, neutral: Arrays) -> Iterator[Attempt]:
    kernels = {term: array for term, array in neutral.items() if term.endswith("kernel")}
    poured = {term: array.T.reshape(array.shape) for term, array in kernels.items()}
    yield Mistake("transposed", "attention's projections were not transposed"), neutral | poured
    packed = PROJECTIONS[:3]
    terms = [it for it in ("kernel", "bias") if all(f"{name}/{it}" in neutral for name in packed)]
    terms = [it for it in terms if len({neutral[f"{name}/{it}"].shape for name in packed}) == 1]
    for order in list(itertools.permutations(packed))[1:]:
        moved = {
            f"{name}/{term}": neutral[f"{taken}/{term}"]
            for name, taken in zip(packed, order, strict=True)
            for term in terms
        }
        yield Mistake("qkv-order", f"they are in the order {', '.join(order)}"), neutral | moved
    layers = zip((each.source, each.target), each.layouts, strict=True)
    by_head = [it.arrays["query/kernel"] for it, at in layers if it and at != "pytorch"]
    if not by_head or neutral["query/kernel"].shape[1] % (heads := by_head[0].shape[1]):
        return
    for sizes in [(heads, 3), (3, heads)]:
        moved = {}
        for term in terms:
            whole = np.concatenate([neutral[f"{name}/{term}"] for name in packed], axis=-1)
            parts = np.split(_interleaved(whole, *sizes, -1), 3, axis=-1)
            moved |= {f"{name}/{term}": part for name, part in zip(packed, parts, strict=True)}
        yield Mistake("qkv-order", "they are packed head by head"), neutral | moved
    if all(array.shape[term != "output/kernel"] % heads == 0 for term, array in kernels.items()):
        for sizes in [(-1, heads), (heads, -1)]:
            moved = {
                term: _interleaved(array.T, *sizes, 1).T
                if term == "output/kernel"
                else _interleaved(array, *sizes, 1)
                for term, array in neutral.items()
                if term != "output/bias"
            }
            yield Mistake("head-order", "the heads' values alternate"), neutral | moved


def _interleaved(array: Array, outer: int, inner: int, rest: int) -> Array:
    """The last axis read as (outer, inner, rest), and written as (inner, outer, rest)."""
    split = array.reshape(*array.shape[:-1], outer, inner, rest)
    return split.swapaxes(-2, -3).reshape(array.shape)


_MISTAKES = {
    "dense": _dense,
    "convolution": _convolution,
    "depthwise": _convolution,
    "normalization": _normalization,
    "lstm": _gates,
    "gru": _gates,
    "attention": _attention,
}
