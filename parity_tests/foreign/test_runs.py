"""The correct runs are correct and the planted bugs act, shown without `check`.

A mistake in these loops would otherwise look like a false alarm, or like a bug that was missed.
"""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.linalg import norm

import refimpl as ri
from parity_tests import foreign
from parity_tests.foreign.writers import draw_cohorts

pytestmark = [
    pytest.mark.tff,
    pytest.mark.real_data,
    pytest.mark.filterwarnings("ignore:Batch Normalization contains non-trainable"),
]
SMALL = {"writers": 3, "epochs": 1, "pretrained": False, "white_background": False}
SMOOTH = {**SMALL, "model": "mlp", "dropout": "none", "softmax": False}


def movement(plan, folder):
    """How far the run moved each weight, as one vector with BatchNorm's statistics last."""
    with mock.patch.object(ri.Trace, "add", autospec=True) as add:
        foreign.run(plan, folder)
    end = add.call_args.args[2]
    start = foreign.start_weights(plan, folder)
    names = sorted(start, key=lambda name: "moving" in name)
    if hasattr(end, "trainable"):
        end = dict(zip(names, [*end.trainable, *end.non_trainable], strict=True))
    else:
        end = dict(zip(start, end, strict=True))
    return np.concatenate([np.ravel(end[name] - start[name]) for name in names])


def gap(moved, expected):
    return norm(moved - expected) / norm(expected)


@pytest.mark.parametrize(
    ("model", "client", "server"),
    [("mlp", "sgd", "adam"), ("cnn8", "adam", "sgd"), ("bn16", "momentum", "momentum")],
)
def test_in_float64_the_jax_loop_equals_the_reference(data_folder, model, client, server):
    import jax

    from parity_tests.foreign import jax_loop

    pins = {"model": model, "client": client, "server": server, "dropout": "none", **SMALL}
    plan = foreign.make_plan(0, framework="jax", **pins)
    start = {n: w.astype(float) for n, w in foreign.start_weights(plan, data_folder).items()}
    cohorts = [
        {writer: [(x.astype(float), y) for x, y in batches] for writer, batches in cohort.items()}
        for cohort in draw_cohorts(plan, data_folder)
    ]
    with jax.experimental.enable_x64():
        *_, weights = jax_loop.train(plan, start, cohorts)

    recipe = plan.recipe()
    backend = ri.NumpyBackend(replace(recipe, model=replace(recipe.model, dtype="float64")))
    state = backend.initialize(list(start.values()))
    for cohort in cohorts:
        state = backend.next(state, cohort).state
    for name, found, expected in zip(start, weights, state.weights.to_list(), strict=True):
        # The reference rounds BatchNorm's 1 − momentum to float32, as Keras does.
        np.testing.assert_allclose(found, expected, 0, 1e-6 if "moving" in name else 1e-12, name)


@pytest.mark.parametrize("framework", ["keras", "tff_reduce", "tff_iterator"])
@pytest.mark.parametrize(("client", "server"), [("momentum", "adam"), ("adam", "momentum")])
def test_the_other_frameworks_agree_with_jax(data_folder, framework, client, server):
    plan = foreign.make_plan(4, framework=framework, client=client, server=server, **SMOOTH)
    expected = movement(replace(plan, framework="jax"), data_folder)
    assert gap(movement(plan, data_folder), expected) < 1e-3


@pytest.mark.parametrize("framework", ["keras", "tff_reduce"])
def test_they_treat_batch_norm_as_their_recipes_say(data_folder, framework):
    # Small steps keep the float32 runs of a CNN together.
    pins = {**SMOOTH, "model": "bn8", "client_optimizer": ri.SGD(0.001), "server": "sgd"}
    plan = foreign.make_plan(4, framework=framework, **pins)
    bug = {"averaged": None, "frozen": "statistics_left_behind"}[plan.recipe().statistics]
    expected = movement(replace(plan, framework="jax", bug=bug), data_folder)
    assert gap(movement(plan, data_folder), expected) < 1e-3


@pytest.mark.parametrize("framework", ["keras", "tff_reduce"])
@pytest.mark.parametrize("bug", foreign.ANY_FRAMEWORK)
def test_a_bug_does_the_same_in_every_framework(data_folder, framework, bug):
    pins = {**SMOOTH, "client": "sgd", "server": "sgd"}
    if bug == "dropout_off":
        pins["dropout"] = "seeded"
    plan = foreign.make_plan(4, bug, framework=framework, **pins)
    expected = movement(replace(plan, framework="jax"), data_folder)
    assert gap(movement(plan, data_folder), expected) < 1e-3


@pytest.mark.parametrize("bug", foreign.BUGS)
def test_every_bug_changes_the_run(data_folder, bug):
    pins = {"framework": "jax", "client": "sgd", "server": "sgd", **SMOOTH, **foreign.BUGS[bug]}
    plan = foreign.make_plan(4, bug, **pins)
    correct = movement(replace(plan, bug=None), data_folder)
    assert gap(movement(plan, data_folder), correct) > 1e-3


@pytest.mark.parametrize("framework", ["jax", "keras"])
@pytest.mark.parametrize("dropout", ["seeded", "unseeded"])
def test_the_seed_decides_the_masks(data_folder, framework, dropout):
    plan = foreign.make_plan(4, framework=framework, **{**SMOOTH, "dropout": dropout})
    np.testing.assert_array_equal(movement(plan, data_folder), movement(plan, data_folder))


def test_dropout_in_jax_moves_the_weights_as_far_as_in_keras(data_folder):
    pins = {**SMOOTH, "dropout": "unseeded", "dropout_rate": 0.5, "client": "sgd", "server": "sgd"}
    plans = [foreign.make_plan(seed, **pins) for seed in range(8)]  # the masks are noisy

    def distances(**changes):
        return np.array([norm(movement(replace(plan, **changes), data_folder)) for plan in plans])

    in_keras = distances(framework="keras")
    correct = distances(framework="jax") / in_keras
    unscaled = distances(framework="jax", bug="dropout_not_rescaled") / in_keras
    assert correct.mean() == pytest.approx(1, abs=0.1)
    assert unscaled.mean() != pytest.approx(1, abs=0.1)
