"""A recipe's aggregator, from TFF's own factories."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
import tree

from refimpl.descriptions.aggregators import (
    AdaptiveNorm,
    Aggregator,
    Clipping,
    GaussianDP,
    Mean,
    Median,
    Quantized,
    Rule,
    SecureMean,
    TrimmedMean,
    Zeroing,
    built_in_parts,
    innermost,
)
from refimpl.descriptions.fields import implementation
from refimpl.descriptions.recipes import Recipe
from refimpl.weight_reading.server_state import estimate_at
from tff_backend.gathering import Gathering


def mean_factory(recipe: Recipe, sums: Any = None) -> Any:
    if recipe.weighting == "unweighted":
        # With uniform client weights, this is all that TFF's unweighted builders add.
        return tff.aggregators.as_weighted_aggregator(tff.aggregators.UnweightedMeanFactory(sums))
    return tff.aggregators.MeanFactory(sums)


def tff_aggregator(recipe: Recipe) -> Any:
    return _factory(recipe.aggregator, recipe)


def _factory(description: Aggregator, recipe: Recipe) -> Any:
    """For a rule, the deltas come back unsummed, as the innermost state."""
    if callable(description) or type(description) in RULES:
        return Gathering()
    return implementation(FACTORIES, description, "TffBackend")(description, recipe)


def _clipping(settings: Clipping, recipe: Recipe) -> Any:
    return tff.aggregators.clipping_factory(_bound(settings.norm), _factory(settings.inner, recipe))


def _zeroing(settings: Zeroing, recipe: Recipe) -> Any:
    inner = _factory(settings.inner, recipe)
    return tff.aggregators.zeroing_factory(_bound(settings.norm), inner, float(settings.norm_order))


def _secure_mean(settings: SecureMean, recipe: Recipe) -> Any:
    secure_sum = tff.aggregators.SecureSumFactory
    values = secure_sum(_bound(settings.norm))
    if settings.weighted:
        return tff.aggregators.MeanFactory(values, secure_sum(settings.largest_weight, 0.0))
    mean = tff.aggregators.UnweightedMeanFactory(values, secure_sum(1, 0))
    return tff.aggregators.as_weighted_aggregator(mean)


def _gaussian_dp(settings: GaussianDP, recipe: Recipe) -> Any:
    private = tff.aggregators.DifferentiallyPrivateFactory
    given = settings.noise_multiplier, settings.clients_per_round
    if isinstance(clip := settings.clip, AdaptiveNorm):
        adapting = clip.initial_estimate, clip.target_quantile, clip.learning_rate
        factory = private.gaussian_adaptive(*given, *adapting, settings.clipped_count_stddev)
    else:
        factory = private.gaussian_fixed(*given, clip)
    if recipe.model.dtype == "float64":
        _let_clip_float64(factory._query._numerator)
    return tff.aggregators.as_weighted_aggregator(factory)


def _let_clip_float64(query: Any) -> None:
    """TensorFlow Privacy keeps its bound in float32, and fails to build for other deltas."""
    sums = getattr(query, "_sum_query", query)
    stock = sums.preprocess_record_impl

    def clipped(bound: tf.Tensor, delta: Any) -> tuple[Any, tf.Tensor]:
        delta, norm = stock(tf.cast(bound, tf.float64), delta)
        return delta, tf.cast(norm, tf.float32)

    sums.preprocess_record_impl = clipped


def _quantized(settings: Quantized, recipe: Recipe) -> Any:
    sums = tff.aggregators.EncodedSumFactory.quantize_above_threshold(
        settings.bits, settings.threshold, stochastic=settings.stochastic
    )
    return mean_factory(recipe, sums)


def _bound(norm: float | AdaptiveNorm) -> Any:
    if not isinstance(norm, AdaptiveNorm):
        return norm
    return tff.aggregators.PrivateQuantileEstimationProcess.no_noise(**dataclasses.asdict(norm))


FACTORIES: dict[type, Callable[[Any, Recipe], Any]] = {
    Mean: lambda settings, recipe: mean_factory(recipe),
    SecureMean: _secure_mean,
    GaussianDP: _gaussian_dp,
    Quantized: _quantized,
    Clipping: _clipping,
    Zeroing: _zeroing,
}


def _median(settings: Median, ordered: tf.Tensor) -> tf.Tensor:
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def _trimmed_mean(settings: TrimmedMean, ordered: tf.Tensor) -> tf.Tensor:
    dropped = int(len(ordered) * settings.fraction)
    return tf.reduce_mean(ordered[dropped : len(ordered) - dropped], axis=0)


# What no sum can give. Each takes one array of all the clients, sorted along the clients' axis.
RULES: dict[type, Callable[[Any, tf.Tensor], tf.Tensor]] = {
    Median: _median,
    TrimmedMean: _trimmed_mean,
}


def rule_of(aggregator: Aggregator) -> Rule | None:
    """The function that must see all the deltas at once, if there is one."""
    last = innermost(aggregator)
    if callable(last):
        return last
    if not (rule := RULES.get(type(last))):
        return None
    return lambda deltas, weights: [
        rule(last, tf.sort(tf.stack(arrays), axis=0)).numpy()
        for arrays in zip(*deltas, strict=True)
    ]


def with_estimates(tff_state: Any, estimates: Mapping[str, float], aggregator: Aggregator) -> Any:
    last = innermost(aggregator)

    def written(path: tuple[Any, ...], leaf: Any) -> Any:
        if name := estimate_at(path):
            return np.float32(estimates[name])
        if isinstance(last, GaussianDP) and path[-2:-1] == ("sum_state",):
            # An adaptive query also holds its bound, and the noise for that bound, beside its sum.
            factor = last.value_noise_multiplier if path[-1] == "stddev" else 1.0
            return np.float32(factor * estimates[last.name])
        return leaf

    return tree.map_structure_with_path(written, tff_state)


def innermost_state(tff_state: Any) -> Any:
    """TFF keeps the state of a wrapped aggregator inside that of its wrapper."""
    while isinstance(tff_state, Mapping) and "inner_agg" in tff_state:
        tff_state = tff_state["inner_agg"]
    return tff_state


def read_measurements(recipe: Recipe, measured: Any) -> dict[str, float]:
    """TFF nests them as it nests the aggregators; ours are flat."""
    leaves = dict(reversed(list(_leaves(measured or {}))))  # the deltas' sum, not the weights'
    parts = built_in_parts(recipe.aggregator)
    return {name: leaves[name].item() for part in parts for name in part.measurements}


def _leaves(nested: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in nested.items():
        yield from _leaves(value) if isinstance(value, Mapping) else [(name, value)]


def with_total_weight(factory: Any) -> Any:
    """Also measures the clients' total weight, which shows whether one was dropped."""
    return tff.aggregators.add_measurements(
        factory,
        client_measurement_fn=lambda value, weight: collections.OrderedDict(
            total_weight=tff.federated_sum(weight)
        ),
    )
