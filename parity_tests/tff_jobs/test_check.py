"""`tff_backend.check`: late starts, what it reads from TFF's objects, odd models and bad input."""

import collections
import random

import numpy as np
import pytest

import refimpl as ri
from parity_tests.tff_jobs import load

pytestmark = pytest.mark.tff


@pytest.fixture(autouse=True)
def _same_initial_weights():
    random.seed(0)


@pytest.fixture(scope="module")
def cohorts(parts):
    return parts.cohorts_of(parts.flat_digits())


@pytest.fixture(scope="module")
def model_fn(parts, tutorials, cohorts):
    return parts.from_keras(parts.mlp, tutorials.SPARSE, cohorts)


@pytest.fixture(scope="module")
def fed_adam(parts, model_fn, cohorts):
    server = parts.optimizers.build_adam(0.01, epsilon=1e-3)
    clipping = parts.tff.aggregators.clipping_factory(
        parts.tff.aggregators.PrivateQuantileEstimationProcess.no_noise(0.1, 0.8, 0.2),
        parts.tff.aggregators.MeanFactory(),
    )
    return parts.fed_avg(model_fn, cohorts, 0.1, server, clipping)


def after_rounds(parts, job, rounds):
    with parts.tb.safe_runtime():
        state = job.process.initialize()
        for cohort in (job.cohorts * rounds)[:rounds]:
            output = job.process.next(state, cohort)
            state = getattr(output, "state", output)
    return state


@pytest.fixture(scope="module")
def late(parts, fed_adam):
    state = after_rounds(parts, fed_adam, 5)
    return state._replace(finalizer=collections.OrderedDict(state.finalizer, step=np.int32(800)))


def ran_on_engine(report):
    return any("reference's own layers" in note for note in report.notes)


@pytest.mark.parametrize("own", [False, True])
def test_a_late_start_under_fed_adam_matches(fed_adam, late, own):
    report = fed_adam.check(state=late, own_gradients=own)
    assert (report.verdict, ran_on_engine(report)) == ("match", not own)
    assert [each.round for each in report.rounds] == [800, 801, 802]


def test_a_server_that_loses_its_state_is_named(parts, model_fn, cohorts):
    tff, adam = parts.tff, parts.optimizers.build_adam(0.01, epsilon=1e-3)

    class Forgetful(tff.learning.optimizers.Optimizer):
        initialize = adam.initialize

        def next(self, state, weights, gradients):
            fresh = adam.initialize([parts.tf.TensorSpec(w.shape) for w in weights])
            return adam.next(state, weights, gradients)[0], adam.next(fresh, weights, gradients)[1]

    job = parts.fed_avg(model_fn, cohorts, 0.1, Forgetful())
    with pytest.raises(ri.InputError, match="got Forgetful"):
        job.check()
    report = job.check(state=after_rounds(parts, job, 4), server_optimizer=adam)
    assert (report.kinds, report.first.round) == (["server-state-lost"], 4)
    assert "In TFF" in report.causes[0].fix


def test_a_trace_carries_tffs_state_also_through_a_file(parts, fed_adam, late, tmp_path):
    model, _ = parts.tb.from_keras(parts.mlp())
    clipping = ri.Clipping(ri.AdaptiveNorm(0.1, 0.8, 0.2))
    recipe = ri.FedAvg(model, ri.SGD(0.1), ri.Adam(0.01, epsilon=1e-3), aggregator=clipping)
    recorded = parts.tb.record(fed_adam.process, fed_adam.cohorts, recipe, state=late)
    recorded.save(tmp_path / "late.trace")
    assert ri.Trace.load(tmp_path / "late.trace").framework == "tff"
    assert ri.check(ri.Trace.load(tmp_path / "late.trace")).verdict == "match"

    def by_hand(start, **keywords):
        trace = ri.Trace(start, recipe, **keywords)
        trace.add(recorded.rounds[0].cohort, recorded.rounds[0].weights)
        return ri.check(trace).verdict

    assert by_hand(late) == by_hand(late.global_model_weights, state=late) == "match"
    assert by_hand(late.global_model_weights) == "mismatch"
    with pytest.raises(ri.InputError, match="without its accumulator"):
        by_hand(late.global_model_weights, first_round=800)


