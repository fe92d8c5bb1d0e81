"""The audit of DP and quantization, on servers that share no code with it."""

import dataclasses
import json

import numpy as np
import pytest

import refimpl as ri
from parity_tests.blind.noisy import SERVERS, report_on
from parity_tests.checking.noisy_servers import (
    BOUND,
    MULTIPLIER,
    adaptive_mean,
    private_mean,
    private_server,
    quantized_mean,
    simulate,
)
from parity_tests.small import digits_cohort

QUANTIZED = ri.Server(aggregator=ri.Quantized(8, 1000))
ADAPTIVE = private_server(clip=ri.AdaptiveNorm(0.2, 0.5, 0.3))


def only_cause(report):
    assert report.verdict == "mismatch" and len(report.causes) == 1, str(report)
    return report.causes[0]


def with_momentum(momentum):
    steps = []

    def server(mean):
        steps.append(
            [momentum * m + g for m, g in zip(steps[-1], mean, strict=True)] if steps else mean
        )
        return steps[-1]

    return server


@pytest.mark.parametrize("seed", range(3))
def test_a_right_run_is_consistent_and_its_intervals_hold_the_truth(seed):
    report = ri.check(simulate(private_mean(seed), seed), private_server())
    assert (report.verdict, report.kinds) == ("consistent", [])
    multiplier, clip = report.noise.multiplier, report.noise.clip
    assert 0.98 * MULTIPLIER < multiplier.low < MULTIPLIER < multiplier.high < 1.02 * MULTIPLIER
    assert 0.7 * BOUND < clip.low < BOUND < clip.high < 1.4 * BOUND
    assert "no proof of privacy" in " ".join(str(report).split())
    json.dumps(report.to_dict())


@pytest.mark.parametrize(
    ("factor", "kind", "words"),
    [
        (0.0, "noise-missing", "no noise"),
        (0.95, "noise-scaled", "0.95 times"),
        (0.1, "noise-scaled", "sized for the mean were added to the sum"),
        (10, "noise-scaled", "sized for the sum were added to the mean"),
        (10**0.5, "noise-scaled", "each client added"),
    ],
)
def test_noise_of_another_size_is_named_with_what_that_suggests(factor, kind, words):
    cause = only_cause(ri.check(simulate(private_mean(1, None, factor), 1), private_server()))
    assert cause.kind == kind and words in cause.evidence


@pytest.mark.parametrize(
    ("bug", "kind", "words"),
    [
        ("same_each_round", "noise-reused", "rounds 0 and 1"),
        ("same_each_array", "noise-reused", "arrays"),
        ("same_each_row", "noise-reused", "axis 0"),
        ("not_in_biases", "noise-missing", "array 1, 3, 4"),
        ("laplace", "noise-not-gaussian", "not Gaussian"),
        ("uniform", "noise-not-gaussian", "not Gaussian"),
        ("unclipped", "update-clipping", "not clipped"),
        ("weights_clipped", "update-clipping", "the weights were clipped"),
        ("arrays_clipped", "update-clipping", "each array"),
        ("bound_halved", "update-clipping", "bound were 0.39"),
        ("bound_raised", "update-clipping", "bound were 1.0"),
        ("weighted", "weighted-by-examples", "more than the noise was made to hide"),
        ("flipped", "update-scaled", "wrong sign"),
    ],
)
def test_a_mistake_in_dp_is_named(bug, kind, words):
    cause = only_cause(ri.check(simulate(private_mean(1, bug), 1), private_server()))
    assert cause.kind == kind and words in cause.evidence


def test_a_plain_mean_has_neither_clipping_nor_noise():
    report = ri.check(simulate(quantized_mean(1, "none"), 1), private_server())
    assert report.kinds == ["update-clipping", "noise-missing"]


@pytest.mark.parametrize("rate", [0.5, 2.0])
def test_a_server_rate_scales_the_noise_too_and_is_not_taken_for_it(rate):
    report = ri.check(simulate(private_mean(1), 1), private_server(optimizer=ri.SGD(rate)))
    assert only_cause(report).kind == "update-scaled"


