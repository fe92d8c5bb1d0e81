"""Models on which a plain translation to Keras would part from the engine. Few draws reach them."""

from dataclasses import replace

import numpy as np
import pytest

import refimpl as ri
from parity_tests import strategies
from parity_tests.live import agreement

pytestmark = pytest.mark.tff

NORM = ri.BatchNormalization(momentum=0.5, name="norm", inputs=["b"])
DROPOUT = ri.Dropout(0.4, seed=3, name="dropout")
# Keras would run the second use of the BatchNorm first, and TFF refuses a dict in this order.
TWINS = [
    ri.Input((3,), name="b"),
    ri.Input((3,), name="a"),
    NORM,
    replace(NORM, name="norm_again", inputs=["a"], shares="norm"),
    ri.Dense(3),
    ri.Concatenate(inputs=["dense", "norm"]),
    DROPOUT,
    ri.Dense(4),
    replace(DROPOUT, name="dropout_again", shares="dropout"),
    ri.Dense(2, "softmax"),
]
SOFTMAX = ri.Model([ri.Dense(2, "softmax")], (3,), "float64")


@pytest.mark.parametrize(
    "recipe",
    [
        ri.FedAvg(ri.Model(TWINS, dtype="float64"), ri.SGD(0.1)),
        ri.MimeLite(SOFTMAX, ri.SGD(0.1, 0.5, weight_decay=0.1)),
    ],
    ids=["shared BatchNorm and Dropout", "weight decay stays out of Mime Lite's momentum"],
)
def test_the_backends_agree(recipe):
    import tff_backend as tb

    rng, backend = np.random.default_rng(0), tb.TffBackend(recipe)
    weights = strategies.random_weights(recipe.model, rng)
    cohort = strategies.random_cohort(recipe, [[4, 3], [5]], rng)
    found = agreement.compare(agreement.Example(recipe, weights, [cohort]), backend)
    assert found.verdict == "match", found.remarks

    state = backend.initialize(weights)
    whole = backend.next(state, cohort).state
    halves = backend.server_update(state, backend.client_updates(state, cohort)).state
    for name in recipe.kept_optimizers:
        for slot, arrays in getattr(whole, name).slots.items():
            for ours, theirs in zip(arrays, getattr(halves, name).slots[slot], strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-12)
