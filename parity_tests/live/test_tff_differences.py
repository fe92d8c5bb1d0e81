"""What stock TFF 0.87 does in each case of docs/tff-differences.md."""

import collections
import math

import numpy as np
import pytest

from parity_tests.small import rows

pytestmark = [pytest.mark.tff, pytest.mark.filterwarnings("ignore:Batch Normalization contains")]

GOOD, BAD = [rows(2)], [rows(2, x=math.nan)]


def test_fedprox_pushes_clients_away(stock):
    def trained(build):
        process = build(stock.model_fn(), 1.0, stock.sgd(0.1))
        return stock.kernel(stock.run(process, [[rows(1), rows(1)]]))

    assert trained(stock.algorithms.build_weighted_fed_prox) == pytest.approx([0.38])
    assert trained(stock.algorithms.build_unweighted_fed_prox) == pytest.approx([0.38])


def test_batch_norm_statistics_never_return(stock):
    process = stock.fed_avg(stock.model_fn(lambda: [stock.layers.BatchNormalization(momentum=0.0)]))
    weights = stock.run(process, [[([[3], [7]], [[0], [1]])]]).state.global_model_weights
    assert np.ravel(weights.non_trainable).tolist() == [0, 1]
    assert weights.trainable[-1] != 0


@pytest.mark.parametrize("from_logits", [False, True])
def test_a_confidently_wrong_probability_gives_no_gradient(stock, from_logits):
    tf, keras = stock.tf, stock.tf.keras
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits)
    x, y = np.ones((1, 1), "float32"), np.zeros((1, 1), "float32")

    def build():
        start = keras.initializers.Constant([[0, 30, 0]])
        dense = stock.layers.Dense(3, None if from_logits else "softmax", False, start)
        return keras.Sequential([keras.Input((1,)), dense])

    spec = (tf.TensorSpec([None, 1]),) * 2
    process = stock.fed_avg(
        lambda: stock.tff.learning.models.from_keras_model(build(), loss, spec), 1.0
    )
    assert stock.kernel(stock.run(process, [[(x, y)]]))[1] == (29 if from_logits else 30)
    plain = build()
    plain.compile(keras.optimizers.SGD(1.0), loss)
    plain.train_on_batch(x, y)
    assert plain.get_weights()[0][0, 1] == 29


def test_weights_set_inside_model_fn_are_ignored(stock):
    sevens = [np.full((1, 1), 7, "float32")]
    process = stock.fed_avg(stock.model_fn(prepare=lambda model: model.set_weights(sevens)))
    with stock.tb.safe_runtime():
        state = process.initialize()
        mended = process.set_model_weights(
            state, stock.tff.learning.models.ModelWeights(sevens, [])
        )
    assert state.global_model_weights.trainable[0] == 0
    assert mended.global_model_weights.trainable[0] == 7


def test_one_bad_round_stops_mime_lite_for_good(stock):
    process = stock.algorithms.build_weighted_mime_lite(stock.model_fn(), stock.sgd(0.25, 0.5))
    for bad_round in ([GOOD, BAD], [[]]):
        assert stock.run(process, bad_round, [GOOD], [GOOD]).metrics["finalizer"][
            "update_non_finite"
        ]


def test_a_round_without_clients_switches_off_the_robust_aggregator(stock):
    process = stock.fed_avg(model_aggregator=stock.tff.learning.robust_aggregator())
    attack = [[rows(1, y=1000)]]
    assert stock.kernel(stock.run(process, attack)) == 0
    assert stock.kernel(stock.run(process, [], attack)) == 500


def test_an_overflow_in_the_servers_optimizer_is_kept(stock):
    process = stock.fed_avg(server_optimizer_fn=stock.optimizers.build_adam(0.1))
    output = stock.run(process, [[rows(1, y=1e30)]], [GOOD])
    assert np.isnan(stock.kernel(output))
    assert not output.metrics["finalizer"]["update_non_finite"]


def test_unweighted_fedavg_counts_a_dropped_client(stock):
    unweighted = stock.algorithms.build_unweighted_fed_avg(stock.model_fn(), stock.sgd(0.25))
    uniform = stock.fed_avg(client_weighting=stock.tff.learning.ClientWeighting.UNIFORM)
    assert [stock.kernel(stock.run(p, [GOOD, BAD])) for p in (unweighted, uniform)] == [0.25, 0.5]


