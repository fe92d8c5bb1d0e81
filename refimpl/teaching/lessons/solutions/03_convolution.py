import numpy as np


def image_gradient(kernel, dy):
    dx = np.zeros((8, 8))
    for r, c in np.ndindex(dy.shape):
        dx[r : r + 3, c : c + 3] += dy[r, c] * kernel
    return dx
