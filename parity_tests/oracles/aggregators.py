"""Aggregators of deltas that are one array. Random ones draw the engine's raw numbers."""

import math

import numpy as np

import refimpl as ri
from parity_tests.oracles.functions import f32
from refimpl import seeds


def weighted_mean(deltas, counts):
    return sum(n * delta for n, delta in zip(counts, deltas, strict=True)) / sum(counts)


def _middle(aggregator, deltas):
    kept = np.sort(deltas, axis=0)
    if isinstance(aggregator, ri.Median):
        return np.median(kept, axis=0)
    for _ in range(math.floor(aggregator.fraction * len(kept))):
        kept = kept[1:-1]
    return sum(kept) / len(kept)


def _in_32_bits(value, low, high):
    steps_per_unit = (2**32 - 1) / (high - low)
    last = round(low * steps_per_unit) + 2**32 - 1
    return min(round(min(max(value, low), high) * steps_per_unit), last) / steps_per_unit


def _quantized(aggregator, delta, rng):
    if delta.size <= aggregator.threshold:
        return delta
    levels = np.linspace(delta.min(), delta.max(), 2**aggregator.bits)
    chances = rng.random(delta.size) if aggregator.stochastic else [0.5] * delta.size
    sent = []
    for value, chance in zip(delta.flat, chances, strict=True):
        below, above = levels[levels <= value].max(), levels[levels >= value].min()
        sent.append(above if value - below > chance * (above - below) else below)
    return np.reshape(sent, delta.shape)


class Aggregation:
    """It keeps the estimates, and the last round's measurements."""

    def __init__(self, seed):
        self.seed, self.estimates, self.measurements = seed, {}, {}

    def of(self, aggregator, deltas, counts, round):
        counted = [(d, n) for d, n in zip(deltas, counts, strict=True) if n]
        match aggregator:
            case ri.Mean():
                return weighted_mean(deltas, counts)
            case ri.Median() | ri.TrimmedMean():
                return _middle(aggregator, [d for d, _ in counted])
            case ri.Clipping() | ri.Zeroing():
                return self.of(aggregator.inner, self._guarded(aggregator, deltas), counts, round)
            case ri.SecureMean():
                return self._secure(aggregator, deltas, counts)
            case ri.GaussianDP():
                return self._private(aggregator, deltas, round)
            case ri.Quantized():
                rng = np.random.default_rng(seeds.derive(self.seed, round, "rounding"))
                return weighted_mean([_quantized(aggregator, d, rng) for d in deltas], counts)
        return aggregator([ri.Weights({"w": d}) for d, _ in counted], [n for _, n in counted])[0]

    def _bound(self, aggregator, share_within):
        """This round's. `share_within(estimate)` moves an adaptive one for the next."""
        if not isinstance(a := aggregator.norm, ri.AdaptiveNorm):
            return a
        estimate = self.estimates.get(aggregator.name, a.initial_estimate)
        excess = share_within(estimate) - a.target_quantile
        self.estimates[aggregator.name] = estimate / math.exp(a.learning_rate * excess)
        if isinstance(aggregator, ri.SecureMean):
            return f32(f32(estimate) * f32(a.multiplier)) + f32(a.increment)
        return estimate * a.multiplier + a.increment

    def _guarded(self, aggregator, deltas):
        name, p = aggregator.name, aggregator.norm_order
        norms = [abs(d).max() if p == math.inf else (abs(d) ** p).sum() ** (1 / p) for d in deltas]
        bound = self._bound(aggregator, lambda estimate: np.mean(np.array(norms) <= estimate))
        self.measurements[f"{name}_norm"] = bound
        count = "clipped_count" if name == "clipping" else "zeroed_count"
        self.measurements[count] = sum(norm > bound for norm in norms)
        shrunk = bound if name == "clipping" else 0
        return [d * shrunk / n if n > bound else d for d, n in zip(deltas, norms, strict=True)]

    def _secure(self, aggregator, deltas, counts):
        sent = [n * d for n, d in zip(counts, deltas, strict=True)]
        bound = f32(self._bound(aggregator, lambda e: np.mean([abs(d).max() <= e for d in sent])))
        self.measurements |= {
            "secure_upper_threshold": bound,
            "secure_upper_clipped_count": sum((d > bound).any() for d in sent),
            "secure_lower_clipped_count": sum((d < -bound).any() for d in sent),
        }
        total = sum(np.vectorize(_in_32_bits)(d, -bound, bound) for d in sent)
        if not aggregator.weighted:
            return total / len(sent)
        return total / f32(sum(_in_32_bits(n, 0, 2**20 - 1) for n in counts))

    def _private(self, aggregator, deltas, round):
        """Andrew et al. 2021, algorithm 1."""
        z, expected = aggregator.noise_multiplier, aggregator.clients_per_round
        rng = np.random.default_rng(seeds.derive(aggregator.seed, round))
        noise = rng.standard_normal(deltas[0].shape) if z else 0
        norms = [math.sqrt((d**2).sum()) for d in deltas]
        count_noise = 0
        if z and isinstance(aggregator.clip, ri.AdaptiveNorm):
            deviation = aggregator.clipped_count_stddev or expected / 20
            count_noise = deviation * rng.standard_normal()
            z = 1 / math.sqrt(1 / z**2 - 1 / (2 * deviation) ** 2)

        def share_within(estimate):
            votes = sum(0.5 if norm <= estimate else -0.5 for norm in norms)
            return np.clip(0.5 + (votes + count_noise) / expected, 0, 1)

        bound = self._bound(aggregator, share_within)
        if "clip" in self.estimates:
            self.measurements["clip"] = self.estimates["clip"]
        clipped = sum(d * bound / max(n, bound) for d, n in zip(deltas, norms, strict=True))
        return (clipped + z * bound * noise) / expected
