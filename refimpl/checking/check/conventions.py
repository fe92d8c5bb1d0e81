"""Differences between correct programs, which are replayed as they are and never called faults."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.check import thresholds
from refimpl.checking.check.trace import Trace
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.replay import Replay, run_replay
from refimpl.checking.judge.variant import Variant
from refimpl.descriptions.layers import BatchNormalization
from refimpl.descriptions.optimizers import Adam, AdamW, Optimizer
from refimpl.descriptions.recipes import Recipe
from refimpl.engine import optimizers
from refimpl.engine.fedavg import LocalStep, Round, Upload
from refimpl.engine.steps import Step, as_float32

FLOAT32_RUN = (
    "The recipe says float64, but every recorded weight is a float32 value, so the run was "
    "replayed and judged in float32."
)
_FLOAT32_SETTINGS = (
    "The run's hyperparameters were rounded to float32, as TFF and Keras do with Python floats "
    "even in a float64 model, and were replayed so. np.float64 values stay exact in TFF."
)
_EXACT_MOMENTUM = (
    "The run's BatchNorm keeps its momentum exact, where Keras rounds it to float32, and was "
    "replayed so."
)
_FUSED = (
    "The run's BatchNorm tracks the unbiased variance of images, as Keras 2's fused kernel does, "
    "and was replayed so."
)


@dataclass(frozen=True)
class Convention:
    note: str  # for the report
    forms: list[Callable[[Variant], Variant]]  # a run follows at most one


class Conventions:
    """Those that a run may follow, and those that it has been seen to."""

    def __init__(self, recipe: Recipe, strict: bool) -> None:
        self.open = [] if strict else list(_conventions(recipe))
        self.adopted: list[Callable[[Variant], Variant]] = []
        self.notes: list[str] = []
        self.tries_left = thresholds.FRUITLESS_SEARCHES

    def apply(self, variant: Variant) -> Variant:
        for form in self.adopted:
            variant = form(variant)
        return variant

    def adopt(self, replay: Replay) -> Replay:
        """The replay under each convention that narrows its gaps. Later rounds keep them."""
        sizes = [gap.gap / gap.update for gap in replay.weight_gaps if gap.update]
        if not self.tries_left or statistics.median(sizes or [1]) > thresholds.CONVENTION_SIZE:
            return replay
        self.tries_left -= 1
        for convention in list(self.open):
            best, chosen = replay, None
            for form in convention.forms:
                if best.matches:
                    break
                variant = form(replay.variant)
                trial = run_replay(variant, replay.target, list(variant.uploads()))
                if trial.matches or _much_closer(trial, best) > _much_closer(best, trial):
                    best, chosen = trial, form
            if chosen:
                self.open.remove(convention)
                self.adopted.append(chosen)
                self.notes.append(convention.note)
                replay = best
        return replay


def _much_closer(first: Replay, second: Replay) -> int:
    """In how many tensors. They are counted, so that one large gap cannot hide the others."""
    pairs = zip(first.weight_gaps, second.weight_gaps, strict=True)
    return sum(not b.ok and b.gap > thresholds.CONVENTION_GAIN * a.gap for a, b in pairs)


def ran_in_float32(trace: Trace, recipe: Recipe) -> bool:
    """Training in float64 leaves digits that float32 cannot hold, bar a few round numbers."""
    if recipe.model.dtype != "float64":
        return False
    arrays = [array for recorded in trace.rounds for array in recorded.weights]
    moved = not all(map(np.array_equal, trace.rounds[0].weights, trace.initial_weights))
    with np.errstate(over="ignore"):
        return moved and all(np.array_equal(a, a.astype("f4"), equal_nan=True) for a in arrays)


def _conventions(recipe: Recipe) -> Iterator[Convention]:
    tracks_statistics = recipe.statistics == "averaged" and recipe.model.with_role("statistic")
    if recipe.model.dtype == "float64":
        if tracks_statistics:
            yield Convention(_EXACT_MOMENTUM, [lambda variant: variant.with_steps(_exact_momentum)])
        # Of each optimizer: everything (TFF's), the rate alone (Keras's), or nothing.
        sides = list(itertools.product(["all", "rate", None], repeat=2))[:-1]
        yield Convention(_FLOAT32_SETTINGS, [partial(_rounded, *each) for each in sides])
    elif tracks_statistics:
        yield Convention(_FUSED, [_fused])


def _exact_momentum(step: Step) -> Step:
    if not isinstance(step.layer, BatchNormalization) or "decay" not in step.settings:
        return step
    return replace(step, settings=step.settings | {"decay": 1 - step.layer.momentum})


def _fused(variant: Variant) -> Variant:
    model = variant.recipe.model
    shapes = zip(model.layers, model.shapes, strict=False)
    on_images = {layer.name for layer, shape in shapes if len(shape) == 3}

    def unbiased(step: Step) -> Step:
        if step.layer.name not in on_images or "decay" not in step.settings:
            return step
        return replace(step, settings=step.settings | {"unbiased": True})

    return variant.with_steps(unbiased)


def _rounded(client: str | None, server: str | None, variant: Variant) -> Variant:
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
