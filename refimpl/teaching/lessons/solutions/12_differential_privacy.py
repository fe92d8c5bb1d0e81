import numpy as np


def private_mean(deltas, clip, z, rng):
    lengths = np.linalg.norm(deltas, axis=1, keepdims=True)
    clipped = deltas * clip / np.maximum(lengths, clip)
    noise = rng.normal(0, z * clip, deltas.shape[1])
    return (clipped.sum(axis=0) + noise) / len(deltas)
