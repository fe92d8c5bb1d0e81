"""Runs a user's own TFF process, and writes down what each round was given and what it returned."""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.backend import Batch
from refimpl.batch_checks import clients_of, copy_batches, find_x_and_y, iterate_batches
from refimpl.checking.check.trace import Trace
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError, brief
from refimpl.weights import Array
from tff_backend.feeding import to_dataset
from tff_backend.runtime import safe_runtime

Accessor = Callable[[Any], Any]
_NESTING = "Give one cohort for each round, as in [datasets] * 5."


def record(
    process: tff.templates.IterativeProcess,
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
            clients = {}
            datasets = []
            for client, data in clients_of(cohort):
                clients[client], dataset = _read_once(f"client {client!r}", data, element)
                datasets.append(dataset)
            output = process.next(state, datasets)
            state, metrics = _split(process, output)
            trace.add(
                clients,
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


def _read_once(where: str, data: Any, element: Any) -> tuple[list[Batch], Any]:
    """A client's batches for the trace, and the same ones as a dataset that the process takes."""
    given = list(iterate_batches(where, data))
    batches = copy_batches(where, given)
    fields = tff.structure.to_elements(element) if isinstance(element, tff.StructType) else []
    if len(fields) != 2 or not all(isinstance(kind, tff.TensorType) for _, kind in fields):
        return batches, to_dataset(given)  # the process needs more than x and y

    names, kinds = zip(*fields, strict=True)
    x_at, y_at = (1, 0) if find_x_and_y(names) == names[::-1] else (0, 1)
    batches = [
        (_as_declared(f"{where}, x", x, kinds[x_at]), _as_declared(f"{where}, y", y, kinds[y_at]))
        for x, y in batches
    ]
    elements: list[Any] = [(batch[x_at], batch[y_at]) for batch in batches]
    if all(names):
        elements = [collections.OrderedDict(zip(names, each, strict=True)) for each in elements]
    return batches, to_dataset(elements)


def _as_declared(where: str, array: Array, declared: Any) -> Array:
    sizes = declared.shape[1:]
    if None not in sizes and array.ndim and np.prod(array.shape[1:]) == np.prod(sizes):
        array = array.reshape(len(array), *sizes)
    if not tf.TensorShape(declared.shape).is_compatible_with(array.shape):
        raise InputError(where, str(declared), f"shape {array.shape}", "Batch or reshape it.")
    with np.errstate(invalid="ignore"):  # NaN as an integer, which is refused just below
        cast = array.astype(declared.dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise InputError(where, str(declared), "values that it cannot hold", "Convert them first.")
    return cast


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
