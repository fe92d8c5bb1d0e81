"""Runs a user's own TFF process, and writes down what each round was given and what it returned."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import grpc
import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.backend import State
from refimpl.checking.check.trace import Trace
from refimpl.descriptions.aggregators import is_noisy
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError, brief
from refimpl.weight_reading.server_state import read_parts, read_server_state
from tff_backend.process_input import ClientSource, ProcessInput
from tff_backend.runtime import safe_runtime

Accessor = Callable[[Any], Any]


def record(
    process: tff.templates.IterativeProcess,
    cohorts: Iterable[Any],
    recipe: Recipe | None = None,
    *,
    state: Any = None,
    first_round: int | None = None,
    weights: Accessor | None = None,
    rate: Accessor | None = None,
    deltas: Accessor | None = None,
    optimizer_state: Accessor | None = None,
    data: ClientSource | None = None,
) -> Trace:
    """One round on each cohort, from `state` or from `process.initialize()`.

    A client is a batched `tf.data.Dataset` or a list of batches, or an id if the process takes
    ids. It is read once, and both TFF and the trace get those very batches. A stock
    `LearningProcess` needs nothing more. For your own, `weights(state)` gives the model's weights,
    `rate(state)` the client rate of the round that returned that state, `deltas(output)` the
    clients' deltas in what `next` returned, `optimizer_state(state)` the server optimizer's slots
    under TFF's names, and `data(id)` a client's batches.
    """
    return record_rounds(
        ProcessInput(process, data),
        cohorts,
        recipe,
        state=state,
        first_round=first_round,
        weights=weights,
        rate=rate,
        deltas=deltas,
        optimizer_state=optimizer_state,
        with_states=is_noisy(recipe.aggregator) if recipe else _has_noise(process),
    )


def record_rounds(
    source: ProcessInput,
    cohorts: Iterable[Any],
    recipe: Recipe | None,
    *,
    state: Any,
    first_round: int | None,
    weights: Accessor | None,
    rate: Accessor | None,
    deltas: Accessor | None,
    optimizer_state: Accessor | None,
    with_states: bool,
) -> Trace:
    process = source.process
    weights_of: Any = weights or getattr(process, "get_model_weights", _whole_state)
    if isinstance(cohorts, Mapping | tf.data.Dataset) or not isinstance(cohorts, Iterable):
        hint = "Give one cohort for each round, as in [datasets] * 5."
        raise InputError("cohorts", "a list of cohorts", brief(cohorts), hint)
    with safe_runtime():
        initial = process.initialize()
        state = initial if state is None else _checked_state(state, initial)
        held = None
        if has_moved_on(state, initial, weights_of):
            held = _server_state(state, optimizer_state)
        trace = Trace(weights_of(state), recipe, first_round=first_round, state=held)
        trace.framework = "tff"
        for number, cohort in enumerate(cohorts, trace.first_round):
            clients, fed = source.read(cohort)
            try:
                output = source.next(state, fed)
            except grpc.RpcError as error:
                found = f"TensorFlow's error: {_reason(str(error.details()))}"
                hint = "tff_backend.doctor(model_fn, clients) finds data that a model cannot take."
                raise InputError(
                    f"round {number}, process.next", "a result", found, hint
                ) from error
            state, metrics = _split(process, output)
            trace.add(
                clients,
                weights_of(state),
                client_deltas=deltas and deltas(output),
                client_rate=rate(state) if rate else _stock_rate(state, metrics),
                metrics=_within(metrics, "client_work", "train"),
                state=_server_state(state, optimizer_state) if with_states else None,
            )
    return trace


def _has_noise(process: tff.templates.IterativeProcess) -> bool:
    """Whether its state has a query of TensorFlow Privacy's in it."""
    return "query_state" in str(getattr(process, "state_type", ""))


def _reason(details: str) -> str:
    """The worker wraps TensorFlow's sentence in the names of thousands of nodes."""
    message = re.split(r"\s*\[\[", details)[0]
    return message.rpartition("}}")[2].strip()[-300:]


def has_moved_on(state: Any, initial: Any, weights_of: Accessor) -> bool:
    """Whether more than the weights has changed. If not, the recipe says what the state is."""
    if state is initial:
        return False

    def changes(before: Any, after: Any) -> int:
        pairs = zip(_leaves(before), _leaves(after), strict=True)
        return sum(not np.array_equal(*pair) for pair in pairs)

    return changes(initial, state) > changes(weights_of(initial), weights_of(state))


def _leaves(nested: Any) -> list[Any]:
    """`tf.nest` knows neither dataclasses nor TFF's own structures."""
    if isinstance(nested, tff.structure.Struct):
        parts = list(nested)
    elif hasattr(nested, "__dataclass_fields__"):
        parts = list(vars(nested).values())
    elif tf.nest.is_nested(nested):
        parts = tf.nest.flatten(nested)
    else:
        return [nested]
    return [leaf for part in parts for leaf in _leaves(part)]


def _checked_state(state: Any, initial: Any) -> Any:
    shapes, wanted = ([np.shape(leaf) for leaf in _leaves(it)] for it in (state, initial))
    # Sorted, because a checkpoint may bring a mapping back as a plain dict.
    if sorted(shapes) != sorted(wanted):
        found = f"a {type(state).__name__} with other arrays"
        hint = "Pass the state of this very process, such as process.next(...).state."
        raise InputError("state", "the form of process.initialize()", found, hint)
    return state


def _server_state(state: Any, optimizer_state: Accessor | None) -> State | None:
    if optimizer_state:
        held = read_parts("optimizer_state", optimizer_state(state))
        if not held:
            expected = "a mapping with an accumulator, a preconditioner or a step"
            hint = 'As in lambda state: {"accumulator": state.momentum}.'
            raise InputError("optimizer_state", expected, "none of them", hint)
        return held
    return read_server_state("state", state) or read_parts("state", state)


def _whole_state(state: Any) -> Any:
    is_list = isinstance(state, list | tuple) and all(np.ndim(x) for x in tf.nest.flatten(state))
    if hasattr(state, "trainable") or (is_list and not any(map(tf.nest.is_nested, state))):
        return state
    hint = "Say where they are, as in weights=lambda state: state.model_weights."
    raise InputError("the process's state", "only weights", f"a {type(state).__name__}", hint)


def _split(process: Any, output: Any) -> tuple[Any, Any]:
    """The new state, and whatever else `next` returned."""
    if process.state_type.is_assignable_from(process.next.type_signature.result):
        return output, None
    if hasattr(output, "state"):
        return output.state, getattr(output, "metrics", None)
    return next(iter(output.values() if isinstance(output, Mapping) else output)), None


def _within(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _stock_rate(state: Any, metrics: Any) -> Any:
    scheduled = _within(metrics, "client_work", "client_learning_rate")
    constant = _within(getattr(state, "client_work", None), "learning_rate")
    return constant if scheduled is None else scheduled
