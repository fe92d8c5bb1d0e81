"""Schedules and optimizers, as their papers write them."""

import math

import numpy as np

import refimpl as ri
from parity_tests.oracles.functions import f32


def rate(schedule, step):
    match schedule:
        case ri.LinearDecay():
            real = np.dtype(schedule.dtype).type
            value, floor = real(schedule.initial_learning_rate), real(schedule.floor)
            for _ in range(step + schedule.before_use):
                value = max(value - real(schedule.decrement), floor)
            return float(max(value, floor))
        case ri.ExponentialDecay() | ri.InverseTimeDecay():
            age = step / schedule.decay_steps
            age = math.floor(age) if schedule.staircase else age
            if isinstance(schedule, ri.ExponentialDecay):
                return schedule.initial_learning_rate * schedule.decay_rate**age
            return schedule.initial_learning_rate / (1 + schedule.decay_rate * age)
        case ri.PiecewiseConstantDecay():
            return schedule.values[sum(step > boundary for boundary in schedule.boundaries)]
        case ri.CosineDecay():
            left = (
                math.cos(math.pi / 2 * min(step, schedule.decay_steps) / schedule.decay_steps) ** 2
            )
            return schedule.initial_learning_rate * (left + schedule.alpha * (1 - left))
    return schedule(step) if callable(schedule) else schedule


def optimizer_step(o, lr, memory, w, g):
    """(the new memory, the new w), in the papers' form. `memory` starts as None."""
    t, m, v = memory or (0, 0.0, getattr(o, "initial_preconditioner_value", 0.0))
    t += 1
    if isinstance(o, ri.SGD):
        g = g + o.weight_decay * w
        m = (o.momentum or 0) * m + g
        return (t, m, v), w - lr * (g + o.momentum * m if o.nesterov else m)
    if isinstance(o, ri.Adagrad):
        return (t, m, v + g**2), w - lr * g / np.sqrt(v + g**2 + o.epsilon)
    if isinstance(o, ri.RMSprop):
        v = o.decay * v + (1 - o.decay) * g**2
        return (t, m, v), w - lr * g / (np.sqrt(v) + o.epsilon)
    if isinstance(o, ri.Yogi):
        b1, b2, one = f32(o.beta_1), f32(o.beta_2), np.float32(1)
        v = v - (1 - b2) * np.sign(v - g**2) * g**2
        size = float(np.float32(lr) * np.sqrt(one - np.float32(b2**t)) / (one - np.float32(b1**t)))
    else:
        b1, b2 = o.beta_1, o.beta_2
        v = b2 * v + (1 - b2) * g**2
        size = lr * math.sqrt(1 - b2**t) / (1 - b1**t)
    m = b1 * m + (1 - b1) * g
    return (t, m, v), w * (1 - lr * getattr(o, "weight_decay", 0)) - size * m / (v**0.5 + o.epsilon)
