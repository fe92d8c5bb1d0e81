"""Mistakes in differentially private and quantizing servers, with a few correct rewrites.

They were written by a model that had not read the detector.
"""

import numpy as np


def flatten(arrays):
    return np.concatenate([a.ravel() for a in arrays])


def unflatten(vector, like):
    ends = np.cumsum([a.size for a in like])[:-1]
    return [part.reshape(a.shape) for part, a in zip(np.split(vector, ends), like, strict=True)]


def subtract(left, right):
    return [a.astype(np.float64) - b for a, b in zip(left, right, strict=True)]


def weighted_sum(deltas, factors):
    return [
        sum(f * a for f, a in zip(factors, arrays, strict=True))
        for arrays in zip(*deltas, strict=False)
    ]


class Private:
    """DP-FedAvg with fixed clipping and a fixed divisor."""

    def __init__(self, rng, multiplier, clients, bound):
        self.rng = rng
        self.multiplier = multiplier
        self.clients = clients
        self.bound = bound
        self.round = 0

    def delta(self, weights, upload):
        return subtract(weights, upload)

    def norm(self, delta):
        return np.linalg.norm(flatten(delta))

    def factor(self, norm):
        return self.bound / max(norm, self.bound)

    def clip(self, delta):
        factor = self.factor(self.norm(delta))
        return [a * factor for a in delta]

    def total(self, deltas, counts):
        return [sum(arrays) for arrays in zip(*map(self.clip, deltas), strict=True)]

    def deviation(self):
        return self.multiplier * self.bound

    def draw(self, shape):
        return self.rng.standard_normal(shape)

    def noise(self, total):
        return [self.deviation() * self.draw(a.shape) for a in total]

    def divisor(self, counts):
        return self.clients

    def update(self, deltas, counts):
        total = self.total(deltas, counts)
        return [
            (a + z) / self.divisor(counts) for a, z in zip(total, self.noise(total), strict=True)
        ]

    def step(self, weights, uploads, counts):
        update = self.update([self.delta(weights, upload) for upload in uploads], counts)
        self.round += 1
        return [(w - a).astype(np.float32) for w, a in zip(weights, update, strict=True)]


class Compressed:
    """FedAvg whose large arrays are quantized with unbiased stochastic rounding."""

    def __init__(self, rng, bits, threshold):
        self.rng = rng
        self.bits = bits
        self.threshold = threshold

    def intervals(self):
        return 2**self.bits - 1

    def limits(self, array):
        return array.min(), array.max()

    def draw(self, shape):
        return self.rng.random(shape)

    def rounded(self, position):
        below = np.floor(position)
        return below + (self.draw(position.shape) < position - below)

    def decode(self, codes, low, high):
        return low + codes * (high - low) / self.intervals()

    def quantize(self, array):
        low, high = self.limits(array)
        if low == high:
            return array
        position = np.clip((array - low) / (high - low), 0, 1) * self.intervals()
        return self.decode(self.rounded(position), low, high)

    def compress(self, delta):
        return [self.quantize(a) if a.size > self.threshold else a for a in delta]

    def mean(self, deltas, counts):
        return weighted_sum(deltas, np.asarray(counts) / np.sum(counts))

    def update(self, deltas, counts):
        return self.mean([self.compress(delta) for delta in deltas], counts)

    def step(self, weights, uploads, counts):
        update = self.update([subtract(weights, upload) for upload in uploads], counts)
        return [(w - a).astype(np.float32) for w, a in zip(weights, update, strict=True)]


# Private: mistakes in the noise.


class NoiseDividedTwice(Private):
    truth = "The deviation meant for the mean is used on the sum, so it is divided twice."
    correct = False

    def deviation(self):
        return self.multiplier * self.bound / self.clients


class NoiseIgnoresBound(Private):
    truth = "The noise deviation is the multiplier alone, without the clipping bound."
    correct = False

    def deviation(self):
        return self.multiplier