def test_momentum_carries_noise_on_and_is_not_taken_for_its_reuse():
    trace = simulate(private_mean(1), 1, server=with_momentum(0.9))
    assert ri.check(trace, private_server(optimizer=ri.SGD(1.0, 0.9))).verdict == "consistent"
    assert only_cause(ri.check(trace, private_server())).kind == "optimizer-setting"


def test_what_no_round_shows_alone_is_found_in_all_together():
    report = ri.check(simulate(private_mean(1, None, 0.985), 1, rounds=8), private_server())
    assert only_cause(report).kind == "noise-scaled"
    assert all(each.differences[0].startswith("over all rounds") for each in report.rounds)


def test_questions_that_the_noise_drowns_are_listed_as_unanswered():
    trace = simulate(private_mean(1, "unclipped", multiplier=30), 1)
    report = ri.check(trace, private_server(30))
    assert report.verdict == "consistent"
    assert "Whether the deltas were clipped at all. The noise drowns" in report.noise.unanswered[0]
    assert report.noise.clip.high == np.inf


def test_too_few_weights_under_heavy_noise_are_inconclusive():
    trace = simulate(private_mean(1, multiplier=30), 1, shapes=[(3, 2), (2,)])
    assert ri.check(trace, private_server(30)).verdict == "inconclusive"


def test_a_noisy_bound_is_followed_without_being_recorded():
    assert ri.check(simulate(adaptive_mean(0), 0, rounds=12), ADAPTIVE).verdict == "consistent"
    cause = only_cause(ri.check(simulate(adaptive_mean(0, reverse=True), 0), ADAPTIVE))
    assert cause.kind == "update-clipping" and "does not move as it should" in cause.evidence


def test_unbiased_rounding_is_consistent_and_a_rate_off_by_a_hundredth_is_not():
    trace = simulate(quantized_mean(0), 0)
    assert ri.check(trace, QUANTIZED).verdict == "consistent"
    faster = dataclasses.replace(QUANTIZED, optimizer=ri.SGD(1.01))
    assert only_cause(ri.check(trace, faster)).kind == "update-scaled"


@pytest.mark.parametrize(
    ("settings", "kind", "words"),
    [
        ({"rounding": "down"}, "rounding-biased", "rounded down"),
        ({"rounding": "up"}, "rounding-biased", "rounded up"),
        ({"rounding": "nearest"}, "rounding-biased", "nearest level"),
        ({"rounding": "shy"}, "rounding-biased", "on average"),
        ({"rounding": "none"}, "other-quantization", "Nothing was quantized"),
        ({"threshold": 10000}, "other-quantization", "in array 2"),
        ({"bits": 4}, "other-quantization", "17 times"),
        ({"bits": 9}, "other-quantization", "0.49"),
    ],
)
def test_a_mistake_in_quantization_is_named(settings, kind, words):
    cause = only_cause(ri.check(simulate(quantized_mean(1, **settings), 1), QUANTIZED))
    assert cause.kind == kind and words in cause.evidence


def test_a_tie_between_two_levels_is_no_mistake():
    server = ri.Server(aggregator=ri.Quantized(8, 1000, stochastic=False))
    assert ri.check(simulate(quantized_mean(1, "nearest"), 1), server).ok
    assert not ri.check(simulate(quantized_mean(1, "down"), 1), server).ok


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("OverlappingSeeds", ["noise-reused"]),
        ("NoiseDecays", ["noise-scaled"]),
        ("SumOfNorms", ["update-clipping"]),
        ("WeightedByExamples", ["weighted-by-examples"]),
        ("LastClientDropped", ["client-dropped"]),
        ("StaleReference", []),  # it carries earlier noise on, but does not reuse it
    ],
)
def test_mistakes_written_without_sight_of_the_audit(name, kinds):
    report = report_on(SERVERS[name], 0, 0.1)
    assert (report.verdict, report.kinds) == ("mismatch", kinds), str(report)


@pytest.mark.parametrize("kind", [kind for kind in SERVERS.values() if kind.correct])
def test_right_servers_that_are_written_in_other_ways_pass(kind):
    assert report_on(kind, 0, 0.1).verdict == "consistent"


