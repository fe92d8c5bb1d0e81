"""The first half of a round on TFF: each client's update, as NumPy arrays."""

from collections.abc import Iterable, Iterator

import numpy as np

from refimpl.backend import ClientUpdate, State
from refimpl.descriptions.recipes import MimeLite, Recipe
from tff_backend import metrics
from tff_backend.feeding import Feed, in_groups
from tff_backend.gathering import unstack
from tff_backend.processes import borrows_mime, processes_for
from tff_backend.states import Translator


def run_clients(recipe: Recipe, state: State, clients: Iterable[Feed]) -> Iterator[ClientUpdate]:
    names = Translator(recipe)
    for group in in_groups(clients):
        processes = processes_for(recipe, group)
        process = processes.client_half
        start = names.write_state(process.blank_state(), state)
        after, measured = process.next(start, processes.datasets(group))
        sent = unstack(after.client_work[1] if borrows_mime(recipe) else after.aggregator)
        gradients = unstack(after.client_work[1]) if isinstance(recipe, MimeLite) else None
        scores = metrics.finalize_each(recipe, measured["client_work"]["train"])

        for index, (feed, (arrays, weight)) in enumerate(zip(group, sent, strict=True)):
            delta = names.named(arrays)
            score = scores[index]
            gradient = names.named(gradients[index][0]) if gradients else None
            if dropped := bool(weight == 0 and feed.weight(recipe.weighting)):
                # Stock Mime Lite and FedSGD would keep its NaN gradient and loss.
                delta = delta.map(np.zeros_like)
                score = metrics.pool(recipe, [])
                gradient = gradient and gradient.map(np.zeros_like)
            yield ClientUpdate(feed.client, delta, float(weight), score, dropped, gradient)
