"""Starting weights: for a given seed, the numbers that Keras 2.14 draws."""

import math

import numpy as np

from refimpl.descriptions import initializers
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.shapes import Shape
from refimpl.errors import check_count
from refimpl.tf_random import distributions, philox
from refimpl.weights import Array, Weights

_TRUNCATED_STDDEV = 0.87962566103423978  # of a standard normal that is cut off at ±2


def initial_weights(model: Model | ExternalModel, seed: int = 0) -> Weights:
    """Each array from its layer's initializer. `seed` serves those with no seed of their own."""
    check_count("seed", seed, 0)
    if isinstance(model, ExternalModel):
        return model.weights.map(np.array)
    return Weights((p.name, _initial(p, seed, model.dtype)) for p in model.parameters)


def _initial(parameter: Parameter, seed: int, dtype: str) -> Array:
    initializer = parameter.known_initializer(seed)
    if not parameter.unit_forget_bias:
        return _draw(initializer, parameter.shape, dtype).reshape(parameter.shape)
    # An open forget gate lets gradients through from the start (Jozefowicz et al. 2015).
    units = parameter.size // 4
    before, after = (_draw(initializer, (count,), dtype) for count in (units, 2 * units))
    return np.concatenate([before, np.ones(units, dtype), after])


def distribution_of(
    initializer: initializers.Initializer, shape: Shape
) -> initializers.Initializer:
    """Works out what a `VarianceScaling` means for one array. Others come back as they are."""
    if not isinstance(initializer, initializers.VarianceScaling):
        return initializer
    window = math.prod(shape[:-2])
    fan_in, fan_out = window * shape[-2:][0], window * shape[-1]
    fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    variance = initializer.scale / fan[initializer.mode]
    seed = initializer.seed
    if initializer.distribution == "uniform":
        limit = math.sqrt(3 * variance)
        return initializers.RandomUniform(-limit, limit, seed)
    if initializer.distribution == "truncated_normal":
        return initializers.TruncatedNormal(0.0, math.sqrt(variance) / _TRUNCATED_STDDEV, seed)
    return initializers.RandomNormal(0.0, math.sqrt(variance), seed)


def _draw(initializer: initializers.Initializer, shape: Shape, dtype: str) -> Array:
    law = distribution_of(initializer, shape)
    count = math.prod(shape)
    if isinstance(law, initializers.Constant):
        return np.full(count, law.value, dtype)
    assert not isinstance(law, initializers.Unknown)
    stream = philox.stateless(law.seed or 0)
    if isinstance(law, initializers.Orthogonal):
        rows, columns = count // shape[-1], shape[-1]
        tall = distributions.normal(stream, count, dtype).reshape(max(rows, columns), -1)
        q, r = np.linalg.qr(tall)
        q *= np.sign(np.diag(r))  # without that, the signs would be those that QR happens to choose
        return law.gain * (q.T if rows < columns else q).ravel()
    if isinstance(law, initializers.RandomUniform):
        low, high = np.array([law.minval, law.maxval], dtype)
        return distributions.uniform(stream, count, dtype) * (high - low) + low
    assert not isinstance(law, initializers.VarianceScaling)
    truncated = isinstance(law, initializers.TruncatedNormal)
    draw = distributions.truncated_normal if truncated else distributions.normal
    return draw(stream, count, dtype) * law.stddev + law.mean
