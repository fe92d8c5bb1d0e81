"""Each fault, made the way people make it. Nothing here comes from refimpl.checking.

A planter takes the model, its arrays in order and a generator. It returns what arrives, as
(name, array) pairs, or None if this model has no place for the fault.
"""

import itertools
import math

import numpy as np

import refimpl as ri


def _some(rng, places):
    """A random subset that is not empty; half the time, all of them."""
    places = list(places)
    count = len(places) if rng.random() < 0.5 else rng.integers(1, max(len(places), 1) + 1)
    return [places[index] for index in rng.permutation(len(places))[:count]]


def _edit(arrays, names, function):
    return [(name, function(array) if name in names else array) for name, array in arrays.items()]


def _kernels(arrays, *ranks):
    return [n for n, a in arrays.items() if n.endswith("kernel") and a.ndim in (ranks or (2, 4))]


def _as_keras_starts(name, array, rng):
    if name.endswith("kernel"):
        fans = array.size / array.shape[-1] + array.size / array.shape[-2]
        return (rng.uniform(-1, 1, array.shape) * math.sqrt(6 / fans)).astype(array.dtype)
    if name.endswith("embeddings"):
        return rng.uniform(-0.05, 0.05, array.shape).astype(array.dtype)
    return np.full_like(array, name.endswith(("gamma", "variance")))


def reinitialized(model, arrays, rng):
    return [(name, _as_keras_starts(name, array, rng)) for name, array in arrays.items()]


def partial_load(model, arrays, rng):
    layers = list(dict.fromkeys(name.split("/")[0] for name in arrays))
    if len(layers) < 2:
        return None
    skipped = list(rng.permutation(layers)[: rng.integers(1, len(layers))])
    return [
        (name, _as_keras_starts(name, array, rng) if name.split("/")[0] in skipped else array)
        for name, array in arrays.items()
    ]


def reordered(model, arrays, rng):
    """The names stay where they were, and the values move."""
    names = list(arrays)
    twins = [
        (a, b) for a, b in itertools.combinations(names, 2) if arrays[a].shape == arrays[b].shape
    ]
    orders = [
        sorted(names),
        [name for _, name in sorted((str(index), name) for index, name in enumerate(names))],
        [p.name for p in sorted(model.parameters, key=lambda p: p.role != "trainable")],
    ]
    if twins:
        a, b = twins[rng.integers(len(twins))]
        orders.append([{a: b, b: a}.get(name, name) for name in names])
    if not (orders := [order for order in orders if order != names]):
        return None
    order = orders[rng.integers(len(orders))]
    return [(name, arrays[source]) for name, source in zip(names, order, strict=True)]


def as_pytorch(kernel):
    return np.einsum("io->oi" if kernel.ndim == 2 else "hwio->oihw", kernel).copy()


def transposed(model, arrays, rng):
    return _edit(arrays, _some(rng, _kernels(arrays)), as_pytorch)


def reshaped(model, arrays, rng):
    def poured(kernel):
        return np.frombuffer(as_pytorch(kernel).tobytes(), kernel.dtype).reshape(kernel.shape)

    def just_transposed(kernel):
        """Poured, a square kernel is its own transpose: the same fault under another name."""
        orders = itertools.permutations(range(kernel.ndim))
        return any(np.array_equal(poured(kernel), kernel.transpose(axes)) for axes in orders)

    places = [name for name in _kernels(arrays) if not just_transposed(arrays[name])]
    return _edit(arrays, _some(rng, places), poured)


def flatten_order(model, arrays, rng):
    image = None
    for layer, shape in zip(model.layers, model.shapes, strict=False):
        if isinstance(layer, ri.Flatten | ri.Reshape) and len(shape) == 3:
            image = shape
        if image and isinstance(layer, ri.Dense):
            height, width, channels = image
            rows = [
                (y * width + x) * channels + channel
                for channel in range(channels)
                for y in range(height)
                for x in range(width)
            ]
            return _edit(arrays, [f"{layer.name}/kernel"], lambda kernel, rows=rows: kernel[rows])
    return None