# --- With the clients' data -----------------------------------------------------------------------

COHORT = digits_cohort((20, 50, 30, 40), batch_size=10)


def recipe_with(multiplier=0.01, dropout=0.0, clip=0.2, **settings):
    layers = [ri.Flatten(), ri.Dense(128, "relu"), ri.Dropout(dropout), ri.Dense(10, "softmax")]
    defaults = {
        "client_optimizer": ri.SGD(0.2),
        "aggregator": ri.GaussianDP(multiplier, 4, clip, seed=5),
        "weighting": "unweighted",
    }
    return ri.FedAvg(ri.Model(layers, (8, 8, 1)), **defaults | settings)


def trace_of(recipe, states=False):
    backend = ri.NumpyBackend(dataclasses.replace(recipe, seed=99))  # with masks of its own
    trace = ri.Trace(state := backend.initialize())
    for _ in range(3):
        state = backend.next(state, COHORT).state
        trace.add(COHORT, state, state=state if states else None)
    return trace


@pytest.mark.parametrize("rate", [0.1, 0.4])
def test_a_client_rate_is_seen_though_every_delta_is_clipped(rate):
    trace = trace_of(recipe_with(client_optimizer=ri.SGD(rate), clip=0.01))
    assert ri.check(trace, recipe_with(client_optimizer=ri.SGD(rate), clip=0.01)).ok
    report = ri.check(trace, recipe_with(clip=0.01))
    assert report.verdict == "mismatch" and set(report.kinds) <= {"update-scaled"}


def test_dropouts_masks_are_not_taken_for_noise_and_hide_no_lack_of_it():
    meant = recipe_with(0.1, dropout=0.5)
    assert ri.check(trace_of(meant), meant).verdict == "consistent"
    assert ri.check(trace_of(recipe_with(0.09, dropout=0.5)), meant).kinds == ["noise-scaled"]
    faint = recipe_with(0.001, dropout=0.5)
    assert ri.check(trace_of(faint), faint).verdict != "mismatch"


@pytest.mark.parametrize(
    "server", [ri.Adam(0.01), ri.Yogi(0.01), ri.Adagrad(0.1), ri.RMSprop(0.01)]
)
def test_an_adaptive_server_hides_the_noise_unless_its_state_is_recorded(server, tmp_path):
    meant = recipe_with(server_optimizer=server, clip=ri.AdaptiveNorm(0.2, 0.5, 0.2))
    report = ri.check(trace_of(meant), meant)
    assert report.verdict == "inconclusive" and "state=state" in report.rounds[0].reason

    trace_of(meant, states=True).save(tmp_path / "run.trace")
    trace = ri.Trace.load(tmp_path / "run.trace")
    assert ri.check(trace, meant).verdict == "consistent"
    louder = recipe_with(0.011, server_optimizer=server, clip=ri.AdaptiveNorm(0.2, 0.5, 0.2))
    assert ri.check(trace, louder).kinds == ["noise-scaled"]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("server", [ri.SGD(1.0), ri.Adam(0.01, epsilon=1e-3)])
def test_quantized_rounds_need_no_recorded_state(server, dropout):
    meant = recipe_with(dropout=dropout, aggregator=ri.Quantized(6, 1000), server_optimizer=server)
    assert ri.check(trace_of(meant), meant).verdict == "consistent"
    halved = dataclasses.replace(server, learning_rate=server.learning_rate / 2)
    assert (
        ri.check(trace_of(dataclasses.replace(meant, server_optimizer=halved)), meant).verdict
        == "mismatch"
    )


def test_a_report_repeats():
    trace = trace_of(recipe_with())
    unseeded = recipe_with(aggregator=ri.GaussianDP(0.01, 4, 0.2))
    assert str(ri.check(trace, unseeded)) == str(ri.check(trace, unseeded, strict=True))


def test_deltas_that_were_not_clipped_are_not_measured_as_noise():
    trace = simulate(private_mean(1, "unclipped", multiplier=0.002), 1)
    measured = ri.check(trace, private_server(0.002)).noise.multiplier
    assert measured.low <= 0.002 <= measured.high < 0.0021 and "at most" in str(measured)
