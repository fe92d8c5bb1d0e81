"""The learning rate of a given step."""

import bisect
import math

import numpy as np

from refimpl.descriptions import schedules


def rate_at(rate: schedules.Rate | schedules.PerBatch, step: int, batch: int = 0) -> float:
    match rate:
        case float():
            return rate
        case schedules.PerBatch():
            return rate_at(rate.schedule, batch)
        case schedules.LinearDecay():
            terms = np.full(1 + step + rate.before_use, rate.decrement, rate.dtype)
            terms[0] = rate.initial_learning_rate
            # One subtraction after another, each rounded, as in a state that is decayed.
            return float(max(np.subtract.accumulate(terms)[-1], terms.dtype.type(rate.floor)))
        case schedules.ExponentialDecay():
            return float(rate.initial_learning_rate * np.power(rate.decay_rate, _ages(rate, step)))
        case schedules.InverseTimeDecay():
            return rate.initial_learning_rate / (1 + rate.decay_rate * _ages(rate, step))
        case schedules.PiecewiseConstantDecay():
            return rate.values[bisect.bisect_left(rate.boundaries, step)]
        case schedules.CosineDecay():
            wave = (1 + math.cos(math.pi * min(step / rate.decay_steps, 1))) / 2
            return rate.initial_learning_rate * ((1 - rate.alpha) * wave + rate.alpha)
    return schedules.call_rate(rate, step)


def _ages(rate: schedules.ExponentialDecay | schedules.InverseTimeDecay, step: int) -> float:
    return step // rate.decay_steps if rate.staircase else step / rate.decay_steps
