import numpy as np

from refimpl.teaching.classifier import gradient


def fedavg(start_weights, cohorts):
    (server_w,) = start_weights
    for cohort in cohorts:
        deltas, sizes = [], []
        for batches in cohort:
            w = server_w
            m = 0  # a client keeps nothing between rounds
            for x, y in batches:
                m = 0.9 * m + gradient(w, x, y)
                w = w - 0.1 * m
            deltas.append(server_w - w)
            sizes.append(sum(len(y) for x, y in batches))
        server_w = server_w - np.average(deltas, axis=0, weights=sizes)
        yield [server_w]
