"""Processes as TFF's users write them. Import this only inside a test that is marked `tff`."""

import collections

import numpy as np

import tff_backend as tb  # isort: skip (it sets TensorFlow up before the first import)
import tensorflow as tf
import tensorflow_federated as tff

algorithms, optimizers, keras = tff.learning.algorithms, tff.learning.optimizers, tf.keras


def batch_spec(model):
    return collections.OrderedDict(
        x=tf.TensorSpec([None, *model.input_shape], model.dtype),
        y=tf.TensorSpec([None, 1], tf.int32),
    )


def model_fn_for(model, make=None):
    def model_fn():
        keras_model = make() if make else tb.to_keras(model)
        loss = keras.losses.SparseCategoricalCrossentropy()
        return tff.learning.models.from_keras_model(keras_model, loss, batch_spec(model))

    return model_fn


def stock(model, client=None, server=None, make=None):
    client, server = client or optimizers.build_sgdm(0.02), server or optimizers.build_sgdm(1.0)
    return algorithms.build_weighted_fed_avg(model_fn_for(model, make), client, server)


def _types(model):
    weights = [tff.TensorType(np.float32, parameter.shape) for parameter in model.parameters]
    return tff.to_type(weights), tff.SequenceType(tff.types.tensorflow_to_type(batch_spec(model)))


def _train(model, start, dataset, rate, limit=None):
    """Returns the weights after one pass, and the number of examples."""
    network, loss = tb.to_keras(model), keras.losses.SparseCategoricalCrossentropy()

    @tf.function
    def loop(start, dataset, rate):
        tf.nest.map_structure(lambda v, w: v.assign(w), network.trainable_variables, list(start))
        examples = 0.0
        for batch in iter(dataset):
            with tf.GradientTape() as tape:
                value = loss(batch["y"], network(batch["x"], training=True))
            gradients = tape.gradient(value, network.trainable_variables)
            gradients = tf.clip_by_global_norm(gradients, limit)[0] if limit else gradients
            for variable, gradient in zip(network.trainable_variables, gradients, strict=True):
                variable.assign_sub(rate * gradient)
            examples += tf.cast(tf.shape(batch["y"])[0], tf.float32)
        return [tf.identity(variable) for variable in network.trainable_variables], examples

    return loop(start, dataset, rate)


def decaying(model):
    """Story 002: the state is (weights, rate), and the rate drops before each broadcast."""
    weights_type, data_type = _types(model)
    zeros = tff.tensorflow.computation(
        lambda: ([tf.zeros(p.shape) for p in model.parameters], 0.01)
    )
    decay = tff.tensorflow.computation(lambda rate: tf.maximum(rate - 0.0005, 0.005), np.float32)

    @tff.tensorflow.computation(weights_type, data_type, np.float32)
    def train(weights, dataset, rate):
        return _train(model, weights, dataset, rate, limit=5.0)[0]

    start = tff.federated_computation(lambda: tff.federated_eval(zeros, tff.SERVER))

    @tff.federated_computation(
        start.type_signature.result, tff.FederatedType(data_type, tff.CLIENTS)
    )
    def step(state, datasets):
        rate = tff.federated_map(decay, state[1])
        sent = tff.federated_broadcast(state[0]), datasets, tff.federated_broadcast(rate)
        return tff.federated_zip((tff.federated_mean(tff.federated_map(train, sent)), rate))

    return tff.templates.IterativeProcess(start, step)


def simple_fedavg(model, weights):
    """Story 001's shape: deltas are end minus start, and `next` returns (state, more).

    Its mistake is that the mean is not given the clients' example counts.
    """
    weights_type, data_type = _types(model)
    initial = tff.tensorflow.computation(
        lambda: collections.OrderedDict(model=list(weights), round=0)
    )

    @tff.tensorflow.computation(weights_type, data_type)
    def train(start, dataset):
        end, examples = _train(model, start, dataset, 0.02)
        return [after - before for before, after in zip(start, end, strict=True)], examples

    @tff.tensorflow.computation(initial.type_signature.result, weights_type)
    def apply(state, delta):
        moved = [w + d for w, d in zip(state["model"], delta, strict=True)]
        return collections.OrderedDict(model=moved, round=state["round"] + 1)

    start = tff.federated_computation(lambda: tff.federated_eval(initial, tff.SERVER))

    @tff.federated_computation(
        start.type_signature.result, tff.FederatedType(data_type, tff.CLIENTS)
    )
    def step(state, datasets):
        sent = tff.federated_map(train, (tff.federated_broadcast(state.model), datasets))
        return tff.federated_map(apply, (state, tff.federated_mean(sent[0]))), sent[0]

    return tff.templates.IterativeProcess(start, step)


class Disconnected(tff.learning.models.VariableModel):
    """Story 003: it lists fresh variables, which its forward pass never touches."""

    def __init__(self, model):
        self.inner = model_fn_for(model)()
        self.listed = [tf.Variable(tf.zeros(parameter.shape)) for parameter in model.parameters]

    trainable_variables = property(lambda self: self.listed)
    non_trainable_variables = property(lambda self: [])
    local_variables = property(lambda self: self.inner.local_variables)
    input_spec = property(lambda self: self.inner.input_spec)

    def forward_pass(self, batch_input, training=True):
        return self.inner.forward_pass(batch_input, training)

    def predict_on_batch(self, x, training=True):
        return self.inner.predict_on_batch(x, training)

    def report_local_unfinalized_metrics(self):
        return self.inner.report_local_unfinalized_metrics()

    def metric_finalizers(self):
        return self.inner.metric_finalizers()

    def reset_metrics(self):
        self.inner.reset_metrics()
