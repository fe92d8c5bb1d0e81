"""TFF's aggregation factories as descriptions, where refimpl has their twins."""

import inspect
from typing import Any

import numpy as np
import tensorflow_federated as tff

from refimpl.descriptions.aggregators import (
    AdaptiveNorm,
    Aggregator,
    Clipping,
    GaussianDP,
    Mean,
    Quantized,
    SecureMean,
    Zeroing,
)
from refimpl.errors import InputError
from tff_backend.runtime import safe_runtime

_FACTORY = tff.aggregators.WeightedAggregationFactory | tff.aggregators.UnweightedAggregationFactory
_LARGE = 2.0**60  # an estimate beside which no increment shows, and whose product is exact


def read_aggregator(given: Any) -> tuple[Aggregator, bool]:
    """The aggregator, and whether it ignores the clients' weights."""
    if not isinstance(given, _FACTORY):
        return given, False
    name = type(given).__name__
    if not type(given).__module__.startswith("tensorflow_federated."):
        raise _no_twin(name)
    if name in ("MeanFactory", "UnweightedMeanFactory"):
        return _read_mean(given, name), name == "UnweightedMeanFactory"
    if name == "_UnweightedAsWeightedFactory":
        return read_aggregator(given._factory)
    if name == "DifferentiallyPrivateFactory":
        return _read_private(given), True
    # TFF defines its wrappers inside functions, so their settings are in closures.
    if name.endswith("WrappedFactory") and "inner_agg_factory" in _closure(given.create):
        return read_aggregator(_closure(given.create)["inner_agg_factory"])  # it only measures
    if not name.endswith("RobustFactory"):
        raise _no_twin(name)
    settings = _closure(given.create)
    inner, unweighted = read_aggregator(settings["inner_agg_factory"])
    norm = _read_norm(_closure(settings["next_fn_impl"])["clipping_norm_process"])
    if order := _closure(settings["make_clip_fn"]).get("norm_order"):
        return Zeroing(norm, inner, order), unweighted
    return Clipping(norm, inner), unweighted


def _read_mean(given: Any, name: str) -> Mean | SecureMean | Quantized:
    weighted = name == "MeanFactory"
    values = given._value_sum_factory
    weights = given._weight_sum_factory if weighted else given._count_sum_factory
    if "DistributedDp" in type(values).__name__:
        raise _no_twin("distributed DP")
    if (
        type(values) is tff.aggregators.EncodedSumFactory
        and type(weights) is tff.aggregators.SumFactory
    ):
        return _read_quantized(values)
    is_secure = type(values) is type(weights) is tff.aggregators.SecureSumFactory
    expected = type(values) if is_secure else tff.aggregators.SumFactory
    for setting, value in vars(given).items():
        if value and type(value) is not expected:
            raise _no_twin(f"{name} with {setting.lstrip('_')}={type(value).__name__}")
    if not is_secure:
        return Mean()

    usual = (SecureMean.largest_weight, 0.0) if weighted else (1, 0)
    if (weights._upper_bound_threshold, weights._lower_bound_threshold) != usual:
        raise _no_twin("a secure sum of the weights with other bounds than secure_aggregator's")
    if values._lower_bound_threshold is not None:
        raise _no_twin("a secure sum with a lower bound of its own")
    bound = values._upper_bound_threshold
    is_process = isinstance(bound, tff.templates.EstimationProcess)
    return SecureMean(_read_norm(bound) if is_process else float(bound), weighted)


def _read_quantized(factory: Any) -> Quantized:
    if "quantize_above_threshold" not in getattr(factory._encoder_fn, "__qualname__", ""):
        raise _no_twin("an EncodedSumFactory with an encoder of your own")
    settings = _closure(factory._encoder_fn)
    if settings["kwargs"].get("min_max") is not None:
        raise _no_twin("quantization within a fixed min_max")
    stochastic = settings["kwargs"].get("stochastic", True)
    return Quantized(settings["quantization_bits"], settings["threshold"], stochastic=stochastic)


def _read_private(factory: Any) -> GaussianDP:
    query = getattr(factory._query, "_numerator", factory._query)
    kind = type(query).__name__
    if "Tree" in kind or kind == "RestartQuery":
        raise _no_twin("tree aggregation (DP-FTRL), whose noise is correlated between rounds")
    if type(factory._record_aggregation_factory) is not tff.aggregators.SumFactory:
        raise _no_twin("DP over another sum than SumFactory")
    if type(factory._query).__name__ != "NormalizedQuery":
        raise _no_twin(f"DP with a {kind} that is not normalized")
    count = float(factory._query._denominator)
    if kind == "GaussianSumQuery":
        return GaussianDP(
            _as_typed(query._stddev / query._l2_norm_clip), count, query._l2_norm_clip
        )
    if kind != "QuantileAdaptiveClipSumQuery":
        raise _no_twin(f"DP with a {kind}")

    quantile = query._quantile_estimator_query
    counting = quantile._below_estimate_query
    if not quantile._geometric_update or counting._denominator != count:
        raise _no_twin("a bound that does not adapt as gaussian_adaptive's does")
    clip = AdaptiveNorm(
        quantile._initial_estimate, quantile._target_quantile, quantile._learning_rate
    )
    on_sum, on_count = query._noise_multiplier, counting._numerator._stddev
    if not (on_sum or on_count):
        return GaussianDP(0.0, count, clip)
    if not (on_sum and on_count):
        raise _no_twin("noise on only one of the sum and the count")
    multiplier = _as_typed((on_sum**-2 + (2 * on_count) ** -2) ** -0.5)
    return GaussianDP(multiplier, count, clip, clipped_count_stddev=on_count)


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals)


def _read_norm(process: Any) -> float | AdaptiveNorm:
    """Its settings are compiled away, so they are read from what it computes, and then tried."""
    with safe_runtime():
        state = process.initialize()
        if not tff.structure.flatten(process.state_type.member):
            return _as_typed(process.report(state))
        query = state[0] if isinstance(state, tuple | list) else None
        if getattr(query, "below_estimate_state", None) != ():  # noise keeps its size there
            raise _no_twin("a bound that is noisy, or of your own")

        def bound(estimate: float) -> float:
            changed = query._replace(current_estimate=np.float32(estimate))
            return float(process.report((changed, *state[1:])))

        settings = query.current_estimate, query.target_quantile, query.learning_rate
        estimate, quantile, rate = map(_as_typed, settings)
        norms = [np.float32(estimate * factor) for factor in (0.25, 0.5, 3.0)]
        moved = process.next(state, norms)[0].current_estimate
        twin = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(estimate, quantile, rate)
        if moved != twin.next(twin.initialize(), norms)[0].current_estimate:
            raise _no_twin("a bound that does not adapt as no_noise's does")
        multiplier, increment = _as_typed(bound(_LARGE) / _LARGE), _as_typed(bound(0.0))
        if not np.isclose(bound(estimate), estimate * multiplier + increment, 1e-6, 0):
            raise _no_twin("a bound that is not linear in its estimate")
    return AdaptiveNorm(estimate, quantile, rate, multiplier, increment)


def _as_typed(value: Any) -> float:
    """The shortest decimal of TFF's float32, which is what the user typed."""
    return float(str(np.float32(value)))


def _no_twin(found: str) -> InputError:
    expected = "TFF's mean, clipping, zeroing, secure, quantizing or Gaussian DP aggregator"
    hint = "Pass the refimpl aggregator that it should equal, or a function (deltas, weights)."
    return InputError("aggregator", expected, found, hint)
