"""The statistics to which an ensemble reduces a round's gap from its central replay.

Some ask how large the gap is in each tensor. The others ask how far it reaches along the
directions that bugs take: the update, the weights, and each client's delta.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from refimpl.backend import RoundResult
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.gaps import peak
from refimpl.checking.judge.observation import Observation, Quantity
from refimpl.checking.judge.perturbation import without_dropout
from refimpl.checking.judge.replay import Replay
from refimpl.checking.judge.variant import Variant
from refimpl.engine.fedavg import Upload, WeightedMean
from refimpl.weights import Array

Values = Mapping[Quantity, Array]
NO_DROPOUT = "as if Dropout were off"
WEIGHTING = "in how clients are weighted"


@dataclass(frozen=True)
class Statistic:
    name: str  # completes "the round differs ..."
    measure: Callable[[Values], float]  # of a gap
    floor: float  # what it may be off by, however little the members vary
    quantity: Quantity | None = None  # None if it spans all the trainable weights
    is_size: bool = False  # a size can only be too large; a direction, too small as well
    update: float = 0.0  # its value for the update itself, if it measures the update's length
    weighting: Hashable = None  # if it points towards a plain mean, its name in every round

    @property
    def of_weights(self) -> bool:
        return self.quantity is None or self.quantity.kind == "weights"


@dataclass(frozen=True)
class Statistics:
    """Those that suit one round. `samples` vary as members do, and show where they vary least."""

    centre: Replay
    samples: Sequence[Observation]
    masks: bool
    counted_alike: Sequence[RoundResult] = ()  # under masks: each sample, with a plain mean

    def __iter__(self) -> Iterator[Statistic]:
        for quantity in self.centre.allowances:
            yield from self._of_tensor(quantity)
        yield from self._of_all_weights()

    def _of_tensor(self, quantity: Quantity) -> Iterator[Statistic]:
        allowance = self._allowance(quantity)
        update = self._update([quantity])
        jump = self._jump(update[quantity])
        for size in (peak, _norm):
            measure = partial(_size, size, quantity)
            floor = size(allowance) + jump
            yield Statistic(f"in {quantity}", measure, floor, quantity, is_size=True)
        if quantity.kind == "metric":
            return
        yield from self._along_update(f"in the size of the update to {quantity}", update)
        if quantity in self._trainable:
            weights = {quantity: np.asarray(self.centre.start_of(quantity))}
            yield from self._along(f"along the weights of {quantity}", weights)

    def _of_all_weights(self) -> Iterator[Statistic]:
        variant = self.centre.variant
        yield from self._along_update("in the size of the update", self._update(self._trainable))
        if self.samples and not self.masks:
            yield from self._stretch_of_steadiest()
        counted = [upload for upload in self.centre.uploads if not upload.dropped]
        weighted = _mean(counted, variant.weight_of)
        if len(counted) > 1 and weighted is not None:
            for upload in counted:
                contrast = self._split(upload.delta - weighted)
                yield from self._along(f"in client {upload.client}'s share", contrast)
            yield from self._of_weighting()
        if self.masks and variant.layout.trainable >= tolerances.MANY_WEIGHTS:
            yield self._nearness_to_no_dropout()

    def _of_weighting(self) -> Iterator[Statistic]:
        if not self.masks:
            alike = counting_alike(self.centre.variant).finish(self.centre.uploads)
            yield from self._along(WEIGHTING, self._offset(alike))
            return
        # An adaptive server is far from linear, so the centre cannot stand in for the samples.
        pairs = list(zip(self.counted_alike, self.samples, strict=True))
        contrast = {
            q: np.mean([alike.state.weights[q.name] - own.values[q] for alike, own in pairs], 0)
            for q in self._trainable
        }
        parts = [contrast, *({quantity: part} for quantity, part in contrast.items())]
        plain = [statistic for part in parts for statistic in self._along(WEIGHTING, part)]
        for kind, tests in [("plain", plain), ("steadiest", self._along_each(WEIGHTING, contrast))]:
            yield from (replace(test, weighting=(kind, test.quantity)) for test in tests)

    def _along_update(self, name: str, update: Values) -> Iterator[Statistic]:
        learned = all(quantity in self._trainable for quantity in update)
        statistics = [*self._along(name, update)]
        if self.masks and learned and len(update) == 1:
            statistics += self._along_each(name, update)
        for statistic in statistics:
            yield replace(statistic, update=statistic.measure(update)) if learned else statistic
        if not self.masks and learned:
            yield from self._alignment(name, update)

    def _along_each(self, name: str, direction: Values) -> Iterator[Statistic]:
        """In each tensor by itself, and turned to where masks hide least."""
        for quantity, part in direction.items():
            steadiest = self._steadiest({quantity: part})
            # That favours weights that seldom move, and a rare mask can move one as far as any.
            centre = self.centre.expected.values[quantity]
            furthest = np.mean([peak(sample.values[quantity] - centre) for sample in self.samples])
            for statistic in self._along(name, steadiest):
                swing = furthest * peak(steadiest[quantity]) / _length(steadiest)
                yield replace(statistic, floor=max(statistic.floor, float(swing)))

    def _along(self, name: str, direction: Values) -> Iterator[Statistic]:
        """A gap's component along `direction`, unless that is zero."""
        if not 0 < (length := _length(direction)) < np.inf:
            return
        unit = {quantity: part / length for quantity, part in direction.items()}
        update = self._update(list(unit))
        # Errors in single weights are independent, but one in a setting scales the whole update.
        independent = _length({q: self._allowance(q) * part for q, part in unit.items()})
        variant = self.centre.variant
        common = max(tolerances.COMMON_ERROR[variant.recipe.model.dtype], variant.slack)
        jump = max(self._jump(update[q] * part) for q, part in unit.items())
        floor = independent + common * abs(_dot(unit, update)) + jump
        yield Statistic(name, partial(_dot, unit), floor, _only(unit))

    def _alignment(self, name: str, update: Values) -> Iterator[Statistic]:
        """A gap that is a copy of the update is no chance, however far chance can move a round."""
        length = _length(update)
        if sum(part.size for part in update.values()) < tolerances.MANY_WEIGHTS or not length:
            return
        allowed = _length({quantity: self._allowance(quantity) for quantity in update})

        def measure(gaps: Values) -> float:
            along = _dot(update, gaps) / length
            across = np.sqrt(max(_length({q: gaps[q] for q in update}) ** 2 - along**2, 0))
            return float(abs(along) / (across + allowed))

        yield Statistic(name, measure, tolerances.ALIGNMENT, _only(update), is_size=True)

    def _stretch_of_steadiest(self) -> Iterator[Statistic]:
        """The typical gap, as a share of the update, in the weights that rounding moves least.

        Even where ties change a third of the update, some weights hardly depend on them.
        """

        def joined(values: Values) -> Array:
            return np.concatenate([values[quantity].ravel() for quantity in self._trainable])

        centre = joined(self.centre.expected.values)
        update = joined(self._update(self._trainable))
        allowed = joined({quantity: self._allowance(quantity) for quantity in self._trainable})
        swing = np.max([abs(joined(sample.values) - centre) for sample in self.samples], axis=0)
        moved = np.flatnonzero(abs(update) > allowed)
        count = max(tolerances.MANY_WEIGHTS, int(tolerances.STEADIEST_SHARE * len(moved)))
        if len(moved) < count:
            return
        unsteadiness = (swing + allowed)[moved] / abs(update[moved])
        chosen = moved[np.argpartition(unsteadiness, count - 1)[:count]]

        def measure(gaps: Values) -> float:
            return float(np.median(joined(gaps)[chosen] / update[chosen]))

        floor = tolerances.STEADIEST_FLOOR + float(np.median(allowed[chosen] / abs(update[chosen])))
        yield Statistic("in the size of the update", measure, floor, update=1.0)

    def _nearness_to_no_dropout(self) -> Statistic:
        """A run that left Dropout off varies too little, which no other statistic would mind."""
        variant = self.centre.variant
        # An ExternalModel's Dropout cannot be turned off, so the mean over masks stands in.
        can_turn_off = bool(variant.recipe.model.layers)
        variant = without_dropout(variant)
        offset = self._offset(
            variant.finish(variant.uploads()) if can_turn_off else self.centre.result
        )
        allowed = _length({quantity: self._allowance(quantity) for quantity in offset})

        def measure(gaps: Values) -> float:
            nearness = 1 / (_length({q: gaps[q] - offset[q] for q in offset}) + allowed)
            return nearness if can_turn_off else nearness**2  # that mean is itself rough

        return Statistic(NO_DROPOUT, measure, 0.0, is_size=True)

    def _steadiest(self, direction: Values) -> Values:
        """The direction in which masks hide least of `direction`: covariance⁻¹ · direction.

        The covariance is each weight's own variance, and the few ways in which the samples vary
        together. That narrows a test two to four times where masks matter most.
        """
        ((quantity, wanted),) = direction.items()
        samples = np.array([sample.values[quantity].ravel() for sample in self.samples], float)
        deviations = samples - samples.mean(axis=0)
        variances = deviations.var(axis=0)
        if not variances.any() or not np.isfinite(variances).all():
            return direction
        typical = np.median(variances[variances > 0])
        scale = (variances + tolerances.VARIANCE_SHRINKAGE * typical) ** -0.5
        deviations *= scale
        products = deviations @ deviations.T
        ridge = tolerances.VARIANCE_SHRINKAGE * np.trace(products) / len(products)
        whitened = wanted.ravel() * scale
        shared = np.linalg.solve(products + ridge * np.eye(len(products)), deviations @ whitened)
        steadiest = (whitened - shared @ deviations) * scale
        return {quantity: (steadiest / peak(steadiest)).reshape(wanted.shape).astype(wanted.dtype)}

    def _jump(self, effects: Array) -> float:
        """An adaptive step is nearly a sign. A mask can reverse one that no member has reversed."""
        reverses = self.masks and self.centre.variant.recipe.adaptive
        return tolerances.REVERSAL * peak(effects) if reverses else 0.0

    def _allowance(self, quantity: Quantity) -> Array:
        centre = self.centre
        allowance = centre.allowances[quantity]
        if quantity.name == "accuracy" and centre.variant.recipe.model.dtype == "float32":
            # It moves by whole examples, and the one that turned need not turn in any member.
            cohort = centre.variant.cohort
            clients = cohort.values() if quantity.owner is None else [cohort[quantity.owner]]
            allowance += 1 / max(1, sum(len(y) for batches in clients for _, y in batches))
        return np.broadcast_to(allowance, centre.expected.values[quantity].shape)

    def _update(self, quantities: Sequence[Quantity]) -> Values:
        return {q: self.centre.expected.values[q] - self.centre.start_of(q) for q in quantities}

    def _offset(self, other: RoundResult) -> Values:
        weights = other.state.weights
        return {q: weights[q.name] - self.centre.expected.values[q] for q in self._trainable}

    def _split(self, vector: Array) -> Values:
        arrays = self.centre.variant.layout.views(vector)
        return {quantity: arrays[quantity.name] for quantity in self._trainable}

    @property
    def _trainable(self) -> list[Quantity]:
        parameters = self.centre.variant.recipe.model.with_role("trainable")
        return [Quantity("weights", parameter.name) for parameter in parameters]


def counting_alike(variant: Variant) -> Variant:
    return replace(variant, shares=dict.fromkeys(variant.cohort, 1.0))


def _norm(array: Array) -> float:
    return float(np.linalg.norm(array))


def _size(size: Callable[[Array], float], quantity: Quantity, gaps: Values) -> float:
    return size(gaps[quantity])


def _dot(direction: Values, gaps: Values) -> float:
    return sum(float(np.vdot(part, gaps[quantity])) for quantity, part in direction.items())


def _length(values: Values) -> float:
    return float(np.sqrt(sum(np.square(part, dtype=float).sum() for part in values.values())))


def _only(values: Values) -> Quantity | None:
    return next(iter(values)) if len(values) == 1 else None


def _mean(uploads: Sequence[Upload], weight_of: Callable[[Upload], float]) -> Array | None:
    mean = WeightedMean()
    for upload in uploads:
        mean.add(upload.delta, weight_of(upload))
    return mean.result()
