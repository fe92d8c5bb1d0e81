"""Both backends on rounds whose results can be worked out by hand: above all, the bad rounds."""

import dataclasses
import math

import numpy as np
import pytest

import refimpl as ri
from parity_tests.small import MSE, line, rows, start, the_weight
from parity_tests.strategies import median

# With rate 0.25 from w = 0, one batch takes a client halfway to its label.
GOOD, FAR, BAD, EMPTY = [rows(2)], [rows(6, y=3.0)], [rows(2, x=math.nan)], []


def fedavg(**settings):
    return ri.FedAvg(line(), ri.SGD(0.25), loss=MSE, **settings)


@pytest.mark.parametrize(
    ("weighting", "cohort", "expected"),
    [
        ("examples", [GOOD, FAR], (2 * 0.5 + 6 * 1.5) / 8),
        ("examples", [GOOD, BAD], 0.5),
        ("examples", [GOOD, EMPTY], 0.5),
        ("examples", [BAD], None),
        ("examples", [EMPTY], None),
        ("uniform", [GOOD, FAR], 1.0),
        ("uniform", [GOOD, BAD], 0.5),
        ("uniform", [GOOD, EMPTY], 0.25),
        ("uniform", [BAD], None),
        ("uniform", [EMPTY], 0.0),
        ("unweighted", [GOOD, BAD], 0.25),
        ("unweighted", [BAD], 0.0),
        *((weighting, [], None) for weighting in ("examples", "uniform", "unweighted")),
    ],
)
def test_empty_and_non_finite_clients_are_handled_and_reported(
    make_backend, weighting, cohort, expected
):
    backend = make_backend(fedavg(weighting=weighting))
    named = {f"site {index}": client for index, client in enumerate(cohort)}
    result = backend.next(start(backend), named)
    assert (the_weight(result), result.rejected) == (expected or 0.0, expected is None)
    assert result.dropped == tuple(name for name in named if named[name] is BAD)
    assert result.empty == tuple(name for name in named if named[name] is EMPTY)
    assert (result.state.round, result.state.server_optimizer.steps) == (1, expected is not None)


def test_metrics_score_each_batch_before_its_step_and_omit_dropped_clients(make_backend):
    backend = make_backend(fedavg())
    result = backend.next(start(backend), [[rows(2), rows(1)], BAD, [rows(1, y=2.0), rows(0)]])
    assert result.metrics == {"loss": (2 + 0.25 + 4) / 4, "num_examples": 4, "num_batches": 4}
    assert backend.next(start(backend), []).metrics == {
        "loss": 0,
        "num_examples": 0,
        "num_batches": 0,
    }


def test_updates_can_be_read_and_edited(make_backend):
    backend = make_backend(fedavg())
    state = start(backend)
    good, far, bad = backend.client_updates(state, {"a": GOOD, "b": FAR, "c": BAD})
    assert (good.client, good.delta["dense/kernel"].item(), good.weight) == ("a", -0.5, 2)
    assert (far.metrics["loss"], far.dropped) == (9, False)
    assert (bad.delta[0].item(), bad.weight, bad.dropped) == (0, 0, True)
    assert backend.server_update(state, [good, far, bad]) == backend.next(
        state, {"a": GOOD, "b": FAR, "c": BAD}
    )

    edited = dataclasses.replace(far, delta=[[[-2.5]]], weight=2)
    assert the_weight(backend.server_update(state, [good, edited])) == 1.5
    assert backend.server_update(
        state, [good, dataclasses.replace(far, delta=[[[np.nan]]])]
    ).rejected


def test_evaluation_is_pooled_and_for_each_client(make_backend):
    backend = make_backend(fedavg())
    scores = backend.evaluate(
        start(backend), {"a": [rows(1), rows(0), rows(1)], "b": FAR, "c": EMPTY}
    )
    assert scores.pooled == {"loss": (2 + 54) / 8, "num_examples": 8, "num_batches": 4}
    assert {name: m["loss"] for name, m in scores.clients.items()} == {"a": 1, "b": 9, "c": 0}


