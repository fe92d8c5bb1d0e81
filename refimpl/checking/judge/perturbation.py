"""Replays that differ from the reference as another correct program's run would."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refimpl import seeds
from refimpl.backend import Batch
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.allowances import partly_float32
from refimpl.checking.judge.variant import Gradient, Variant
from refimpl.descriptions.aggregators import Quantized, innermost
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.layers import Dropout, NormalizationLayer
from refimpl.descriptions.shapes import Shape
from refimpl.engine.fedavg import Aggregate, Estimates, Round, Upload, WeightedDeltas
from refimpl.engine.layers import Output
from refimpl.engine.objective import BatchKey, MetricSums
from refimpl.engine.steps import Step
from refimpl.weights import Array


@dataclass(frozen=True)
class Perturbation:
    """One member of an ensemble. Each has other rounding errors, and with `masks` other Dropout.

    Members 2k and 2k + 1 get opposite errors. So a ReLU whose input is within those errors of 0
    goes the other way in one of the two, and likewise a pooling window's choice.
    """

    member: int
    masks: bool

    def apply(self, variant: Variant) -> Variant:
        dtype = variant.recipe.model.dtype
        noise = _Noise(self.member, dtype)
        # Masks dwarf rounding in all but a few tensors, and for those a few members are enough.
        if not self.masks or self.member // 2 % tolerances.PAIRS_PER_ROUNDED_PAIR == 0:
            variant = variant.with_all_steps(partial(_with_rounding_errors, noise))
            variant = variant.with_gradient(partial(_at_nearby_weights, noise))
        if self.masks:
            variant = variant.with_steps(partial(self._with_other_masks, variant.state.round))
        if dtype == "float64" and partly_float32(variant.recipe):
            variant = variant.edited(self._with_float32_norms)
        variant = replace(variant, kept={}, rounding_seed=self.member)
        if server_magnifies_rounding(variant):
            variant = variant.edited(partial(_with_storage_errors, noise))
        return variant

    def _with_other_masks(self, round: int, step: Step) -> Step:
        """With a seed, all clients draw the same masks, as in TFF. That varies the mean most."""
        if not step.random:
            return step
        seed = seeds.derive(self.member, round, step.layer.name) % 2**30
        return replace(step, settings=step.settings | {"seed": seed})

    def _with_float32_norms(self, round: Round) -> Round:
        """Clipping would undo an error in a delta's length, so it goes into the client's weight."""

        def aggregator(estimates: Estimates, deltas: WeightedDeltas) -> Aggregate:
            rng = np.random.default_rng(self.member)
            error = tolerances.NORM_NOISE_ULPS * tolerances.FLOAT32_ULP
            result = round.aggregator(estimates, ((d, w * rng.normal(1, error)) for d, w in deltas))
            if result.delta is None:
                return result
            return result._replace(delta=result.delta * rng.normal(1, error))

        return replace(round, aggregator=aggregator)


def server_magnifies_rounding(variant: Variant) -> bool:
    """An adaptive step does, and so does quantization for a value halfway between two levels."""
    recipe = variant.recipe
    return recipe.server_optimizer.adaptive or isinstance(innermost(recipe.aggregator), Quantized)


def has_dropout(variant: Variant) -> bool:
    model = variant.recipe.model
    if isinstance(model, ExternalModel):
        return variant.trains and model.random
    return variant.trains and any(isinstance(it, Dropout) and it.rate for it in model.layers)


def without_dropout(variant: Variant) -> Variant:
    def keep_all(step: Step) -> Step:
        return replace(step, settings=step.settings | {"rate": 0.0}) if step.random else step

    return variant.with_steps(keep_all)


class _Noise:
    """Factors close to 1. They are drawn once for each shape, which saves most of their cost."""

    def __init__(self, member: int, dtype: str) -> None:
        self.seed, odd = divmod(member, 2)
        self.ulp = float(np.finfo(dtype).eps) * (-1 if odd else 1)
        self.dtype = dtype
        self.drawn: dict[tuple[object, ...], Array] = {}

    def errors(self, step: Step, shape: Shape) -> Array:
        """Of about one ulp."""
        key = step.weights, shape
        if key not in self.drawn:
            rng = np.random.default_rng(seeds.derive(self.seed, *key))
            self.drawn[key] = (self.ulp * rng.standard_normal(shape)).astype(self.dtype)
        return self.drawn[key]

    def factors(self, like: Array, ulps: float) -> Array:
        key = like.shape, like.strides, ulps
        if key not in self.drawn:
            rng = np.random.default_rng([self.seed, *like.shape])
            normal = rng.standard_normal(like.shape, np.float32).astype(like.dtype, copy=False)
            self.drawn[key] = np.add(1, ulps * self.ulp * normal, out=np.empty_like(like))
        return self.drawn[key]


def _at_nearby_weights(
    noise: _Noise, gradient: Gradient, w: Array, batch: Batch, key: BatchKey
) -> tuple[Array, MetricSums]:
    """Gradients taken at slightly other weights move all equal pixels together."""
    return gradient(w * noise.factors(w, tolerances.WEIGHT_NOISE_ULPS), batch, key)


def _with_storage_errors(noise: _Noise, round: Round) -> Round:
    """Where local steps cancel, a delta is only the rounding of its weight."""
    w = round.broadcast.weights
    errors: Array = w * noise.factors(w, tolerances.STORED_NOISE_ULPS) - w
    return replace(round, client_half=partial(_adding, errors, round.client_half))


def _adding(errors: Array, client_half: Callable[..., Upload], *arguments: object) -> Upload:
    upload = client_half(*arguments)
    return replace(upload, delta=upload.delta + errors[: len(upload.delta)] * (upload.delta != 0))


def _with_rounding_errors(noise: _Noise, steps: Sequence[Step]) -> list[Step]:
    """The errors that other weights cannot stand in for. A normalization makes them matter most."""
    normalizing = [i for i, step in enumerate(steps) if isinstance(step.layer, NormalizationLayer)]
    last = steps[normalizing[-1]].layer if normalizing else None
    below = next((i for i, step in enumerate(steps) if step.layer is last), 0)
    return [
        replace(step, function=partial(_noisy, step, noise, index < below))
        if step.weights or "epsilon" in step.settings
        else step
        for index, step in enumerate(steps)
    ]


def _noisy(
    step: Step,
    noise: _Noise,
    below_normalization: bool,
    x: Array,
    /,
    *weights: Array,
    **settings: object,
) -> Output:
    y, backward, gradient = step.function(x, *weights, **settings)
    is_batch_norm = "decay" in settings
    is_small = y.size <= tolerances.SMALL_OUTPUT
    if (epsilon := step.settings.get("epsilon")) and not y.any():
        # A value that is its own mean gives 0. Keras takes x/√ε + (β − x/√ε), which rounds.
        y = x * (noise.factors(x, tolerances.OUTPUT_NOISE_ULPS) - 1) / math.sqrt(epsilon)
    if is_batch_norm:
        # y is standardized, so errors in the mean and variance shift and scale it.
        ulps = tolerances.BATCH_NORM_NOISE_ULPS * math.sqrt(y.size / y.shape[-1])
        scale, shift = ulps * noise.errors(step, (2, y.shape[-1]))
        y = y * (1 + scale) + shift
    elif is_small:
        y = y * noise.factors(y, tolerances.OUTPUT_NOISE_ULPS)

    def noisy_backward(dy: Array) -> Array:
        return backward(dy * noise.factors(dy, tolerances.OUTPUT_NOISE_ULPS))

    def noisy_gradient(dy: Array, *out: Array) -> None:
        """A gradient that is zero on paper is all error, in proportion to its terms."""
        assert gradient
        errors = tolerances.GRADIENT_NOISE_ULPS * noise.errors(step, dy.shape[-1:])
        gradient(dy + np.abs(dy) * errors, *out)

    may_cancel = gradient and not is_batch_norm and (is_small or below_normalization)
    return (
        y,
        noisy_backward if is_small else backward,
        noisy_gradient if may_cancel else gradient,
    )
