"""A recipe under the doctor's eye: the engine's own client, with every step watched."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import Batch, State
from refimpl.checking.doctor.model_under_test import Trial
from refimpl.descriptions.layers import Conv2D, Dense, Embedding
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import FedAvg, FedProx
from refimpl.engine.client import run_client
from refimpl.engine.fedavg import is_finite
from refimpl.engine.layers import Output
from refimpl.engine.layers.dropout import dropout
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.engine.steps import Step, layer_steps
from refimpl.weights import Array, Weights


def final_squashes(model: Model) -> tuple[str, ...]:
    """Each softmax and sigmoid that the model ends in, with nothing else between them."""
    squashes: list[str] = []
    for step in layer_steps(model, training=False):
        if (name := step.function.__name__) in ("softmax", "sigmoid"):
            squashes.append(name)
        elif name != "reshape":
            squashes.clear()
    return tuple(squashes)


class EnginePatient:
    def __init__(self, recipe: FedAvg | FedProx, weights: Weights) -> None:
        self.model = model = recipe.model
        self.all_weights = weights
        self.weights = Weights((p.name, weights[p.name]) for p in model.with_role("trainable"))
        self.loss: Loss | None = recipe.loss
        self.input_shape: tuple[int | None, ...] = model.input_shape
        self.output_size = model.output_shape[0]
        self.vocabulary: int | None = getattr(model.layers[0], "input_dim", None)
        self.squashes = final_squashes(model)
        self.steps = layer_steps(model, training=True)
        self.broadcast = NumpyBackend(recipe).broadcast(State(weights))

    def first_kernel_input(self, x: Array) -> Array | None:
        x = x.astype(self.model.dtype)
        for step in self.steps:
            if isinstance(step.layer, Dense | Conv2D | Embedding):
                return None if self.vocabulary else x
            if step.function is not dropout:
                weights = [self.all_weights[name] for name in step.weights]
                x = step.function(x, *weights, **step.settings)[0]
        return None

    def train(self, batches: Sequence[Batch]) -> Trial:
        watch = _Watch()
        steps = [step if step.function is dropout else watch.step(step) for step in self.steps]
        upload = run_client(replace(self.broadcast, steps=steps), 0, watch.feed(batches))
        if upload.dropped:
            watch.trial.break_down(len(batches) - 1, "the weights after its step")
        return watch.trial


class _Watch:
    """Wraps the batches and the steps, which is all it takes to see inside the engine."""

    def __init__(self) -> None:
        self.trial, self.batch, self.output = Trial(), 0, np.empty(0)

    def feed(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        for self.batch, batch in enumerate(batches):
            yield batch
            self.trial.outputs.append(self.output)
            if self.trial.breakdown:
                return

    def step(self, step: Step) -> Step:
        def function(x: Array, *weights: Array, **settings: Any) -> Output:
            for name, array in zip(step.weights, weights, strict=True):
                if self.batch and not is_finite(array):
                    self.trial.break_down(self.batch - 1, f"{name} after its step")
            self.output, backward, gradient = step.function(x, *weights, **settings)
            if not is_finite(self.output):
                self.trial.break_down(self.batch, f"the output of {step.layer.name}")

            def watched(dy: Array, *out: Array) -> None:
                assert gradient
                gradient(dy, *out)
                for name, array in zip(step.weights, out, strict=True):
                    if not is_finite(array):
                        self.trial.break_down(self.batch, f"the gradient of {name}")
                    if name not in self.trial.learning and array.any():
                        self.trial.learning.add(name)

            return self.output, backward, watched if gradient else None

        return replace(step, function=function)
