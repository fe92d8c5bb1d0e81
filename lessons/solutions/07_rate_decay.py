def rate_of(round):
    return max(0.01 - 0.0005 * (round + 1), 0.005)
