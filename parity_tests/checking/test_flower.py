"""Real Flower's strategies: the correct ones match, and the others get their true causes."""

import dataclasses
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import refimpl as ri

pytestmark = pytest.mark.keras3
ROOT = Path(__file__).parents[2]
MOMENTUM = ri.Server(ri.SGD(0.7, momentum=0.9))
YOGI = ri.Server(ri.Yogi(0.01, 0.9, 0.99, 1e-3))
ADAPTIVE = ri.Server(aggregator=ri.Clipping(ri.AdaptiveNorm(0.1, 0.5, 0.2)))


def run_flower(*arguments):
    if not (python := os.environ.get("REFIMPL_KERAS3_PYTHON")):
        pytest.skip("set REFIMPL_KERAS3_PYTHON to an interpreter with Flower")
    settings = os.environ | {"FLWR_TELEMETRY_ENABLED": "0", "PYTHONPATH": str(ROOT)}
    result = subprocess.run([python, *arguments], env=settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return " ".join(result.stdout.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flower")
    run_flower("-m", "parity_tests.checking.flower_side", folder)
    return folder


@pytest.fixture(params=["server", "serverapp"])
def api(request):
    return request.param


@pytest.fixture
def trace_of(folder, api):
    return lambda name: ri.Trace.load(folder / f"{api} {name}.trace")


@pytest.fixture
def tau(api):
    """The default of FedAdam and FedAdagrad."""
    return 1e-9 if api == "server" else 1e-3


def assert_matches_only(trace, server):
    report = ri.check(trace, server)
    assert report.verdict == "match", str(report)
    faster = dataclasses.replace(
        server.optimizer, learning_rate=1.01 * server.optimizer.learning_rate
    )
    assert ri.check(trace, dataclasses.replace(server, optimizer=faster)).kinds == ["update-scaled"]
    return report


@pytest.mark.parametrize(
    ("name", "right", "wrong", "kind"),
    [
        ("FedAvg", ri.Server(), ri.Server(weighting="uniform"), "weighted-by-examples"),
        ("FedAvg with BatchNorm", ri.Server(), ri.Server(ri.SGD(0.5)), "update-scaled"),
        ("FedProx", ri.Server(), ri.Server(aggregator=ri.Median()), "other-aggregator"),
        ("FedAvgM", MOMENTUM, ri.Server(ri.SGD(0.7)), "optimizer-setting"),
        ("FedMedian", ri.Server(aggregator=ri.Median()), ri.Server(), "other-aggregator"),
        ("FedTrimmedAvg", ri.Server(aggregator=ri.TrimmedMean()), ri.Server(), "other-aggregator"),
        ("fixed clipping", ri.Server(aggregator=ri.Clipping(0.15)), ri.Server(), "update-clipping"),
    ],
)
def test_a_correct_strategy_matches_its_recipe_and_no_other(trace_of, name, right, wrong, kind):
    assert not assert_matches_only(trace_of(name), right).notes
    report = ri.check(trace_of(name), wrong)
    assert report.verdict == "mismatch" and report.kinds == [kind], str(report)


@pytest.mark.parametrize("name", ["FedYogi", "FedAdagrad"])
def test_an_optimizer_in_flowers_form_matches_with_a_note(trace_of, name, tau):
    server = YOGI if name == "FedYogi" else ri.Server(ri.Adagrad(0.1, epsilon=tau))
    (note,) = assert_matches_only(trace_of(name), server).notes
    assert "Flower" in note
    stated = dataclasses.replace(server, conventions=ri.Conventions(server_optimizer="flower"))
    assert not assert_matches_only(trace_of(name), stated).notes
    only_tff = dataclasses.replace(server, conventions=ri.Conventions.tff())
    assert ri.check(trace_of(name), only_tff).kinds == ["other-convention"]


def test_fed_adam_is_one_step_ahead_in_its_bias_correction(trace_of, tau):
    (cause,) = ri.check(trace_of("FedAdam"), ri.Server(ri.Adam(0.1, 0.9, 0.99, tau))).causes
    assert cause.kind == "optimizer-formula" and "one step ahead" in cause.evidence


def test_adaptive_clipping_moves_its_bound_the_wrong_way(trace_of):
    (cause,) = ri.check(trace_of("adaptive clipping"), ADAPTIVE).causes
    assert cause.kind == "update-clipping" and "moves the wrong way" in cause.evidence


def private(clip):
    return ri.Server(aggregator=ri.GaussianDP(0.01, 5, clip), weighting="unweighted")


def test_fixed_dp_is_right_for_equal_clients_and_weights_others_by_their_examples(trace_of):
    report = ri.check(trace_of("DP, equal"), private(0.15))
    assert report.verdict == "consistent", str(report)
    assert ri.check(trace_of("DP, unequal"), private(0.15)).kinds == ["weighted-by-examples"]


def test_adaptive_dp_sizes_its_noise_for_the_next_bound(trace_of):
    (cause,) = ri.check(
        trace_of("adaptive DP, equal"), private(ri.AdaptiveNorm(0.1, 0.5, 0.2))
    ).causes
    assert cause.kind == "noise-scaled" and "next round's bound" in cause.evidence, cause


@pytest.mark.parametrize(
    ("name", "server", "others"),
    [
        ("FedAvgM", MOMENTUM, []),
        ("FedYogi", YOGI, []),
        ("FedAdagrad", ri.Server(ri.Adagrad(0.01, epsilon=1e-3)), []),
        ("FedAdam", ri.Server(ri.Adam(0.01, 0.9, 0.99, 1e-3)), ["optimizer-formula"]),
    ],
)
def test_batch_norms_statistics_go_through_the_optimizer(trace_of, name, server, others):
    report = ri.check(trace_of(f"{name} with BatchNorm"), server)
    assert sorted(report.kinds) == [*others, "statistics-in-optimizer"], str(report)


def test_momentum_makes_a_variance_negative(trace_of):
    rounds = trace_of("FedAvgM with BatchNorm").rounds
    lowest = [np.min(each.weights.to_list()[5]) for each in rounds]
    assert lowest[1] > 0 > lowest[2]


def test_the_example_passes_fed_yogi_and_explains_fed_adam():
    yogi, adam = run_flower(ROOT / "examples/check_flower.py").split("FedAdam: ")
    assert yogi.startswith("FedYogi: MATCH")
    assert adam.startswith("MISMATCH") and "one step ahead" in adam
