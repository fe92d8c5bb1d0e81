"""Convolution, as a dense layer applied to every patch of the image."""

from refimpl.engine.layers import Output
from refimpl.engine.primitives.patches import patches_of
from refimpl.engine.primitives.windows import Windows
from refimpl.weights import Array


def convolve(x: Array, kernel: Array, *, windows: Windows) -> Output:
    """y[r, c] = Σᵢⱼ x[r + i, c + j]·K[i, j], with no flip of the kernel, as in Keras.

    With each window's pixels as one row, that is y = patches·K. So, as for `dense`,
    dK = patchesᵀ·dy and dpatches = dy·Kᵀ. A pixel's dx sums over all the patches that it lies in.
    """
    patches = patches_of(x, windows)  # [batch, rows, columns, window × channels]
    matrix = kernel.reshape(-1, kernel.shape[-1])  # [window × channels, filters]

    def backward(dy: Array) -> Array:
        return patches.fold(dy, matrix.T)

    def gradient(dy: Array, dkernel: Array) -> None:
        patches.transposed_times(dy, out=dkernel.reshape(matrix.shape))

    return patches.times(matrix), backward, gradient