def test_a_bound_that_has_adapted_is_carried_though_nothing_counts_rounds(parts, fed_adam, late):
    start = after_rounds(parts, fed_adam, 0)
    assert ri.Trace(start).initial_state is None
    held = ri.Trace(start._replace(aggregator=late.aggregator)).initial_state
    assert held.estimates["clipping"] == late.aggregator["clipping_norm"][0].current_estimate


def test_a_late_state_of_your_own_is_read_or_refused(parts):
    job = load("own_momentum")
    job.check(state=after_rounds(parts, job, 2)).assert_ok()

    job = load("simple_fedavg_cnn")
    state = after_rounds(parts, job, 2)
    assert job.check(state=state).rounds[0].round == 2
    with pytest.raises(ri.InputError, match="optimizer_state="):
        job.check(state=state, server_optimizer=ri.SGD(1.0, 0.9))
    at_rest = {"accumulator": [0 * array for array in state.model]}
    told = job.check(
        state=state, server_optimizer=ri.SGD(1.0, 0.9), optimizer_state=lambda _: at_rest
    )
    assert [each.verdict for each in told.rounds][:2] == ["match", "mismatch"]


def test_tffs_optimizers_are_read_exactly(parts):
    from tff_backend.checking.read_optimizers import read_optimizer

    stock = parts.optimizers
    for given, twin in [
        (stock.build_sgdm(0.3, 0.7), ri.SGD(0.3, 0.7)),
        (stock.build_adam(0.3, 0.7, 0.8, 0.01), ri.Adam(0.3, 0.7, 0.8, 0.01)),
        (stock.build_adamw(0.3, 0.7, 0.8, 0.01, 0.2), ri.AdamW(0.3, 0.7, 0.8, 0.01, 0.2)),
        (stock.build_yogi(0.3, 0.7, 0.8, 0.01, 0.2), ri.Yogi(0.3, 0.7, 0.8, 0.01, 0.2)),
        (stock.build_adagrad(0.3, 0.7, 0.01), ri.Adagrad(0.3, 0.7, 0.01)),
        (stock.build_rmsprop(0.3, 0.7, 0.01), ri.RMSprop(0.3, 0.7, 0.01)),
        (lambda: parts.keras.optimizers.SGD(0.3), ri.SGD(0.3)),
    ]:
        assert read_optimizer("it", given) == twin
    for given in (stock.build_adafactor(0.1), stock.build_sgdm, "sgd"):
        with pytest.raises(ri.InputError, match="TFF's sgdm"):
            read_optimizer("it", given)


def test_tffs_aggregators_are_read_or_refused_by_name(parts):
    from tff_backend.checking.read_aggregators import read_aggregator

    learning, stock = parts.tff.learning, parts.tff.aggregators
    measured = learning.robust_aggregator(debug_measurements_fn=learning.add_debug_measurements)
    clipping = ri.Clipping(ri.AdaptiveNorm(1.0, 0.8, 0.2))
    zeroing = ri.Zeroing(ri.AdaptiveNorm(10.0, 0.98, 2.3025851, 2.0, 1.0), clipping)
    assert read_aggregator(measured) == (zeroing, False)
    fixed = stock.zeroing_factory(0.3, stock.UnweightedMeanFactory(), 1.0)
    assert read_aggregator(fixed) == (ri.Zeroing(0.3, norm_order=1), True)
    private = stock.DifferentiallyPrivateFactory
    assert read_aggregator(private.gaussian_fixed(0.7, 9, 0.3)) == (
        ri.GaussianDP(0.7, 9, 0.3),
        True,
    )
    adaptive = ri.GaussianDP(1.0, 100, ri.AdaptiveNorm(0.1, 0.5, 0.2), clipped_count_stddev=5.0)
    assert read_aggregator(learning.dp_aggregator(1.0, 100, zeroing=False)) == (adaptive, True)
    compression = learning.compression_aggregator(zeroing=False, stochastic=False)
    assert read_aggregator(compression) == (
        ri.compression_aggregator(zeroing=False, stochastic=False),
        False,
    )
    specs = [parts.tf.TensorSpec([3])]
    for refused, name in [
        (private.tree_aggregation(1.0, 10, 1.0, specs), "tree aggregation"),
        (private.tree_adaptive(0.5, 10, specs), "tree aggregation"),
        (learning.ddp_secure_aggregator(1.0, 100), "distributed DP"),
    ]:
        with pytest.raises(ri.InputError, match=name):
            read_aggregator(refused)