def flipped_kernel(model, arrays, rng):
    return _edit(arrays, _some(rng, _kernels(arrays, 4)), lambda kernel: np.rot90(kernel, 2).copy())


def statistics_left_behind(model, arrays, rng):
    return [
        (name, _as_keras_starts(name, array, rng) if "/moving_" in name else array)
        for name, array in arrays.items()
    ]


def missing_arrays(model, arrays, rng):
    lost = [name for name in arrays if "/moving_" in name] or [rng.choice(list(arrays))]
    return [(name, array) for name, array in arrays.items() if name not in lost] or None


def extra_arrays(model, arrays, rng):
    pairs = list(arrays.items())
    if rng.random() < 0.5:
        pairs.insert(rng.integers(len(pairs) + 1), ("norm/num_batches_tracked", np.array(17)))
        return pairs
    size = rng.choice([0, 1e-3])
    slots = [(f"Adam/m/{n}", (size * rng.normal(size=a.shape)).astype(a.dtype)) for n, a in pairs]
    return [*pairs, ("iteration", np.array(300)), *slots]


def precision_loss(model, arrays, rng):
    def eight_significant_bits(array):
        fraction, exponent = np.frexp(array)
        return np.ldexp(np.round(fraction * 256) / 256, exponent).astype(array.dtype)

    def quantized(array):
        scale = np.abs(array).max() / 127
        return (np.round(array / scale).astype(np.int8) * scale).astype(array.dtype)

    ways = [
        lambda array: array.astype(np.float16),
        lambda array: array.astype(np.float16).astype(array.dtype),
        eight_significant_bits,
        lambda array: array.astype(np.int32),
        lambda array: array.astype(np.int32).astype(array.dtype),
        quantized,
    ]
    return _edit(arrays, arrays, ways[rng.integers(len(ways))])


def scaled(model, arrays, rng):
    factor = float(rng.choice([10, 0.1, 1 / 3, -1, 1.05, 0.999, 2]))
    return _edit(arrays, _some(rng, arrays), lambda array: array * factor)


def non_finite(model, arrays, rng):
    def spoilt(array):
        array = array.copy()
        where = rng.integers(array.size, size=rng.choice([1, 3, 10 * array.size]))
        array.flat[where] = rng.choice([np.nan, np.inf, -np.inf])
        return array

    return _edit(arrays, _some(rng, arrays), spoilt)


PLANTERS = {
    planter.__name__.replace("_", "-"): planter
    for planter in [
        *(reinitialized, partial_load, reordered, transposed, reshaped, flatten_order),
        *(flipped_kernel, statistics_left_behind, missing_arrays, extra_arrays),
        *(precision_loss, scaled, non_finite),
    ]
}


def plant(kind, model, arrays, rng):
    """None also where the fault changes nothing, such as the flip of a 1 × 1 kernel."""
    pairs = PLANTERS[kind](model, arrays, rng)
    if pairs is None or len(pairs) != len(arrays):
        return pairs
    unchanged = all(
        new.shape == old.shape and np.allclose(new, old, rtol=1e-6, atol=0)
        for (_, new), old in zip(pairs, arrays.values(), strict=True)
    )
    return None if unchanged else pairs


def _as_tensorflow(name):
    return f"cnn/{name}:0"


def _as_story_003(name):
    return "cnn_" + name.replace("/", "_")


# How the two sets reach diff: (model, expected by name, observed pairs) -> its arguments.
FORMS = {
    "lists": lambda model, a, b: (list(a.values()), [array for _, array in b]),
    "lists and model": lambda model, a, b: (list(a.values()), [array for _, array in b], model),
    "same names": lambda model, a, b: (ri.Weights(a), dict(b)),
    "other names": lambda model, a, b: (
        {_as_tensorflow(name): array for name, array in a.items()},
        {_as_story_003(name): array for name, array in b},
    ),
}
