"""Checks on the weights, states and updates that users hand to either backend."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import ClientUpdate, Metrics, OptimizerState, State
from refimpl.descriptions.aggregators import initial_estimates
from refimpl.descriptions.losses import MeanSquaredError
from refimpl.descriptions.model import Model, Parameter
from refimpl.descriptions.optimizers import Optimizer, slot_names
from refimpl.descriptions.recipes import MimeLite, Recipe
from refimpl.errors import InputError, brief, check_count, check_kind, check_number
from refimpl.weights import Array, Weights


def check_arrays(where: str, arrays: Any, parameters: Sequence[Parameter], dtype: str) -> Weights:
    """`arrays` (a list or `Weights` in order, or a mapping by name) as `parameters` describe."""
    names = [parameter.name for parameter in parameters]
    if isinstance(arrays, Mapping):
        if set(arrays) != set(names):
            hint = "Use those names, or pass a list in that order."
            raise InputError(where, f"the names {names}", str(list(arrays)), hint)
        arrays = [arrays[name] for name in names]
    elif isinstance(arrays, Weights) and sorted(arrays.names) == sorted(names):
        arrays = [arrays[name] for name in names]
    hint = "Pass a list like Keras's get_weights(), or a Weights."
    if not isinstance(arrays, Iterable) or isinstance(arrays, str):
        raise InputError(where, "a list of arrays", brief(arrays), hint)
    if len(arrays := list(arrays)) != len(names):
        raise InputError(where, f"{len(names)} arrays ({', '.join(names)})", str(len(arrays)), hint)
    return Weights(
        (parameter.name, _check_array(where, array, parameter, dtype))
        for array, parameter in zip(arrays, parameters, strict=True)
    )


def as_numbers(where: str, value: Any) -> Array:
    hint = "Encode text and categories as numbers, and give every row the same length."
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(where, "an array of numbers", "rows of unequal length", hint) from None
    if array.dtype.kind not in "fiub":
        raise InputError(where, "an array of numbers", f"dtype {array.dtype}", hint)
    return array


def _check_array(where: str, value: Any, parameter: Parameter, dtype: str) -> Array:
    where = f"{where}, {parameter.name}"
    array = as_numbers(where, value)
    if array.shape != parameter.shape:
        hint = "Check the arrays' order and the model; refimpl.diff finds such faults."
        if sorted(array.shape) == sorted(parameter.shape):
            hint = "Kernels are ([height, width,] inputs, outputs); transpose it."
        raise InputError(where, f"shape {parameter.shape}", str(array.shape), hint)
    # Whole numbers that someone typed arrive as int32 or int64, and mean what they say.
    if array.dtype.kind != "f" and array.dtype.itemsize < 4:
        hint = (
            "Quantized weights mean nothing without their scale. Convert them first: "
            "scale * (array.astype('float32') - zero_point)."
        )
        raise InputError(where, "floating-point weights", f"dtype {array.dtype}", hint)
    return array.astype(dtype, copy=False)


def check_weights(model: Model, weights: Any) -> Weights:
    weights = weights.weights if isinstance(weights, State) else weights
    return check_arrays("weights", weights, model.parameters, model.dtype)


def copy_start_weights(model: Model, weights: Any) -> Weights:
    weights = check_weights(model, weights)
    for name, array in weights.items():
        if bad := np.count_nonzero(~np.isfinite(array)):
            hint = "No round could succeed; start from earlier weights."
            raise InputError(f"weights, {name}", "finite values", f"{bad} NaN or Inf", hint)
    return weights.map(np.array)


def check_state(recipe: Recipe, state: Any) -> State:
    check_kind("state", state, (State,), "Pass backend.initialize(), or a result's .state.")
    _check_keys("state.estimates", state.estimates, initial_estimates(recipe.aggregator))
    optimizers = {"server_optimizer": recipe.server_optimizer}
    if isinstance(recipe, MimeLite):
        optimizers["base_optimizer"] = recipe.base_optimizer
    checked = {
        name: _check_slots(f"state.{name}", getattr(state, name), optimizer, recipe.model)
        for name, optimizer in optimizers.items()
    }
    return replace(state, weights=check_weights(recipe.model, state.weights), **checked)


def _check_keys(where: str, found: Iterable[str], expected: Iterable[str]) -> None:
    if sorted(found) != sorted(expected):
        hint = "This state is from another recipe; call backend.initialize(state.weights)."
        raise InputError(where, str(sorted(expected)), str(sorted(found)), hint)


def _check_slots(
    where: str, state: OptimizerState, optimizer: Optimizer, model: Model
) -> OptimizerState:
    _check_keys(where, state.slots, slot_names(optimizer))
    trainable = model.with_role("trainable")
    slots = {
        name: check_arrays(where, state.slots[name], trainable, model.dtype)
        for name in slot_names(optimizer)
    }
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
    means = ["loss"] if isinstance(recipe.loss, MeanSquaredError) else ["loss", "accuracy"]
    counts = ["num_examples", "num_batches"]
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
