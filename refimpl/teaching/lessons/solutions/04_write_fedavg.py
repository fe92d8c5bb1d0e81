import numpy as np

from refimpl.teaching.classifier import gradient


def fedavg(start_weights, cohorts):
    (server_w,) = start_weights
    for cohort in cohorts:
        deltas, sizes = [], []
        for batches in cohort:
            w = server_w
            for x, y in batches:
                w = w - 0.1 * gradient(w, x, y)
            deltas.append(server_w - w)
            sizes.append(sum(len(y) for x, y in batches))
        server_w = server_w - np.average(deltas, axis=0, weights=sizes)
        yield [server_w]
