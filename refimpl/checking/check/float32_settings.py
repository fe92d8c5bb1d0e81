"""Replays the float32 settings that TFF and Keras keep even in a float64 model."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.layers import BatchNormalization
from refimpl.descriptions.optimizers import Adam, AdamW, Optimizer
from refimpl.engine import optimizers
from refimpl.engine.fedavg import LocalStep, Round, Upload
from refimpl.engine.plan import as_float32
from refimpl.engine.steps import Step

ROUNDED_SETTINGS = (
    "The run's hyperparameters were rounded to float32, as TFF and Keras do with Python floats "
    "even in a float64 model, and were replayed so. np.float64 values stay exact in TFF."
)
EXACT_MOMENTUM = (
    "The run's BatchNorm keeps its momentum exact, where Keras rounds it to float32, and was "
    "replayed so."
)


def with_exact_momentum(variant: Variant) -> Variant:
    def exact(step: Step) -> Step:
        if not isinstance(step.layer, BatchNormalization) or "decay" not in step.settings:
            return step
        return replace(step, settings=step.settings | {"decay": 1 - step.layer.momentum})

    return variant.with_steps(exact)


def with_rounded_settings(client: str | None, server: str | None, variant: Variant) -> Variant:
    """Of each side's optimizer: "all" its settings, its "rate", or None."""
    recipe = variant.recipe
    rounded = []
    if client and recipe.client_optimizer:
        rounded.append(recipe.client_optimizer)
        variant = variant.edited(partial(_round_on_clients, client))
    if server:
        rounded.append(recipe.server_optimizer)
        variant = variant.edited(partial(_round_on_server, server))
    # The last digits of a schedule that is worked out in float32 depend on how it was written.
    if any(not isinstance(it.learning_rate, float) or isinstance(it, AdamW) for it in rounded):
        return replace(variant, slack=tolerances.FLOAT32_RATES)
    return variant


def _round_on_clients(which: str, round: Round) -> Round:
    optimizer = round.broadcast.optimizer

    def round_rate(step: LocalStep) -> None:
        count = step.optimizer_state.steps + 1
        step.learning_rate = _float32_rate(optimizer.settings, step.learning_rate, count, which)

    return round.with_hook(round_rate).with_broadcast(optimizer=_float32_settings(optimizer, which))


def _round_on_server(which: str, round: Round) -> Round:
    optimizer = round.server_optimizer
    count = round.state.server_optimizer.steps + 1

    def server_half(current: Round, uploads: Iterable[Upload]) -> RoundResult:
        rate = current.server_learning_rate
        rounded = _float32_rate(optimizer.settings, rate, count, which)
        result = round.server_half(replace(current, server_learning_rate=rounded), uploads)
        return replace(result, server_learning_rate=rate)

    rounded_optimizer = _float32_settings(optimizer, which)
    return replace(round, server_optimizer=rounded_optimizer, server_half=server_half)


def _float32_settings(optimizer: optimizers.Optimizer, which: str) -> optimizers.Optimizer:
    if which != "all":
        return optimizer
    settings = dataclasses.asdict(optimizer.settings)
    numbers: dict[str, Any] = {
        k: as_float32(v) for k, v in settings.items() if isinstance(v, float)
    }
    return replace(optimizer, settings=replace(optimizer.settings, **numbers))


def _float32_rate(optimizer: Optimizer, rate: float, step: int, which: str) -> float:
    """The rate with which the engine's float64 arithmetic takes TFF's step."""
    if which != "all" or not isinstance(optimizer, Adam | AdamW):
        return as_float32(rate)
    powers = [as_float32(beta) ** step for beta in (optimizer.beta_1, optimizer.beta_2)]
    first, second = (np.float32(1) - np.float32(power) for power in powers)
    corrected = float(np.float32(rate) * np.sqrt(second) / first)
    return corrected * (1 - powers[0]) / math.sqrt(1 - powers[1])
