"""What happened to each pair of arrays, where that takes the evidence of the other pairs too."""

from dataclasses import dataclass, field

from refimpl.checking.diff import initial_values, thresholds
from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.pairing import Pairing
from refimpl.checking.diff.transforms import Transform, holds_everywhere, is_whole
from refimpl.descriptions.initializers import Constant


@dataclass(eq=False)
class Pair:
    expected: Entry
    observed: Entry
    transform: Transform | None
    effects: dict[str, str] = field(default_factory=dict)  # kind -> what happened

    @property
    def unexplained(self) -> bool:
        """Whether the values differ in a way that nothing has explained yet."""
        return self.transform is None and self.effects.keys() <= {"reordered", "non-finite"}

    @property
    def same_shape(self) -> bool:
        return self.expected.array.shape == self.observed.array.shape

    @property
    def is_vector(self) -> bool:
        return self.same_shape and self.expected.array.ndim == 1

    @property
    def is_reset(self) -> bool:
        if not (self.unexplained and self.same_shape):
            return False
        return initial_values.is_reset(self.expected, self.observed)


def diagnose(pairing: Pairing) -> dict[int, Pair]:
    """The pairs by expected position, each with its effects."""
    pairs = {
        i: Pair(pairing.expected[i], pairing.observed[j], pairing.transform(i, j))
        for i, j in sorted(pairing.partners.items())
    }
    ordered = list(pairs.values())
    _drop_coincidences(ordered)
    _mark_statistics(ordered)
    _mark_initial_values(ordered)
    _mark_all_zero(ordered)
    for i in pairing.moved():
        pairs[i].effects["reordered"] = ""
    for pair in ordered:
        if pair.transform:
            pair.effects |= pair.transform.effects
        if pair.expected.non_finite or pair.observed.non_finite:
            pair.effects["non-finite"] = ""
    return pairs


def _drop_coincidences(pairs: list[Pair]) -> None:
    """A transform that almost any pair would pass stands only if the other arrays confirm it."""
    changes = [pair.transform.change for pair in pairs if pair.transform]
    proved = [change for change in changes if change.conclusive]
    scalings = [change for change in changes if "scaled" in change.effects]
    cast = _is_integer_cast(pairs) and any(pair.observed.constant is None for pair in pairs)
    for pair in pairs:
        if not pair.transform or (change := pair.transform.change).conclusive:
            continue
        if "scaled" in change.effects:
            alike = [other for other in scalings if other.scales_by(change.factor)]
            only_fault = len(changes) == len(pairs) and pair.expected.array.size * len(alike) > 1
            confirmed = only_fault or any(other.conclusive for other in alike)
        else:
            confirmed = cast or any(change.effects == other.effects for other in proved)
        if not confirmed:
            pair.transform = None


def _is_integer_cast(pairs: list[Pair]) -> bool:
    """Whether every array is what a trip through an integer type would leave."""
    return all(
        pair.same_shape and holds_everywhere(is_whole, pair.expected.finite, pair.observed.finite)
        for pair in pairs
    )


def _mark_statistics(pairs: list[Pair]) -> None:
    """A mean of zeros and then a variance of ones, in a layer that was not reset as a whole."""
    for previous, mean, variance in zip(pairs, pairs[1:], pairs[2:], strict=False):
        roles = [mean.expected.name.role, variance.expected.name.role]
        if roles == ["variance", "mean"]:
            mean, variance = variance, mean
        elif roles != ["mean", "variance"] and (any(roles) or previous.expected.array.ndim != 1):
            continue
        if mean.expected.array.shape != variance.expected.array.shape or previous.is_reset:
            continue
        for side in ("observed", "expected"):
            constants = [getattr(pair, side).constant for pair in (previous, mean, variance)]
            layer_is_set = constants[0] is None or (side == "observed" and not previous.unexplained)
            differs = variance.unexplained and variance.same_shape
            if constants[1:] == [0, 1] and layer_is_set and differs:
                for pair in (mean, variance):
                    if pair.unexplained:
                        pair.effects["statistics-left-behind"] = side


def _mark_initial_values(pairs: list[Pair]) -> None:
    """They are named only if they account for most of the values that are unexplained."""
    initial = [pair for pair in pairs if pair.is_reset]
    for pair, following in zip(pairs, [*pairs[1:], None], strict=False):
        is_kernel = pair.same_shape and pair.expected.array.ndim > 1
        if is_kernel and pair.unexplained and not pair.is_reset:
            initial += _initial_layer(pair, following)
    others = [pair for pair in set(pairs) - set(initial) if pair.unexplained]
    if _size(initial) > _size(others):
        some_arrived = any(pair.transform and not _is_in_any_new_model(pair) for pair in pairs)
        for pair in initial:
            pair.effects["partial-load" if some_arrived else "reinitialized"] = ""


def _initial_layer(kernel: Pair, following: Pair | None) -> list[Pair]:
    """The kernel if an initializer drew it, and then its bias too if one drew that."""
    bias = following if following and following.is_vector and following.unexplained else None
    state: initial_values.BiasState = "kept"
    if bias:
        state = "reset" if bias.is_reset else "changed"
    if not initial_values.is_initial_kernel(kernel.expected, kernel.observed, state):
        return []
    if bias and initial_values.is_drawn(bias.expected, bias.observed):
        return [kernel, bias]
    return [kernel]


def _size(pairs: list[Pair]) -> int:
    return sum(pair.expected.array.size for pair in pairs)


def _is_in_any_new_model(pair: Pair) -> bool:
    """A constant, or a bias that a seeded initializer drew, agrees without having been loaded."""
    is_long = pair.is_vector and pair.expected.array.size >= thresholds.MIN_VALUES_FOR_DRAWN_BIAS
    if is_long and initial_values.is_drawn(pair.expected, pair.observed):
        return True
    return initial_values.is_reset(pair.expected, pair.observed)


def _mark_all_zero(pairs: list[Pair]) -> None:
    """Small weights cast to integers are all zero, and so are new variables: both are named."""
    lost = [pair for pair in pairs if "reinitialized" in pair.effects]
    parameters = [pair.expected.parameter for pair in lost]
    start_constant = all(each and isinstance(each.initializer, Constant) for each in parameters)
    if not start_constant and _is_integer_cast(pairs):
        for pair in lost:
            pair.effects["precision-loss"] = "an integer type (or were never set: zeros hide which)"