def test_other_algorithms_keep_a_dropped_clients_loss(stock):
    output = stock.run(stock.algorithms.build_fed_sgd(stock.model_fn()), [GOOD, BAD])
    assert np.isnan(output.metrics["client_work"]["train"]["loss"])
    assert stock.kernel(output) == pytest.approx([0.2])


def test_max_pooling_hides_a_nan(stock):
    model = stock.model_fn(
        lambda: [stock.layers.MaxPooling2D(dtype="float64")], (2, 2, 1), "float64"
    )
    x = np.reshape([1, math.nan, 0, 0], (1, 2, 2, 1))
    assert stock.kernel(stock.run(stock.fed_avg(model), [[(x, [[1]])]], dtype="float64")) == 0.5


def test_constraints_are_ignored_and_activity_penalties_crash(stock):
    constrained = stock.fed_avg(stock.model_fn(kernel_constraint="non_neg"))
    assert stock.kernel(stock.run(constrained, [[rows(1, y=-1)]])) == -0.5
    with pytest.raises(Exception, match="out of scope"):
        stock.fed_avg(stock.model_fn(activity_regularizer="l2"))


def test_a_mask_never_reaches_the_loss(stock):
    tf, tff = stock.tf, stock.tff
    x, y = np.float32([[1, 0]]), np.float32([[[1], [-1]]])

    def make():
        embedding = stock.layers.Embedding(2, 1, "zeros", mask_zero=True, input_length=2)
        return tf.keras.Sequential([embedding, stock.layers.Dense(1, kernel_initializer="zeros")])

    def model_fn():
        spec = tf.TensorSpec([None, 2]), tf.TensorSpec([None, 2, 1])
        return tff.learning.models.from_keras_model(
            make(), tf.keras.losses.MeanSquaredError(), spec
        )

    fitted = make()
    fitted.compile(tf.keras.optimizers.SGD(0.25), "mse")
    fitted.train_on_batch(x, y)
    assert fitted.get_weights()[-1] == 0.5
    assert stock.kernel(stock.run(stock.fed_avg(model_fn), [[(x, y)]])) == 0


def test_seeded_dropout_repeats_its_masks(stock):
    model = stock.model_fn(lambda: [stock.layers.Dropout(0.5, seed=1)], (16,))
    client = [(np.ones((1, 16)), [[1]])]
    kernel = stock.kernel(stock.run(stock.fed_avg(model, 0.01), *[[client] * 3] * 3))
    assert 4 <= np.count_nonzero(kernel == 0) < 16  # nine fresh masks would spare almost none


def test_a_seeded_shuffle_repeats_its_order(stock):
    x, y = np.ones((8, 1), "float32"), np.arange(8, dtype="float32")[:, None]
    dataset = stock.tf.data.Dataset.from_tensor_slices((x, y)).shuffle(8, seed=1).batch(1)
    process = stock.fed_avg(rate=0.5)  # each step lands on its label, so the last one remains
    assert (
        len({stock.kernel(stock.run(process, *[[dataset]] * n)).item() for n in (1, 2, 3, 4)}) == 1
    )


def test_a_list_of_batches_may_differ_in_size_only_at_its_end(stock):
    process, sizes = stock.fed_avg(), (2, 1, 2)
    with pytest.raises(stock.tf.errors.InvalidArgumentError, match="Shapes of all inputs"):
        stock.run(process, [[rows(size) for size in sizes]])
    first, second, third = (
        stock.tf.data.Dataset.from_tensors(tuple(np.float32(rows(n)))) for n in sizes
    )
    assert stock.kernel(stock.run(process, [first.concatenate(second).concatenate(third)])) == 0.875


def test_a_batch_of_no_rows_drops_a_client_with_batch_norm(stock):
    model = stock.model_fn(lambda: [stock.layers.BatchNormalization()])
    assert stock.run(stock.fed_avg(model), [[rows(2), rows(0)]]).metrics["finalizer"][
        "update_non_finite"
    ]


