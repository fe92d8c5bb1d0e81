"""Seeded randomness. The known answers are TensorFlow's; live/test_random_numbers.py draws more."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import MSE, gradient
from refimpl.descriptions import initializers
from refimpl.tf_random.philox import Stream


def drawn(initializer, shape, dtype="float32"):
    kind = ri.Dense(shape[-1]) if len(shape) == 2 else ri.Conv2D(shape[-1], shape[:2])
    layer = dataclasses.replace(kind, kernel_initializer=initializer)
    return ri.initial_weights(ri.Model([layer], shape[:-1], dtype))[0]


def test_philox_gives_the_published_first_block():
    assert Stream(0).words(4).tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def test_seeded_initializers_give_keras_values():
    glorot = drawn(initializers.GlorotUniform(137), (2, 2)).ravel()
    assert glorot.tolist() == np.float32([0.71226513, 0.6052182, 0.7799915, 0.57194567]).tolist()
    layer = ri.Dense(4, bias_initializer=initializers.LecunNormal(137))
    lecun = ri.initial_weights(ri.Model([layer], (1,)))[1]
    assert lecun == pytest.approx([-0.38940555, -0.007146996, -0.35789958, -0.037247334], 3e-7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("initializer", "mean", "variance"),
    [
        ("glorot_uniform", 0, 2 / (6 * 100 + 6 * 300)),
        ("he_normal", 0, 2 / 600),
        (initializers.VarianceScaling(3, "fan_out", "untruncated_normal"), 0, 3 / 1800),
        (initializers.RandomUniform(1, 4), 2.5, 9 / 12),
        (initializers.RandomNormal(2, 3), 2, 9),
        (initializers.Constant(7), 7, 0),
    ],
)
def test_initializers_have_their_mean_and_variance(initializer, mean, variance, dtype):
    values = drawn(initializer, (2, 3, 100, 300), dtype)
    assert values.dtype == dtype
    assert values.mean() == pytest.approx(mean, abs=0.01 * variance**0.5)
    assert values.var() == pytest.approx(variance, 0.01)


def test_the_runs_seed_decides_unseeded_weights():
    model = ri.Model([ri.Dense(3), ri.Dense(3)], (3,))
    weights = ri.initial_weights(model)
    assert weights == ri.initial_weights(model, 0) != ri.initial_weights(model, 1)
    assert not np.array_equal(weights[0], weights[2])
    assert ri.NumpyBackend(ri.FedAvg(model, seed=5)).initialize().weights == ri.initial_weights(
        model, 5
    )


def test_an_untruncated_variance_scaling_is_a_seeded_normal():
    scaled = initializers.VarianceScaling(1.0, "fan_in", "untruncated_normal", seed=3)
    assert np.array_equal(
        drawn(scaled, (4, 2)), drawn(initializers.RandomNormal(0, 0.5, 3), (4, 2))
    )


def test_shuffle_gives_tensorflows_order():
    passes = [0, 4, 5, 1, 2, 7, 9, 8, 6, 3], [2, 1, 3, 4, 6, 8, 7, 9, 5, 0]
    assert ri.tf_shuffle(10, 4, seed=1, repeat=2).tolist() == passes[0] + passes[1]


def masks(make_backend, layer, *, seed=0, round=0, client="a", batches=1):
    """Dropout's factors on one row of 16 ones, summed over batches, as the gradient shows them."""
    model = ri.Model([layer, ri.Dense(1, use_bias=False, kernel_initializer="zeros")], (16,))
    backend = make_backend(ri.FedSGD(model, loss=MSE, seed=seed))
    state = dataclasses.replace(backend.initialize(), round=round)
    (update,) = backend.client_updates(state, {client: [(np.ones((1, 16)), [-0.5])] * batches})
    return (update.delta[0].ravel() * batches).round(5).tolist()


