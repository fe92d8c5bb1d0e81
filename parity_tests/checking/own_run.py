"""FedAvg as a user might write it, with one switch for each mistake.

It shares nothing with the detector. It takes only one batch's gradient from the engine, through
the public interface and with the rows reversed, so that its sums round differently.
"""

import dataclasses

import numpy as np

import refimpl as ri
from refimpl.backend import State


class Optimizer:
    """Momentum or Adam as the papers write them, on a list of arrays."""

    def __init__(self, description):
        self.o, self.t, self.m, self.v = description, 0, {}, {}

    def step(self, weights, gradients, rate):
        self.t, o = self.t + 1, self.o
        for i, g in gradients.items():
            if isinstance(o, ri.SGD):
                self.m[i] = (o.momentum or 0.0) * self.m.get(i, 0.0) + g
                weights[i] = weights[i] - rate * self.m[i]
                continue
            b1, b2 = (float(g.dtype.type(beta)) for beta in (o.beta_1, o.beta_2))
            self.m[i] = b1 * self.m.get(i, 0.0) + (1 - b1) * g
            self.v[i] = b2 * self.v.get(i, 0.0) + (1 - b2) * g * g
            size = rate * (1 - b2**self.t) ** 0.5 / (1 - b1**self.t)
            weights[i] = weights[i] - size * self.m[i] / (np.sqrt(self.v[i]) + o.epsilon)


def rate_of(optimizer, step):
    rate = optimizer.learning_rate
    if isinstance(rate, float):
        return rate
    return rate.initial_learning_rate * rate.decay_rate ** (step / rate.decay_steps)


def norm(arrays):
    return sum(float((a.astype(np.float64) ** 2).sum()) for a in arrays) ** 0.5


@dataclasses.dataclass
class OwnRun:
    """`bugs` maps each planted mistake to its setting."""

    recipe: ri.FedAvg
    bugs: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        model = self.recipe.model
        self.gradients = ri.NumpyBackend(ri.FedSGD(model, loss=self.recipe.loss), threads=1)
        self.learned = [i for i, p in enumerate(model.parameters) if p.role == "trainable"]
        self.measured = [i for i, p in enumerate(model.parameters) if p.role == "statistic"]
        self.server, self.kept, self.largest_norm = Optimizer(self.recipe.server_optimizer), {}, 0

    def trace(self, weights, cohorts, with_deltas=False):
        trace, history = ri.Trace(weights, self.recipe), [list(weights)]
        if "start-weights-lost" in self.bugs:
            history = [list(ri.initial_weights(self.recipe.model, self.bugs["start-weights-lost"]))]
        for number, cohort in enumerate(cohorts):
            stuck = self.bugs.get("weights-not-moving")
            start = history[0 if stuck == "restarts" else -1]
            after, deltas = self.round(number, start, dict(cohort))
            history.append(start if stuck == number else after)
            trace.add(cohort, history[-1], client_deltas=deltas if with_deltas else None)
        return trace

    def round(self, number, start, cohort):
        bugs, deltas, shares, end = self.bugs, {}, {}, start
        for client, batches in cohort.items():
            end = self.train(number, client, end if "clients-chained" in bugs else start, batches)
            deltas[client] = [before - after for before, after in zip(start, end, strict=True)]
            shares[client] = sum(len(y) for _, y in batches)
            if "unweighted-mean" in bugs or self.recipe.weighting != "examples":
                shares[client] = 1
            if "weighted-by-batches" in bugs:
                shares[client] = len(batches)
        ids = list(cohort)
        if "client-dropped" in bugs:
            del shares[ids[bugs["client-dropped"] % len(ids)]]
        if "one-client-wins" in bugs:
            shares = {ids[bugs["one-client-wins"] % len(ids)]: 1}
        what, factor = bugs.get("update-scaled", (None, 1.0))
        total = sum(shares.values()) / (factor if what == "divisor" else 1)
        mean = [sum(n / total * deltas[c][i] for c, n in shares.items()) for i in range(len(start))]

        if "server-state-lost" in bugs:
            self.server = Optimizer(self.recipe.server_optimizer)
        rate = rate_of(self.recipe.server_optimizer, self.step("server", number))
        after = list(start)
        rate *= factor if what == "server rate" else 1
        self.server.step(after, {i: mean[i] for i in self.learned}, rate)
        for i in self.measured:
            after[i] = start[i] if "statistics-left-behind" in bugs else start[i] - mean[i]
        return after, deltas

    def step(self, side, number, batch=0):
        """Where that side reads its schedule."""
        if (shift := self.bugs.get("schedule-shifted")) and shift[0] == side:
            return max(number + shift[1], 0)
        if (restart := self.bugs.get("schedule-restarts")) and restart[0] == side:
            return {"batches": batch, "always": 0, "resumed": number % 2}[restart[1]]
        return number

    def train(self, number, client, start, batches):
        bugs, recipe, weights = self.bugs, self.recipe, list(start)
        optimizer = Optimizer(recipe.client_optimizer)
        if owner := bugs.get("optimizer-state-kept"):
            optimizer = self.kept.setdefault(client if owner == "client" else None, optimizer)
        what, factor = bugs.get("update-scaled", (None, 1.0))
        for index, (x, y) in enumerate(batches):
            (update,) = self.gradients.client_updates(State(weights), [[(x[::-1], y[::-1])]])
            rows = len(y) if "summed-loss" in bugs else 1
            pull = getattr(recipe, "proximal_strength", 0) * (-1 if "proximal-sign" in bugs else 1)
            g = {i: rows * update.delta[i] + pull * (weights[i] - start[i]) for i in self.learned}
            rate = rate_of(recipe.client_optimizer, self.step("client", number, index))
            optimizer.step(weights, self.clip(g), rate * (factor if what == "client rate" else 1))
            for i in self.measured:
                weights[i] = weights[i] - update.delta[i]
        return weights

    def clip(self, g):
        how, limit = self.bugs.get("gradient-clipping", ("global", self.recipe.gradient_clip_norm))
        self.largest_norm = max(self.largest_norm, norm(g.values()))
        if not limit:
            return g
        norms = {i: norm([a] if how == "each" else g.values()) for i, a in g.items()}
        return {i: a * (limit / max(norms[i], limit)) for i, a in g.items()}
