import numpy as np

from refimpl.teaching.classifier import gradient


def fedavg(start_weights, cohorts):
    (server_w,) = start_weights
    rate = 0.1
    for cohort in cohorts:
        rate = max(rate - 0.02, 0.03)
        deltas, sizes = [], []
        for batches in cohort:
            w = server_w
            for x, y in batches:
                w = w - rate * gradient(w, x, y)
            deltas.append(server_w - w)
            sizes.append(sum(len(y) for x, y in batches))
        server_w = server_w - np.average(deltas, axis=0, weights=sizes)
        yield [server_w]