def test_unseeded_dropout_is_fresh_for_each_run_round_client_and_batch(make_backend):
    layer = ri.Dropout(0.5)
    changes = [{}, {"seed": 1}, {"round": 1}, {"client": "b"}]
    assert len({tuple(masks(make_backend, layer, **change)) for change in changes}) == 4
    assert masks(make_backend, layer) == masks(make_backend, layer)
    assert set(masks(make_backend, layer, batches=2)) == {0, 2, 4}


def test_dropout_draws_tensorflows_masks(make_backend):
    """Both backends meet the same literal, so it also guards the engine where TFF is absent."""
    seeded = masks(make_backend, ri.Dropout(0.75, seed=3), batches=3, round=4, client="z")
    assert seeded == [8, 4, 12, 4, 0, 4, 0, 4, 4, 8, 4, 4, 0, 4, 0, 0]
    assert masks(make_backend, ri.Dropout(0.75), batches=3) == [
        0,
        4,
        8,
        0,
        0,
        0,
        0,
        8,
        4,
        4,
        0,
        4,
        4,
        0,
        4,
        0,
    ]


@pytest.mark.parametrize(
    ("initializer", "expected"),
    [
        (
            initializers.RandomUniform(-1, 2, seed=7),
            {"float32": 0.5017286, "float64": 0.513128703143506},
        ),
        (
            initializers.RandomNormal(1, 2, seed=7),
            {"float32": 1.0390422, "float64": 0.871180276182596},
        ),
        (
            initializers.TruncatedNormal(1, 2, seed=0),
            {"float32": 0.9715418, "float64": 0.961449360218655},
        ),
        (initializers.HeNormal(7), {"float32": -0.0125518, "float64": 0.02823863079787}),
    ],
)
@pytest.mark.parametrize(("dtype", "precision"), [("float32", 1e-6), ("float64", 1e-13)])
def test_initializers_draw_tensorflows_numbers(
    make_backend, initializer, expected, dtype, precision
):
    """A sum of 999 values, each weighted by its place, stands for them all."""
    model = ri.Model([ri.Dense(333, kernel_initializer=initializer)], (3,), dtype)
    values = make_backend(ri.FedAvg(model)).initialize().weights[0].ravel()
    assert np.average(values, weights=np.arange(1, 1000)) == pytest.approx(
        expected[dtype], abs=precision
    )


@pytest.mark.parametrize(
    ("seed", "options", "expected"),
    [
        (1, {}, "05361274"),
        (0, {"global_seed": 0}, "43175206"),
        (0, {"global_seed": 5}, "13607542"),
        (2**31 + 4, {"global_seed": 0}, "05412376"),
        (1, {"repeat": 2, "repeat_first": True}, "0536742041623751"),
        (1, {"repeat": 2, "reshuffle_each_iteration": False}, "2510376425103764"),
    ],
)
def test_shuffle_options_give_tensorflows_orders(seed, options, expected):
    order = ri.tf_shuffle(8, 5, seed, **options)
    assert "".join(map(str, order)) == expected
    assert np.ones(0)[ri.tf_shuffle(0, 5, seed, **options)].size == 0


def test_two_unseeded_dropouts_draw_different_masks():
    def kept(*layers):
        model = ri.Model([*layers, ri.Dense(1, kernel_initializer="zeros")], (64,))
        return np.count_nonzero(gradient(model, None, np.ones((1, 64)), [1], MSE).delta[0])

    assert kept(ri.Dropout(0.5), ri.Dropout(0.5)) < kept(ri.Dropout(0.5))


def test_both_passes_of_mime_lite_use_the_clients_masks():
    model = ri.Model([ri.Dropout(0.5), ri.Dense(1)], (16,), "float64")
    backend = ri.NumpyBackend(ri.MimeLite(model, ri.SGD(1.0), loss=MSE))
    (update,) = backend.client_updates(backend.initialize(), {"a": [(np.ones((1, 16)), [5])]})
    np.testing.assert_allclose(update.gradient[0], update.delta[0], atol=1e-14)