def test_schedules_count_rounds_or_batches_as_tffs_do(parts, model_fn, cohorts):
    tf, stock = parts.tf, parts.optimizers

    def falling(step):
        return 0.2 / tf.cast(1 + step, tf.float32)

    def client(rate):
        return stock.build_sgdm(rate, 0.5)

    server = stock.schedule_learning_rate(stock.build_sgdm(), lambda step: 5 * falling(step))
    build = parts.algorithms.build_weighted_fed_avg_with_optimizer_schedule
    job = parts.Job(build(model_fn, falling, client, server), cohorts, model_fn, 0.2)
    arguments = job.process, cohorts, model_fn, client, server
    state = after_rounds(parts, job, 2)
    parts.tb.check(*arguments, client_schedule=falling, state=state).assert_ok()
    early = parts.tb.check(
        *arguments, client_schedule=lambda step: falling(tf.maximum(step - 1, 0))
    )
    assert early.kinds == ["schedule-shifted"]

    by_batch = stock.schedule_learning_rate(stock.build_sgdm(), falling)
    process = parts.algorithms.build_weighted_fed_avg(model_fn, by_batch)
    parts.tb.check(process, cohorts, model_fn, by_batch).assert_ok()


def test_other_algorithms(parts, model_fn, cohorts):
    check, build, sgd = parts.tb.check, parts.algorithms, parts.optimizers.build_sgdm(0.1, 0.9)
    check(build.build_fed_sgd(model_fn), cohorts, model_fn, algorithm=ri.FedSGD).assert_ok()
    mime = parts.Job(build.build_weighted_mime_lite(model_fn, sgd), cohorts, model_fn, 0.1)
    state = after_rounds(parts, mime, 2)
    check(mime.process, cohorts, model_fn, sgd, algorithm=ri.MimeLite, state=state).assert_ok()
    process = build.build_weighted_fed_prox(model_fn, 0.5, sgd)
    assert check(process, cohorts, model_fn, sgd, proximal_strength=0.5).kinds == ["proximal-sign"]


def sequential(parts, *middle, loss=None, cohorts):
    """A model_fn whose hidden layer is followed by those that `middle` make."""

    def make():
        hidden = parts.layers.Dense(16, "tanh", input_shape=(64,))
        head = parts.layers.Dense(10, "softmax")
        return parts.keras.Sequential([hidden, *(layer() for layer in middle), head])

    return parts.from_keras(make, loss or parts.losses.SparseCategoricalCrossentropy(), cohorts)


@pytest.mark.filterwarnings("ignore:Batch Normalization")
def test_stock_batch_norm_is_named_unless_its_statistics_are_meant_to_stay(parts, cohorts):
    job = parts.fed_avg(
        sequential(parts, parts.layers.BatchNormalization, cohorts=cohorts), cohorts, 0.05
    )
    for own in (False, True):
        report = job.check(own_gradients=own, statistics="frozen")
        assert (report.ok, ran_on_engine(report)) == (True, not own)
        assert job.check(own_gradients=own).kinds == ["statistics-left-behind"]


