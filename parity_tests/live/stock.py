"""Plain TFF with none of our wrapping, for the tests that pin what it does."""

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_backend as tb

algorithms, optimizers = tff.learning.algorithms, tff.learning.optimizers
layers, sgd = tf.keras.layers, optimizers.build_sgdm


def model_fn(make_layers=list, shape=(1,), dtype="float32", prepare=None, **dense):
    """Some layers, then y = x·w from w = 0, with squared error."""

    def build():
        last = layers.Dense(1, use_bias=False, kernel_initializer="zeros", dtype=dtype, **dense)
        body = [*make_layers(), layers.Flatten(dtype=dtype), last]
        model = tf.keras.Sequential([tf.keras.Input(shape, dtype=dtype), *body])
        if prepare:
            prepare(model)
        spec = tf.TensorSpec([None, *shape], dtype), tf.TensorSpec([None, 1], dtype)
        return tff.learning.models.from_keras_model(model, tf.keras.losses.MeanSquaredError(), spec)

    return build


def fed_avg(model=None, rate=0.25, **settings):
    return algorithms.build_weighted_fed_avg(model or model_fn(), sgd(rate), **settings)


def run(process, *cohorts, dtype="float32"):
    """The last round's output. A client is a list of batches, or a dataset."""

    def cast(client):
        if isinstance(client, tf.data.Dataset):
            return client
        return [(np.asarray(x, dtype), np.asarray(y, dtype)) for x, y in client]

    with tb.safe_runtime():
        state = process.initialize()
        for cohort in cohorts:
            output = process.next(state, list(map(cast, cohort)))
            state = output.state
    return output


def kernel(output):
    return output.state.global_model_weights.trainable[-1].ravel()
