"""FedAvg written by hand in JAX, with its own optimizers. Every bug can be planted here."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import tree_map

import refimpl as ri
from parity_tests.foreign.bugs import batches_used
from parity_tests.foreign.jax_model import MODEL_BUGS, gradients, split


@jax.jit
def _sgd(weights, grads, velocity, rate, momentum):
    velocity = tree_map(lambda v, g: momentum * v + g, velocity, grads)
    return tree_map(lambda w, v: w - rate * v, weights, velocity), velocity


@jax.jit
def _adam(weights, grads, m, v, rate, beta_1, beta_2, epsilon):
    m = tree_map(lambda m, g: beta_1 * m + (1 - beta_1) * g, m, grads)
    v = tree_map(lambda v, g: beta_2 * v + (1 - beta_2) * g * g, v, grads)
    return tree_map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + epsilon), weights, m, v), m, v


class Optimizer:
    """SGD with or without momentum, or Adam in the form of section 2 of Kingma and Ba."""

    def __init__(self, settings, weights):
        self.settings = settings
        self.m = self.v = tree_map(np.zeros_like, weights)
        self.steps = 0

    def step(self, weights, grads):
        s = self.settings
        self.steps += 1
        if isinstance(s, ri.SGD):
            weights, self.m = _sgd(weights, grads, self.m, s.learning_rate, s.momentum or 0.0)
            return weights
        rate = s.learning_rate * (1 - s.beta_2**self.steps) ** 0.5 / (1 - s.beta_1**self.steps)
        weights, self.m, self.v = _adam(
            weights, grads, self.m, self.v, rate, s.beta_1, s.beta_2, s.epsilon
        )
        return weights


def train_client(plan, start, batches, optimizer, key):
    bug = plan.bug
    model_bug = bug if bug in MODEL_BUGS else None  # each value is compiled apart
    weights, statistics = split(start)
    previous = tree_map(np.zeros_like, weights)
    for x, y in batches:
        key, step_key = jax.random.split(key)
        if bug == "labels_shuffled":
            y = jax.random.permutation(step_key, y)
        grads, statistics = gradients(
            weights, statistics, x, y, step_key, plan.dropout_rate, plan.architecture, model_bug
        )
        if bug == "summed_loss":
            grads = {name: g * len(y) for name, g in grads.items()}
        if bug == "short_batch_underweighted":
            grads = {name: g * (len(y) / plan.batch_size) for name, g in grads.items()}
        if bug == "gradients_accumulate":
            grads = previous = tree_map(jnp.add, grads, previous)
        if bug == "unasked_weight_decay":
            grads = tree_map(lambda g, w: g + 5e-4 * w, grads, weights)
        if bug == "adam_step_stuck":
            optimizer.steps = 0
        weights = optimizer.step(weights, grads)
    return weights | statistics


def _mean(deltas, clients, bug):
    counts = [sum(len(y) for _, y in batches) for batches in clients]
    if bug == "unweighted_mean":
        counts = [1] * len(clients)
    if bug == "weighted_by_batches":
        counts = [len(batches) for batches in clients]
    if bug == "counts_misaligned":
        counts = counts[1:] + counts[:1]
    total = sum(counts)
    if bug == "last_client_lost":
        counts[-1] = 0
    if bug == "flipped_sign":
        total = -total
    return {
        name: sum(count * delta[name] for count, delta in zip(counts, deltas, strict=True)) / total
        for name in deltas[0]
    }


def train(plan, start, cohorts):
    """Yields the list of weights after each round."""
    bug = plan.bug
    key = jax.random.PRNGKey(plan.seed)
    weights = previous = start
    shapes, _ = split(start)
    server = Optimizer(plan.server_optimizer, shapes)
    optimizer = Optimizer(plan.client_optimizer, shapes)
    for cohort in cohorts:
        clients = [batches_used(plan, batches) for batches in cohort.values()]
        sent = previous if bug == "stale_broadcast" else weights
        trained = sent
        deltas = []
        for batches in clients:
            key, client_key = jax.random.split(key)
            if bug != "optimizer_state_kept":
                optimizer = Optimizer(plan.client_optimizer, shapes)
            received = trained if bug == "clients_chained" else sent
            trained = train_client(plan, received, batches, optimizer, client_key)
            if bug == "float16_upload":
                trained = tree_map(lambda w: w.astype(np.float16).astype(w.dtype), trained)
            deltas.append(tree_map(jnp.subtract, sent, trained))

        if bug == "server_state_lost":
            server = Optimizer(plan.server_optimizer, shapes)
        delta, statistics_delta = split(_mean(deltas, clients, bug))
        trainable, statistics = split(weights)
        if bug != "statistics_left_behind":
            statistics = tree_map(jnp.subtract, statistics, statistics_delta)
        previous = weights
        weights = server.step(trainable, delta) | statistics
        yield [np.asarray(weights[name]) for name in start]
