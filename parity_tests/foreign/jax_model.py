"""The model and its loss, written by hand in JAX. Weights are by name, in Keras's layout."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from parity_tests.foreign.plans import CLASSES, IMAGE

# Keras's defaults for BatchNormalization
MOMENTUM = 0.99
EPSILON = 1e-3
MODEL_BUGS = (
    "dropout_not_rescaled",
    "batch_norm_in_inference",
    "batch_norm_momentum_reversed",
    "softmax_twice",
)


def fresh_weights(architecture, random):
    """Glorot's uniform kernels and zero biases, in the order of Keras's `get_weights()`."""

    def kernel(*shape):
        limit = np.sqrt(6 / (np.prod(shape[:-2]) * (shape[-2] + shape[-1])))
        return random.uniform(-limit, limit, shape)

    weights = {}
    side, _, width = IMAGE
    size = architecture.kernel_size
    for n, filters in enumerate(architecture.filters):
        weights[f"conv{n}/kernel"] = kernel(size, size, width, filters)
        weights[f"conv{n}/bias"] = np.zeros(filters)
        if architecture.batch_norm:
            for name, value in [("gamma", 1), ("beta", 0), ("moving_mean", 0), ("moving_var", 1)]:
                weights[f"conv{n}/{name}"] = np.full(filters, value)
        side = (side if architecture.padding == "same" else side - size + 1) // 2
        width = filters
    width *= side * side
    for n, units in enumerate([*architecture.hidden, CLASSES]):
        weights[f"dense{n}/kernel"] = kernel(width, units)
        weights[f"dense{n}/bias"] = np.zeros(units)
        width = units
    return {name: array.astype(np.float32) for name, array in weights.items()}


def split(weights):
    """The trainable weights, and BatchNorm's statistics."""
    statistics = {name: array for name, array in weights.items() if "moving" in name}
    return {name: array for name, array in weights.items() if name not in statistics}, statistics


def _batch_norm(x, layer, weights, statistics, bug):
    old_mean = statistics[f"{layer}/moving_mean"]
    old_variance = statistics[f"{layer}/moving_var"]
    if bug == "batch_norm_in_inference":
        mean, variance = old_mean, old_variance
    else:
        mean = x.mean((0, 1, 2))
        variance = x.var((0, 1, 2))
        step = MOMENTUM if bug == "batch_norm_momentum_reversed" else 1 - MOMENTUM
        statistics = statistics | {
            f"{layer}/moving_mean": old_mean + step * (mean - old_mean),
            f"{layer}/moving_var": old_variance + step * (variance - old_variance),
        }
    normalized = (x - mean) * jax.lax.rsqrt(variance + EPSILON)
    return normalized * weights[f"{layer}/gamma"] + weights[f"{layer}/beta"], statistics


def _loss(weights, statistics, x, y, key, dropout_rate, architecture, bug):
    for n in range(len(architecture.filters)):
        x = jax.lax.conv_general_dilated(
            x,
            weights[f"conv{n}/kernel"],
            window_strides=(1, 1),
            padding=architecture.padding.upper(),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        x += weights[f"conv{n}/bias"]
        if architecture.batch_norm:
            x, statistics = _batch_norm(x, f"conv{n}", weights, statistics, bug)
        window = (1, 2, 2, 1)
        x = jax.lax.reduce_window(jax.nn.relu(x), -jnp.inf, jax.lax.max, window, window, "VALID")
    x = x.reshape(len(x), -1)
    last = len(architecture.hidden)
    for n in range(last):
        x = jax.nn.relu(x @ weights[f"dense{n}/kernel"] + weights[f"dense{n}/bias"])
    x = jnp.where(jax.random.uniform(key, x.shape) >= dropout_rate, x, 0)
    if bug != "dropout_not_rescaled":
        x /= 1 - dropout_rate
    logits = x @ weights[f"dense{last}/kernel"] + weights[f"dense{last}/bias"]
    if bug == "softmax_twice":
        logits = jax.nn.softmax(logits)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], 1).mean(), statistics


@partial(jax.jit, static_argnames=["architecture", "bug"])
def gradients(weights, statistics, x, y, key, dropout_rate, architecture, bug):
    """The gradients of the batch's mean loss, and the new statistics."""
    gradient_of = jax.grad(_loss, has_aux=True)
    return gradient_of(weights, statistics, x, y, key, dropout_rate, architecture, bug)
