"""`doctor` for a model that does not simply score one input: several fields, tokens, or text."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, get_args

import tensorflow as tf

import refimpl
from refimpl.batch_checks import clients_of, is_dataset, iterate_batches
from refimpl.checking.doctor.model_checks import check_last_layers, check_zero_kernels
from refimpl.checking.doctor.report import DoctorReport
from refimpl.checking.doctor.run_checks import ClientBatches, Clients, read_clients, run_checks
from refimpl.checking.findings import Cause
from refimpl.data.examples import Examples
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.recipes import FedAvg
from refimpl.errors import InputError
from refimpl.weights import WeightsLike
from tff_backend.batch_forms import BatchForm
from tff_backend.checking.own_model import OwnModel
from tff_backend.checking.read_optimizers import read_optimizer
from tff_backend.inspection.forward_pass import keras_loss
from tff_backend.inspection.introspection import final_activations
from tff_backend.inspection.keras_model import AnyModel

_UNCHECKED = (
    "Not checked, since the model does not give one row of outputs for one array of numbers: "
    "{}the inputs' scale, the balance of the classes, clipped probabilities and inference. "
    "A wrong shape or label shows only in the trial."
)


def examine_any(
    model: AnyModel,
    loss: Any,
    clients: Iterable[ClientBatches],
    trial_clients: int,
    known: list[Cause],
    notes: list[str],
) -> DoctorReport:
    """`loss` is what the model was given, if that is known."""
    described = _described(loss) if tf.is_tensor(model.predictions) else None
    if described:
        head: Any = SimpleNamespace(
            loss=described,
            final_activations=final_activations(model.working),
            output_shape=model.predictions.shape[1:],
        )
        known = [*known, *check_last_layers(head)]
    # This generator runs after the trial, which fills in `with_gradient`.
    zero_kernels = check_zero_kernels(model.trainable, model.with_gradient)
    unchecked = _UNCHECKED.format("" if described else "its last layers against the loss, ")
    causes = itertools.chain(known, zero_kernels)
    return run_checks(model, clients, trial_clients, causes, notes, unchecked)


def examine_functional(
    model: Any,
    clients: Clients | None,
    weights: WeightsLike | None,
    optimizer: Any,
    trial_clients: int,
) -> DoctorReport:
    """A FunctionalModel may run only in a graph, so it is examined through its gradients."""
    with contextlib.closing(OwnModel(model)) as own:
        cohort = None if clients is None else dict(read_through(own.form, clients))
        batches = max(map(len, (cohort or {}).values()), default=0)
        steps = read_optimizer("client_optimizer", optimizer, batches)
        recipe = FedAvg(own.external(own.initial_weights()), steps)
        return refimpl.doctor(recipe, cohort, weights, trial_clients=trial_clients)


def read_through(form: BatchForm, clients: Clients | None) -> Iterator[ClientBatches]:
    if clients is None:
        return
    is_one_client = isinstance(clients, Examples) or is_dataset(clients)
    cohort: Any = [clients] if is_one_client else clients
    rows = tf.nest.flatten(form.spec)[0].shape[0]
    is_empty = True
    for client, given in clients_of(cohort):
        is_empty = False
        if isinstance(given, Examples):
            _, given = next(read_clients(given, rows))
        batches = enumerate(iterate_batches(f"client {client!r}", given))
        yield client, [form.read(f"client {client!r}, batch {i}", it) for i, it in batches]
    if is_empty:
        raise InputError("clients", "at least one", "none", "Pass None to examine the model alone.")


def declared_loss(model: Any) -> Any:
    """The one that `from_keras_model` was given."""
    functions = getattr(model, "_loss_fns", [])
    return functions[0] if len(functions) == 1 else None


def _described(loss: Any) -> Loss | None:
    """Only its kind, and whether it takes logits."""
    function = keras_loss(loss)
    name = getattr(function, "__name__", type(function).__name__).replace("_", "").lower()
    is_stock = getattr(function, "__module__", "").startswith("keras.")
    for kind in get_args(Loss):
        if is_stock and kind.__name__.lower() == name:
            takes_logits = getattr(function, "_fn_kwargs", {}).get("from_logits")
            return kind(True) if takes_logits else kind()
    return None
