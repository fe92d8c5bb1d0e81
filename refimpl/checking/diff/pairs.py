"""What happened to each pair of arrays, judged in the light of all the others."""

from dataclasses import dataclass, field

from refimpl.checking.diff import freshness
from refimpl.checking.diff.entries import Entry
from refimpl.checking.diff.matching import Match
from refimpl.checking.diff.names import parse
from refimpl.checking.diff.pairing import Pairing
from refimpl.checking.diff.values import holds_everywhere, is_whole
from refimpl.descriptions.initializers import Constant


@dataclass(eq=False)
class Pair:
    expected: Entry
    observed: Entry
    match: Match | None
    effects: dict[str, str] = field(default_factory=dict)  # kind -> what happened

    @property
    def open(self) -> bool:
        """Whether the values differ in a way that nothing has explained yet."""
        return self.match is None and not self.effects.keys() - {"reordered", "non-finite"}

    @property
    def comparable(self) -> bool:
        return self.expected.array.shape == self.observed.array.shape

    @property
    def reset(self) -> bool:
        return self.open and self.comparable and freshness.is_reset(self.expected, self.observed)


def explain(pairing: Pairing) -> dict[int, Pair]:
    """The pairs by expected position, each with its effects."""
    pairs = {
        i: Pair(pairing.expected[i], pairing.observed[j], pairing.match(i, j))
        for i, j in sorted(pairing.partners.items())
    }
    ordered = list(pairs.values())
    _drop_coincidences(ordered)
    _mark_statistics(ordered)
    _mark_fresh(ordered)
    _mark_all_zero(ordered)
    for i in pairing.moved():
        pairs[i].effects["reordered"] = ""
    for pair in ordered:
        pair.effects |= pair.match.effects if pair.match else {}
        if pair.expected.non_finite or pair.observed.non_finite:
            pair.effects["non-finite"] = ""
    return pairs


def _drop_coincidences(pairs: list[Pair]) -> None:
    """A match that almost any pair would pass stands only if the other arrays bear it out."""
    matches = [pair.match for pair in pairs if pair.match]
    proved = [found.change for found in matches if found.change.telling]
    scalings = [found.change for found in matches if "scaled" in found.change.effects]
    cast = _is_cast(pairs) and any(pair.observed.constant is None for pair in pairs)
    for pair in pairs:
        if not pair.match or (change := pair.match.change).telling:
            continue
        if "scaled" in change.effects:
            alike = [other for other in scalings if other.scales_by(change.factor)]
            only_fault = len(matches) == len(pairs) and pair.expected.array.size * len(alike) > 1
            stands = only_fault or any(other.telling for other in alike)
        else:
            stands = cast or any(change.effects == other.effects for other in proved)
        if not stands:
            pair.match = None


def _is_cast(pairs: list[Pair]) -> bool:
    """Whether every array is what a trip through an integer type would leave."""
    return all(
        p.comparable and holds_everywhere(is_whole, p.expected.finite, p.observed.finite)
        for p in pairs
    )


def _mark_statistics(pairs: list[Pair]) -> None:
    """A mean of zeros and then a variance of ones, in a layer that was not reset as a whole."""
    for before, mean, variance in zip(pairs, pairs[1:], pairs[2:], strict=False):
        roles = [parse(pair.expected.label)[1] for pair in (mean, variance)]
        if roles == ["variance", "mean"]:
            mean, variance = variance, mean
        elif roles != ["mean", "variance"] and (any(roles) or before.expected.array.ndim != 1):
            continue
        if mean.expected.array.shape != variance.expected.array.shape or before.reset:
            continue
        for side in ("observed", "expected"):
            last, zeros, ones = (getattr(pair, side).constant for pair in (before, mean, variance))
            moved = last is None or (side == "observed" and not before.open)
            if (zeros, ones) == (0, 1) and moved and variance.open and variance.comparable:
                for pair in (mean, variance):
                    pair.effects |= {"statistics-left-behind": side} if pair.open else {}


def _mark_fresh(pairs: list[Pair]) -> None:
    fresh = [pair for pair in pairs if pair.reset]
    for pair, following in zip(pairs, [*pairs[1:], None], strict=True):
        if not pair.open or pair.reset or not pair.comparable or pair.expected.array.ndim < 2:
            continue
        bias = following if following and _is_bias(following) and following.open else None
        drawn = bias is not None and freshness.is_drawn(bias.expected, bias.observed)
        state = "kept" if bias is None else "reset" if bias.reset else "changed"
        if freshness.is_fresh_kernel(pair.expected, pair.observed, state):
            fresh += [pair, bias] if bias and drawn else [pair]
    arrived = any(pair.match and not _would_match_anyway(pair) for pair in pairs)
    unexplained = sum(pair.expected.array.size for pair in set(pairs) - set(fresh) if pair.open)
    if sum(pair.expected.array.size for pair in fresh) > unexplained:
        for pair in fresh:
            pair.effects["partial-load" if arrived else "reinitialized"] = ""


def _would_match_anyway(pair: Pair) -> bool:
    """A constant, or a bias that a seeded initializer drew, is the same in every new model."""
    entries = pair.expected, pair.observed
    seeded = _is_bias(pair) and pair.expected.array.size >= 10 and freshness.is_drawn(*entries)
    return seeded or freshness.is_reset(*entries)


def _is_bias(pair: Pair) -> bool:
    return pair.comparable and pair.expected.array.ndim == 1


def _mark_all_zero(pairs: list[Pair]) -> None:
    """Small weights cast to integers are all zero, and so are new variables: both are named."""
    lost = [pair for pair in pairs if "reinitialized" in pair.effects]
    starts = [p.expected.parameter.initializer if p.expected.parameter else None for p in lost]
    if not all(isinstance(start, Constant) for start in starts) and _is_cast(pairs):
        for pair in lost:
            pair.effects["precision-loss"] = "an integer type (or were never set: zeros hide which)"