class VarianceAsDeviation(Private):
    truth = "The variance of the noise is passed where its deviation belongs."
    correct = False

    def deviation(self):
        return (self.multiplier * self.bound) ** 2


class NoiseShareMissing(Private):
    truth = "Noise is split into one share per client, but the loop leaves one share out."
    correct = False

    def draw(self, shape):
        shares = [self.rng.standard_normal(shape) for _ in range(1, self.clients)]
        return sum(shares) / np.sqrt(self.clients)


class LaplaceNoise(Private):
    truth = "The noise has the right deviation but is Laplace, not Gaussian."
    correct = False

    def draw(self, shape):
        return self.rng.laplace(0, np.sqrt(0.5), shape)


class TruncatedNoise(Private):
    truth = "Noise comes from an initializer's truncated normal, rescaled to the right deviation."
    correct = False

    def draw(self, shape):
        values = self.rng.standard_normal(shape)
        while (outside := np.abs(values) > 2).any():
            values[outside] = self.rng.standard_normal(outside.sum())
        return values / 0.87962566


class BiasesWithoutNoise(Private):
    truth = "Only kernels get noise, and biases get none."
    correct = False

    def draw(self, shape):
        return super().draw(shape) if len(shape) > 1 else np.zeros(shape)


class NoiseBroadcast(Private):
    truth = "Noise is drawn for the last axis only and broadcast over the others."
    correct = False

    def draw(self, shape):
        return super().draw(shape[-1])


class NoiseDecays(Private):
    truth = "A leftover schedule shrinks the noise by 5 percent with every round."
    correct = False

    def deviation(self):
        return super().deviation() * 0.95**self.round


# Private: mistakes with random numbers and state.


class SameNoiseEveryRound(Private):
    truth = "The generator is rebuilt from one seed in every round, so the noise repeats."
    correct = False

    def noise(self, total):
        if self.round == 0:
            self.seed = self.rng.integers(2**63)
        self.rng = np.random.default_rng(self.seed)
        return super().noise(total)


class SameKeyForAllArrays(Private):
    truth = "All arrays of a round use one random key, so their noise starts with the same values."
    correct = False

    def noise(self, total):
        key = self.rng.integers(2**63)
        return [np.random.default_rng(key).normal(0, self.deviation(), a.shape) for a in total]


class OverlappingSeeds(Private):
    truth = "Seeds are base + round + array index, so other arrays reuse the noise in later rounds."
    correct = False

    def noise(self, total):
        if self.round == 0:
            self.seed = int(self.rng.integers(2**62))
        streams = [np.random.default_rng(self.seed + self.round + i) for i in range(len(total))]
        return [s.normal(0, self.deviation(), a.shape) for s, a in zip(streams, total, strict=True)]


class HardCodedSeed(Private):
    truth = "The given generator is ignored for a fixed seed, so every run has the same noise."
    correct = False

    def __init__(self, rng, **settings):
        super().__init__(np.random.default_rng(42), **settings)


class AccumulatorNotCleared(Private):
    truth = "The sum of clipped deltas is never reset, so it includes all earlier rounds."
    correct = False

    def total(self, deltas, counts):
        total = super().total(deltas, counts)
        self.kept = [a + b for a, b in zip(self.kept, total, strict=True)] if self.round else total
        return self.kept


# Private: mistakes in clipping.


class ClipEachArray(Private):
    truth = "Each array is clipped to the bound separately, not the delta as a whole."
    correct = False

    def clip(self, delta):
        return [a * self.factor(np.linalg.norm(a)) for a in delta]


class AlwaysNormalize(Private):
    truth = "The factor is not capped at 1, so short deltas are stretched to the bound."
    correct = False

    def factor(self, norm):
        return self.bound / (norm + 1e-12)


class SumOfNorms(Private):
    truth = "The norms of the arrays are added, instead of their squares."
    correct = False

    def norm(self, delta):
        return sum(np.linalg.norm(a) for a in delta)


