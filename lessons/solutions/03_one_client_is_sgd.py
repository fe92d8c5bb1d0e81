def like_fedavg(gradient, start, batches, rate, rounds):
    w = start
    for _ in range(rounds):
        m = 0  # a client keeps nothing between rounds
        for x, y in batches:
            m = 0.9 * m + gradient(w, x, y)
            w = w - rate * m
    return w
