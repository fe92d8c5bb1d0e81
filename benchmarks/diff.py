"""How long `diff` takes, and how much memory: `python benchmarks/diff.py`.

The targets are 5 s for 25 million weights in one layout, and 10 s for 100 million across two.
"""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import refimpl as ri
from refimpl.weights import Array

Arrays = list[Array]
RNG = np.random.default_rng(0)


def drawn(shapes: list[tuple[int, ...]]) -> Arrays:
    return [RNG.standard_normal(shape, np.float32) / 50 for shape in shapes]


def from_pytorch(arrays: Arrays) -> Arrays:
    """Kernels transposed, and the one after the 7 × 7 × 128 image in channel order."""

    def convert(array: Array) -> Array:
        if array.shape[0] == 7 * 7 * 128:
            array = array.reshape(49, 128, -1).swapaxes(0, 1).reshape(array.shape)
        return (array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T).copy()

    return list(map(convert, arrays))


MODELS: dict[str, list[tuple[int, ...]]] = {
    "6 arrays": [(3, 3, 64, 128), (128,), (7 * 7 * 128, 4000), (4000,), (4000, 10), (10,)],
    "850 arrays": [(3, 3, 128, 128), *[(128,)] * 4] * 170,
}
CASES: dict[str, Callable[[Arrays], Arrays]] = {
    "a copy": lambda arrays: [array.copy() for array in arrays],
    "rounding": lambda arrays: [np.nextafter(array, np.float32(1)) for array in arrays],
    "float16": lambda arrays: [array.astype(np.float16) for array in arrays],
    "from PyTorch": from_pytorch,
    "reversed and scaled": lambda arrays: [3 * array for array in reversed(arrays)],
    "unrelated": lambda arrays: drawn([array.shape for array in arrays]),
}


def pytorch_model() -> dict[str, Array]:
    """100 million weights: a convolution, a flattened image, an LSTM and 13 attention blocks."""
    shapes = {"conv.weight": (128, 64, 3, 3), "fc.weight": (4096, 7 * 7 * 128), "fc.bias": (4096,)}
    shapes |= {"rnn.weight_ih_l0": (4096, 4096), "rnn.weight_hh_l0": (4096, 1024)}
    shapes |= {"rnn.bias_ih_l0": (4096,), "rnn.bias_hh_l0": (4096,)}
    for block in range(13):
        for name, rows in [("in_proj_", 3072), ("out_proj.", 1024)]:
            shapes |= {f"a{block}.{name}weight": (rows, 1024), f"a{block}.{name}bias": (rows,)}
    return dict(zip(shapes, drawn(list(shapes.values())), strict=True))


def in_keras(state: dict[str, Array], *, is_right: bool) -> dict[str, Array]:
    """The wrong one has a mistake in every large layer."""
    dense = state["fc.weight"].reshape(-1, 128, 49).swapaxes(1, 2 if is_right else 1)
    gates = np.arange(4096).reshape(4, -1)[[0, 1, 2, 3] if is_right else [0, 2, 1, 3]].ravel()
    arrays = {
        "conv/kernel": state["conv.weight"].transpose(2, 3, 1, 0),
        "fc/kernel": dense.reshape(4096, -1).T,
        "fc/bias": state["fc.bias"],
        "rnn/kernel": state["rnn.weight_ih_l0"][gates].T,
        "rnn/recurrent_kernel": state["rnn.weight_hh_l0"][gates].T,
        "rnn/bias": (state["rnn.bias_ih_l0"] + state["rnn.bias_hh_l0"])[gates],
    }
    for block in range(13):
        kernels, biases = (
            np.split(state[f"a{block}.in_proj_{it}"], 3) for it in ("weight", "bias")
        )
        parts = ("query", "key", "value") if is_right else ("key", "query", "value")
        for part, kernel, bias in zip(parts, kernels, biases, strict=True):
            arrays[f"a{block}/{part}/kernel"] = kernel.T.reshape(1024, 16, 64)
            arrays[f"a{block}/{part}/bias"] = bias.reshape(16, 64)
        output = f"a{block}/attention_output"
        arrays[f"{output}/kernel"] = state[f"a{block}.out_proj.weight"].T.reshape(16, 64, 1024)
        arrays[f"{output}/bias"] = state[f"a{block}.out_proj.bias"]
    return {name: array.copy() for name, array in arrays.items()}


def measure(model: str, case: str, expected: Any, observed: Any) -> None:
    start, cpu = time.perf_counter(), time.process_time()
    report = ri.diff(expected, observed)
    seconds = f"{time.perf_counter() - start:.2f} | {time.process_time() - cpu:.2f}"
    tracemalloc.start()
    ri.diff(expected, observed)
    megabytes = tracemalloc.get_traced_memory()[1] // 10**6
    tracemalloc.stop()
    size = sum(it.size for it in (expected.values() if isinstance(expected, dict) else expected))
    causes = ", ".join(report.kinds) or report.verdict
    print(f"| {model} | {size:,} | {case} | {causes} | {seconds} | {megabytes} |", flush=True)


def main() -> None:
    print("| Model | Weights | Observed | Causes | Seconds | CPU seconds | Extra MB |")
    print("|---|---|---|---|---|---|---|")
    for model, shapes in MODELS.items():
        expected = drawn(shapes)
        for case, change in CASES.items():
            measure(model, case, expected, change(expected))
    state = pytorch_model()
    measure("PyTorch's", "Keras's, right", state, in_keras(state, is_right=True))
    measure("PyTorch's", "Keras's, wrong", state, in_keras(state, is_right=False))
    measure("PyTorch's", "Keras's, unrelated", state, in_keras(pytorch_model(), is_right=True))


if __name__ == "__main__":
    main()
