"""FedAvg as it is often simulated in Keras 2: `train_on_batch`, and a mean in NumPy.

Its BatchNorm is the fused one, which tracks the unbiased variance. That too is a correct run.
"""

import numpy as np

import refimpl as ri
import tff_backend  # noqa: F401 (loads TensorFlow quietly)
from parity_tests.foreign.bugs import batches_used
from parity_tests.foreign.plans import IMAGE, layers

import tensorflow as tf  # isort: skip


def keras_model(network):
    return tf.keras.Sequential([tf.keras.Input(IMAGE), *layers(tf.keras.layers, *network)])


def _optimizer(s):
    if isinstance(s, ri.SGD):
        return tf.keras.optimizers.SGD(s.learning_rate, s.momentum or 0.0)
    return tf.keras.optimizers.Adam(s.learning_rate, s.beta_1, s.beta_2, s.epsilon)


def _train_client(model, weights, batches):
    model.set_weights(weights)
    for variable in model.optimizer.variables:  # its step count and its moments
        variable.assign(tf.zeros_like(variable))
    for x, y in batches:
        model.train_on_batch(x, y)
    return model.get_weights()


def train(plan, start, cohorts):
    """Yields the list of weights after each round."""
    # The model is made anew for each run, since its Dropout holds the state of its masks.
    tf.random.set_seed(plan.seed)
    try:
        model = keras_model(plan.network)
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(_optimizer(plan.client_optimizer), loss)
        yield from _rounds(plan, model, list(start.values()), cohorts)
    finally:
        tf.random.set_seed(None)


def _rounds(plan, model, weights, cohorts):
    server = _optimizer(plan.server_optimizer)
    for cohort in cohorts:
        clients = [batches_used(plan, batches) for batches in cohort.values()]
        trained = [_train_client(model, weights, batches) for batches in clients]
        counts = np.float32([sum(len(y) for _, y in batches) for batches in clients])
        if plan.bug == "unweighted_mean":
            counts = None

        model.set_weights(weights)
        steps = []
        for n, variable in enumerate(model.weights):
            delta = np.average([weights[n] - client[n] for client in trained], 0, counts)
            if plan.bug == "flipped_sign":
                delta = -delta
            if variable.trainable:
                steps.append((tf.constant(delta), variable))
            else:
                variable.assign_sub(delta)
        server.apply_gradients(steps)
        weights = model.get_weights()
        yield weights
