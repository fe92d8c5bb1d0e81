import numpy as np


def server(weights, deltas, sizes):
    return weights - np.average(deltas, axis=0, weights=sizes)
