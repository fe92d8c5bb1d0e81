"""The user's own gradient function as an objective. All that it returns is checked."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.batch_checks import map_inputs
from refimpl.descriptions.external import BatchResult, ExternalModel
from refimpl.descriptions.model import Role
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.objective import BatchKey, Layout, MetricSums
from refimpl.errors import InputError, brief, check_count
from refimpl.weight_reading.holders import as_numbers, fill
from refimpl.weights import Array, Weights

_FORM = "Return one array for each of the weights, in their form, and None for one not trained."


@dataclass(frozen=True)
class ExternalObjective:
    model: ExternalModel
    layout: Layout

    metric_names = "loss", "num_examples", "num_batches"

    def gradient(self, w: Array, batch: Batch, key: BatchKey) -> tuple[Array, MetricSums]:
        g = np.zeros_like(w)
        if self.model.reset and not key.batches_before:
            self.model.reset()
        if not len(batch[1]):  # TFF takes a step even on a batch of no rows
            return g[: self.layout.moving], MetricSums(batches=1)

        weights = self.layout.views(w)
        gradients, statistics, score = _call(self.model, weights, batch, key)
        for parameter, out in zip(self.model.parameters, self.layout.unpack(g), strict=True):
            name = parameter.name
            if name in gradients:
                if parameter.role != "trainable":
                    hint = "Return zeros, not None, where a batch does not reach a trained array."
                    raise InputError(_place(key), f"no gradient for {name}", "one", hint)
                out[...] = gradients[name]
            elif name in statistics and parameter.role == "statistic":
                out[...] = weights[name] - statistics[name]
        return g[: self.layout.moving], score


def learn_roles(recipe: Recipe, weights: Weights, batch: Batch, key: BatchKey) -> Recipe:
    """One batch shows which arrays of an ExternalModel are trained, and which are measured."""
    model = recipe.model
    if not isinstance(model, ExternalModel) or model.roles_known:
        return recipe
    if model.reset:
        model.reset()
    gradients, statistics, _ = _call(model, dict(weights.items()), batch, key)
    if not gradients:
        raise InputError(_place(key), "a gradient for at least one array", "only None", _FORM)
    roles: list[Role] = [
        "trainable" if name in gradients else "statistic" if name in statistics else "frozen"
        for name in model.weights.names
    ]
    return replace(recipe, model=model.but(roles=roles))


def first_batch(
    round: int, cohort: Mapping[Hashable, Sequence[Batch]]
) -> tuple[Batch, BatchKey] | None:
    """The first that has any rows."""
    for client, batches in cohort.items():
        for index, batch in enumerate(batches):
            if len(batch[1]):
                return batch, BatchKey(round=round, client=client, batches_before=index)
    return None


def _place(key: BatchKey) -> str:
    return (
        f"round {key.round}, client {key.client!r}, batch {key.batches_before}, "
        "the gradient function"
    )


def _call(
    model: ExternalModel, weights: Mapping[str, Array], batch: Batch, key: BatchKey
) -> tuple[dict[str, Array], dict[str, Array], MetricSums]:
    """The function gets copies, so nothing that it does to them can reach the run."""
    where = _place(key)
    own = [weights[name].astype(like.dtype) for name, like in model.weights.items()]
    x, y = batch
    try:
        result = model.gradient(fill(model.nesting, own), map_inputs(np.copy, x), y.copy())
    except InputError:
        raise
    except Exception as error:
        found = f"{type(error).__name__}: {str(error)[:300]}"
        hint = "It is called as gradient(weights, x, y), with NumPy arrays."
        raise InputError(where, "gradients", found, hint) from error

    if not isinstance(result, BatchResult):
        result = BatchResult(result)
    gradients = dict(_arrays(where, model, result.gradients))
    statistics = {}
    if result.statistics is not None:
        statistics = dict(_arrays(f"{where}'s statistics", model, result.statistics))
    examples = len(y)
    if result.examples is not None:
        examples = check_count(f"{where}'s examples", np.asarray(result.examples).item(), 0)
    loss = as_numbers(f"{where}'s loss", np.nan if result.loss is None else result.loss)
    if loss.size != 1:
        raise InputError(f"{where}'s loss", "a number", brief(loss), "Give the batch's mean.")
    return gradients, statistics, MetricSums(loss.item() * examples, 0.0, examples, 1)


def _arrays(where: str, model: ExternalModel, given: Any) -> Iterator[tuple[str, Array]]:
    """Those of `given` that are not None, by name."""
    names = model.weights.names
    is_flat = isinstance(given, Sequence) and not any(isinstance(it, Sequence) for it in given)
    nesting = list(range(len(names))) if is_flat and len(given) == len(names) else model.nesting
    for position, value in _leaves(where, nesting, given):
        name = names[position]
        if value is None or name in model.counters:
            continue
        array = as_numbers(f"{where}, array {name}", value)
        if array.shape != (shape := model.weights[name].shape):
            raise InputError(f"{where}, array {name}", f"shape {shape}", str(array.shape), _FORM)
        yield name, array


def _leaves(where: str, nesting: Any, given: Any) -> Iterator[tuple[int, Any]]:
    if isinstance(nesting, int):
        yield nesting, given
    elif isinstance(nesting, Mapping) and isinstance(given, Mapping):
        for key, value in given.items():  # a missing key is an array that is not trained
            if key not in nesting:
                raise InputError(where, f"keys among {brief(list(nesting))}", repr(key), _FORM)
            yield from _leaves(where, nesting[key], value) if value is not None else ()
    elif isinstance(nesting, list) and isinstance(given, Sequence) and len(given) == len(nesting):
        for part, value in zip(nesting, given, strict=True):
            yield from _leaves(where, part, value) if value is not None else ()
    else:
        kind = "a mapping of" if isinstance(nesting, Mapping) else "a list of"
        found = f"{len(given)} entries" if isinstance(given, Sequence) else brief(given)
        raise InputError(where, f"{kind} {len(nesting)} entries", found, _FORM)