def test_clients_count_rounds_and_the_server_counts_accepted_rounds(make_backend):
    halving = ri.ExponentialDecay(0.5, 1, 0.5)
    backend = make_backend(ri.FedAvg(line(), ri.SGD(halving), ri.SGD(halving), loss=MSE))
    state, rates = start(backend), []
    for cohort in ([GOOD], [BAD], [GOOD]):
        result = backend.next(state, cohort)
        state = result.state
        rates.append((result.client_learning_rate, result.server_learning_rate))
    assert rates == [(0.5, 0.5), (0.25, 0.25), (0.125, 0.25)]


def test_fedprox_pulls_towards_the_server_as_in_the_paper(make_backend):
    backend = make_backend(ri.FedProx(line(), ri.SGD(0.1), proximal_strength=1, loss=MSE))
    assert the_weight(backend.next(start(backend), [[rows(1), rows(1)]])) == pytest.approx(
        0.34, 1e-14
    )


@pytest.mark.parametrize("bad_round", [[GOOD, BAD], [BAD], [EMPTY], []])
def test_a_bad_round_does_not_poison_mime_lite(make_backend, bad_round):
    backend = make_backend(ri.MimeLite(line(), ri.SGD(0.25, momentum=0.5), loss=MSE))
    after_bad = backend.next(start(backend), bad_round)
    assert after_bad.metrics["loss"] == (1 if len(bad_round) == 2 else 0)
    # Alone, GOOD's gradient of −2 becomes the momentum: the next step is 0.25·(0.5·2 + 1).
    expected = 1.0 if len(bad_round) == 2 else 0.5
    assert the_weight(backend.next(after_bad.state, [GOOD])) == expected


def test_a_round_without_clients_does_not_switch_off_the_robust_aggregator(make_backend):
    backend = make_backend(fedavg(aggregator=ri.robust_aggregator()))
    state = backend.next(start(backend), []).state
    result = backend.next(state, [[rows(1, y=1000.0)], [rows(1, y=8.0)]])
    assert result.measurements == {
        "zeroing_norm": 21,
        "zeroed_count": 1,
        "clipping_norm": 1,
        "clipped_count": 1,
    }
    assert the_weight(result) == 0.5


def test_a_step_that_overflows_the_servers_optimizer_is_rejected(make_backend):
    backend = make_backend(ri.FedAvg(line("float32"), ri.SGD(0.25), ri.Adam(0.1), loss=MSE))
    result = backend.next(start(backend), [[rows(1, y=1e30)]])  # finite, but not its square
    assert result.rejected
    assert the_weight(backend.next(result.state, [GOOD])) == pytest.approx(0.1, 1e-4)


def test_a_gradient_whose_norm_overflows_drops_the_client_under_clipping(make_backend):
    backend = make_backend(ri.FedAvg(line("float32"), ri.SGD(0.25), loss=MSE, gradient_clip_norm=1))
    result = backend.next(start(backend), [[rows(1, y=1e30)], GOOD])
    assert (result.dropped, the_weight(result)) == ((0,), 0.25)


def test_a_norm_equal_to_its_bound_is_within_it(make_backend):
    backend = make_backend(fedavg(aggregator=ri.Zeroing(ri.AdaptiveNorm(0.5, 0.0, math.log(2)))))
    result = backend.next(start(backend), [GOOD])
    assert (the_weight(result), result.measurements["zeroed_count"]) == (0.5, 0)
    assert result.state.estimates == pytest.approx({"zeroing": 0.25})


def test_a_users_rule_sees_only_clients_with_weight(make_backend):
    backend = make_backend(fedavg(aggregator=median))
    assert (
        the_weight(backend.next(start(backend), [GOOD, BAD, EMPTY, FAR, [rows(1, y=99.0)]])) == 1.5
    )
    assert backend.next(start(backend), [BAD]).rejected


