"""Runs a user's own TFF process, and writes down what each round was given and what it returned."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.batch_checks import clients_of
from refimpl.checking.check.trace import Trace
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError, brief
from tff_backend.datasets import to_batches
from tff_backend.feeding import to_dataset
from tff_backend.runtime import safe_runtime

Accessor = Callable[[Any], Any]
_NESTING = "Give one cohort for each round, as in [datasets] * 5."


def record(
    process: Any,
    cohorts: Iterable[Any],
    recipe: Recipe | None = None,
    *,
    state: Any = None,
    first_round: int = 0,
    weights: Accessor | None = None,
    rate: Accessor | None = None,
    deltas: Accessor | None = None,
) -> Trace:
    """One round on each cohort, from `state` or from `process.initialize()`.

    A client is a batched `tf.data.Dataset` or a list of batches. It is read once, and both TFF and
    the trace get those very batches. A stock `LearningProcess` needs nothing more. For your own,
    `weights(state)` gives the model's weights, `rate(state)` the client rate of the round that
    returned that state, and `deltas(output)` the clients' deltas in what `next` returned.
    """
    element = _element_type(process)
    weights_of: Any = weights or getattr(process, "get_model_weights", _whole_state)
    with safe_runtime():
        state = process.initialize() if state is None else state
        trace = Trace(weights_of(state), recipe, first_round=first_round)
        for cohort in cohorts:
            if isinstance(cohort, tf.data.Dataset):
                raise InputError("cohorts", "a list of cohorts", "a list of datasets", _NESTING)
            clients = {client: _read_once(data, element) for client, data in clients_of(cohort)}
            output = process.next(state, [_dataset(elements) for elements in clients.values()])
            state, metrics = _split(process, output)
            trace.add(
                {client: to_batches(elements) for client, elements in clients.items()},
                weights_of(state),
                client_deltas=deltas and deltas(output),
                client_rate=rate(state) if rate else _stock_rate(state, metrics),
                metrics=_within(metrics, "client_work", "train"),
            )
    return trace


def _element_type(process: Any) -> Any:
    """The type of one batch, which `next` takes as its second and last argument."""
    if not isinstance(process, tff.templates.IterativeProcess):
        hint = "Wrap your two computations as tff.templates.IterativeProcess(initialize, next)."
        raise InputError("process", "a TFF process", brief(process), hint)
    parameter = process.next.type_signature.parameter
    data = parameter[1] if isinstance(parameter, tff.StructType) and len(parameter) == 2 else None
    if not isinstance(getattr(data, "member", None), tff.SequenceType):
        hint = "Run it yourself, and give each round to refimpl.Trace.add."
        raise InputError("process.next", "(state, client datasets)", brief(str(parameter)), hint)
    return parameter[1].member.element


def _whole_state(state: Any) -> Any:
    is_list = isinstance(state, list | tuple) and all(np.ndim(x) for x in tf.nest.flatten(state))
    if hasattr(state, "trainable") or (is_list and not any(map(tf.nest.is_nested, state))):
        return state
    hint = "Say where they are, as in record(..., weights=lambda state: state.model_weights)."
    raise InputError("the process's state", "only weights", f"a {type(state).__name__}", hint)


def _read_once(data: Any, element: Any) -> list[Any]:
    if isinstance(data, tf.data.Dataset):
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            to_batches(data)  # refuses it
        return list(data.as_numpy_iterator())
    if not isinstance(data, Iterable) or isinstance(data, np.ndarray):
        raise InputError("a client", "a dataset or a list of batches", brief(data), _NESTING)
    return [
        _as_element(batch, element) if type(batch) in (tuple, list) else batch for batch in data
    ]


def _as_element(batch: Any, element: Any) -> Any:
    """A plain (x, y) under the names, dtypes and shapes that the process declares."""
    fields = list(element) if isinstance(element, tff.StructType) else []
    if not len(batch) == len(fields) == 2 or not all(isinstance(f, tff.TensorType) for f in fields):
        return batch
    names = [name for name, _ in tff.structure.to_elements(element)]
    places = [1, 0] if names[0] in ("y", "label") else [0, 1]
    arrays = [_fitted(np.asarray(batch[at]), f) for at, f in zip(places, fields, strict=True)]
    return collections.OrderedDict(zip(names, arrays, strict=True)) if all(names) else (*arrays,)


def _fitted(array: Any, declared: Any) -> Any:
    sizes = declared.shape[1:]
    if None not in sizes and array.ndim and np.prod(array.shape[1:]) == np.prod(sizes):
        array = array.reshape(len(array), *sizes)
    if not np.can_cast(array.dtype, declared.dtype, "same_kind"):
        raise InputError("a batch", str(declared), f"dtype {array.dtype}", "Cast it first.")
    return array.astype(declared.dtype)


def _dataset(elements: list[Any]) -> Any:
    """`to_dataset` reads a batch's size from its second part, whatever the first holds."""
    labelled = [(each, y) for each, (_, y) in zip(elements, to_batches(elements), strict=True)]
    return to_dataset(labelled).map(lambda element, _: element) if elements else []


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