class SquaredNorm(Private):
    truth = "The square root is missing from the norm."
    correct = False

    def norm(self, delta):
        return sum(np.sum(a**2) for a in delta)


class NormSkipsLastArray(Private):
    truth = "The last array is left out of the norm, though it is scaled with the rest."
    correct = False

    def norm(self, delta):
        return super().norm(delta[:-1])


class ClipAfterAveraging(Private):
    truth = "The mean of the deltas is clipped, instead of each client's delta."
    correct = False

    def total(self, deltas, counts):
        mean = [np.mean(arrays, axis=0) for arrays in zip(*deltas, strict=True)]
        return [a * len(deltas) for a in self.clip(mean)]


class NormsOutOfOrder(Private):
    truth = "The norms are sorted in place for logging, so clients get each other's clip factors."
    correct = False

    def total(self, deltas, counts):
        norms = [self.norm(delta) for delta in deltas]
        norms.sort()
        return weighted_sum(deltas, [self.factor(norm) for norm in norms])


class ResidualCarriedOver(Private):
    truth = "What clipping cuts off is fed back, unclipped, into the next round's sum."
    correct = False

    def total(self, deltas, counts):
        total = super().total(deltas, counts)
        result = [a + r for a, r in zip(total, self.residual, strict=True)] if self.round else total
        self.residual = subtract([sum(arrays) for arrays in zip(*deltas, strict=True)], total)
        return result


class NoiseBeforeClipping(Private):
    truth = "Each client's share of the noise is added before clipping and is clipped too."
    correct = False

    def update(self, deltas, counts):
        share = 1 / np.sqrt(len(deltas))
        noisy = [weighted_sum([delta, self.noise(delta)], [1, share]) for delta in deltas]
        return [a / self.clients for a in self.total(noisy, counts)]


# Private: mistakes in weighting, the divisor and plain slips.


class WeightedByExamples(Private):
    truth = "Clipped deltas are weighted by example counts, so large clients exceed the bound."
    correct = False

    def total(self, deltas, counts):
        return weighted_sum(map(self.clip, deltas), np.asarray(counts) / np.mean(counts))


class DivideByArrivals(Private):
    truth = "The divisor is the number of uploads, which is wrong when it differs from `clients`."
    correct = False

    def divisor(self, counts):
        return len(counts)


class DivisorOffByOne(Private):
    truth = "The divisor has 1 added as a guard against division by zero."
    correct = False

    def divisor(self, counts):
        return self.clients + 1


class LastClientDropped(Private):
    truth = "The loop over the clients stops one short."
    correct = False

    def total(self, deltas, counts):
        return super().total(deltas[:-1], counts[:-1])


class StaleReference(Private):
    truth = "Deltas are always measured from the first round's weights."
    correct = False

    def delta(self, weights, upload):
        if self.round == 0:
            self.reference = [w.copy() for w in weights]
        return subtract(self.reference, upload)


# Compressed: mistakes.


class RoundToNearest(Compressed):
    truth = "Values go to the nearest level, with no randomness."
    correct = False

    def rounded(self, position):
        return np.rint(position)


class RoundingReversed(Compressed):
    truth = "The comparison is reversed, so the farther level is the likelier one."
    correct = False

    def rounded(self, position):
        below = np.floor(position)
        above = below + (self.draw(position.shape) > position - below)
        return np.minimum(above, self.intervals())


class CentredDitherThenFloor(Compressed):
    truth = "Dither centred on zero is followed by truncation, which is half a level too low."
    correct = False

    def rounded(self, position):
        return np.trunc(position + self.draw(position.shape) - 0.5)


class OneLevelTooMany(Compressed):
    truth = "The range is cut into 2**bits intervals, which gives one level too many."
    correct = False

    def intervals(self):
        return 2**self.bits


class DecoderStepTooSmall(Compressed):
    truth = "The decoder divides the range by 2**bits while the encoder uses 2**bits - 1."
    correct = False

    def decode(self, codes, low, high):
        return low + codes * (high - low) / 2**self.bits


