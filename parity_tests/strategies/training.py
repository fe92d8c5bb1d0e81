"""Losses, schedules, optimizers and aggregators, and the recipes that join them to a model."""

import dataclasses
import math

import numpy as np
from hypothesis import strategies as st

import refimpl as ri
from parity_tests.strategies.choices import between, evenly, maybe, rarely
from parity_tests.strategies.graphs import models
from refimpl.testing.strategies import seeds

_reductions = st.sampled_from(["sum_over_batch_size"] * 3 + ["sum"])
_crossentropy = {
    "from_logits": st.booleans(),
    "reduction": _reductions,
    "class_weight": maybe(st.sampled_from([{1: 2.5}, (0.3,), (0.0, 1.7)])),
}
_smoothing = st.sampled_from([0.0, 0.0, 0.1, 0.3])
_sparse = st.builds(
    ri.SparseCategoricalCrossentropy,
    ignore_class=st.sampled_from([None, None, -1, 0, 255]),
    masked_tokens=st.sampled_from([(), (), (0,), (1, 3)]),
    **_crossentropy,
)
losses = evenly(
    st.builds(ri.SparseCategoricalCrossentropy, st.booleans()),
    _sparse,
    _sparse,
    st.builds(ri.CategoricalCrossentropy, label_smoothing=_smoothing, **_crossentropy),
    st.builds(ri.BinaryCrossentropy, label_smoothing=_smoothing, **_crossentropy),
    st.builds(ri.MeanSquaredError, reduction=_reductions),
    st.builds(ri.MeanAbsoluteError, reduction=_reductions),
)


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


def _guarded(inner):
    clipping = st.builds(ri.Clipping, _norms(0.02, 0.5), inner)
    return clipping, st.builds(ri.Zeroing, _norms(0.03, 1.1), inner | clipping, _orders)


def aggregators(weighting, may_be_private):
    secure = st.builds(ri.SecureMean, _norms(0.05, 5), st.just(weighting != "unweighted"))
    private = [_private] * 3 if may_be_private and weighting != "examples" else []
    sums = evenly(secure, _quantized, *private)
    return evenly(
        *[st.just(ri.Mean())] * 4,
        st.sampled_from([median, ri.Median()]),
        st.builds(ri.TrimmedMean, st.sampled_from([0.34, 0.25, 0.0])),
        st.just(ri.robust_aggregator()),
        *_guarded(_centres),
        sums,
        sums,
        evenly(*_guarded(sums)),
    )


@st.composite
def recipes(draw, dtype="float64", models=models):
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
            takes_gradients = name != "server_optimizer" or isinstance(recipe, ri.FedSGD)
            if recipe.loss.reduction == "sum" and takes_gradients:
                highest /= 10  # a sum's gradient grows with the number of labels
            rate = draw(rates(highest / 10, highest))
            changes[name] = dataclasses.replace(optimizer, learning_rate=rate)
    return dataclasses.replace(recipe, **changes)
