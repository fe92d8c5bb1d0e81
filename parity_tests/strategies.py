"""Strategies for models and recipes. Those for cohorts and weights are the ones that users get."""

import dataclasses
import math

import numpy as np
from hypothesis import strategies as st

import refimpl as ri
from refimpl.descriptions.regularizers import L1L2
from refimpl.testing.random_arrays import (
    random_batch as random_batch,
    random_cohort as random_cohort,
    random_weights as random_weights,
)
from refimpl.testing.strategies import cohort_sizes as cohort_sizes, seeds

rarely = st.sampled_from([False, False, False, True])
mostly = rarely.map(lambda flag: not flag)
activations = st.sampled_from([None, "relu", "relu", "tanh", "sigmoid", "softmax"])
paddings = st.sampled_from(["valid", "same"])


def between(low, high):
    return st.integers(0, 997).map(lambda step: low + (high - low) * step / 997)


def maybe(strategy):
    return st.one_of(st.none(), st.none(), strategy)


penalties = maybe(st.builds(L1L2, st.sampled_from([0, 0.01]), st.sampled_from([0, 0.03])))


def _pairs(largest):
    return st.tuples(*(st.integers(1, size) for size in largest))


def _affine():
    return {
        "activation": activations,
        "use_bias": mostly,
        "trainable": mostly,
        "kernel_regularizer": penalties,
        "bias_regularizer": penalties,
    }


