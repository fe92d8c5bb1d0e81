import numpy as np


def server(w, deltas, sizes, steps):
    one_step = np.average(deltas / steps, weights=sizes)
    # The number of steps now sets only the speed, and no longer where w ends.
    return w - np.average(steps, weights=sizes) * one_step
