"""Servers with DP or quantization, right or with one mistake, in NumPy without the engine."""

import numpy as np

import refimpl as ri

SHAPES = [(100, 150), (150,), (150, 32), (32,), (18,)]  # 20,000 weights
MULTIPLIER = 0.3
CLIENTS = 10
BOUND = 0.8


def norm(arrays):
    return np.sqrt(sum(np.sum(np.square(array, dtype=float)) for array in arrays))


def shrunk(arrays, bound):
    return [array * float(min(1, bound / norm(arrays))) for array in arrays]


def summed(deltas, coefficients):
    pairs = list(zip(deltas, coefficients, strict=True))
    return [sum(c * delta[i] for delta, c in pairs) for i in range(len(deltas[0]))]


def simulate(aggregate, seed, *, rounds=4, clients=CLIENTS, shapes=SHAPES, server=None):
    """A trace of uploads. The deltas share a direction, and their norms lie around 1."""
    rng = np.random.default_rng([seed, 1])
    weights = [(0.1 * rng.standard_normal(shape)).astype("float32") for shape in shapes]
    trace = ri.Trace(weights)
    for round in range(rounds):
        common = [rng.standard_normal(shape, "float32") for shape in shapes]
        uploads = []
        for _ in range(clients):
            delta = [each + rng.standard_normal(each.shape, "float32") for each in common]
            delta = shrunk(delta, rng.lognormal(0, 0.5))
            uploads.append([w - d for w, d in zip(weights, delta, strict=True)])
        deltas = [[w - u for w, u in zip(weights, each, strict=True)] for each in uploads]
        counts = rng.integers(10, 300, clients).tolist()
        step = aggregate(deltas, counts, weights, round)
        step = server(step) if server else step
        weights = [(w - s).astype("float32") for w, s in zip(weights, step, strict=True)]
        trace.add_uploads(uploads, counts, weights)
    return trace


def private_mean(seed, bug=None, factor=1.0, multiplier=MULTIPLIER):
    """`factor` is on the noise alone."""
    rng = np.random.default_rng([seed, 2])

    def noise(shape):
        if bug in ("same_each_round", "same_each_array"):
            source = np.random.default_rng(shape if bug == "same_each_round" else rng_seed[0])
            return source.standard_normal(shape)
        return {
            "laplace": lambda: rng.laplace(0, 0.5**0.5, shape),
            "uniform": lambda: rng.uniform(-(3**0.5), 3**0.5, shape),
            "same_each_row": lambda: np.broadcast_to(rng.standard_normal(shape[-1]), shape),
            "not_in_biases": lambda: rng.standard_normal(shape) * (len(shape) > 1),
        }.get(bug, lambda: rng.standard_normal(shape))()

    def clipped(delta, weights):
        if bug == "weights_clipped":
            trained = shrunk([w - d for w, d in zip(weights, delta, strict=True)], BOUND)
            return [w - t for w, t in zip(weights, trained, strict=True)]
        if bug == "arrays_clipped":
            return [shrunk([array], BOUND)[0] for array in delta]
        bounds = {"unclipped": np.inf, "bound_halved": BOUND / 2, "bound_raised": 1.3 * BOUND}
        return shrunk(delta, bounds.get(bug, BOUND))

    rng_seed = [0]

    def aggregate(deltas, counts, weights, round):
        rng_seed[0] = round
        shares = (
            np.array(counts) / sum(counts) if bug == "weighted" else [1 / len(deltas)] * len(deltas)
        )
        mean = summed([clipped(delta, weights) for delta in deltas], shares)
        deviation = factor * multiplier * BOUND / len(deltas)
        sign = -1 if bug == "flipped" else 1
        return [sign * array + deviation * noise(array.shape) for array in mean]

    return aggregate


def adaptive_mean(seed, reverse=False):
    """Andrew et al. (2021), from a bound of 0.2 towards the median, as a rate of 0.3."""
    rng = np.random.default_rng([seed, 3])
    bounds = [0.2]

    def aggregate(deltas, counts, weights, round):
        bound, count = bounds[-1], len(deltas)
        on_count = 0.05 * count
        on_sum = (MULTIPLIER**-2 - (2 * on_count) ** -2) ** -0.5
        total = summed([shrunk(delta, bound) for delta in deltas], [1] * count)
        below = sum((norm(delta) <= bound) != reverse for delta in deltas)
        share = np.clip((below + rng.normal(0, on_count)) / count, 0, 1)
        bounds.append(bound * np.exp(-0.3 * (share - 0.5)))
        return [(array + rng.normal(0, on_sum * bound, array.shape)) / count for array in total]

    return aggregate


def quantized_mean(seed, rounding="random", bits=8, threshold=1000):
    rng = np.random.default_rng([seed, 4])
    to_level = {
        "random": lambda x: np.floor(x + rng.random(x.shape)),
        "shy": lambda x: np.floor(x + 0.8 * rng.random(x.shape)),
        "none": lambda x: x,
        "nearest": np.round,
        "down": np.floor,
        "up": np.ceil,
    }[rounding]

    def sent(array):
        step = np.ptp(array) / (2**bits - 1)
        if array.size <= threshold:
            return array
        return array.min() + step * to_level((array - array.min()) / step)

    def aggregate(deltas, counts, weights, round):
        return summed([list(map(sent, delta)) for delta in deltas], np.array(counts) / sum(counts))

    return aggregate


def private_server(multiplier=MULTIPLIER, clip=BOUND, optimizer=None, clients=CLIENTS):
    aggregator = ri.GaussianDP(multiplier, clients, clip)
    return ri.Server(optimizer or ri.SGD(1.0), aggregator, "unweighted")
