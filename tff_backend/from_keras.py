"""Live Keras models and optimizers turned into descriptions."""

import json
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from refimpl.descriptions import optimizers, schedules
from refimpl.descriptions.layers import Dropout
from refimpl.descriptions.model import Model, ModelInput
from refimpl.errors import InputError, brief
from refimpl.files.keras_config import InputShape, model_from_config
from refimpl.files.keras_entries import (
    CONTAINERS,
    MARKS_SHARING,
    SHARED_ID,
    Entry,
    class_of,
    layers_of,
    name_of,
)
from refimpl.files.obstacles import Obstacles
from refimpl.files.weights import check_weights
from refimpl.weights import Array, Weights
from tff_backend.keras_modes import all_layers, back_to_eager
from tff_backend.to_keras import to_keras

_PROBE_ROWS = 8
_PROBE_STEPS = 64  # of a sequence whose length is open
# Of the largest output. Both models run on Keras's kernels, and only its fused BatchNorm rounds
# otherwise: by up to 3e-5 through 12 of them. A lost or misread layer moves the outputs far more.
_PROBE_TOLERANCE = 1e-3

# Keras's settings that TFF's optimizers lack. Each is harmless when it is off.
_KERAS_ONLY = {
    "amsgrad": "TFF's Adam has no AMSGrad.",
    "use_ema": "TFF's optimizers keep no moving average of the weights.",
    "clipnorm": "Keras clips each array apart; FedAvg(gradient_clip_norm=) clips all together.",
    "clipvalue": "TFF's optimizers do not clip values.",
    "global_clipnorm": "Leave it out here, and pass FedAvg(gradient_clip_norm=) instead.",
    "decay": "Use InverseTimeDecay(rate, 1, decay) as the rate instead.",
    "weight_decay": "Keras keeps it out of the gradient, as AdamW does, and refimpl.SGD does not.",
    "centered": "TFF's RMSprop does not subtract the mean gradient.",
}
_NOT_IN_CONFIG = {
    "_exclude_from_weight_decay": "exclude_from_weight_decay",
    "_exclude_from_weight_decay_names": "exclude_from_weight_decay",
    "gradient_transformers": "gradient_transformers",
}
# Keras's names for what follows the rate, in the order of refimpl's arguments.
_SETTINGS = {
    "Adam": ("beta_1", "beta_2", "epsilon"),
    "AdamW": ("beta_1", "beta_2", "epsilon", "weight_decay"),
    "Adagrad": ("initial_accumulator_value", "epsilon"),
    "RMSprop": ("rho", "epsilon"),
}
_SCHEDULES = ("ExponentialDecay", "InverseTimeDecay", "PiecewiseConstantDecay", "CosineDecay")


def from_keras(
    keras_model: tf.keras.Model, *, input_shape: InputShape | None = None
) -> tuple[Model, Weights]:
    """The description of a live Keras model, and a copy of its weights.

    The description is proved against the live model on a probe batch. `input_shape` closes a size
    that the model leaves open; for several inputs it is a mapping by their names.
    """
    if not isinstance(keras_model, tf.keras.Model) or not keras_model.built:
        hint = "Give its first layer an input_shape, or call its build method."
        raise InputError("from_keras", "a built Keras model", brief(keras_model), hint)
    back_to_eager(keras_model)
    obstacles = _unseen_in_config(keras_model)
    config = None
    if _is_stock(keras_model):
        with obstacles.noted():
            config = _config(keras_model)
    if config is None:
        raise obstacles.error()
    model = model_from_config(config, input_shape=input_shape, obstacles=obstacles)
    with obstacles.noted():
        _check_nothing_is_missed(keras_model, model)
        weights = check_weights(model, keras_model.get_weights())
        _check_same_outputs(keras_model, model, weights)
        return model, weights
    raise obstacles.error()


def _unseen_in_config(keras_model: Any) -> Obstacles:
    """A subclass may have the name and the config of a stock layer, or no config at all."""
    obstacles = Obstacles()
    for layer in all_layers(keras_model):
        if not _is_stock(layer):
            where = layer.name if layer is keras_model else f"layer {layer.name}, its class"
            hint = "Its call method cannot be read; rebuild it from stock layers."
            obstacles.add(
                where, "Keras's own classes", f"the subclass {type(layer).__name__}", hint
            )
    return obstacles