@st.composite
def convolutions(draw, shape):
    padding = draw(paddings)
    strides, dilation = draw(_pairs((3, 3))), (1, 1)
    if draw(rarely):
        strides, dilation = dilation, strides
    room = (
        [4, 4] if padding == "same" else [min(4, (shape[a] - 1) // dilation[a] + 1) for a in (0, 1)]
    )
    settings = {name: draw(strategy) for name, strategy in _affine().items()}
    size, filters = draw(_pairs(room)), draw(st.integers(1, 4))
    return ri.Conv2D(filters, size, strides, padding, dilation_rate=dilation, **settings)


@st.composite
def poolings(draw, shape):
    kind = draw(st.sampled_from([ri.MaxPooling2D, ri.MaxPooling2D, ri.AveragePooling2D]))
    padding = draw(paddings)
    room = [3, 3] if padding == "same" else [min(3, size) for size in shape[:2]]
    return kind(draw(_pairs(room)), draw(maybe(_pairs((3, 3)))), padding)


def _shape_keeping(shape):
    normal = {
        "center": mostly,
        "scale": mostly,
        "trainable": mostly,
        "gamma_regularizer": penalties,
    }
    normal["epsilon"] = st.sampled_from([1e-3, 0.05])
    groups = [-1, *(count for count in range(1, shape[-1] + 1) if shape[-1] % count == 0)]
    return st.one_of(
        st.builds(ri.Activation, activations.filter(bool)),
        st.just(ri.ReLU()),
        st.builds(
            ri.ReLU, maybe(between(0.7, 2)), st.sampled_from([0, 0.1]), st.sampled_from([0, 0.2])
        ),
        st.builds(ri.LeakyReLU, between(0.05, 0.5)),
        st.builds(ri.Rescaling, between(-1.7, 1.5), between(-0.3, 0.4)),
        st.builds(ri.Dropout, between(0.1, 0.5), seed=st.none() | st.integers(0, 1000)),
        st.builds(ri.BatchNormalization, momentum=between(0.5, 0.99), **normal),
        st.builds(ri.LayerNormalization, **normal),
        st.builds(ri.GroupNormalization, st.sampled_from(groups), **normal),
    )


def _next_layer(shape):
    options = [st.builds(ri.Dense, st.integers(1, 6), **_affine()), _shape_keeping(shape)]
    if len(shape) == 3:
        options += [convolutions(shape), convolutions(shape), poolings(shape), poolings(shape)]
    return _one_of(*options)


def _flatteners(shape):
    pools = {2: [ri.GlobalAveragePooling1D()], 3: [ri.GlobalAveragePooling2D()]}
    return st.sampled_from([ri.Flatten(), ri.Reshape((-1,)), *pools.get(len(shape), [])])


losses = st.one_of(
    st.builds(ri.SparseCategoricalCrossentropy, st.booleans()),
    st.builds(ri.SparseCategoricalCrossentropy),
    st.builds(ri.CategoricalCrossentropy, st.booleans()),
    st.builds(ri.BinaryCrossentropy, st.booleans()),
    st.just(ri.MeanSquaredError()),
)


@st.composite
def models(draw, loss, dtype="float64"):
    """A model whose last layer suits `loss`."""
    kind = draw(st.sampled_from(["image", "image", "image", "vector", "tokens"]))
    if kind == "image":
        input_shape = (draw(st.integers(3, 9)), draw(st.integers(3, 9)), draw(st.integers(1, 3)))
    else:
        input_shape = (draw(st.integers(1, 6)),)
    layers = []
    if kind == "tokens":
        sizes = st.integers(2, 7), st.integers(1, 4)
        layers.append(draw(st.builds(ri.Embedding, *sizes, embeddings_regularizer=penalties)))

    def shape():
        return ri.Model(layers, input_shape).output_shape if layers else input_shape

    for _ in range(draw(st.sampled_from([2, 3, 4, 1, 0]))):
        layers.append(draw(_next_layer(shape())))
    if len(shape()) > 1:
        layers.append(draw(_flatteners(shape())))
    if draw(st.booleans()):
        layers.append(draw(_next_layer(shape())))

    one_class_each = isinstance(loss, ri.SparseCategoricalCrossentropy | ri.CategoricalCrossentropy)
    outputs = draw(st.integers(2 if one_class_each else 1, 5))
    if getattr(loss, "from_logits", True):
        layers.append(ri.Dense(outputs))
    elif one_class_each and draw(st.booleans()):
        layers += [ri.Dense(outputs), ri.Softmax()]
    else:
        layers.append(ri.Dense(outputs, "softmax" if one_class_each else "sigmoid"))
    return ri.Model(layers, input_shape, dtype)


def schedules(low, high):
    first, steps = between(low, high), st.integers(1, 4)
    return st.one_of(
        st.builds(
            ri.LinearDecay,
            first,
            between(0, high / 3),
            between(0, low),
            st.booleans(),
            st.sampled_from(["float32", "float64"]),
        ),
        st.builds(ri.ExponentialDecay, first, steps, between(0.3, 0.99), st.booleans()),
        st.builds(ri.InverseTimeDecay, first, steps, between(0.1, 2), st.booleans()),
        st.builds(ri.CosineDecay, first, steps, between(0, 0.5)),
        st.builds(ri.PiecewiseConstantDecay, st.just([0, 2]), st.tuples(first, first, first)),
    )


def rates(low, high):
    function = between(low, high).map(lambda first: lambda step: first / 2 if step % 2 else first)
    return st.one_of(between(low, high), schedules(low, high), function)


_moments = {"beta_1": between(0.5, 0.95), "beta_2": st.sampled_from([0.999, 0.99, 0.9])}
_epsilons = st.sampled_from([1e-7, 1e-3, 0.1])
optimizers = st.one_of(
    st.just(ri.SGD(0.01)),
    st.builds(ri.SGD, st.just(0.01)),
    st.builds(ri.SGD, st.just(0.01), between(0.1, 0.9)),
    st.builds(ri.SGD, st.just(0.01), between(0.1, 0.9), st.just(True), st.sampled_from([0, 0.02])),
    st.builds(ri.SGD, st.just(0.01), maybe(between(0.1, 0.9)), weight_decay=between(0.001, 0.1)),
    st.builds(ri.Adam, st.just(0.01), epsilon=_epsilons, **_moments),
    st.builds(ri.AdamW, st.just(0.01), epsilon=_epsilons, weight_decay=between(0, 0.1), **_moments),
    st.builds(ri.Yogi, st.just(0.01), initial_preconditioner_value=between(1e-6, 0.01), **_moments),
    st.builds(ri.Adagrad, st.just(0.01), between(0.01, 0.5), _epsilons),
    st.builds(ri.RMSprop, st.just(0.01), between(0.5, 0.95), _epsilons),
)


def median(deltas, weights):
    return [np.median(arrays, axis=0) for arrays in zip(*deltas, strict=True)]


def _norms(low, high):
    quantile = between(0.1, 0.9), between(0.1, 1), between(1, 2), between(0, 0.1)
    return between(low, high) | st.builds(ri.AdaptiveNorm, between(low, high), *quantile)


_centres = st.sampled_from([ri.Mean(), ri.Mean(), ri.Mean(), median, ri.Median()])
_orders = st.sampled_from([math.inf, 1, 2])
_quantized = st.builds(
    ri.Quantized, st.sampled_from([8, 4, 12]), st.sampled_from([0, 5]), stochastic=st.booleans()
)
_private = st.builds(
    ri.GaussianDP,
    st.sampled_from([0.0, 0.0, 0.003, 0.02]),
    st.integers(2, 5),
    between(0.02, 0.5) | st.builds(ri.AdaptiveNorm, *[between(0.1, 0.5)] * 3),
)


def _one_of(*strategies):
    """Unlike `st.one_of`, it gives each the same chance, and so a repeated one more."""
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)


def _guarded(inner):
    clipping = st.builds(ri.Clipping, _norms(0.02, 0.5), inner)
    return clipping, st.builds(ri.Zeroing, _norms(0.03, 1.1), inner | clipping, _orders)


def aggregators(weighting, may_be_private):
    secure = st.builds(ri.SecureMean, _norms(0.05, 5), st.just(weighting != "unweighted"))
    private = [_private] * 3 if may_be_private and weighting != "examples" else []
    sums = _one_of(secure, _quantized, *private)
    return _one_of(
        *[st.just(ri.Mean())] * 4,
        st.sampled_from([median, ri.Median()]),
        st.builds(ri.TrimmedMean, st.sampled_from([0.34, 0.25, 0.0])),
        st.just(ri.robust_aggregator()),
        *_guarded(_centres),
        sums,
        sums,
        _one_of(*_guarded(sums)),
    )


@st.composite
def recipes(draw, dtype="float64"):
    """With placeholder rates: `with_rates` draws those, which needs no new TFF build."""
    loss = draw(losses)
    model = draw(models(loss, dtype))
    kind = draw(
        st.sampled_from([ri.FedAvg, ri.FedAvg, ri.FedAvg, ri.FedProx, ri.FedSGD, ri.MimeLite])
    )
    weightings = ["examples", "examples", "uniform", "unweighted"]
    weighting = "examples" if kind is ri.FedSGD else draw(st.sampled_from(weightings))
    settings = {
        "loss": loss,
        "server_optimizer": draw(optimizers),
        "aggregator": draw(aggregators(weighting, kind in (ri.FedAvg, ri.FedProx))),
        "statistics": "frozen" if draw(rarely) else "averaged",
    }
    if kind is ri.FedSGD:
        return kind(model, **settings)
    settings["weighting"] = weighting
    client = draw(optimizers)
    if kind is ri.MimeLite:
        return kind(model, client, **settings)
    if draw(rarely):
        client = dataclasses.replace(
            client, learning_rate=ri.PerBatch(draw(schedules(0.005, 0.05)))
        )
    if kind is ri.FedProx:
        settings["proximal_strength"] = draw(between(0.01, 2))
    return kind(model, client, gradient_clip_norm=draw(maybe(between(0.1, 2))), **settings)


@st.composite
def with_rates(draw, recipe):
    changes = {"seed": draw(seeds)}
    for name, optimizer in vars(recipe).items():
        if name.endswith("_optimizer") and not isinstance(optimizer.learning_rate, ri.PerBatch):
            highest = 0.2 if isinstance(optimizer, ri.SGD) else 0.05
            if name == "server_optimizer" and not isinstance(recipe, ri.FedSGD):
                highest *= 6 if isinstance(optimizer, ri.SGD) else 1
            rate = draw(rates(highest / 10, highest))
            changes[name] = dataclasses.replace(optimizer, learning_rate=rate)
    return dataclasses.replace(recipe, **changes)