def test_a_seeded_dropout_is_replayed_exactly_on_the_models_own_gradients(parts, cohorts):
    noise = [lambda: parts.layers.Dropout(0.3, seed=4), lambda: parts.layers.GaussianNoise(0.1, 5)]
    job = parts.fed_avg(sequential(parts, *noise, cohorts=cohorts), cohorts, 0.1)
    report = job.check()
    assert (report.verdict, ran_on_engine(report)) == ("match", False)


def test_a_recurrent_layer_with_dropout_of_its_own_is_consistent(parts):
    def make():
        tokens = parts.layers.Embedding(9, 4, input_length=5)
        recurrent = parts.layers.SimpleRNN(6, dropout=0.2, return_sequences=True)
        return parts.keras.Sequential([tokens, recurrent, parts.layers.Dense(9, "softmax")])

    cohorts = parts.cohorts_of(parts.sentences(9, 5))[:1]
    model_fn = parts.from_keras(make, parts.losses.SparseCategoricalCrossentropy(), cohorts)
    assert parts.fed_avg(model_fn, cohorts, 0.1).check().verdict == "consistent"


def test_a_weight_may_be_a_single_number(parts, cohorts):
    class Scale(parts.layers.Layer):
        def build(self, shape):
            self.factor = self.add_weight("factor", (), initializer="ones")

        def call(self, x):
            return self.factor * x

    model_fn = sequential(parts, Scale, cohorts=cohorts)
    job = parts.fed_avg(model_fn, cohorts, 0.1, parts.optimizers.build_yogi(0.01))
    state = after_rounds(parts, job, 1)
    assert job.check(state=state).verdict == "match"
    assert job.check(0.2, state=state).kinds == ["update-scaled"]


def test_a_loss_that_only_looks_like_ours_stays_off_the_engine(parts):
    examples = parts.flat_digits()
    cohorts = parts.cohorts_of((examples["x"], np.eye(10, dtype="f4")[examples["y"][:, 0]]))
    loss = parts.losses.CategoricalCrossentropy(axis=0)
    report = parts.fed_avg(sequential(parts, loss=loss, cohorts=cohorts), cohorts, 0.1).check()
    assert report.verdict == "match"
    assert "axis=0" in report.notes[0]


def test_a_graph_with_named_inputs_and_open_lengths_runs_on_the_engine(parts):
    keras, layers = parts.keras, parts.layers

    def make():
        inputs = {"words": keras.Input((None,), name="words"), "age": keras.Input(1, name="age")}
        read = layers.LSTM(5)(layers.Embedding(12, 4, mask_zero=True)(inputs["words"]))
        return keras.Model(inputs, layers.Dense(12)(layers.Concatenate()([read, inputs["age"]])))

    words, following = parts.sentences(12, 6)
    x = collections.OrderedDict(words=words, age=np.linspace(0, 1, 400, dtype="f4")[:, None])
    cohorts = parts.cohorts_of((x, following[:, 0]))
    loss = parts.losses.SparseCategoricalCrossentropy(from_logits=True)
    job = parts.fed_avg(parts.from_keras(make, loss, cohorts), cohorts, 0.5)
    report = job.check()
    assert report.verdict == "match" and "reference's own layers" in report.notes[0]
    assert job.check(1.0).kinds == ["update-scaled"]


def test_sample_weights_also_decide_a_clients_count(parts, tutorials):
    examples = parts.flat_digits()
    examples["weight"] = np.float32(1 + examples["y"][:, 0] % 3)
    cohorts = parts.cohorts_of(examples)
    job = parts.fed_avg(lambda: tutorials.HandWritten(cohorts[0][0].element_spec), cohorts, 0.1)
    job.cohorts = [[*cohort, []] for cohort in cohorts]
    assert job.check().verdict == "match"
    assert job.check(weighting="uniform").verdict == "mismatch"


