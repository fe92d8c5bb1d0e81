"""`SecureMean` against figures worked by hand, and against the plain mean."""

import math

import numpy as np
import pytest

import refimpl as ri
from refimpl.engine.aggregators import Context, make_aggregator


def aggregate(settings, deltas, weights):
    pairs = zip(map(np.array, deltas), weights, strict=True)
    return make_aggregator(settings, Context(None, 0, 0))(settings.initial_estimates, pairs)


def test_within_its_bound_it_is_the_mean_up_to_rounding():
    deltas = np.random.default_rng(0).normal(size=(3, 50))
    weights = [5.0, 20.0, 11.0]
    result = aggregate(ri.SecureMean(), deltas, weights)
    assert result.delta == pytest.approx(np.average(deltas, 0, weights), rel=2e-6, abs=2e-9)
    assert result.measurements["secure_upper_threshold"] == 100


def test_it_clamps_the_weighted_delta_and_tracks_its_largest_value():
    settings = ri.SecureMean(ri.AdaptiveNorm(2.0, 0.9, 0.5))
    result = aggregate(settings, [[1.0, -0.1], [0.5, -0.25]], [6.0, 2.0])
    assert result.delta == pytest.approx([(2 + 1) / 8, (-0.6 - 0.5) / 8], rel=2e-6)
    assert list(result.measurements.values()) == [2, 1, 0]
    assert result.estimates == {"secure": pytest.approx(2 * math.exp(-0.5 * (0.5 - 0.9)))}


def test_each_client_rounds_before_the_sum():
    steps_of_one = ri.SecureMean(2.0**31, weighted=False)
    result = aggregate(steps_of_one, [[0.4, 0.6], [0.4, 1.6]], [1.0, 1.0])
    assert result.delta == pytest.approx([0, 1.5])


def test_a_weight_is_clamped_too_and_no_weight_gives_no_delta():
    assert aggregate(ri.SecureMean(1e7), [[1.0]], [2.0**21]).delta == pytest.approx([2], rel=1e-5)
    assert aggregate(ri.SecureMean(), [[0.0]], [0.0]).delta is None
    assert aggregate(ri.SecureMean(), [], []).delta is None


@pytest.mark.parametrize(("weighted", "weighting"), [(True, "unweighted"), (False, "examples")])
def test_it_must_agree_with_the_recipe_about_weights(weighted, weighting):
    settings = {"aggregator": ri.secure_aggregator(weighted=weighted), "weighting": weighting}
    with pytest.raises(ri.InputError, match=f"weighted={not weighted}"):
        ri.FedAvg(ri.Model([ri.Dense(2)], input_shape=(2,)), **settings)
    with pytest.raises(ri.InputError, match=f"weighted={not weighted}"):
        ri.Server(**settings)
