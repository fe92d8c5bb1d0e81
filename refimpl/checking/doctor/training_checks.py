"""Faults that show when some clients train: errors, overflow, and gradients that are lost."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from functools import partial

import numpy as np

from refimpl.backend import Batch
from refimpl.checking.doctor import thresholds
from refimpl.checking.doctor.data_checks import count_rows
from refimpl.checking.doctor.model_checks import is_kernel
from refimpl.checking.doctor.model_under_test import LayeredModel, ModelUnderTest
from refimpl.checking.doctor.report import Caution
from refimpl.checking.findings import Cause
from refimpl.descriptions.losses import BinaryCrossentropy, SparseCategoricalCrossentropy
from refimpl.weights import Array


class TrialTraining:
    """Trains one client at a time, and keeps only what the report needs."""

    def __init__(self, model: ModelUnderTest) -> None:
        self.model = model
        self.clients = 0
        self.with_gradient: set[str] = set()
        # The rest is of the clients that trained to the end.
        self._examples = 0  # each step of a sequence counts as one
        self._clipped: dict[Hashable, int] = {}  # how many examples, where there are any
        self._first_batches: list[Batch] = []

    def check_client(self, client: Hashable, batches: Sequence[Batch]) -> Iterator[Cause]:
        positions = [index for index, batch in enumerate(batches) if count_rows(batch)]
        filled = [batches[index] for index in positions]
        trial = self.model.train(filled)
        self.clients += 1
        self.with_gradient |= trial.with_gradient
        if trial.error:
            fix = "Check this client's labels and shapes against the model; TFF fails the round."
            evidence = f"The model raised: {trial.error}"
            if trial.error_batch is not None:
                place = f"client {client!r}, batch {positions[trial.error_batch]}"
                evidence = f"First at {place}: {trial.error}"
            yield Cause("forward-pass-fails", evidence, trial.error_fix or fix)
            return
        if trial.first_non_finite:
            index, place = trial.first_non_finite
            evidence = f"First at client {client!r}, batch {positions[index]}, in {place}."
            fix = "Lower the client rate, scale the inputs, or clip gradients."
            if not (index or place.endswith("step") or isinstance(self.model, LayeredModel)):
                fix = "No step came before it. Look for an overflow, log(0) or 0/0 in the model."
            yield Cause("non-finite", evidence, fix)
            return

        self._first_batches += filled[: thresholds.SECOND_TRIAL_STEPS - len(self._first_batches)]
        if not isinstance(self.model, LayeredModel):
            return

        predictions = self.model.predict(filled[0][0])
        if predictions is not None and not np.isfinite(predictions).all():
            evidence = "Training is finite, but in inference mode the model predicts NaN or Inf."
            fix = "Check the arrays that only inference uses, such as BatchNorm's statistics."
            yield Cause("non-finite", evidence, fix)

        self._examples += sum(math.prod(output.shape[:-1]) for output in trial.outputs)
        labels = [y for _, y in filled]
        if clipped := sum(map(partial(_count_clipped, self.model), trial.outputs, labels)):
            self._clipped[client] = clipped

    def check_gradients(self) -> Iterator[Cause]:
        """What all the clients' trials show together."""
        if self._clipped:
            yield self._clipped_gradient()
        if not self._first_batches or not self._without_gradient():
            return
        repeated = itertools.cycle(self._first_batches)
        second_trial = list(itertools.islice(repeated, thresholds.SECOND_TRIAL_STEPS))
        self.with_gradient |= self.model.train(second_trial).with_gradient
        if names := self._without_gradient():
            evidence = "In every step tried, the loss gave these a gradient of exactly zero."
            fix = (
                "Fix any other fault first. Then look, from the last of them on, for ReLUs that "
                "are never positive, saturated outputs, or a normalization over a single value."
            )
            if not isinstance(self.model, LayeredModel):
                fix = (
                    "Look for arrays that the loss never reaches, kernels that start at zero, and "
                    "ReLUs that are never positive. Give None for an array that is not trained."
                )
            is_all = len(names) == len(self.model.trainable)
            severity = Cause if is_all or self._has_kernel(names) else Caution
            yield severity("no-gradient", evidence, fix, tuple(names))

    def _without_gradient(self) -> list[str]:
        """Of known layers, only if a kernel is among them: a bias before a BatchNorm has none."""
        names = [name for name in self.model.trainable.names if name not in self.with_gradient]
        return names if self._has_kernel(names) or not isinstance(self.model, LayeredModel) else []

    def _has_kernel(self, names: Sequence[str]) -> bool:
        return any(is_kernel(name, self.model.trainable[name]) for name in names)

    def _clipped_gradient(self) -> Cause:
        clipped = sum(self._clipped.values())
        evidence = (
            f"For {clipped:,} of {self._examples:,} examples the right label had a probability "
            f"below {thresholds.PROBABILITY_CLIP:g}. TFF clips it, so they give no gradient; "
            "plain Keras would learn from them."
        )
        fix = (
            "End the model in logits and use from_logits=True. Check the inputs' scale and the "
            "learning rate."
        )
        severity = Cause if clipped > thresholds.MAX_CLIPPED_SHARE * self._examples else Caution
        clients = tuple(f"client {client!r}" for client in self._clipped)
        return severity("clipped-gradient", evidence, fix, clients)


def _count_clipped(model: LayeredModel, probabilities: Array, labels: Array) -> int:
    """How many examples give their right label a probability that the loss clips."""
    loss = model.loss
    if loss is None or not loss.has_accuracy:
        return 0
    if loss.from_logits or not model.final_activations:
        return 0
    probabilities = probabilities.reshape(-1, probabilities.shape[-1])
    y = labels.reshape(len(probabilities), -1)
    if isinstance(loss, SparseCategoricalCrossentropy):
        y = (y == np.arange(probabilities.shape[1])) & (y != loss.ignore_class)
    clipped = (probabilities < thresholds.PROBABILITY_CLIP) & (y > thresholds.POSITIVE_LABEL)
    if isinstance(loss, BinaryCrossentropy):
        number = probabilities.dtype.type  # the upper bound is rounded as the loss rounds it
        highest = number(1) - number(thresholds.PROBABILITY_CLIP)
        clipped |= (probabilities > highest) & (y < thresholds.POSITIVE_LABEL)
    return int(clipped.any(axis=1).sum())