def _config(keras_model: Any) -> Any:
    try:
        return _complete(json.loads(keras_model.to_json()), keras_model) | {MARKS_SHARING: True}
    except (TypeError, ValueError, NotImplementedError) as error:
        found = f"one that Keras cannot describe ({error})"
        hint = "Use Keras's own initializers, regularizers and activations."
        raise InputError(keras_model.name, "a model with a config", found, hint) from error


def _complete(entry: Entry, keras_model: Any) -> Entry:
    """A Sequential's config omits its `trainable` flag, and lists a layer once however often it is
    used. The functional model with the same graph has room for both. No config says for certain
    which layers are one and the same."""
    if isinstance(keras_model, tf.keras.Sequential) and keras_model.inputs:
        graph = tf.keras.Model(keras_model.inputs, keras_model.outputs, name=keras_model.name)
        config = json.loads(graph.to_json())["config"] | {"trainable": keras_model.trainable}
        entry = entry | {"class_name": "Functional", "config": config}
    for inner in (each for each in layers_of(entry) if class_of(each) != "InputLayer"):
        layer = keras_model.get_layer(name_of(inner))
        inner[SHARED_ID] = id(layer)
        if class_of(inner) in CONTAINERS:
            inner.update(_complete(inner, layer))
    return entry


def _probe_batch(input: ModelInput, rng: np.random.Generator) -> Array:
    shape = (_PROBE_ROWS, *(size or _PROBE_STEPS for size in input.shape))
    if input.vocabulary:  # with zeros, which may be padding
        return rng.integers(input.vocabulary, size=shape) * (rng.random(shape) < 0.8)
    # Rows of several sizes, since a small input may miss a bend and a large one saturate.
    return (rng.normal(size=shape).T * np.geomspace(0.1, 10, _PROBE_ROWS)).T


def _check_same_outputs(keras_model: Any, model: Model, weights: Weights) -> None:
    """Rebuilds the description in Keras, and compares the two models on random inputs."""
    rng = np.random.default_rng(0)
    declared = keras_model.inputs or model.inputs  # in the same order
    x = [
        _probe_batch(input, rng).astype(each.dtype.name)
        for input, each in zip(model.inputs, declared, strict=True)
    ]
    by_name = dict(zip((input.name for input in model.inputs), x, strict=True))
    # An unseeded Dropout would draw from Keras's generator, and so change the user's next model.
    layers = [replace(each, seed=0) if isinstance(each, Dropout) else each for each in model.layers]
    rebuilt = to_keras(replace(model, layers=layers), weights)
    (output,) = tf.nest.flatten(keras_model(x if len(x) > 1 else x[0], training=False))
    expected = output.numpy()
    found = rebuilt(by_name if len(x) > 1 else x[0], training=False).numpy()
    tolerance = _PROBE_TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    if found.shape != expected.shape:
        difference = f"the shape {found.shape} for {expected.shape}"
    elif not np.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True):
        difference = f"a gap of {np.nanmax(np.abs(found - expected)):.3g}"
    else:
        return
    hint = (
        "It computes something that its config does not say, as a function of your own named like "
        "one of Keras's does. Rebuild it from stock layers."
    )
    raise InputError(keras_model.name, "the same outputs from its description", difference, hint)


def _check_nothing_is_missed(keras_model: Any, model: Model) -> None:
    """Keras's config omits what `add_loss` attached, and which single variables are frozen."""
    penalties = sum(parameter.regularizer is not None for parameter in model.parameters)
    if (found := len(keras_model.losses)) != penalties:
        hint = "Terms from add_loss cannot be read; use a layer's regularizer."
        raise InputError(keras_model.name, f"{penalties} weight penalties", f"{found} losses", hint)
    trainable = len(model.with_role("trainable"))
    if (found := len(keras_model.trainable_weights)) != trainable:
        hint = "Freeze whole layers, and set trainable on the layers alone."
        raise InputError(keras_model.name, f"{trainable} trainable arrays", str(found), hint)