def test_tuples_of_inputs_and_of_labels(parts):
    x, y = parts.flat_digits().values()
    cohorts = parts.cohorts_of(((x[:, :40], x[:, 40:]), (y, x[:, :2])))

    def make():
        inputs = parts.keras.Input(40), parts.keras.Input(24)
        joined = parts.layers.concatenate(inputs)
        heads = [parts.layers.Dense(10, "softmax")(joined), parts.layers.Dense(2)(joined)]
        return parts.keras.Model(inputs, heads)

    losses = [parts.losses.SparseCategoricalCrossentropy(), parts.losses.MeanSquaredError()]
    job = parts.fed_avg(parts.from_keras(make, losses, cohorts), cohorts, 0.05)
    assert job.check().verdict == "match"
    assert parts.tb.doctor(job.model_fn, cohorts[0]).verdict == "healthy"
    job.cohorts = [[[((x[:4],), (y[:4], x[:4, :2]))]]]
    with pytest.raises(ri.InputError, match="client 0, batch 0, 0: expected the fields"):
        job.check()


def test_a_process_of_your_own_that_takes_ids_needs_data_that_repeats(parts, tutorials, fed_adam):
    tff, inner = parts.tff, fed_adam.process
    data = tutorials.client_data().preprocess(lambda dataset: dataset.batch(8))
    make = data.dataset_computation

    @tff.federated_computation(inner.state_type, tff.FederatedType(np.str_, tff.CLIENTS))
    def step(state, ids):
        return inner.next(state, tff.federated_map(make, ids)).state

    process = tff.templates.IterativeProcess(inner.initialize, step)
    settings = fed_adam.settings | {"weights": lambda state: state.global_model_weights}
    job = parts.Job(process, [data.client_ids] * 2, fed_adam.model_fn, 0.1, settings)
    assert job.check(data=data).rounds[0].clients[0].client == "writer 0"
    job.check(data=data).assert_ok()
    with pytest.raises(ri.InputError, match="needs data="):
        job.check()
    with pytest.raises(ri.InputError, match="the same batches each time"):
        job.check(
            data=lambda id: data.create_tf_dataset_for_client(id).unbatch().shuffle(9).batch(8)
        )


def test_bad_input_is_explained(parts, fed_adam, cohorts):
    good = {
        "process": fed_adam.process,
        "cohorts": cohorts,
        "model_fn": fed_adam.model_fn,
        "client_optimizer": ri.SGD(0.1),
    }
    other = parts.from_keras(
        parts.softmax_regression, parts.losses.SparseCategoricalCrossentropy(), cohorts
    )
    x = np.zeros((2, 64))
    for change, words in [
        ({"process": fed_adam.process.next}, "a TFF process"),
        ({"cohorts": cohorts[0]}, "one cohort for each round"),
        ({"cohorts": []}, "at least one cohort"),
        ({"cohorts": [["ann"]]}, "pass data="),
        ({"cohorts": [[[(x[:, :9], [0, 1])]]]}, r"client 0, batch 0, x: .* shape \(2, 9\)"),
        ({"cohorts": [[[(x, [0, 10])]]]}, "(?s)round 0, process.next.*label"),
        ({"model_fn": parts.mlp()}, "not the model that it returns"),
        ({"model_fn": parts.mlp}, "from_keras_model"),
        ({"model_fn": lambda: 1 / 0}, "ZeroDivisionError"),
        ({"model_fn": other}, "the process's weights"),
        ({"client_optimizer": None}, "client_optimizer="),
        ({"model_aggregator": ri.Mean()}, "Here that is aggregator="),
        ({"algorithm": "fedsgd"}, "algorithm=refimpl.FedSGD"),
        ({"algorithm": ri.FedSGD}, "got client_optimizer="),
        ({"client_schedule": 0.1}, "a function of the round"),
        ({"state": parts.mlp().get_weights()}, "process.initialize"),
    ]:
        with pytest.raises(ri.InputError, match=words):
            parts.tb.check(**good | change)


def test_the_users_keras_models_still_work_afterwards(parts, fed_adam):
    mine = parts.mlp()
    fed_adam.check(own_gradients=True)
    assert mine(np.zeros((1, 64))).shape == (1, 10)