class SymmetricRange(Compressed):
    truth = "The levels span plus and minus the largest magnitude, not the min to the max."
    correct = False

    def limits(self, array):
        largest = np.abs(array).max()
        return -largest, largest


class OneDrawPerArray(Compressed):
    truth = "A single random number decides the rounding of a whole array."
    correct = False

    def draw(self, shape):
        return self.rng.random()


class ClientsShareDraws(Compressed):
    truth = "All clients of a round use the same seed, so their rounding errors are correlated."
    correct = False

    def update(self, deltas, counts):
        self.seed = self.rng.integers(2**63)
        return super().update(deltas, counts)

    def compress(self, delta):
        self.rng = np.random.default_rng(self.seed)
        return super().compress(delta)


class ThresholdIgnored(Compressed):
    truth = "Small arrays are quantized too."
    correct = False

    def compress(self, delta):
        return [self.quantize(a) for a in delta]


class QuantizeAfterAveraging(Compressed):
    truth = "The mean is quantized once, instead of each client's delta."
    correct = False

    def update(self, deltas, counts):
        return self.compress(self.mean(deltas, counts))


class CountsIgnored(Compressed):
    truth = "The mean is not weighted by the example counts."
    correct = False

    def mean(self, deltas, counts):
        return super().mean(deltas, np.ones(len(counts)))


class TopCodeWraps(Compressed):
    truth = "Codes are packed modulo 2**bits - 1, so the highest level comes back as the lowest."
    correct = False

    def rounded(self, position):
        return super().rounded(position) % self.intervals()


# Correct, but written differently.


class NoiseOnTheMean(Private):
    truth = "It divides first, then adds noise with a correspondingly smaller deviation."
    correct = True

    def update(self, deltas, counts):
        deviation = self.deviation() / self.clients
        return [self.rng.normal(a / self.clients, deviation) for a in self.total(deltas, counts)]


class NoiseSplitBetweenClients(Private):
    truth = "Each client adds an equal share of the noise variance after clipping."
    correct = True

    def update(self, deltas, counts):
        share = 1 / np.sqrt(len(deltas))
        noisy = [weighted_sum([self.clip(d), self.noise(d)], [1, share]) for d in deltas]
        return [sum(arrays) / self.clients for arrays in zip(*noisy, strict=True)]


class FlatSinglePrecision(Private):
    truth = "It works on one flat vector per client, in float32 throughout."
    correct = True

    def step(self, weights, uploads, counts):
        start, bound = flatten(weights), np.float32(self.bound)
        total = self.rng.standard_normal(start.size, np.float32) * np.float32(self.deviation())
        for upload in uploads:
            change = flatten(upload) - start
            total += change * (bound / max(np.sqrt(np.sum(change**2)), bound))
        return unflatten(start + total / np.float32(self.clients), weights)


class BoxMullerNoise(Private):
    truth = "Each array's noise comes from a fresh generator by the Box-Muller transform."
    correct = True

    def draw(self, shape):
        stream = np.random.default_rng(self.rng.integers(2**63))
        radius = np.sqrt(-2 * np.log1p(-stream.random(shape)))
        return radius * np.cos(2 * np.pi * stream.random(shape))


class DitherThenFloor(Compressed):
    truth = "It adds a uniform number from 0 to 1 and rounds down."
    correct = True

    def rounded(self, position):
        return np.minimum(np.floor(position + self.draw(position.shape)), self.intervals())


class AverageRebuiltModels(Compressed):
    truth = "It quantizes upload - weights, rebuilds each client's model and averages the models."
    correct = True

    def step(self, weights, uploads, counts):
        changes = [self.compress(subtract(upload, weights)) for upload in uploads]
        models = [[w + a for w, a in zip(weights, change, strict=True)] for change in changes]
        return [a.astype(np.float32) for a in self.mean(models, counts)]
