"""Checks on the states and updates that users hand to either backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import ClientUpdate, Metrics, OptimizerState, State
from refimpl.descriptions.aggregators import initial_estimates
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.optimizers import Optimizer
from refimpl.descriptions.recipes import MimeLite, Recipe
from refimpl.errors import InputError, brief, check_count, check_kind, check_number
from refimpl.weight_reading.holders import unpack
from refimpl.weight_reading.matching import Wanted, match_arrays
from refimpl.weights import Weights


def check_arrays(where: str, holder: Any, parameters: Sequence[Parameter], dtype: str) -> Weights:
    """The arrays in `holder`, which is in memory, in the order and names of `parameters`."""
    names = [parameter.name for parameter in parameters]
    if isinstance(holder, Weights) and holder.names == names:  # as in every round
        pairs = zip(holder, parameters, strict=True)
        if all(_is_as_described(array, parameter, dtype) for array, parameter in pairs):
            return holder
    wanted = [Wanted(each.name, each.shape, each.role == "trainable") for each in parameters]
    arrays = match_arrays(where, unpack(where, holder), wanted)
    return Weights(zip(names, (array.astype(dtype, copy=False) for array in arrays), strict=True))


def _is_as_described(array: Any, parameter: Parameter, dtype: str) -> bool:
    return type(array) is np.ndarray and array.shape == parameter.shape and array.dtype == dtype


def check_state(recipe: Recipe, state: Any) -> State:
    check_kind("state", state, (State,), "Pass backend.initialize(), or a result's .state.")
    _check_keys("state.estimates", state.estimates, initial_estimates(recipe.aggregator))
    checked = {
        name: _check_slots(f"state.{name}", getattr(state, name), optimizer, recipe.model)
        for name, optimizer in recipe.kept_optimizers.items()
    }
    weights = check_arrays("weights", state.weights, recipe.model.parameters, recipe.model.dtype)
    return replace(state, weights=weights, **checked)


def _check_keys(where: str, found: Iterable[str], expected: Iterable[str]) -> None:
    if sorted(found) != sorted(expected):
        hint = "This state is from another recipe; call backend.initialize(state.weights)."
        raise InputError(where, str(sorted(expected)), str(sorted(found)), hint)


def _check_slots(
    where: str, state: OptimizerState, optimizer: Optimizer, model: Model | ExternalModel
) -> OptimizerState:
    _check_keys(where, state.slots, optimizer.slots)
    trainable = model.with_role("trainable")
    slots = {}
    for name in optimizer.slots:
        slot = state.slots[name]
        # Until its first batch, every array of an ExternalModel counts as trainable.
        if isinstance(slot, Weights) and isinstance(model, ExternalModel):
            kept = [(p.name, slot[p.name]) for p in trainable if p.name in slot]
            slot = Weights(kept) if len(kept) == len(trainable) else slot
        slots[name] = check_arrays(where, slot, trainable, model.dtype)
    return OptimizerState(state.steps, slots)


def check_delta(recipe: Recipe, where: str, delta: Any) -> Weights:
    return check_arrays(where, delta, recipe.moving, recipe.model.dtype)


def check_update(recipe: Recipe, update: Any) -> ClientUpdate:
    hint = "Edit what client_updates gave with dataclasses.replace(update, delta=...)."
    check_kind("updates", update, (ClientUpdate,), hint)
    where = f"client {update.client!r}"
    return replace(
        update,
        delta=check_delta(recipe, f"{where}, delta", update.delta),
        weight=check_number(f"{where}, weight", update.weight),
        metrics=_check_metrics(recipe, f"{where}, metrics", update.metrics),
        gradient=check_delta(recipe, f"{where}, gradient", update.gradient)
        if isinstance(recipe, MimeLite)
        else None,
    )


def _check_metrics(recipe: Recipe, where: str, metrics: Any) -> Metrics:
    """A round's metrics are the clients' means, pooled by their counts, so none can be left out."""
    counts = [name for name in recipe.metric_names if name.startswith("num_")]
    means = [name for name in recipe.metric_names if name not in counts]
    if not isinstance(metrics, Mapping) or not metrics.keys() >= {*means, *counts}:
        placeholder = dict.fromkeys(means, 0.0) | dict.fromkeys(counts, 1)
        hint = f"They do not affect the weights; if you have none, pass {placeholder}."
        found = f"the keys {list(metrics)}" if isinstance(metrics, Mapping) else brief(metrics)
        raise InputError(where, f"the keys {means + counts}", found, hint)
    checked = {name: _as_float(f"{where}, {name}", metrics[name]) for name in means + counts}
    for name in counts:
        count = int(checked[name]) if checked[name].is_integer() else checked[name]
        checked[name] = check_count(f"{where}, {name}", count, low=0)
    return {**metrics, **checked}


def _as_float(where: str, value: Any) -> float:
    """NaN and Inf pass, since a client may have diverged."""
    array = np.asarray(None if isinstance(value, Sequence) else value)
    if array.ndim or array.dtype.kind not in "fiu":
        raise InputError(where, "a number", brief(value), "Give one for the whole client.")
    return float(array)