def test_a_batch_of_no_rows_can_crash_max_pooling(stock):
    """Only where TensorFlow uses oneDNN, which it does on processors with AVX-512 VNNI or later."""
    from tensorflow.python.util import _pywrap_util_port

    from tff_backend.runtime import WorkerError, _runtime

    model = stock.model_fn(lambda: [stock.layers.Dense(2), stock.layers.MaxPooling2D()], (4, 4, 2))
    loop = stock.tff.learning.LoopImplementation.DATASET_ITERATOR
    process = stock.fed_avg(model, loop_implementation=loop)

    def crashes():
        _runtime.close()  # whether it does depends on what lies in a worker's memory
        try:
            stock.run(process, [[(np.ones((n, 4, 4, 2)), np.ones((n, 1))) for n in (2, 0)]])
        except WorkerError:
            return True
        return False

    uses_onednn = _pywrap_util_port.IsMklEnabled()
    assert any(crashes() for _ in range(30 if uses_onednn else 1)) == uses_onednn


def test_python_floats_are_rounded_to_float32_in_a_float64_model(stock):
    def step(rate):
        process = stock.fed_avg(stock.model_fn(dtype="float64"), rate)
        return stock.kernel(stock.run(process, [GOOD], dtype="float64")).item() / 2

    assert (step(0.1), step(np.float64(0.1))) == (float(np.float32(0.1)), 0.1)


def test_a_build_breaks_keras_models_that_were_made_before_it(stock):
    def make():
        return stock.tf.keras.Sequential([stock.layers.Dense(1, input_shape=(1,))])

    mine = make()
    stock.fed_avg()
    with pytest.raises(AttributeError, match="_compile_time_distribution_strategy"):
        mine.get_weights()
    make()
    assert len(mine.get_weights()) == 2


def test_some_builders_fail(stock):
    algorithms, optimizers, model = stock.algorithms, stock.optimizers, stock.model_fn()
    with pytest.raises(KeyError):
        algorithms.build_weighted_fed_avg(model, optimizers.build_adafactor(0.1))
    with pytest.raises(TypeError):
        stock.fed_avg(server_optimizer_fn=optimizers.build_adafactor(0.1))
    with pytest.raises(AttributeError):
        algorithms.build_weighted_fed_avg(model, lambda: stock.tf.keras.optimizers.SGD(0.1))
    with pytest.raises(TypeError, match="float32"):
        algorithms.build_fed_sgd(stock.model_fn(dtype="float64"))
    with pytest.raises(Exception, match="symbolic"):
        schedule = lambda round: 0.1 / stock.tf.cast(round + 1, "float32")  # noqa: E731
        algorithms.build_weighted_fed_avg_with_optimizer_schedule(
            model, schedule, optimizers.build_rmsprop
        )


def test_secure_sums_fail_in_the_native_runtime(stock, monkeypatch):
    from tff_backend import runtime

    native = runtime._Runtime()
    native.compile = stock.tff.backends.native.desugar_and_transform_to_native
    monkeypatch.setattr(runtime, "_runtime", native)  # the error ends its worker
    process = stock.fed_avg(model_aggregator=stock.tff.learning.secure_aggregator())
    with pytest.raises(Exception, match="Cannot embed a federated value"):
        stock.run(process, [GOOD])


def test_the_spread_of_equal_client_norms_can_be_nan(stock):
    tff = stock.tff
    factory = tff.learning.add_debug_measurements(tff.aggregators.MeanFactory())
    process, outcomes = factory.create(*[tff.TensorType(np.float32)] * 2), collections.Counter()
    with stock.tb.safe_runtime():
        state = process.initialize()
        for value in np.linspace(0.1, 3, 30, dtype="float32"):
            measured = process.next(state, [value] * 3, [7.0, 12.0, 3.0]).measurements
            outcomes[np.isnan(measured["std_dev_client_norm"])] += 1
    assert outcomes[True]


def test_yogi_takes_the_sign_of_the_squared_gradient(stock):
    yogi = stock.optimizers.build_yogi(0.1, beta_2=0.5, initial_preconditioner_value=0.375)
    state = yogi.initialize(stock.tf.TensorSpec([]))
    state, _ = yogi.next(state, stock.tf.constant(0.0), stock.tf.constant(0.5))
    assert state["preconditioner"] == 0.25  # with the documented sign(g − v) it would be 0.5


