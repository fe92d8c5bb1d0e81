"""DP and compression: stock TFF's under `tff_backend.check`, and TffBackend's beside ours."""

import dataclasses

import numpy as np
import pytest

import refimpl as ri
from parity_tests.live.agreement import Example, compare
from parity_tests.small import digits_cohort

pytestmark = pytest.mark.tff

# The hidden kernel has 20,480 values, which is just enough for compression_aggregator.
MODEL = ri.Model([ri.Flatten(), ri.Dense(320, "relu"), ri.Dense(10, "softmax")], (8, 8, 1))
COHORT = digits_cohort((20, 50, 30, 40, 25), batch_size=10)


@pytest.mark.parametrize(
    ("name", "server"),
    [("dp", "sgd"), ("dp", "adam"), ("fixed", "sgd"), ("compression", "adam"), ("4 bits", "sgd")],
)
def test_a_stock_aggregator_passes_and_fails_another_rate(stock, name, server):
    import tff_backend as tb

    learning, aggregators = stock.tff.learning, stock.tff.aggregators
    aggregator = {
        "dp": lambda: learning.dp_aggregator(0.02, 5),
        "fixed": lambda: aggregators.DifferentiallyPrivateFactory.gaussian_fixed(0.02, 5, 0.3),
        "compression": learning.compression_aggregator,
        "4 bits": lambda: aggregators.MeanFactory(
            aggregators.EncodedSumFactory.quantize_above_threshold(4, 1000)
        ),
    }[name]()
    spec = stock.tf.TensorSpec([None, 8, 8, 1], "float32"), stock.tf.TensorSpec([None], "int64")

    def model_fn():
        loss = stock.tf.keras.losses.SparseCategoricalCrossentropy()
        return learning.models.from_keras_model(tb.to_keras(MODEL), loss, spec)

    is_private = name in ("dp", "fixed")
    algorithms, optimizers = learning.algorithms, learning.optimizers
    build = algorithms.build_unweighted_fed_avg if is_private else algorithms.build_weighted_fed_avg
    on_server = optimizers.build_adam(0.01) if server == "adam" else optimizers.build_sgdm(1.0)
    process = build(model_fn, optimizers.build_sgdm(0.2), on_server, model_aggregator=aggregator)

    def checked(client=1.0, step=1.0):
        meant = ri.Adam(0.01 * step) if server == "adam" else ri.SGD(step)
        # The state holds the clients' rate. It is withheld, so that the weights must show it.
        return tb.check(
            process,
            [COHORT] * 3,
            model_fn,
            ri.SGD(0.2 * client),
            meant,
            aggregator=aggregator,
            rate=lambda state: None,
        )

    report = checked()
    assert report.verdict == "consistent", str(report)
    assert 0.95 < report.noise.factor < 1.05
    for wrong in ({"client": 0.5}, {"client": 2}, {"step": 0.5}, {"step": 2}):
        report = checked(**wrong)
        assert (report.verdict, set(report.kinds) - {"update-scaled"}) == ("mismatch", set()), wrong


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_without_noise_dp_aggregator_matches_even_in_rounds_without_usable_clients(stock, dtype):
    from tff_backend import TffBackend

    model = dataclasses.replace(MODEL, dtype=dtype)
    recipe = ri.FedAvg(model, ri.SGD(0.05), aggregator=ri.dp_aggregator(0, 4), weighting="uniform")
    broken = [(np.full((2, 8, 8, 1), np.nan), np.array([0, 1]))]
    cohorts = [COHORT, {}, {"empty": [], "broken": broken}, COHORT]
    found = compare(Example(recipe, ri.initial_weights(model), cohorts), TffBackend(recipe))
    assert found.verdict == "match", found.remarks


def test_tffs_noise_is_fresh_whatever_tensorflows_seed_and_takes_none_of_ours(stock):
    from tff_backend import TffBackend

    recipe = ri.FedAvg(MODEL, aggregator=ri.GaussianDP(1, 5, 0.1), weighting="unweighted")
    backend = TffBackend(recipe)
    start = backend.initialize()
    results = []
    for _ in range(2):
        stock.tf.random.set_seed(0)
        results.append(backend.next(start, COHORT).state.weights[0])
    stock.tf.random.set_seed(None)
    assert np.std(results[0] - results[1]) == pytest.approx(2**0.5 * 0.1 / 5, rel=0.05)
    seeded = dataclasses.replace(recipe, aggregator=ri.GaussianDP(1, 5, 0.1, seed=1))
    with pytest.raises(ri.InputError, match="cannot be seeded"):
        TffBackend(seeded)
