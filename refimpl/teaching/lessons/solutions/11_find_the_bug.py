from refimpl.teaching.classifier import gradient


def my_round(server_w, cohort, round):
    total, weight = 0, 0
    for batches in cohort:
        w = server_w.copy()
        for x, y in batches:
            w -= 0.1 * 0.5**round * gradient(w, x, y)
        n = sum(len(y) for x, y in batches)
        total = total + n * (server_w - w)
        weight = weight + n
    return server_w - total / weight
