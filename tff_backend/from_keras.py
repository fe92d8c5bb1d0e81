"""Live Keras models and optimizers turned into descriptions."""

import json
from typing import Any

import tensorflow as tf

from refimpl import optimizers, schedules
from refimpl.errors import InputError, brief
from refimpl.files.keras_config import model_from_config
from refimpl.model import Model
from refimpl.weight_checks import check_weights
from refimpl.weights import Weights

# Keras's settings that TFF's optimizers lack. Each is harmless when it is off.
_KERAS_ONLY = {
    "nesterov": "TFF's SGD has no Nesterov momentum.",
    "amsgrad": "TFF's Adam has no AMSGrad.",
    "use_ema": "TFF's optimizers keep no moving average of the weights.",
    "clipnorm": "Keras clips each array apart; FedAvg(gradient_clip_norm=) clips all together.",
    "clipvalue": "TFF's optimizers do not clip values.",
    "global_clipnorm": "Leave it out here, and pass FedAvg(gradient_clip_norm=) instead.",
    "decay": "Use InverseTimeDecay(rate, 1, decay) as the rate instead.",
    "weight_decay": "Of TFF's optimizers, only AdamW decays the weights.",
}


def from_keras(keras_model: Any) -> tuple[Model, Weights]:
    """The description of a live Keras model that forms one chain, and a copy of its weights."""
    if not isinstance(keras_model, tf.keras.Model) or not keras_model.built:
        hint = "Give its first layer an input_shape, or call its build method."
        raise InputError("from_keras", "a built Keras model", brief(keras_model), hint)
    for layer in keras_model.submodules:
        if isinstance(layer, tf.keras.layers.Layer) and not _is_stock(layer):
            raise _custom(layer)
    if not _is_stock(keras_model):
        raise _custom(keras_model)
    model = model_from_config(json.loads(keras_model.to_json()))
    return model, check_weights(model, keras_model.get_weights())


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def _custom(layer: Any) -> InputError:
    hint = "Its call method cannot be read; rebuild it as a Sequential of stock layers."
    return InputError(
        layer.name, "Keras's own classes", f"the subclass {type(layer).__name__}", hint
    )


def from_keras_optimizer(optimizer: Any, *, on_server: bool = False) -> optimizers.Optimizer:
    """TFF's optimizer with the same formula, or an error that names the difference.

    A Keras schedule counts its optimizer's steps: batches on a client, rounds `on_server`.
    """
    name, config = type(optimizer).__name__, optimizer.get_config()
    where = f"Keras's {name}"
    if name == "RMSprop":
        hint = "Their steps differ by about 1%; use refimpl.RMSprop if TFF's is what you want."
        raise InputError(where, "TFF's formula, g/(√v + ε)", "Keras's, g/√(v + ε)", hint)
    if name not in ("SGD", "Adam", "AdamW", "Adagrad") or not _is_stock(optimizer):
        raise InputError("optimizer", "SGD, Adam, AdamW or Adagrad", name, "TFF has no twin of it.")
    for setting, hint in _KERAS_ONLY.items():
        if config.get(setting) and (name, setting) != ("AdamW", "weight_decay"):
            raise InputError(where, f"no {setting}", f"{setting}={config[setting]}", hint)

    rate = _rate(config["learning_rate"], on_server)
    if name == "SGD" and config["momentum"] and not isinstance(rate, float):
        hint = "Keras keeps rate·g in the momentum and TFF keeps g, so they part when it changes."
        raise InputError(where, "a constant rate with momentum", "a schedule", hint)
    if name == "Adagrad":
        return optimizers.Adagrad(rate, config["initial_accumulator_value"], config["epsilon"])
    moments = ["beta_1", "beta_2", "epsilon"]
    settings = {"SGD": ["momentum"], "Adam": moments, "AdamW": [*moments, "weight_decay"]}[name]
    return getattr(optimizers, name)(rate, **{key: config[key] or 0.0 for key in settings})


def _rate(rate: Any, on_server: bool) -> Any:
    if not isinstance(rate, dict):
        return float(str(rate))  # the shortest decimal of Keras's float32: what the user typed
    name, config = rate["class_name"], dict(rate["config"])
    supported = ("ExponentialDecay", "InverseTimeDecay", "PiecewiseConstantDecay", "CosineDecay")
    if name not in supported or config.pop("warmup_target", None) is not None:
        hint = "Pass a Python function of the round as the rate instead."
        raise InputError("learning_rate", f"{', '.join(supported)} without warm-up", name, hint)
    arguments = {key: value for key, value in config.items() if key not in ("name", "warmup_steps")}
    schedule = getattr(schedules, name)(**arguments)
    return schedule if on_server else schedules.PerBatch(schedule)
