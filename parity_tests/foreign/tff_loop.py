"""Stock TFF's `build_weighted_fed_avg`, under either of its loops over batches."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

import refimpl as ri
import tff_backend as tb
from parity_tests.foreign.bugs import batches_used
from parity_tests.foreign.jax_model import split
from parity_tests.foreign.keras_loop import keras_model
from parity_tests.foreign.plans import IMAGE

import tensorflow as tf  # isort: skip
import tensorflow_federated as tff  # isort: skip

LOOPS = {
    "tff_reduce": tff.learning.LoopImplementation.DATASET_REDUCE,
    "tff_iterator": tff.learning.LoopImplementation.DATASET_ITERATOR,
}


def _optimizer(s):
    if isinstance(s, ri.SGD):
        return tff.learning.optimizers.build_sgdm(s.learning_rate, s.momentum)
    return tff.learning.optimizers.build_adam(s.learning_rate, s.beta_1, s.beta_2, s.epsilon)


@lru_cache(64)
def _process(framework, network, client_optimizer, server_optimizer, unweighted):
    def model_fn():
        *_, softmax = network
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=not softmax)
        spec = (tf.TensorSpec([None, *IMAGE]), tf.TensorSpec([None], tf.int32))
        return tff.learning.models.from_keras_model(keras_model(network), loss, spec)

    weighting = tff.learning.ClientWeighting
    return tff.learning.algorithms.build_weighted_fed_avg(
        model_fn,
        _optimizer(client_optimizer),
        _optimizer(server_optimizer),
        client_weighting=weighting.UNIFORM if unweighted else weighting.NUM_EXAMPLES,
        loop_implementation=LOOPS[framework],
    )


def record(plan, start, cohorts, recipe):
    # The rates are set in the state, so that runs that differ only in them share a process.
    process = _process(
        plan.framework,
        plan.network,
        replace(plan.client_optimizer, learning_rate=1.0),
        replace(plan.server_optimizer, learning_rate=1.0),
        plan.bug == "unweighted_mean",
    )
    trainable, statistics = split(start)
    weights = tff.learning.models.ModelWeights(list(trainable.values()), list(statistics.values()))
    with tb.safe_runtime():
        state = process.set_model_weights(process.initialize(), weights)
    sign = -1 if plan.bug == "flipped_sign" else 1
    state.client_work["learning_rate"] = np.float32(plan.client_optimizer.learning_rate)
    state.finalizer["learning_rate"] = np.float32(sign * plan.server_optimizer.learning_rate)
    if plan.bug != "last_batch_dropped":
        return tb.record(process, cohorts, recipe, state=state)

    # `record` would give the trace the same batches as TFF, and the run would be correct.
    trace = ri.Trace(weights, recipe)
    for cohort in cohorts:
        with tb.safe_runtime():
            state = process.next(state, [_dataset(batches_used(plan, b)) for b in cohort.values()])
        state = state.state
        trace.add(cohort, state.global_model_weights)
    return trace


def _dataset(batches):
    x = np.concatenate([np.zeros((0, *IMAGE), np.float32), *(x for x, _ in batches)])
    y = np.concatenate([np.zeros(0, np.int32), *(y for _, y in batches)])
    edges = np.cumsum([0, *(len(y) for _, y in batches)])
    x, y = tf.constant(x), tf.constant(y)
    bounds = tf.data.Dataset.from_tensor_slices((edges[:-1], edges[1:]))
    return bounds.map(lambda first, end: (x[first:end], y[first:end]))