@pytest.mark.parametrize(
    ("weighting", "expected"), [("examples", [2, 6]), ("unweighted", [1, 1, 1])]
)
def test_a_users_rule_gets_the_clients_weights(make_backend, weighting, expected):
    seen = []
    rule = lambda deltas, weights: seen.extend(weights) or deltas[0]  # noqa: E731
    backend = make_backend(fedavg(aggregator=rule, weighting=weighting))
    backend.next(start(backend), [GOOD, EMPTY, FAR])
    assert seen == expected


def test_a_rate_of_zero_moves_nothing(make_backend):
    backend = make_backend(ri.FedAvg(line(), ri.SGD(0.0), loss=MSE))
    assert the_weight(backend.next(start(backend), [GOOD])) == 0


def test_a_rate_function_is_asked_once_for_all_clients():
    asked = []
    backend = ri.NumpyBackend(
        ri.FedAvg(line(), ri.SGD(lambda step: asked.append(step) or 0.1), loss=MSE)
    )
    backend.next(start(backend), [GOOD, FAR])
    assert asked == [0]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_rejected_round_is_reported_and_not_warned_of():
    backend = ri.NumpyBackend(fedavg())
    overflowing = [rows(1, x=1e200, y=1e200)]
    assert backend.next(start(backend), [overflowing]).rejected
    assert next(backend.client_updates(start(backend), [overflowing])).dropped


@pytest.mark.parametrize("kind", [ri.SGD, ri.Adam])
def test_a_fresh_optimizer_state_has_the_models_dtype(make_backend, kind):
    server = kind(0.1, 0.5)
    state = make_backend(ri.FedAvg(line("float32"), server_optimizer=server, loss=MSE)).initialize()
    assert state.server_optimizer.slots["accumulator"][0].dtype == np.float32


def test_mime_lites_updates_carry_a_gradient_which_is_zero_once_dropped(make_backend):
    backend = make_backend(ri.MimeLite(line(), ri.SGD(0.25, momentum=0.5), loss=MSE))
    good, bad = backend.client_updates(start(backend), [GOOD, BAD])
    assert [update.gradient[0].item() for update in (good, bad)] == [-2, 0]
    assert bad.metrics == {"loss": 0, "num_examples": 0, "num_batches": 0}


def test_under_uniform_weighting_a_client_weighs_one(make_backend):
    backend = make_backend(fedavg(weighting="uniform"))
    assert [u.weight for u in backend.client_updates(start(backend), [FAR, EMPTY])] == [1, 1]


def test_initialize_copies_the_weights(make_backend):
    mine = [np.ones((1, 1))]
    state = make_backend(fedavg()).initialize(mine)
    mine[0] += 1
    assert state.weights[0] == 1


def test_yogi_survives_a_weight_without_gradient(make_backend):
    yogi = ri.Yogi(0.1, initial_preconditioner_value=0)
    backend = make_backend(ri.FedAvg(line(), yogi, loss=MSE))
    result = backend.next(start(backend), [[rows(1, x=0.0)]])
    assert (the_weight(result), result.rejected) == (0, False)


def test_pull_and_clipping_leave_batch_norms_statistics_alone(make_backend):
    model = ri.Model([ri.BatchNormalization(momentum=0.5), ri.Dense(1)], (1,), "float64")
    backend = make_backend(
        ri.FedProx(model, loss=MSE, proximal_strength=1, gradient_clip_norm=0.01)
    )
    after = backend.next(backend.initialize(), [[rows(2, x=8.0)] * 2]).state.weights
    assert np.ravel(after[2:4]).tolist() == [6, 0.25]


def test_a_nan_that_dropout_drops_does_no_harm(make_backend):
    model = ri.Model([ri.Dropout(0.99, seed=1), ri.Dense(1)], (1,), "float64")
    backend = make_backend(ri.FedAvg(model, ri.SGD(0.25), loss=MSE))
    result = backend.next(backend.initialize([[[1.0]], [0.0]]), [[rows(1, x=np.nan)]])
    assert (result.dropped, result.state.weights[1].item()) == ((), 0.5)
