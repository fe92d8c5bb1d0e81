"""Faults that show when some clients train: errors, overflow, and gradients that are lost."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from refimpl.backend import Batch
from refimpl.checking.doctor import thresholds
from refimpl.checking.doctor.model_checks import is_kernel
from refimpl.checking.doctor.model_under_test import ModelUnderTest
from refimpl.checking.doctor.report import Caution
from refimpl.checking.findings import Cause
from refimpl.descriptions.losses import (
    BinaryCrossentropy,
    MeanSquaredError,
    SparseCategoricalCrossentropy,
)
from refimpl.weights import Array


class TrialTraining:
    """Trains one client at a time, and keeps only what the report needs."""

    def __init__(self, model: ModelUnderTest) -> None:
        self.model = model
        self.clients = 0
        self.with_gradient: set[str] = set()
        # The rest is of the clients that trained to the end.
        self._examples = 0
        self._clipped: dict[Hashable, int] = {}  # how many examples, where there are any
        self._first_batches: list[Batch] = []

    def check_client(self, client: Hashable, batches: Sequence[Batch]) -> Iterator[Cause]:
        positions = [index for index, (x, _) in enumerate(batches) if len(x)]
        filled = [batches[index] for index in positions]
        trial = self.model.train(filled)
        self.clients += 1
        self.with_gradient |= trial.with_gradient
        if trial.error:
            fix = "Check this client's labels and shapes against the model; TFF fails the round."
            yield Cause("forward-pass-fails", f"The model raised: {trial.error}", fix)
            return
        if trial.first_non_finite:
            index, place = trial.first_non_finite
            evidence = f"First at client {client!r}, batch {positions[index]}, in {place}."
            fix = "Lower the client rate, scale the inputs, or clip gradients."
            yield Cause("non-finite", evidence, fix)
            return

        predictions = self.model.predict(filled[0][0])
        if predictions is not None and not np.isfinite(predictions).all():
            evidence = "Training is finite, but in inference mode the model predicts NaN or Inf."
            fix = "Check the arrays that only inference uses, such as BatchNorm's statistics."
            yield Cause("non-finite", evidence, fix)

        self._first_batches += filled[: thresholds.SECOND_TRIAL_STEPS - len(self._first_batches)]
        self._examples += sum(len(x) for x, _ in filled)
        labels = [y for _, y in filled]
        if clipped := sum(map(self._count_clipped, trial.outputs, labels)):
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
            yield Cause("no-gradient", evidence, fix, tuple(names))

    def _without_gradient(self) -> list[str]:
        """Empty unless a kernel is among them: a bias before a BatchNorm rightly has none."""
        weights = self.model.trainable
        names = [name for name in weights.names if name not in self.with_gradient]
        return names if any(is_kernel(name, weights[name]) for name in names) else []

    def _count_clipped(self, probabilities: Array, labels: Array) -> int:
        """How many examples give their right label a probability that the loss clips."""
        loss = self.model.loss
        if loss is None or isinstance(loss, MeanSquaredError):
            return 0
        if loss.from_logits or not self.model.final_activations:
            return 0
        y = labels.reshape(len(probabilities), -1)
        if isinstance(loss, SparseCategoricalCrossentropy):
            y = y == np.arange(probabilities.shape[1])
        clipped = (probabilities < thresholds.PROBABILITY_CLIP) & (y > thresholds.POSITIVE_LABEL)
        if isinstance(loss, BinaryCrossentropy):
            number = probabilities.dtype.type  # the upper bound is rounded as the loss rounds it
            highest = number(1) - number(thresholds.PROBABILITY_CLIP)
            clipped |= (probabilities > highest) & (y < thresholds.POSITIVE_LABEL)
        return int(clipped.any(axis=1).sum())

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
