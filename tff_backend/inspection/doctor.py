"""`doctor` for a live Keras model, a TFF model or a `model_fn`."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf
import tensorflow_federated as tff

from refimpl.checking.doctor.data_checks import count_rows
from refimpl.checking.doctor.report import DoctorReport
from refimpl.checking.doctor.run_checks import ClientBatches, Clients, read_clients, run_checks
from refimpl.checking.doctor.thresholds import TRIAL_CLIENTS
from refimpl.checking.findings import Cause
from refimpl.data.cohorts import LazyClients
from refimpl.descriptions.losses import SparseCategoricalCrossentropy
from refimpl.errors import InputError, brief
from refimpl.weights import WeightsLike
from tff_backend.forking import check_not_forked
from tff_backend.inspection import forward_pass
from tff_backend.inspection.forward_pass import ForwardPass, KerasLoss, restoring
from tff_backend.inspection.general_checks import (
    declared_loss,
    examine_any,
    examine_functional,
    read_through,
)
from tff_backend.inspection.keras_model import AnyModel, KerasModel, LiveModel, has_rows_of_outputs
from tff_backend.inspection.model_fn_checks import all_variables, build, check_variables
from tff_backend.inspection.probing import in_keras_order
from tff_backend.keras_modes import back_to_eager
from tff_backend.to_keras import arrays_for

_models = tff.learning.models


def doctor(
    model: LiveModel | Callable[[], LiveModel] | tff.learning.models.FunctionalModel,
    clients: Clients | tff.simulation.datasets.ClientData | None = None,
    weights: WeightsLike | None = None,
    *,
    loss: KerasLoss | None = None,
    client_optimizer: tff.learning.optimizers.Optimizer | None = None,
    trial_clients: int = TRIAL_CLIENTS,
) -> DoctorReport:
    """What will go wrong if TFF trains this `model_fn`, or TFF or Keras model, on `clients`.

    Clients are as for `refimpl.doctor`, or batched `tf.data.Dataset`s. `weights` to start from
    are in any form that `diff` takes. `client_optimizer` is one of TFF's. `loss` is for a Keras
    model that is not compiled. A live model is left with the weights that it had.
    """
    check_not_forked()
    causes: list[Cause] = []
    notes = [] if client_optimizer else ["Assumed SGD at 0.01; client_optimizer= sets it."]
    optimizer = _check_optimizer(client_optimizer or tff.learning.optimizers.build_sgdm(0.01))
    if isinstance(clients, tff.simulation.datasets.ClientData):
        clients = LazyClients(clients.client_ids, clients.create_tf_dataset_for_client)
    if isinstance(model, _models.FunctionalModel):
        report = examine_functional(model, clients, weights, optimizer, trial_clients)
        return dataclasses.replace(report, notes=(*notes, *report.notes))
    if callable(model) and not isinstance(model, tf.keras.Model):
        model, causes = build(model)
    for part in [model, *getattr(model, "__dict__", {}).values()]:
        if isinstance(part, tf.keras.layers.Layer):
            back_to_eager(part)
    declared = _forward_pass(model, loss, notes)

    if declared.form:
        remaining = read_through(declared.form, clients)
    else:
        is_text = declared.x_spec.dtype == tf.string
        remaining = map(_of_pairs, read_clients(clients, declared.batch_size, any_inputs=is_text))
    first_client = list(itertools.islice(remaining, 1))
    real_x = next(
        (x for _, batches in first_client for x, y in batches if count_rows((x, y))), None
    )

    with restoring(all_variables(model)), _without_retracing_advice():
        if weights is not None:
            _start_from(weights, model)
        try:
            working = forward_pass.find_working_pass(declared, real_x)
        except forward_pass.ForwardPassError as error:
            causes.append(_cannot_run(declared, error))
            return DoctorReport(tuple(causes), "the model alone", ("Nothing else was checked.",))
        if working.forward.y_spec != declared.y_spec and not isinstance(model, tf.keras.Model):
            causes.append(_wrong_label_spec(declared.y_spec, working.forward.y_spec))

        with restoring(working.variables):
            every_client = itertools.chain(first_client, remaining)
            keras_loss = loss or getattr(model, "loss", None) or declared_loss(model)
            if not has_rows_of_outputs(working):
                general = AnyModel(model, working, optimizer)
                causes += check_variables(general, model)
                return examine_any(general, keras_loss, every_client, trial_clients, causes, notes)
            under_test = KerasModel(model, working, optimizer)
            causes += check_variables(under_test, model)
            if isinstance(under_test.loss, SparseCategoricalCrossentropy):
                ignored = getattr(keras_loss, "_fn_kwargs", {}).get("ignore_class")
                under_test.loss = dataclasses.replace(under_test.loss, ignore_class=ignored)
            if under_test.loss is None:
                notes.append("The loss was not recognized, so it and the labels are not checked.")
            return run_checks(under_test, every_client, trial_clients, causes, notes)


def _of_pairs(client: ClientBatches) -> ClientBatches:
    """The model would not see a further input, or sample weights."""
    name, batches = client
    for index, (x, _) in enumerate(batches):
        if isinstance(x, Mapping):
            hint = "The model takes one input and no sample weights. Pass a model_fn that does."
            found = f"a mapping of {brief(list(x))}"
            raise InputError(f"client {name!r}, batch {index}, x", "an array", found, hint)
    return client


def _forward_pass(model: LiveModel, loss: KerasLoss | None, notes: list[str]) -> ForwardPass:
    if isinstance(model, _models.VariableModel):
        forward = forward_pass.from_tff_model(model)
    elif isinstance(model, tf.keras.Model):
        if not (loss := loss or getattr(model, "loss", None)):
            loss = SparseCategoricalCrossentropy()
            notes.append(f"Assumed {loss}; loss= sets it.")
        forward = forward_pass.from_keras_model(model, loss)
    else:
        hint = "For one of refimpl's, call refimpl.doctor."
        expected = "a model_fn, TFF model or Keras model"
        raise InputError("doctor(model)", expected, brief(model), hint)
    if not model.trainable_variables:
        hint = "Give its first layer an input_shape, so that it is built; or unfreeze a layer."
        raise InputError("the model", "trainable variables", "none", hint)
    return forward


def _cannot_run(forward: ForwardPass, error: Exception) -> Cause:
    shapes = ", ".join(str(spec.shape) for spec in tf.nest.flatten(forward.x_spec))
    evidence = (
        f"On x of shape {shapes} and y of shape {forward.y_spec.shape}, the model raised: {error}"
    )
    fix = "Make the input_spec, the model's input shape, its loss and its metrics agree."
    return Cause("forward-pass-fails", evidence, fix)


def _wrong_label_spec(declared: tf.TensorSpec, working: tf.TensorSpec) -> Cause:
    evidence = (
        f"input_spec declares {declared.dtype.name} labels of shape {declared.shape}, on which the "
        f"model fails. It runs on {working.dtype.name} labels of shape {working.shape}."
    )
    fix = (
        "Use SparseCategoricalCrossentropy for class numbers and CategoricalCrossentropy for "
        "one-hot rows, or change the labels and input_spec."
    )
    return Cause("label-form", evidence, fix, ("input_spec",))


def _check_optimizer(optimizer: object) -> tff.learning.optimizers.Optimizer:
    if not isinstance(optimizer, tff.learning.optimizers.Optimizer):
        hint = "TFF 0.87 rejects Keras's; use tff.learning.optimizers.build_sgdm(rate)."
        raise InputError("client_optimizer", "one of TFF's optimizers", brief(optimizer), hint)
    return optimizer


def _start_from(weights: WeightsLike, model: LiveModel) -> None:
    variables = in_keras_order(model)
    for variable, array in zip(variables, arrays_for(model, variables, weights), strict=True):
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
