"""A user's TFF model on the engine, if that provably computes the same loss."""

import dataclasses
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
import tensorflow as tf

import refimpl
from refimpl.backend import Batch
from refimpl.batch_checks import check_batches, fields_of
from refimpl.checking.check.trace import Trace
from refimpl.descriptions.layers import Dropout
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import FedSGD
from refimpl.errors import InputError
from refimpl.weight_checks import check_arrays
from tff_backend.checking.own_model import OwnModel, build_model
from tff_backend.from_keras import from_keras
from tff_backend.to_keras import keras_twin

# Of the gradient's norm. Descriptions are compared exactly, so this only guards against a gap in
# that comparison. One ReLU that rounds the other way can move a small batch's gradient this far.
_GRADIENT_TOLERANCE = 1e-2


class NotOnEngine(Exception):
    """Says why, as the end of a sentence."""


def describe(model_fn: Any, own: OwnModel, trace: Trace) -> tuple[Model, Loss]:
    if not _is_from_keras_model(own.model):
        raise NotOnEngine("it does not come from from_keras_model")
    if any(path[:1] == (own.form.label or ())[:1] for path in own.form.inputs):
        raise NotOnEngine("its batches hold more than one label")
    loss = _describe_loss(own.model._loss_fns)
    if not (first := next(filter(_is_usable, _batches(trace)), None)):
        raise NotOnEngine("no client has an example to try it on")
    try:
        keras_model = build_model(model_fn)._keras_model
        declared = getattr(keras_model, "input_shape", (None, None))
        is_open = own.form.is_pair and None in tuple(declared)[1:]
        model, _ = from_keras(keras_model, input_shape=_shape_in(trace) if is_open else None)
        recipe = FedSGD(model, loss=loss)
        for _ in check_batches(model, loss, "data", _batches(trace)):
            pass
        gap = _gradient_gap(recipe, own, trace, first)
    except InputError as error:
        place = error.where.replace(", its class", f" ({error.found})")
        raise NotOnEngine(f"it stops at {place}") from error
    except Exception as error:  # TFF never calls model_fn outside a graph, where it may fail
        raise NotOnEngine(f"reading it raised {type(error).__name__}") from error
    if not gap <= _GRADIENT_TOLERANCE:
        raise NotOnEngine(f"their gradients on the first batch differ by {gap:.2g} of the norm")
    return model, loss


def _is_from_keras_model(model: Any) -> bool:
    kind = type(model)
    return kind.__name__ == "_KerasModel" and kind.__module__.startswith("tensorflow_federated.")


def _describe_loss(functions: list[Any]) -> Loss:
    if len(functions) != 1:
        raise NotOnEngine("it has several losses")
    (function,) = functions
    name = type(function).__name__
    for kind in get_args(Loss):
        if type(function) is not getattr(tf.keras.losses, kind.__name__):
            continue
        config = function.get_config()
        fields = (field.name for field in dataclasses.fields(kind))
        try:
            loss = kind(**{name: config[name] for name in fields if name in config})
        except InputError as error:
            raise NotOnEngine(f"its {error.where} is {error.found}") from error
        twin = keras_twin(tf.keras.losses, loss).get_config()
        for setting in twin.keys() - {"name", "reduction"}:
            if config[setting] != twin[setting]:
                raise NotOnEngine(f"its {name} has {setting}={config[setting]!r}")
        return loss
    raise NotOnEngine(f"its loss is a {name}")


def _batches(trace: Trace) -> Iterator[Batch]:
    """A trace holds data that comes back only once, and so does this."""
    clients = {id(it): it for each in trace.rounds for it in (each.cohort or {}).values()}
    return (batch for batches in clients.values() for batch in batches)


def _is_usable(batch: Batch) -> bool:
    x, y = batch
    parts = [*fields_of(x).values(), y]
    return len(y) > 0 and all(it.dtype.kind != "f" or np.isfinite(it).all() for it in parts)


def _shape_in(trace: Trace) -> tuple[Any, ...]:
    """An example's, with None for a size that varies."""
    shapes = {x.shape[1:] for x, _ in _batches(trace)}
    return tuple(it[0] if len(set(it)) == 1 else None for it in zip(*shapes, strict=True))


def _gradient_gap(recipe: FedSGD, own: OwnModel, trace: Trace, batch: Batch) -> float:
    """At the last weights, since a model that starts at zeros hides most of itself."""
    model = recipe.model
    assert isinstance(model, Model)
    recorded = [trace.initial_weights, *(each.weights for each in trace.rounds)]
    weights = next((w for w in recorded[::-1] if all(np.isfinite(a).all() for a in w)), recorded[0])
    own.reset()
    gradients = own.gradient(dict(weights.items()), *batch).gradients
    expected = np.concatenate([each.ravel() for each in gradients if each is not None])

    # With these seeds the engine draws the masks that the model just drew.
    seeds = iter(own.masks.seeds)
    layers = [
        dataclasses.replace(it, seed=next(seeds) - 1) if isinstance(it, Dropout) and it.rate else it
        for it in model.layers
    ]
    recipe = dataclasses.replace(recipe, model=dataclasses.replace(model, layers=layers))
    backend = refimpl.NumpyBackend(recipe)
    state = backend.initialize(check_arrays("weights", weights, model.parameters, model.dtype))
    (update,) = backend.client_updates(state, [[batch]])
    found = np.concatenate([update.delta[p.name].ravel() for p in model.with_role("trainable")])
    return float(np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1.0))