def test_a_delta_is_start_minus_end(stock):
    tff = stock.tff
    work = tff.learning.templates.build_model_delta_client_work(
        stock.model_fn(), stock.sgd(0.25), tff.learning.ClientWeighting.NUM_EXAMPLES
    )
    weights = tff.learning.models.ModelWeights([np.zeros((1, 1), "float32")], [])
    with stock.tb.safe_runtime():
        (sent,) = work.next(work.initialize(), [weights], [[tuple(np.float32(rows(2)))]]).result
    assert sent.update[0] == -0.5  # the weight went up


def test_our_backend_survives_no_rows_in_a_frozen_convolution():
    import refimpl as ri
    import tff_backend as tb

    layers = [ri.Conv2D(4, 1, trainable=False), ri.GlobalAveragePooling2D(), ri.Dense(1)]
    backend = tb.TffBackend(ri.FedAvg(ri.Model(layers, (3, 3, 2)), loss=ri.MeanSquaredError()))
    client = [(np.ones((n, 3, 3, 2)), np.ones(n)) for n in (0, 2)]
    assert backend.next(backend.initialize(), [client]).metrics["num_batches"] == 2


def test_the_iterator_loop_draws_other_masks_on_every_call_whatever_the_seed(stock):
    model = stock.model_fn(lambda: [stock.layers.Dropout(0.5, seed=1)], (64,))
    loop = stock.tff.learning.LoopImplementation.DATASET_ITERATOR
    process = stock.fed_avg(model, 0.001, loop_implementation=loop)
    client = [(np.ones((1, 64)), [[1]])]
    assert len({stock.kernel(stock.run(process, [client])).tobytes() for _ in range(3)}) > 1


def one_weight(stock, *before, **dense):
    last = stock.layers.Dense(1, use_bias=False, kernel_initializer="ones", **dense)
    return stock.tf.keras.Sequential([stock.tf.keras.Input((1,)), *before, last])


def test_a_functional_model_drops_penalties_and_fails_on_seeded_dropout(stock):
    def trained(make):
        loss, spec = stock.tf.keras.losses.MeanSquaredError(), stock.tf.TensorSpec([None, 1])
        model = stock.tff.learning.models.functional_model_from_keras(make, loss, (spec, spec))
        return stock.kernel(stock.run(stock.fed_avg(model), [[rows(1)]]))

    penalty = stock.tf.keras.regularizers.L2(1.0)
    assert trained(lambda: one_weight(stock, kernel_regularizer=penalty)) == 1  # and not 0.5
    with pytest.raises(Exception, match="Failed to run computation"):
        trained(lambda: one_weight(stock, stock.layers.Dropout(0.5, seed=1)))


def test_fed_recon_alone_takes_keras_optimizers(stock):
    def model_fn():
        model = one_weight(stock, stock.layers.Dense(1))
        spec = stock.tf.TensorSpec([None, 1])
        return stock.tff.learning.models.ReconstructionModel.from_keras_model_and_layers(
            model,
            global_layers=model.layers[1:],
            local_layers=model.layers[:1],
            input_spec=(spec, spec),
        )

    process = stock.algorithms.build_fed_recon(
        model_fn,
        loss_fn=stock.tf.keras.losses.MeanSquaredError,
        client_optimizer_fn=lambda: stock.tf.keras.optimizers.SGD(0.1),
    )
    assert stock.kernel(stock.run(process, [[rows(1, y=5.0)] * 2])) != 1


def test_dp_fails_to_build_in_float64(stock):
    with pytest.raises(TypeError, match="float"):
        stock.algorithms.build_unweighted_fed_avg(
            stock.model_fn(dtype="float64"),
            stock.sgd(0.1),
            model_aggregator=stock.tff.learning.dp_aggregator(0.1, 10),
        )


def test_dp_aggregators_zeroing_bound_follows_one_client_without_noise(stock):
    aggregator = stock.tff.learning.dp_aggregator(0.1, 10)
    process = stock.algorithms.build_unweighted_fed_avg(
        stock.model_fn(), stock.sgd(0.25), model_aggregator=aggregator
    )

    def bound(label):
        state = stock.run(process, [[rows(1)], [rows(1, y=label)]]).state
        return state.aggregator["zeroing_norm"][0].current_estimate

    assert bound(1.0) == bound(1.0) < bound(30.0)
