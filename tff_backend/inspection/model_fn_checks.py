"""Faults in how a model is handed to TFF: its `model_fn`, and the variables that it lists."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.names import pair_by_name
from refimpl.checking.doctor.model_checks import STATISTICS_LEFT_BEHIND, zero_kernels
from refimpl.checking.findings import Cause, listing
from tff_backend.inspection.keras_model import LivePatient, by_name
from tff_backend.runtime import safe_runtime


def build(model_fn: Callable[[], Any]) -> tuple[Any, list[Cause]]:
    """The model, and what is wrong with the way that `model_fn` makes it."""
    born: dict[int, Any] = {}

    def remember(create: Callable[..., Any], **arguments: Any) -> Any:
        variable = create(**arguments)
        born[id(variable)] = variable, variable.numpy()
        return variable

    with tf.variable_creator_scope(remember):
        model = model_fn()
    variables = [
        *getattr(model, "trainable_variables", []),
        *getattr(model, "non_trainable_variables", []),
    ]
    named = by_name(variables)
    if outside := tuple(name for name, v in named.items() if id(v) not in born):
        evidence = "model_fn returns variables that were made outside it, which TFF cannot trace."
        fix = "Build a new Keras model inside model_fn on every call, and wrap that."
        return model, [Cause("model-made-outside", evidence, fix, outside)]
    assigned = [name for name, v in named.items() if not np.array_equal(v, born[id(v)][1])]
    return model, list(_lost_weights(model_fn, named, assigned)) if assigned else []


def _lost_weights(
    model_fn: Callable[[], Any], variables: dict[str, Any], assigned: list[str]
) -> Iterator[Cause]:
    """Asks TFF itself what becomes of the values that `model_fn` assigns."""

    def start() -> Any:
        model = model_fn()
        return [*model.trainable_variables, *model.non_trainable_variables]

    evidence = "model_fn sets these weights, but TFF ignores that: it starts from fresh ones."
    try:
        with safe_runtime():
            arrived = dict(zip(variables, tff.tensorflow.computation(start)(), strict=True))
        lost = [name for name in assigned if not np.array_equal(arrived[name], variables[name])]
    except Exception as error:  # whatever the user's code raises inside TFF's graph
        lost = assigned
        evidence = (
            f"model_fn sets these weights, and inside TFF it fails with {type(error).__name__}."
        )
    fix = (
        "Take set_weights out of model_fn. After state = process.initialize(), call state = "
        "process.set_model_weights(state, tff.learning.models.ModelWeights.from_model(model))."
    )
    if lost:
        yield Cause("start-weights-lost", evidence, fix, tuple(lost))


def check_wiring(patient: LivePatient, model: Any) -> Iterator[Cause]:
    """Whether the variables that TFF will train are the ones that the forward pass uses."""
    listed = set(map(id, [*model.trainable_variables, *model.non_trainable_variables]))
    listed |= set(map(id, getattr(model, "local_variables", [])))
    used = [variable for variable in patient.used if id(variable) not in listed]
    unlisted = _entries(by_name(used))
    fix = (
        "List the variables that the forward pass uses. Simplest: build a Keras model inside "
        "model_fn, and return tff.learning.models.from_keras_model(model, loss, input_spec)."
    )
    if idle := _entries(patient.disconnected):
        evidence = "The loss does not depend on these, so TFF will silently leave them as they are."
        twins = (pair_by_name(idle, unlisted) if unlisted else None) or {}
        if uses := [f"{unlisted[j].label} for {idle[i].label}" for i, j in sorted(twins.items())]:
            evidence += f" The forward pass uses other variables: {listing(uses, 2)}."
        yield Cause("disconnected-variables", evidence, fix, tuple(patient.disconnected))
        yield from zero_kernels([(entry.label, entry.array) for entry in idle])
    elif unlisted:
        evidence = "The forward pass uses these, but the model lists none of them for TFF to send."
        yield Cause("unlisted-variables", evidence, fix, tuple(entry.label for entry in unlisted))
    if any("moving_mean" in variable.name for variable in model.non_trainable_variables):
        yield STATISTICS_LEFT_BEHIND


def _entries(variables: dict[str, Any]) -> list[Entry]:
    return [Entry(name, variable.numpy(), named=True) for name, variable in variables.items()]
