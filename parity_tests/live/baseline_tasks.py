"""The zoo's six models against those that TFF's own baseline code builds, trained by stock TFF.

`python -m parity_tests.live.baseline_tasks` runs them at full size, for docs/evidence.md.
"""

import dataclasses
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

import refimpl as ri

import tff_backend as tb  # isort: skip (it sets TensorFlow up before the first import)
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.simulation.baselines import keras_metrics
from tensorflow_federated.python.simulation.baselines.emnist import emnist_models
from tensorflow_federated.python.simulation.baselines.shakespeare import char_prediction_models
from tensorflow_federated.python.simulation.baselines.stackoverflow import (
    tag_prediction_tasks,
    word_prediction_models,
)
from tensorflow_federated.python.simulation.models import resnet_models

ROUNDS = 3
BATCHES = [(4,), (4, 2), (4, 4, 3)]  # each client's sizes
losses = tf.keras.losses


@dataclasses.dataclass
class Task:
    ours: ri.Model
    our_loss: object
    theirs: Callable
    their_loss: Callable
    rate: float  # exact in float32, to which stock TFF rounds it
    batch: Callable  # of a generator and a number of rows


def images(shape, classes):
    return lambda rng, rows: (rng.random((rows, *shape)), rng.integers(classes, size=rows))


def sentences(vocabulary, steps):
    def batch(rng, rows):
        tokens = rng.integers(1, vocabulary, (rows, steps + 1))
        tokens *= np.arange(steps + 1) < rng.integers(2, steps + 2, (rows, 1))
        return tokens[:, :-1], tokens[:, 1:]

    return batch


def emnist_cnn(full):
    """Its Dropout gets seeds on both sides, since masks without one cannot be repeated."""

    def theirs():
        model = emnist_models.create_conv_dropout_model(only_digits=False)
        return tf.keras.models.clone_model(model, clone_function=seeded)

    def seeded(layer):
        config = layer.get_config()
        return type(layer).from_config(config | {"seed": 7} if "rate" in config else config)

    model = ri.zoo.emnist_cnn()
    layers = [dataclasses.replace(it, seed=7) if hasattr(it, "rate") else it for it in model.layers]
    return Task(
        dataclasses.replace(model, layers=layers),
        ri.SparseCategoricalCrossentropy(),
        theirs,
        losses.SparseCategoricalCrossentropy,
        2**-5,
        images((28, 28, 1), 62),
    )


def emnist_autoencoder(full):
    return Task(
        ri.zoo.emnist_autoencoder(),
        ri.MeanSquaredError(),
        emnist_models.create_autoencoder_model,
        losses.MeanSquaredError,
        10.0,
        lambda rng, rows: (rng.random((rows, 784)),) * 2,
    )


def cifar_resnet18(full):
    """TFF's builder fixes 32 groups, so only the images can shrink."""
    shape = (24, 24, 3) if full else (8, 8, 3)
    return Task(
        ri.zoo.cifar_resnet18(shape),
        ri.SparseCategoricalCrossentropy(),
        partial(resnet_models.create_resnet18, input_shape=shape, num_classes=100),
        losses.SparseCategoricalCrossentropy,
        2**-7,
        images(shape, 100),
    )


def _next_token(ours, theirs, rate, steps):
    return Task(
        ours,
        ri.SparseCategoricalCrossentropy(from_logits=True, masked_tokens=[0]),
        theirs,
        partial(losses.SparseCategoricalCrossentropy, from_logits=True),
        rate,
        sentences(ours.output_shape[-1], steps),
    )


def shakespeare_lstm(full):
    steps = 80 if full else 6
    theirs = partial(char_prediction_models.create_recurrent_model, 90, steps)
    return _next_token(ri.zoo.shakespeare_lstm((steps,)), theirs, 1.0, steps)


def stackoverflow_lstm(full):
    words, units, steps = (10_004, 670, 20) if full else (50, 24, 5)
    theirs = partial(word_prediction_models.create_recurrent_model, words, lstm_size=units)
    return _next_token(ri.zoo.stackoverflow_lstm(classes=words, units=units), theirs, 0.25, steps)


def stackoverflow_tags(full):
    words, tags = (10_000, 500) if full else (100, 20)
    return Task(
        ri.zoo.stackoverflow_tags((words,), tags),
        ri.BinaryCrossentropy(reduction="sum"),
        partial(tag_prediction_tasks._build_logistic_regression_model, words, tags),
        partial(losses.BinaryCrossentropy, reduction="sum"),
        100.0,
        lambda rng, rows: (
            rng.dirichlet([0.01] * words, rows),
            1.0 * (rng.random((rows, tags)) < 0.1),
        ),
    )


TASKS = [
    emnist_cnn,
    emnist_autoencoder,
    cifar_resnet18,
    shakespeare_lstm,
    stackoverflow_lstm,
    stackoverflow_tags,
]


def stock_rounds(task, cohorts):
    """The starting weights, and each round's weights and metrics."""
    spec = tuple(tf.TensorSpec([None, *it.shape[1:]], it.dtype) for it in cohorts[0][0][0])
    counters = [keras_metrics.NumTokensCounter, keras_metrics.MaskedCategoricalAccuracy]
    counters *= bool(getattr(task.our_loss, "masked_tokens", ()))

    def model_fn():
        tf.keras.backend.set_floatx("float64")
        try:
            model = task.theirs()
        finally:
            tf.keras.backend.set_floatx("float32")
        metrics = [counter(masked_tokens=[0]) for counter in counters]
        return tff.learning.models.from_keras_model(model, task.their_loss(), spec, metrics=metrics)

    optimizer = tff.learning.optimizers.build_sgdm(task.rate)
    with tb.safe_runtime():
        process = tff.learning.algorithms.build_weighted_fed_avg(model_fn, optimizer)
        state = process.initialize()
        yield state.global_model_weights.trainable, None
        for cohort in cohorts:
            output = process.next(state, cohort)
            state = output.state
            yield state.global_model_weights.trainable, output.metrics["client_work"]["train"]


def compare(task):
    """For each round: the largest gap and the largest update in any weight, and both metrics."""
    rng = np.random.default_rng(0)
    cohorts = [
        [[task.batch(rng, rows) for rows in sizes] for sizes in BATCHES] for _ in range(ROUNDS)
    ]
    (start, _), *rounds = stock_rounds(task, cohorts)
    model = dataclasses.replace(task.ours, dtype="float64")
    backend = ri.NumpyBackend(ri.FedAvg(model, ri.SGD(task.rate), loss=task.our_loss))
    state = backend.initialize(start)
    for cohort, (weights, metrics) in zip(cohorts, rounds, strict=True):
        result = backend.next(state, cohort)
        gap = _largest_gap(result.state.weights, weights)
        yield gap, _largest_gap(state.weights, weights), result.metrics, metrics
        state = result.state


def _largest_gap(ours, theirs):
    return max(np.abs(a - b).max() for a, b in zip(ours, theirs, strict=True))


if __name__ == "__main__":
    for make in TASKS:
        if make.__name__ in sys.argv[1:] or not sys.argv[1:]:
            task = make(full=True)
            gaps = [f"{gap:.1e} of {update:.1e}" for gap, update, *_ in compare(task)]
            print(f"{make.__name__:20} {task.ours.size:>11,}", *gaps, sep="  ", flush=True)
