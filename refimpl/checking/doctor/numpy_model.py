"""A recipe as a `LayeredModel`: the engine trains it, and each layer's values are inspected."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import Batch, State
from refimpl.batch_checks import check_batches, check_inputs
from refimpl.checking.doctor.model_under_test import InputForm, Trial
from refimpl.descriptions.loss_choice import final_activations
from refimpl.descriptions.losses import Loss
from refimpl.descriptions.recipes import FedAvg, FedProx, own_layers
from refimpl.engine.algorithms import plan_round
from refimpl.engine.fedavg import is_finite, train_client
from refimpl.engine.inference import predict
from refimpl.engine.layers import Output
from refimpl.engine.network import Network
from refimpl.engine.objective import BatchKey, Layout
from refimpl.engine.plan import layer_steps
from refimpl.engine.steps import Step, forward
from refimpl.engine.threads import engine_settings
from refimpl.errors import InputError
from refimpl.weights import Array, Weights


class NumpyModel:
    def __init__(self, recipe: FedAvg | FedProx, weights: Weights) -> None:
        self.model = model = own_layers("doctor", recipe)
        self.all_weights = weights
        self.trainable = Weights((p.name, weights[p.name]) for p in model.with_role("trainable"))
        self.non_trainable = Weights(
            (name, array) for name, array in weights.items() if name not in self.trainable
        )
        self.batch_size: int | None = None
        self.loss: Loss | None = recipe.loss
        self.inputs: Mapping[Any, InputForm] = {
            it.name if len(model.inputs) > 1 else None: InputForm(it.shape, it.vocabulary)
            for it in model.inputs
        }
        self.output_shape: tuple[int | None, ...] = model.output_shape
        self.is_masked = bool(model.nodes[-1].masks)
        self.final_activations = final_activations(model)
        self.steps = layer_steps(model, training=True)
        self.recipe = recipe

    def first_kernel_input(self, x: Any, name: Any) -> Array | None:
        if self.inputs[name].vocabulary:
            return None
        reached = {name or self.model.inputs[0].name}
        for node in self.model.nodes:
            if reached.intersection(node.sources):
                reached.add(node.name)
        certain = (step for step in self.steps if not step.random)
        try:
            x = check_inputs("x", x, self.model)
            for step, (y, *_) in forward(certain, x, dict(self.all_weights.items()), BatchKey()):
                if step.layer.name in reached and any("kernel" in it for it in step.weights):
                    return np.asarray(x)
                x = y
        except InputError:  # the trial reports it
            pass
        return None

    def predict(self, x: Any) -> Array:
        return predict(self.model, self.all_weights, x)

    def train(self, batches: Sequence[Batch]) -> Trial:
        observer = _Observer()
        layout = Layout(self.model.parameters, self.recipe.moving, self.model.dtype)
        network = Network(
            [observer.step(step) for step in self.steps],
            layout,
            self.recipe.loss,
            self.recipe.metric_names,
        )
        round = plan_round(self.recipe, network, State(self.all_weights))
        checked = check_batches(self.model, self.recipe.loss, 0, observer.feed(batches))
        try:
            with engine_settings():
                upload = train_client(round.broadcast, 0, checked)
        except InputError as error:  # of sample weights, or of a length that was open
            observer.note_error(error)
        else:
            if upload.dropped:
                observer.trial.note_non_finite(len(batches) - 1, "the weights after its step")
        return observer.trial


class _Observer:
    """Wraps the batches and the layers' steps, and fills in a `Trial` as they run."""

    def __init__(self) -> None:
        self.trial = Trial()
        self.batch = 0
        self.output = np.empty(0)

    def feed(self, batches: Sequence[Batch]) -> Iterator[Batch]:
        for self.batch, batch in enumerate(batches):
            yield batch
            self.trial.outputs.append(self.output)
            if self.trial.first_non_finite:
                return

    def note_error(self, error: InputError) -> None:
        # The engine's own client and batch are those of the trial, and would mislead.
        where = error.where.rpartition(", ")[2]
        self.trial.error = f"{where}: expected {error.expected}, got {error.found}."
        self.trial.error_batch = self.batch
        self.trial.error_fix = error.hint

    def step(self, step: Step) -> Step:
        def function(x: Array, *weights: Array, **settings: Any) -> Output:
            for name, array in zip(step.weights, weights, strict=True):
                if self.batch and not is_finite(array):
                    self.trial.note_non_finite(self.batch - 1, f"{name} after its step")
            self.output, backward, gradient = step.function(x, *weights, **settings)
            if isinstance(self.output, np.ndarray) and not is_finite(self.output):
                self.trial.note_non_finite(self.batch, f"the output of {step.layer.name}")

            def observed(dy: Array, *out: Array) -> None:
                assert gradient
                gradient(dy, *out)
                for name, array in zip(step.weights, out, strict=True):
                    if not is_finite(array):
                        self.trial.note_non_finite(self.batch, f"the gradient of {name}")
                    if name not in self.trial.with_gradient and array.any():
                        self.trial.with_gradient.add(name)

            return self.output, backward, observed if gradient else None

        return replace(step, function=function)
