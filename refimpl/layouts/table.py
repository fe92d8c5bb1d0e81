"""How each framework stores each kind of layer: the one table behind diff, convert and loading.

A form reads a layer's arrays into neutral ones, and writes those back. Neutral kernels are
([window,] inputs, outputs), with attention's heads joined and a depthwise kernel as a convolution
of one input. Gates are in Keras's order, and a recurrent layer keeps both of its biases.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Literal, NamedTuple

import numpy as np

from refimpl.weights import Array

LAYOUTS = ("keras", "tff", "pytorch", "flax")  # TFF's arrays are Keras's, in another order
TITLES = {"keras": "Keras", "tff": "TFF", "pytorch": "PyTorch", "flax": "Flax"}
CONVOLUTIONS = ("convolution", "depthwise")
PROJECTIONS = ("query", "key", "value", "output")
# LSTM: input, forget, candidate, output. GRU: update, reset, candidate. The letters are Flax's.
GATES = {"lstm": "ifgo", "gru": "zrn"}
_RESET_FIRST = (1, 0, 2)  # a GRU's gates in PyTorch and in Flax's packed cell

Kind = Literal[
    "dense",
    "convolution",
    "depthwise",
    "embedding",
    "matrix",  # a PyTorch weight without a bias, which may be a Linear's or an Embedding's
    "normalization",
    "lstm",
    "gru",
    "attention",
    "other",  # a lone array, of which no layout is known
]
Arrays = dict[str, Array]  # one layer's, by term
Terms = Collection[str]  # those that the target has, where a framework has several forms


class Form(NamedTuple):
    read: Callable[[Arrays], Arrays]
    write: Callable[[Arrays, Terms], Arrays]


def blocks_in_order(array: Array, order: Sequence[int]) -> Array:
    """The last axis cut into equal blocks, such as gates, and joined in another order."""
    blocks = np.split(array, len(order), axis=-1)
    return np.concatenate([blocks[index] for index in order], axis=-1)


def axes_to_pytorch(rank: int) -> tuple[int, ...]:
    """PyTorch's kernels are (outputs, inputs[, window])."""
    return rank - 1, rank - 2, *range(rank - 2)


def axes_from_pytorch(rank: int) -> tuple[int, ...]:
    return *range(2, rank), 1, 0


def _on_weight(read: Callable[[Array], Array], write: Callable[[Array], Array]) -> Form:
    return Form(
        lambda arrays: arrays | {"weight": read(arrays["weight"])},
        lambda arrays, terms: arrays | {"weight": write(arrays["weight"])},
    )


_AS_IT_IS = Form(dict, lambda arrays, terms: dict(arrays))
_OUTPUTS_FIRST = _on_weight(
    lambda kernel: kernel.transpose(axes_from_pytorch(kernel.ndim)),
    lambda kernel: kernel.transpose(axes_to_pytorch(kernel.ndim)),
)
# (window, channels, multiplier). Only a target's own shape says how to split the last two again.
_KERAS_DEPTHWISE = _on_weight(
    lambda kernel: kernel.reshape(*kernel.shape[:-2], 1, -1), lambda kernel: kernel.swapaxes(-1, -2)
)


def _recurrent(
    kernel: Array, recurrent: Array, first: Array | None, second: Array | None
) -> Arrays:
    arrays = {"kernel": kernel, "recurrent_kernel": recurrent}
    if first is None and second is None:
        return arrays
    zeros = np.zeros(kernel.shape[-1], kernel.dtype)
    biases = [zeros if bias is None else bias for bias in (first, second)]
    return arrays | {"bias": biases[0], "recurrent_bias": biases[1]}


