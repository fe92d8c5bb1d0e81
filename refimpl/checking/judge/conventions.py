"""Differences between correct programs, which are replayed as they are and never called faults."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.checking.check.trace import Trace
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.optimizers import Adam, AdamW, Optimizer
from refimpl.descriptions.recipes import MimeLite, Recipe
from refimpl.engine.layers import Output
from refimpl.engine.layers.normalization import batch_norm
from refimpl.engine.schedules import rate_at
from refimpl.engine.steps import Step, as_keras_holds
from refimpl.weights import Array

Convention = tuple[str, Callable[[Variant], Variant]]  # a note for the report, and its effect

FLOAT32_RUN = (
    "The recipe says float64, but every recorded weight is a float32 value, so the run was "
    "replayed and judged in float32."
)
_FLOAT32_SETTINGS = (
    "The run's hyperparameters were rounded to float32, as TFF and Keras do with Python floats "
    "even in a float64 model, and were replayed so. np.float64 values stay exact in TFF."
)
_FUSED = (
    "The run's BatchNorm tracks the unbiased variance of images, as Keras 2's fused kernel does, "
    "and was replayed so."
)


def ran_in_float32(trace: Trace, recipe: Recipe) -> bool:
    """Training in float64 leaves digits that float32 cannot hold, bar a few round numbers."""
    arrays = [array for recorded in trace.rounds for array in recorded.weights]
    with np.errstate(over="ignore"):
        return (
            recipe.model.dtype == "float64"
            and any(not np.array_equal(*pair) for pair in zip(arrays, trace.initial_weights))  # noqa: B905
            and all(np.array_equal(a, a.astype(np.float32), equal_nan=True) for a in arrays)
        )


def conventions(recipe: Recipe) -> Iterator[Convention]:
    if recipe.model.dtype == "float64":
        # Of each optimizer: everything (TFF's), the rate alone (Keras's), or nothing.
        for sides in list(itertools.product(["all", "rate", None], repeat=2))[:-1]:
            yield _FLOAT32_SETTINGS, lambda variant, sides=sides: _rounded(variant, *sides)  # type: ignore[misc]
    elif recipe.statistics == "averaged" and recipe.model.with_role("statistic"):
        yield _FUSED, lambda variant: replace(variant, rewire=_fuse)


def _rounded(variant: Variant, client: str | None, server: str | None) -> Variant:
    recipe, state, exact = variant.recipe, variant.state, variant.broadcast
    rounded: list[Optimizer] = []
    if client and (optimizer := recipe.client_optimizer):
        rounded.append(optimizer)
        held = isinstance(recipe, MimeLite)  # its steps are counted by the server

        def rate(_: object, batch: int) -> float:
            step = 1 + (state.base_optimizer.steps if held else batch)
            return _float32_rate(rounded[0], exact.rate_of(batch), step, client)

        name = "base_optimizer" if held else "client_optimizer"
        variant = variant.with_recipe(**{name: _float32_settings(optimizer, client)})
        variant = replace(variant, client_rate=rate)
    if server:
        rounded.append(outer := recipe.server_optimizer)
        steps = state.server_optimizer.steps
        used = _float32_rate(outer, rate_at(outer.learning_rate, steps), steps + 1, server)
        variant = variant.with_recipe(server_optimizer=_float32_settings(outer, server))
        variant = variant.with_server_rate(used)
    # The last digits of a schedule that is worked out in float32 depend on how it was written.
    if any(not isinstance(it.learning_rate, float) or isinstance(it, AdamW) for it in rounded):
        return replace(variant, slack=tolerances.FLOAT32_RATES)
    return variant


def _float32_settings(optimizer: Optimizer, which: str) -> Optimizer:
    settings = {f.name: getattr(optimizer, f.name) for f in dataclasses.fields(optimizer)}
    numbers: dict[str, Any] = {
        name: as_keras_holds(value) for name, value in settings.items() if isinstance(value, float)
    }
    return replace(optimizer, **numbers) if which == "all" else optimizer


def _float32_rate(optimizer: Optimizer, rate: float, step: int, which: str) -> float:
    """The rate with which the engine's float64 arithmetic takes TFF's step."""
    if which != "all" or not isinstance(optimizer, Adam | AdamW):
        return as_keras_holds(rate)
    powers = [as_keras_holds(beta) ** step for beta in (optimizer.beta_1, optimizer.beta_2)]
    first, second = (np.float32(1) - np.float32(power) for power in powers)
    corrected = float(np.float32(rate) * np.sqrt(second) / first)
    return corrected * (1 - powers[0]) / math.sqrt(1 - powers[1])


def _fuse(steps: list[Step]) -> list[Step]:
    return [replace(s, function=_fused_norm) if s.function is batch_norm else s for s in steps]


def _fused_norm(x: Array, mean: Array, variance: Array, *, epsilon: float, decay: float) -> Output:
    y, backward, biased = batch_norm(x, mean, variance, epsilon=epsilon, decay=decay)

    def gradient(dy: Array, dmean: Array, dvariance: Array) -> None:
        assert biased
        biased(dy, dmean, dvariance)
        if x.ndim == 4:  # Bessel's correction: the measured variance grows by 1/(n − 1)
            dvariance -= (decay * variance - dvariance) / max(x[..., 0].size - 1, 1)

    return y, backward, gradient
