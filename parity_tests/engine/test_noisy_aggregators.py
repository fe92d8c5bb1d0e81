"""DP and quantization on the engine: their distributions, and where their noise comes from."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri

MODEL = ri.Model([ri.Dense(100, use_bias=False), ri.Dense(2)], (200,), "float64")
METRICS = {"loss": 0.0, "accuracy": 0.0, "num_examples": 1, "num_batches": 1}


def aggregate(aggregator, deltas, weights=None, round=0, **settings):
    """What a server at rate 1 subtracts from weights of 0, in the first array, and its result."""
    backend = ri.NumpyBackend(
        ri.FedAvg(MODEL, aggregator=aggregator, weighting="uniform", **settings)
    )
    zeros = backend.initialize().weights.map(np.zeros_like)
    updates = [
        ri.ClientUpdate(k, [delta, *zeros.to_list()[1:]], weight, METRICS)
        for k, (delta, weight) in enumerate(zip(deltas, weights or [1] * len(deltas), strict=True))
    ]
    result = backend.server_update(
        dataclasses.replace(backend.initialize(zeros), round=round), updates
    )
    return -result.state.weights[0], result


def of_norm(norm, seed=0):
    delta = np.random.default_rng(seed).normal(size=(200, 100))
    return delta * norm / np.linalg.norm(delta)


def test_dp_clips_long_deltas_and_divides_by_the_expected_count():
    mean, _ = aggregate(ri.GaussianDP(0, 5, 1.0), [of_norm(0.5), of_norm(3.0, 1)])
    np.testing.assert_allclose(mean, (of_norm(0.5) + of_norm(1.0, 1)) / 5, atol=1e-15)


def test_a_round_without_clients_has_noise_too_and_so_does_not_show_it():
    noise, result = aggregate(ri.GaussianDP(2, 5, 0.3, seed=1), [])
    assert not result.rejected
    assert np.std(noise) == pytest.approx(2 * 0.3 / 5, rel=0.02)


def test_noise_repeats_only_with_the_aggregators_own_seed():
    def noise(seed=None, round=0):
        return aggregate(ri.GaussianDP(1, 1, 1.0, seed=seed), [], round=round, seed=3)[0]

    assert np.array_equal(noise(1), noise(1))
    for first, second in [(noise(), noise()), (noise(1), noise(2)), (noise(1), noise(1, round=1))]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05


def test_an_adaptive_bound_follows_a_count_with_noise_of_its_own():
    clip = ri.AdaptiveNorm(1.0, 0.5, 0.2)
    deltas = [of_norm(0.5), of_norm(0.7), of_norm(0.9), of_norm(2.0)]
    results = [aggregate(ri.GaussianDP(0.1, 4, clip, seed=n), deltas)[1] for n in range(60)]
    shares = [0.5 - np.log(each.state.estimates["clip"]) / 0.2 for each in results]
    assert np.mean(shares) == pytest.approx(0.75, abs=0.025)
    assert np.std(shares) == pytest.approx(0.05, rel=0.3)


def test_quantization_lands_on_the_levels_is_unbiased_and_follows_the_recipes_seed():
    delta = of_norm(1.0)
    step = np.ptp(delta) / 7
    sent = [aggregate(ri.Quantized(3, 100), [delta], [5], seed=seed)[0] for seed in range(50)]
    levels = (sent[0] - delta.min()) / step
    np.testing.assert_allclose(levels, levels.round(), atol=1e-12)
    assert abs(sent[0] - delta).max() < step
    assert np.std(np.mean(sent, axis=0) - delta) == pytest.approx(step / (6 * 50) ** 0.5, rel=0.05)
    assert np.array_equal(sent[0], aggregate(ri.Quantized(3, 100), [delta], [5], seed=0)[0])


def test_an_array_at_the_threshold_or_of_one_value_passes_as_it_is():
    assert np.array_equal(aggregate(ri.Quantized(1), [of_norm(1.0)])[0], of_norm(1.0))
    assert (aggregate(ri.Quantized(1, 0), [np.full((200, 100), 0.3)])[0] == 0.3).all()


PRIVATE = ri.GaussianDP(1, 10, 1.0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ri.GaussianDP(-1, 10, 1.0), "noise_multiplier.*at least 0"),
        (lambda: ri.GaussianDP(1, 0, 1.0), "clients_per_round"),
        (lambda: ri.GaussianDP(1, 10, 0), "clip"),
        (lambda: ri.GaussianDP(1, 10, 1.0, clipped_count_stddev=2), "for an AdaptiveNorm"),
        (lambda: ri.GaussianDP(0.1, 10, ri.AdaptiveNorm(1, 0.5, 0.2, 2)), "no multiplier"),
        (lambda: ri.dp_aggregator(1, 10), "use up all the privacy"),
        (lambda: ri.FedAvg(MODEL, aggregator=PRIVATE), 'weighting="unweighted"'),
        (lambda: ri.Server(aggregator=ri.Zeroing(1, PRIVATE)), "count alike"),
        (lambda: ri.MimeLite(MODEL, aggregator=PRIVATE, weighting="uniform"), "without noise"),
        (lambda: ri.Quantized(17), "bits"),
        (lambda: ri.Server(aggregator=ri.compression_aggregator(weighted=False)), "weighted=False"),
    ],
)
def test_what_would_be_wrong_is_refused(make, words):
    with pytest.raises(ri.InputError, match=words):
        make()