def merged_biases(kind: str, arrays: Arrays) -> Arrays:
    """The same layer, with all that can move there in the first bias.

    Both are added to each gate, but a GRU multiplies its candidate's second one by the reset gate.
    """
    if "recurrent_bias" not in arrays:
        return arrays
    second = arrays["recurrent_bias"]
    is_apart = (np.arange(second.size) >= second.size * 2 // 3) & (kind == "gru")
    zero = second.dtype.type(0)
    first = arrays["bias"] + np.where(is_apart, zero, second)
    return arrays | {"bias": first, "recurrent_bias": np.where(is_apart, second, zero)}


def _keras_recurrent(kind: str) -> Form:
    def read(arrays: Arrays) -> Arrays:
        bias = arrays.get("bias")
        kernels = arrays["kernel"], arrays["recurrent_kernel"]
        if bias is not None and bias.ndim == 2:
            return _recurrent(*kernels, bias[0], bias[1])
        return _recurrent(*kernels, bias, None)

    def write(arrays: Arrays, terms: Terms) -> Arrays:
        written = {term: arrays[term] for term in ("kernel", "recurrent_kernel")}
        if "bias" in arrays:
            both = [arrays["bias"], arrays["recurrent_bias"]]
            written["bias"] = np.stack(both) if kind == "gru" else both[0] + both[1]
        return written

    return Form(read, write)


def _with_gates_exchanged(kind: str, array: Array) -> Array:
    return blocks_in_order(array, _RESET_FIRST) if kind == "gru" else array


def _pytorch_recurrent(kind: str) -> Form:
    names = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh"}
    names |= {"bias": "bias_ih", "recurrent_bias": "bias_hh"}

    def read(arrays: Arrays) -> Arrays:
        moved = {term: _with_gates_exchanged(kind, array.T) for term, array in arrays.items()}
        biases = moved.get("bias_ih"), moved.get("bias_hh")
        return _recurrent(moved["weight_ih"], moved["weight_hh"], *biases)

    def write(arrays: Arrays, terms: Terms) -> Arrays:
        return {names[term]: _with_gates_exchanged(kind, it).T for term, it in arrays.items()}

    return Form(read, write)


def _flax_recurrent(kind: str) -> Form:
    """A dense layer for each gate, such as "hf". Two of NNX's cells pack them, as "dense_h"."""
    gates = GATES[kind]

    def read(arrays: Arrays) -> Arrays:
        def joined(side: str, term: str) -> Array | None:
            if (packed := arrays.get(f"dense_{side}/{term}")) is not None:
                return _with_gates_exchanged(kind, packed)
            parts = [arrays.get(f"{side}{gate}/{term}") for gate in gates]
            if not (present := [part for part in parts if part is not None]):
                return None
            zeros = np.zeros_like(present[0])
            return np.concatenate([zeros if part is None else part for part in parts], axis=-1)

        kernel, recurrent = joined("i", "kernel"), joined("h", "kernel")
        assert kernel is not None and recurrent is not None
        return _recurrent(kernel, recurrent, joined("i", "bias"), joined("h", "bias"))

    def write(arrays: Arrays, terms: Terms) -> Arrays:
        arrays = merged_biases(kind, arrays)
        whole = {("i", "kernel"): arrays["kernel"], ("h", "kernel"): arrays["recurrent_kernel"]}
        if "bias" in arrays:
            whole["i" if kind == "gru" else "h", "bias"] = arrays["bias"]
        written = {}
        for (side, term), array in whole.items():
            if "dense_i/kernel" in terms:
                written[f"dense_{side}/{term}"] = _with_gates_exchanged(kind, array)
            else:
                parts = zip(gates, np.split(array, len(gates), axis=-1), strict=True)
                written |= {f"{side}{gate}/{term}": part for gate, part in parts}
        if kind == "gru" and "bias" in arrays:
            written["hn/bias"] = np.split(arrays["recurrent_bias"], 3)[2]
        return written

    return Form(read, write)


def _join_heads(arrays: Arrays) -> Arrays:
    """Kernels are (inputs, heads, size), and the output's is (heads, size, outputs)."""

    def joined(term: str, array: Array) -> Array:
        if term.endswith("bias"):
            return array.ravel()
        is_output = term.startswith("output")
        return array.reshape((-1, array.shape[-1]) if is_output else (len(array), -1))

    return {term: joined(term, array) for term, array in arrays.items()}


def _unpack_attention(arrays: Arrays) -> Arrays:
    if "in_proj_weight" in arrays:
        kernels = np.split(arrays["in_proj_weight"], 3)
    else:  # keys or values of another width
        kernels = [arrays[f"{letter}_proj_weight"] for letter in "qkv"]
    biases: Sequence[Array | None] = [None] * 3
    if "in_proj_bias" in arrays:
        biases = np.split(arrays["in_proj_bias"], 3)
    parts = zip(
        PROJECTIONS,
        [*kernels, arrays["out_proj.weight"]],
        [*biases, arrays.get("out_proj.bias")],
        strict=True,
    )
    neutral = {}
    for name, kernel, bias in parts:
        neutral[f"{name}/kernel"] = kernel.T
        neutral |= {} if bias is None else {f"{name}/bias": bias}
    return neutral


def _pack_attention(arrays: Arrays, terms: Terms) -> Arrays:
    kernels = [arrays[f"{name}/kernel"].T for name in PROJECTIONS[:3]]
    if len({kernel.shape for kernel in kernels}) == 1:
        written = {"in_proj_weight": np.concatenate(kernels)}
    else:
        written = {f"{it}_proj_weight": kernel for it, kernel in zip("qkv", kernels, strict=True)}
    if all(f"{name}/bias" in arrays for name in PROJECTIONS[:3]):
        written["in_proj_bias"] = np.concatenate([arrays[f"{it}/bias"] for it in PROJECTIONS[:3]])
    written["out_proj.weight"] = arrays["output/kernel"].T
    return written | ({"out_proj.bias": arrays["output/bias"]} if "output/bias" in arrays else {})


_BY_HEAD = Form(_join_heads, _AS_IT_IS.write)  # the target's own shapes give the heads
_FORMS: dict[str, dict[str, Form]] = {
    "dense": {"pytorch": _OUTPUTS_FIRST},
    "convolution": {"pytorch": _OUTPUTS_FIRST},
    "depthwise": {"keras": _KERAS_DEPTHWISE, "pytorch": _OUTPUTS_FIRST},
    "attention": {
        "keras": _BY_HEAD,
        "flax": _BY_HEAD,
        "pytorch": Form(_unpack_attention, _pack_attention),
    },
    **{
        kind: {
            "keras": _keras_recurrent(kind),
            "flax": _flax_recurrent(kind),
            "pytorch": _pytorch_recurrent(kind),
        }
        for kind in GATES
    },
}


def form_of(kind: str, layout: str) -> Form:
    return _FORMS.get(kind, {}).get(layout, _AS_IT_IS)


# What a framework calls an array, where that is not its term: by (kind, term), or else by term.
_SPELLINGS: dict[str, dict[str | tuple[str, str], str]] = {
    "keras": {
        "weight": "kernel",
        "mean": "moving_mean",
        "variance": "moving_variance",
        ("depthwise", "weight"): "depthwise_kernel",
        ("embedding", "weight"): "embeddings",
        ("normalization", "weight"): "gamma",
        ("normalization", "bias"): "beta",
        "output/kernel": "attention_output/kernel",
        "output/bias": "attention_output/bias",
    },
    "flax": {
        "weight": "kernel",
        "variance": "var",
        ("embedding", "weight"): "embedding",
        ("normalization", "weight"): "scale",
        "output/kernel": "out/kernel",
        "output/bias": "out/bias",
    },
    "pytorch": {"mean": "running_mean", "variance": "running_var"},
}


def array_name(layout: str, kind: str, layer: str, term: str, cell: int | None = None) -> str:
    """For a target that has no names of its own. `cell` is as in `StoredLayer`.

    >>> array_name("pytorch", "lstm", "read", "bias_hh", cell=3)
    'read.bias_hh_l1_reverse'
    >>> array_name("flax", "normalization", "block.bn", "variance")
    'batch_stats/block/bn/var'
    """
    spellings = _SPELLINGS[layout]
    word = "" if kind == "other" else spellings.get((kind, term), spellings.get(term, term))
    path = [part for part in layer.replace(".", "/").split("/") if part]
    if layout == "pytorch":
        depth, is_backward = divmod(cell or 0, 2)
        word += f"_l{depth}" + "_reverse" * is_backward if kind in GATES else ""
        return ".".join(filter(None, [*path, word]))
    path += [] if cell is None else [f"cell_{cell}"]
    if layout == "flax":
        path.insert(0, "batch_stats" if term in ("mean", "variance") else "params")
    return "/".join(filter(None, [*path, word]))
