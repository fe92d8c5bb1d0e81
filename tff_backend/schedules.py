"""Learning rates, computed by TensorFlow and Keras in float64."""

import dataclasses
from typing import Any

import tensorflow as tf

from refimpl.backend import State
from refimpl.descriptions import schedules
from refimpl.descriptions.recipes import Recipe
from tff_backend.to_keras import keras_twin


def rate_tensor(schedule: schedules.Schedule, step: Any) -> Any:
    if isinstance(schedule, schedules.LinearDecay):
        first, decrement, floor = (
            tf.constant(value, schedule.dtype)
            for value in (schedule.initial_learning_rate, schedule.decrement, schedule.floor)
        )
        decays = tf.fill([step + int(schedule.before_use)], -decrement)
        running = tf.cumsum(tf.concat([[first], decays], axis=0))
        return tf.cast(tf.maximum(running[-1], floor), tf.float64)
    # Keras would round a Python float to float32.
    exact: dict[str, Any] = {
        name: tf.constant(value, tf.float64)
        for name, value in dataclasses.asdict(schedule).items()
        if isinstance(value, float)
    }
    if isinstance(schedule, schedules.PiecewiseConstantDecay):
        exact["values"] = [tf.constant(value, tf.float64) for value in schedule.values]
    return keras_twin(tf.keras.optimizers.schedules, schedule, **exact)(step)


def rate_at(rate: schedules.Rate | schedules.PerBatch, step: int) -> float:
    """The rate that a round starts with."""
    if isinstance(rate, schedules.PerBatch):
        rate = rate.schedule
        step = 0
    if isinstance(rate, float):
        return rate
    if callable(rate):
        return schedules.call_rate(rate, step)
    return float(rate_tensor(rate, tf.constant(step)))


def round_rates(recipe: Recipe, state: State) -> tuple[float | None, float]:
    """The clients' rate and the server's, for the round that starts from `state`."""
    client, server = recipe.client_optimizer, recipe.server_optimizer
    return (
        rate_at(client.learning_rate, state.round) if client else None,
        rate_at(server.learning_rate, state.server_optimizer.steps),
    )
