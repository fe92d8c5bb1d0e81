"""`doctor` for a live Keras model, a TFF model or a `model_fn`."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from refimpl.checking.doctor.report import DoctorReport
from refimpl.checking.doctor.run_checks import TRIAL_CLIENTS, examine
from refimpl.checking.findings import Cause
from refimpl.data.cohorts import LazyClients
from refimpl.descriptions import losses
from refimpl.descriptions.fields import Description
from refimpl.errors import InputError, brief
from tff_backend.datasets import to_batches
from tff_backend.inspection.introspection import Forward, Specs, restoring
from tff_backend.inspection.keras_model import LivePatient
from tff_backend.inspection.model_fn_checks import build, check_wiring
from tff_backend.keras_modes import back_to_eager
from tff_backend.to_keras import keras_twin

_models = tff.learning.models


def doctor(
    model: Any,
    clients: Any = None,
    weights: Any = None,
    *,
    loss: Any = None,
    client_optimizer: Any = None,
    trial_clients: int = TRIAL_CLIENTS,
) -> DoctorReport:
    """What will go wrong if TFF trains this `model_fn`, TFF model or Keras model on `clients`.

    Clients are as for `refimpl.doctor`, or batched `tf.data.Dataset`s. `weights` to start from
    are a `ModelWeights` or a Keras model. `client_optimizer` is one of TFF's. `loss` is for a Keras
    model that is not compiled. A live model is left with the weights that it had.
    """
    causes: list[Cause] = []
    notes = [] if client_optimizer else ["Assumed SGD at 0.01; client_optimizer= sets it."]
    optimizer = _checked(client_optimizer or tff.learning.optimizers.build_sgdm(0.01))
    if callable(model) and not isinstance(model, tf.keras.Model):
        model, causes = build(model)
    for part in [model, *getattr(model, "__dict__", {}).values()]:
        if isinstance(part, tf.keras.layers.Layer):
            back_to_eager(part)
    forward, specs = (
        _keras(model, loss, notes) if isinstance(model, tf.keras.Model) else _tff(model)
    )
    local = getattr(model, "local_variables", [])
    with restoring([*_variables(model), *local]), _without_retracing_advice():
        if weights is not None:
            _start_from(weights, model)
        patient = LivePatient(forward, model.trainable_variables, specs, optimizer)
        causes += check_wiring(patient, model)
        if patient.loss is None:
            notes.append("The loss was not recognized, so it and the labels are not checked.")
        trials = trial_clients if patient.variables else 0
        return examine(patient, _as_arrays(clients), trials, causes, notes)


def _checked(optimizer: Any) -> Any:
    if not isinstance(optimizer, tff.learning.optimizers.Optimizer):
        hint = "TFF 0.87 rejects Keras's; use tff.learning.optimizers.build_sgdm(rate)."
        raise InputError("client_optimizer", "one of TFF's optimizers", brief(optimizer), hint)
    return optimizer


def _variables(model: Any) -> list[Any]:
    if not model.trainable_variables:
        hint = "Give its first layer an input_shape, so that it is built; or unfreeze a layer."
        raise InputError("the model", "trainable variables", "none", hint)
    return [*model.trainable_variables, *model.non_trainable_variables]


def _start_from(weights: Any, model: Any) -> None:
    hint = "Pass what you would give to set_model_weights; refimpl.diff names any misfit."
    if isinstance(weights, tf.keras.Model):
        weights = _models.ModelWeights.from_model(weights)
    if not isinstance(weights, _models.ModelWeights):
        raise InputError("weights", "ModelWeights or a Keras model", brief(weights), hint)
    arrays, variables = tf.nest.flatten(tuple(weights)), _variables(model)
    wanted, found = ([tuple(each.shape) for each in side] for side in (variables, arrays))
    if found != wanted:
        raise InputError("weights", f"the shapes {wanted}", str(found), hint)
    for variable, array in zip(variables, arrays, strict=True):
        variable.assign(tf.cast(array, variable.dtype))


@contextlib.contextmanager
def _without_retracing_advice() -> Iterator[None]:
    """Each way of probing the model traces it once more, which TensorFlow takes for a mistake."""

    def wanted(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    tf.get_logger().addFilter(wanted)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(wanted)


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


def _tff(model: Any) -> tuple[Forward, Specs]:
    if not isinstance(model, _models.VariableModel):
        hint = "For a FunctionalModel, pass its Keras model; for refimpl's, call refimpl.doctor."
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


def _keras(model: Any, loss: Any, notes: list[str]) -> tuple[Forward, Specs]:
    if len(getattr(model, "inputs", None) or ()) != 1 or len(model.outputs) != 1:
        hint = "Give it an input_shape, or pass a model_fn that calls from_keras_model."
        raise InputError("doctor(model)", "a Keras model of one known input", brief(model), hint)
    if not (loss := loss or getattr(model, "loss", None)):
        loss = losses.SparseCategoricalCrossentropy()
        notes.append(f"Assumed {loss}; loss= sets it.")
    if isinstance(loss, Description):
        loss = keras_twin(tf.keras.losses, loss)
    function, (x,), (output,) = tf.keras.losses.get(loss), model.inputs, model.outputs
    sparse = "sparse" in getattr(function, "__name__", type(function).__name__).lower()

    def forward(x: Any, y: Any, training: bool) -> tuple[Any, Any]:
        # As in TFF, the loss must not find the logits that Keras attaches to a softmax's output.
        predictions = tf.identity(model(x, training=training))
        return tf.reduce_mean(function(y, predictions)), predictions

    y_spec = (
        tf.TensorSpec([None, 1], tf.int32) if sparse else tf.TensorSpec(output.shape, output.dtype)
    )
    return forward, (tf.TensorSpec([None, *x.shape[1:]], x.dtype), y_spec)
