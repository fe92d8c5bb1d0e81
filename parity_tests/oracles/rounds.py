"""Whole rounds on a model that is one matrix."""

import math

import refimpl as ri
from parity_tests.oracles.aggregators import Aggregation, weighted_mean
from parity_tests.oracles.optimizers import optimizer_step, rate


class LinearRun:
    """Every algorithm and aggregator in plain loops, for y = x·w with squared error."""

    def __init__(self, recipe, w):
        self.recipe, self.w, self.round = recipe, w, 0
        self.server_memory = self.base_memory = None
        self.aggregation = Aggregation(recipe.seed)

    @staticmethod
    def gradient(w, x, y):
        return 2 * x.T @ (x @ w - y) / max(len(x), 1)

    def client(self, batches):
        """(delta, the gradient over all examples, examples)."""
        recipe, w, memory = self.recipe, self.w, None
        examples = sum(len(x) for x, _ in batches)
        full = sum(
            (len(x) * self.gradient(w, x, y) / examples for x, y in batches if len(x)), 0 * w
        )
        if isinstance(recipe, ri.FedSGD):
            return full, full, examples
        optimizer, schedule = recipe.client_optimizer, recipe.client_optimizer.learning_rate
        for index, (x, y) in enumerate(batches):
            g = self.gradient(w, x, y) + getattr(recipe, "proximal_strength", 0) * (w - self.w)
            if limit := getattr(recipe, "gradient_clip_norm", None):
                g = g * limit / max(limit, math.sqrt((g**2).sum()))
            per_batch = isinstance(schedule, ri.PerBatch)
            lr = rate(schedule.schedule, index) if per_batch else rate(schedule, self.round)
            memory = self.base_memory if isinstance(recipe, ri.MimeLite) else memory
            memory, w = optimizer_step(optimizer, lr, memory, w, g)
        return self.w - w, full, examples

    def next(self, cohort):
        """The cohort must hold some example."""
        recipe = self.recipe
        deltas, gradients, examples = zip(*map(self.client, cohort), strict=True)
        counts = examples if recipe.weighting == "examples" else [1] * len(cohort)
        delta = self.aggregation.of(recipe.aggregator, deltas, counts, self.round)
        server = recipe.server_optimizer
        lr = rate(server.learning_rate, self.round)
        self.server_memory, self.w = optimizer_step(server, lr, self.server_memory, self.w, delta)
        if isinstance(recipe, ri.MimeLite):
            mean = weighted_mean(gradients, counts)
            self.base_memory, _ = optimizer_step(
                recipe.base_optimizer, 0, self.base_memory, 0, mean
            )
        self.round += 1
