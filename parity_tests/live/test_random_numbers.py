"""TensorFlow's random numbers and schedules against ours."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

import refimpl as ri
from parity_tests import strategies
from refimpl.checking.judge import tolerances
from refimpl.descriptions import initializers
from refimpl.engine.schedules import rate_at

pytestmark = pytest.mark.tff

_seeds = st.none() | st.integers(0, 2**31 - 1)
_initializers = st.one_of(
    st.sampled_from(sorted(initializers.BY_NAME)),
    st.builds(initializers.RandomUniform, st.just(-0.3), st.just(0.7), _seeds),
    st.builds(initializers.RandomNormal, st.just(0.25), st.just(0.3), _seeds),
    st.builds(
        initializers.VarianceScaling,
        strategies.between(0.5, 2),
        st.sampled_from(["fan_in", "fan_out", "fan_avg"]),
        st.sampled_from(["uniform", "truncated_normal", "untruncated_normal"]),
        _seeds,
    ),
)


@given(
    _initializers,
    _initializers,
    st.integers(1, 40),
    st.sampled_from(["float32", "float64"]),
    strategies.seeds,
)
def test_initial_weights_are_those_that_keras_draws(kernel, bias, units, dtype, seed):
    import tff_backend as tb

    drawn = {"kernel_initializer": kernel, "bias_initializer": bias}
    model = ri.Model([ri.Conv2D(3, (2, 3), **drawn), ri.Dense(units, **drawn)], (3, 3, 2), dtype)
    theirs = tb.to_keras(model, seed=seed).get_weights()
    for ours, keras in zip(ri.initial_weights(model, seed), theirs, strict=True):
        # TensorFlow's own log, sine and cosine are a rounding step or two off.
        steps = 4 * np.finfo(dtype).eps * max(abs(keras).max(), 0.25)
        np.testing.assert_allclose(ours, keras, rtol=0, atol=steps)
        assert ours.dtype == keras.dtype


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", [0, 7])
def test_a_graphs_initial_weights_are_the_same_on_both_backends(dtype, seed):
    import tff_backend as tb

    random_bias = {"bias_initializer": "random_normal", "return_sequences": True}
    layers = [
        ri.DepthwiseConv2D((2, 3), depth_multiplier=2, bias_initializer="he_uniform"),
        ri.Normalization(),
        ri.Reshape((-1, 4)),
        ri.Conv1D(5, 2, kernel_initializer=initializers.Orthogonal(1.5)),
        ri.LSTM(3, **random_bias),
        ri.LSTM(2, unit_forget_bias=False, **random_bias),
        ri.GRU(4, kernel_initializer="orthogonal", **random_bias),
        ri.Bidirectional(ri.LSTM(2, **random_bias)),
        ri.Bidirectional(ri.GRU(2, reset_after=False, return_sequences=True), trainable=False),
        ri.Concatenate(inputs=["bidirectional_1", "conv1d"]),
        ri.Dense(2),
    ]
    recipe = ri.FedAvg(ri.Model(layers, (4, 4, 2), dtype), seed=seed)
    ours, theirs = (kind(recipe).initialize().weights for kind in (ri.NumpyBackend, tb.TffBackend))
    for name, array in ours.items():
        rounding = 32 * np.finfo(dtype).eps  # of a QR decomposition
        np.testing.assert_allclose(array, theirs[name], rtol=0, atol=rounding, err_msg=name)


def test_story_000s_biases_are_the_same_on_both_backends():
    import tff_backend as tb

    recipe = ri.FedAvg(ri.zoo.story000())
    ours, theirs = (kind(recipe).initialize().weights for kind in (ri.NumpyBackend, tb.TffBackend))
    for name, array in ours.items():
        np.testing.assert_array_max_ulp(array, theirs[name], 3 if "bias" in name else 0)


@given(
    st.integers(0, 40),
    st.integers(1, 50),
    st.integers(0, 2**32),
    st.fixed_dictionaries(
        {
            "repeat": st.integers(1, 3),
            "repeat_first": st.booleans(),
            "global_seed": st.sampled_from([None, 0, 5]),
            "reshuffle_each_iteration": st.booleans(),
        }
    ),
)
def test_shuffle_gives_tensorflows_order(count, buffer_size, seed, options):
    import tensorflow as tf

    def shuffle(dataset):
        return dataset.shuffle(buffer_size, seed, options["reshuffle_each_iteration"])

    tf.random.set_seed(options["global_seed"])
    try:
        dataset, times = tf.data.Dataset.range(count), options["repeat"]
        dataset = (
            shuffle(dataset.repeat(times))
            if options["repeat_first"]
            else shuffle(dataset).repeat(times)
        )
        order = list(dataset.as_numpy_iterator())
    finally:
        tf.random.set_seed(None)
    assert ri.tf_shuffle(count, buffer_size, seed, **options).tolist() == order


@given(strategies.schedules(0.001, 0.5), st.integers(0, 2000))
def test_long_rate_trajectories_agree(schedule, step):
    from tff_backend import schedules

    expected = pytest.approx(schedules.rate_at(schedule, step), tolerances.RATES, 1e-17)
    assert rate_at(schedule, step) == expected
