"""`doctor` for a live Keras model, a TFF model or a `model_fn`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from refimpl import losses
from refimpl.checking.arrays.entries import Entry
from refimpl.checking.arrays.names import pair_by_name
from refimpl.checking.findings import Cause, listing
from refimpl.checking.health.examination import TRIAL_CLIENTS, examine
from refimpl.checking.health.model_checks import STATISTICS_LEFT_BEHIND, zero_kernels
from refimpl.checking.health.report import DoctorReport
from refimpl.data.cohorts import LazyClients
from refimpl.errors import InputError, brief
from tff_backend.datasets import to_batches
from tff_backend.live_patient import Forward, LivePatient, restoring, unique_names
from tff_backend.runtime import safe_runtime
from tff_backend.to_keras import keras_twin

_models = tff.learning.models


def doctor(
    model: Any,
    clients: Any = None,
    *,
    loss: Any = None,
    client_optimizer: Any = None,
    trial_clients: int = TRIAL_CLIENTS,
) -> DoctorReport:
    """What will go wrong if TFF trains this `model_fn`, TFF model or Keras model on `clients`.

    Clients are as for `refimpl.doctor`, or batched `tf.data.Dataset`s. `client_optimizer` is one
    of TFF's. `loss` is for a Keras model that is not compiled. A live model keeps its weights.
    """
    causes: list[Cause] = []
    notes = [] if client_optimizer else ["Assumed SGD at 0.01; client_optimizer= sets it."]
    optimizer = client_optimizer or tff.learning.optimizers.build_sgdm(0.01)
    if not isinstance(optimizer, tff.learning.optimizers.Optimizer):
        hint = "TFF 0.87 rejects Keras's; use tff.learning.optimizers.build_sgdm(rate)."
        raise InputError("client_optimizer", "one of TFF's optimizers", brief(optimizer), hint)
    if isinstance(model, _models.FunctionalModel):
        model = _models.model_from_functional(model)
    if callable(model) and not isinstance(model, tf.keras.Model):
        model, causes = _build(model)
    forward, specs = (
        _keras(model, loss, notes) if isinstance(model, tf.keras.Model) else _tff(model)
    )
    local = getattr(model, "local_variables", [])
    with restoring([*model.non_trainable_variables, *local]):
        patient = LivePatient(forward, model.trainable_variables, specs, optimizer)
        causes += _wiring(patient, model)
        if patient.loss is None:
            notes.append("The loss is none of refimpl's, so it and the labels are not checked.")
        if not patient.variables:
            trial_clients = 0
        return examine(patient, _as_arrays(clients), trial_clients, causes, notes)


def _as_arrays(clients: Any) -> Any:
    def read(client: Any) -> Any:
        return to_batches(client) if isinstance(client, tf.data.Dataset) else client

    if isinstance(clients, tff.simulation.datasets.ClientData):
        return LazyClients(
            clients.client_ids, lambda key: read(clients.create_tf_dataset_for_client(key))
        )
    if isinstance(clients, Mapping):
        return LazyClients(clients, lambda key: read(clients[key]))
    if isinstance(clients, tf.data.Dataset):
        return [read(clients)]
    return list(map(read, clients)) if isinstance(clients, list | tuple) else clients


def _tff(model: Any) -> tuple[Forward, tuple[Any, Any]]:
    if not isinstance(model, _models.VariableModel):
        hint = "For refimpl's own Model or recipe, call refimpl.doctor."
        raise InputError(
            "doctor(model)", "a model_fn, TFF model or Keras model", brief(model), hint
        )
    spec = model.input_spec
    leaves = tf.nest.flatten(spec)
    if len(leaves) != 2 or not all(isinstance(leaf, tf.TensorSpec) for leaf in leaves):
        hint = "The doctor knows only models with one input and one label."
        raise InputError("input_spec", "two TensorSpecs, x and y", brief(spec), hint)
    # tf.nest sorts a mapping's keys, which puts "label" before "pixels".
    step = -1 if isinstance(spec, Mapping) and min(spec).startswith("label") else 1

    def forward(x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        output = model.forward_pass(tf.nest.pack_sequence_as(spec, [x, y][::step]), training)
        return output.loss, output.predictions

    x_spec, y_spec = (tf.TensorSpec([None, *s.shape[1:]], s.dtype) for s in leaves[::step])
    return forward, (x_spec, y_spec)


def _keras(model: Any, loss: Any, notes: list[str]) -> tuple[Forward, tuple[Any, Any]]:
    if len(getattr(model, "inputs", None) or ()) != 1 or len(model.outputs) != 1:
        hint = "Give it an input_shape, or pass a model_fn that calls from_keras_model."
        raise InputError("doctor(model)", "a Keras model of one known input", brief(model), hint)
    if not (loss := loss or getattr(model, "loss", None)):
        loss = losses.SparseCategoricalCrossentropy()
        notes.append(f"Assumed {loss}; loss= sets it.")
    if isinstance(loss, losses.Loss):
        loss = keras_twin(tf.keras.losses, loss)
    function, (x,), (output,) = tf.keras.losses.get(loss), model.inputs, model.outputs
    sparse = "sparse" in getattr(function, "__name__", type(function).__name__).lower()

    def forward(x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        # As in TFF, the loss must not find the logits that Keras attaches to a softmax's output.
        predictions = tf.identity(model(x, training=training))
        return tf.reduce_mean(function(y, predictions)), predictions

    y_spec = (
        tf.TensorSpec([None], tf.int32) if sparse else tf.TensorSpec(output.shape, output.dtype)
    )
    return forward, (tf.TensorSpec([None, *x.shape[1:]], x.dtype), y_spec)


def _build(model_fn: Callable[[], Any]) -> tuple[Any, list[Cause]]:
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
    named = dict(zip(unique_names(variables), variables, strict=True))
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


def _wiring(patient: LivePatient, model: Any) -> Iterator[Cause]:
    """Whether the variables that TFF will train are the ones that the forward pass uses."""
    listed = set(map(id, [*model.trainable_variables, *model.non_trainable_variables]))
    listed |= set(map(id, getattr(model, "local_variables", [])))
    used = [variable for variable in patient.used if id(variable) not in listed]
    unlisted = _entries(dict(zip(unique_names(used), used, strict=True)))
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
