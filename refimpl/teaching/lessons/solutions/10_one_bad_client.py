import numpy as np


def combine(deltas):
    return np.median(deltas, axis=0)
