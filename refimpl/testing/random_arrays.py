"""Random weights and batches that fit a model. They need no Hypothesis, only a generator."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refimpl.backend import Batch
from refimpl.descriptions.external import ExternalModel
from refimpl.descriptions.losses import (
    BinaryCrossentropy,
    CategoricalCrossentropy,
    SparseCategoricalCrossentropy,
)
from refimpl.descriptions.model import Model, ModelInput, Parameter
from refimpl.descriptions.recipes import Recipe, own_layers
from refimpl.errors import InputError
from refimpl.weights import Array

_MOST_STEPS = 10**4


def random_weights(model: Model | ExternalModel, rng: np.random.Generator) -> list[Array]:
    """No array is left at 0 or 1, where a forgotten bias or scale would not show."""
    if isinstance(model, ExternalModel):
        return [_near(model.weights[p.name], p, rng) for p in model.parameters]

    def draw(parameter: Parameter) -> Array:
        if not parameter.shape:
            return np.zeros(())  # Normalization's count
        if parameter.name.endswith(("variance", "gamma")):
            return rng.uniform(0.5, 1.5, parameter.shape)
        return rng.normal(size=parameter.shape) / math.sqrt(max(4, math.prod(parameter.shape[:-1])))

    return [draw(parameter).astype(model.dtype) for parameter in model.parameters]


def _near(array: Array, parameter: Parameter, rng: np.random.Generator) -> Array:
    """What an array means is unknown, so it keeps its scale and signs: it may be a variance."""
    if parameter.role == "frozen":
        return array.copy()
    if parameter.role == "trainable" and not array.any():
        return np.asarray(rng.uniform(0.0, 0.05, array.shape), array.dtype)
    return np.asarray(array * rng.uniform(0.8, 1.2, array.shape), array.dtype)


def random_batch(recipe: Recipe, rows: int, rng: np.random.Generator) -> Batch:
    model = own_layers("random_batch", recipe)
    if any(each.shape[0] is None for each in model.inputs):
        model = _with_some_length(model, rng)
    *steps, outputs = model.output_shape
    inputs = {each.name: _random_input(each, rows, rng) for each in model.inputs}
    _keep_a_real_step(model, inputs, rng)
    x: Any = inputs if len(inputs) > 1 else inputs[model.inputs[0].name]
    labels = rng.integers(outputs, size=(rows, *steps))
    match recipe.loss:
        case SparseCategoricalCrossentropy(ignore_class=int(ignored)):
            return x, np.where(rng.random(labels.shape) < 0.3, ignored, labels)
        case SparseCategoricalCrossentropy():
            return x, labels
        case CategoricalCrossentropy():
            return x, np.eye(outputs)[labels] * 0.9 + 0.1 / outputs
        case BinaryCrossentropy():
            return x, rng.integers(2, size=(rows, *steps, outputs))
    return x, rng.normal(size=(rows, *steps, outputs))


def _random_input(wanted: ModelInput, rows: int, rng: np.random.Generator) -> Array:
    x = rng.normal(size=(rows, *wanted.shape)).astype(wanted.dtype)
    return rng.integers(wanted.vocabulary, size=x.shape) if wanted.vocabulary else x


def _keep_a_real_step(model: Model, inputs: dict[str, Array], rng: np.random.Generator) -> None:
    """Padding may fall anywhere, but the average of a sequence that is all padding is NaN."""
    if not any(getattr(layer, "mask_zero", False) for layer in model.layers):
        return
    sequences = [inputs[each.name] for each in model.inputs if (each.vocabulary or 0) > 1]
    places = rng.random(len(inputs[model.inputs[0].name]))  # alike in all inputs, as masks combine
    for tokens in sequences:
        real = np.arange(len(tokens)), (places * tokens.shape[1]).astype(int)
        tokens[real] = np.maximum(tokens[real], 1)


def _with_some_length(model: Model, rng: np.random.Generator) -> Model:
    """A short one, unless the model's windows need more."""
    steps = int(rng.integers(1, 7))
    while steps < _MOST_STEPS:
        with contextlib.suppress(InputError):
            return model.with_length(steps)
        steps += 1 + steps // 4
    return model.with_length(steps)


def random_cohort(
    recipe: Recipe, sizes: Sequence[Sequence[int]], rng: np.random.Generator
) -> list[list[Batch]]:
    return [[random_batch(recipe, rows, rng) for rows in client] for client in sizes]
