"""How long `diff` takes on 25 million weights: `python benchmarks/diff.py`. The target is 5 s."""

import time
import tracemalloc
from collections.abc import Callable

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


def main() -> None:
    print("| Model | Weights | Observed | Causes | Seconds | CPU seconds | Extra MB |")
    print("|---|---|---|---|---|---|---|")
    for model, shapes in MODELS.items():
        expected = drawn(shapes)
        size = sum(array.size for array in expected)
        for case, change in CASES.items():
            observed = change(expected)
            start, cpu = time.perf_counter(), time.process_time()
            report = ri.diff(expected, observed)
            seconds = f"{time.perf_counter() - start:.2f} | {time.process_time() - cpu:.2f}"
            tracemalloc.start()
            ri.diff(expected, observed)
            megabytes = tracemalloc.get_traced_memory()[1] // 10**6
            tracemalloc.stop()
            causes = ", ".join(report.kinds) or report.verdict
            print(f"| {model} | {size:,} | {case} | {causes} | {seconds} | {megabytes} |")


if __name__ == "__main__":
    main()
