"""Keeps cases to those on which all correct programs agree."""

from dataclasses import dataclass, replace

import numpy as np

from refimpl.descriptions.aggregators import Mean, initial_estimates, innermost, users_rule
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.layers import BatchNormalization
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.errors import InputError
from refimpl.testing.cases import Case, Client
from refimpl.testing.materials import Materials

# Beyond this multiple of its start a run has diverged, and programs overflow at different steps.
_DIVERGED = 1e3


@dataclass(frozen=True)
class Limits:
    """What a case may not have. `fit` gives the nearest case that is within them."""

    no_empty_clients: bool
    no_single_rows: bool
    same_epochs: bool
    batch_size: int | None

    @classmethod
    def of(cls, materials: Materials, empty_clients: bool, batch_size: int | None) -> "Limits":
        recipe = materials.recipe
        return cls(
            not (empty_clients and _ignores_empty_clients(recipe)),
            batch_size is None and not _takes_single_rows(materials),
            # A list of batches does not tell such code how long the dataset is.
            recipe.conventions.count == "dataset",
            batch_size,
        )

    def fit(self, case: Case) -> Case:
        """A round always gets an example: without one, the mean is 0/0."""
        rounds = []
        for round in case.rounds:
            needs_examples = self.no_empty_clients or not any(it.examples for it in round)
            epochs = round[0].epochs if self.same_epochs else None
            rounds.append(tuple(self._fit(client, needs_examples, epochs) for client in round))
        return replace(case, rounds=tuple(rounds))

    @property
    def notes(self) -> list[str]:
        left_out = {
            "No client was empty.": self.no_empty_clients,
            "No batch had a single row.": self.no_single_rows,
        }
        return [note for note, applies in left_out.items() if applies]

    def _fit(self, client: Client, needs_examples: bool, epochs: int | None) -> Client:
        examples = max(client.examples, needs_examples)
        client = replace(client, examples=examples, epochs=epochs or client.epochs)
        if size := self.batch_size:
            return replace(client, examples=size * len(client.epoch), batch_size=size)
        if self.no_single_rows and 1 in client.epoch:
            return replace(client, examples=examples + 1)
        return client


def _ignores_empty_clients(recipe: Recipe) -> bool:
    """Whether one counts in a plain mean, a median or a quantile of norms is a convention."""
    is_weighted = recipe.weighting == "examples" and isinstance(innermost(recipe.aggregator), Mean)
    return is_weighted and not initial_estimates(recipe.aggregator)


def _takes_single_rows(materials: Materials) -> bool:
    """BatchNorm's unbiased variance of one row is 0/0, and PyTorch refuses such a batch."""
    model = materials.recipe.model
    if not isinstance(model, ExternalModel):
        return not any(isinstance(layer, BatchNormalization) for layer in model.layers)
    if model.with_role("statistic"):
        return False
    backend = NumpyBackend(materials.recipe, threads=1)
    state = backend.initialize(materials.start)
    try:
        (update,) = backend.client_updates(state, [[materials.rows(0, 0, 1)]])
    except InputError:
        return False
    return not update.dropped


def why_undefined(materials: Materials, case: Case) -> str | None:
    """Runs the reference. What it does about NaN is TFF's choice, which others need not share."""
    recipe = materials.recipe
    backend = NumpyBackend(recipe, threads=1)
    state = backend.initialize(materials.weights(case))
    limit = _DIVERGED * max(1.0, *(np.abs(array).max(initial=0) for array in state.weights))
    for cohort in materials.cohorts(case):
        try:
            result = backend.next(state, cohort)
        except Exception as error:
            if not users_rule(recipe.aggregator):
                raise
            return f"the recipe's aggregator raises {error!r}"  # Krum needs several clients, say
        state = result.state
        if result.dropped or result.rejected or any((abs(w) > limit).any() for w in state.weights):
            return "the reference itself diverges, or meets NaN"
    return None