def _is_stock(layer: Any) -> bool:
    return type(layer).__module__.startswith("keras.")


def from_keras_optimizer(
    optimizer: tf.keras.optimizers.Optimizer, *, on_server: bool = False
) -> optimizers.Optimizer:
    """TFF's optimizer with the same formula, or an error that names the difference.

    A Keras schedule counts its optimizer's steps: batches on a client, rounds `on_server`.
    Only the settings carry over, not what the optimizer has accumulated.
    """
    name = type(optimizer).__name__
    where = f"Keras's {name}"
    _check_formula(where, optimizer)
    rate = _rate(_typed_rate(optimizer), on_server)
    config = optimizer.get_config()
    for setting, hint in _KERAS_ONLY.items():
        if config.get(setting) and (name, setting) != ("AdamW", "weight_decay"):
            raise InputError(where, f"no {setting}", f"{setting}={config[setting]}", hint)
    if name == "SGD" and config["momentum"] and not isinstance(rate, float):
        hint = "Keras keeps rate·g in the momentum and TFF keeps g, so they part when it changes."
        raise InputError(where, "a constant rate with momentum", "a schedule", hint)
    if name == "SGD":
        momentum = _as_typed(config["momentum"]) or None
        return optimizers.SGD(rate, momentum, nesterov=bool(momentum and config["nesterov"]))
    return getattr(optimizers, name)(rate, *(_as_typed(config[key]) for key in _SETTINGS[name]))


def _check_formula(where: str, optimizer: Any) -> None:
    name = type(optimizer).__name__
    is_legacy = isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer)
    if name not in ("SGD", *_SETTINGS) or not _is_stock(optimizer):
        found = name if _is_stock(optimizer) else brief(optimizer)
        hint = "TFF has no twin of any other. Pass the optimizer itself, not its name or class."
        raise InputError("optimizer", "Keras's own SGD, Adam, AdamW or Adagrad", found, hint)
    if name == "RMSprop" and not is_legacy:
        hint = "They part where gradients are small; use refimpl.RMSprop if you want TFF's."
        raise InputError(where, "TFF's formula, g/(√v + ε)", "Keras's, g/√(v + ε)", hint)
    if name == "Adagrad" and is_legacy:
        hint = "tf.keras.optimizers.Adagrad has TFF's formula."
        raise InputError(where, "TFF's formula, g/√(v + ε)", "the legacy one, g/(√v + ε)", hint)
    if name == "RMSprop" and optimizer.get_config()["momentum"]:
        raise InputError(where, "no momentum", "some", "TFF's RMSprop has no momentum.")
    # These change the step, and are missing from the optimizer's config.
    for attribute, feature in _NOT_IN_CONFIG.items():
        if getattr(optimizer, attribute, None):
            raise InputError(where, f"no {feature}", "a use of it", "TFF's optimizers lack it.")


def _typed_rate(optimizer: Any) -> Any:
    """The schedule, function or variable behind `learning_rate`, which may be only its value."""
    if isinstance(optimizer, tf.keras.optimizers.legacy.Optimizer):
        return optimizer._hyper["learning_rate"]
    return optimizer._learning_rate


def _as_typed(value: Any) -> float:
    """The shortest decimal of Keras's float32, which is what the user typed."""
    return float(str(value.numpy() if tf.is_tensor(value) else value))


def _rate(rate: Any, on_server: bool) -> Any:
    if not callable(rate):
        return _as_typed(rate)
    name = type(rate).__name__
    hint = "Give refimpl's optimizer a Python function of the round as its rate instead."
    if name not in _SCHEDULES or not _is_stock(rate):
        raise InputError("learning_rate", "Keras's own " + ", ".join(_SCHEDULES), name, hint)
    config = rate.get_config()
    if (target := config.pop("warmup_target", None)) is not None:
        raise InputError("learning_rate", "no warm-up", f"warmup_target={target}", hint)
    arguments = {key: value for key, value in config.items() if key not in ("name", "warmup_steps")}
    schedule = getattr(schedules, name)(**arguments)
    return schedule if on_server else schedules.PerBatch(schedule)
