"""Whether rounding alone explains a gap, found by doing to the reference what rounding can do."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from refimpl.checking.judge import tolerances
from refimpl.checking.judge.attempt import Attempt
from refimpl.checking.judge.comparison import is_adaptive, worst_of
from refimpl.checking.judge.ties import Tie, Watcher

_PATIENCE = 40  # flips in a row that may fail to help, and as many more as there are clients
_MANY = 50  # values; among fewer, any gap can lie along the update by chance
_HOPELESS = 100  # a gap this many times its allowance after a first shake needs no second

TIES = (
    "The reference meets ReLU or pooling ties that rounding can turn, and the gap is like theirs, "
    "but turning them did not close it. Run both sides in float64 to settle it."
)
SWAMPED = (
    "This round is so sensitive that rounding alone changes every tensor's update. Lower the "
    "learning rate or the number of local steps, or run both sides in float64."
)


def settle(first: Attempt) -> tuple[Attempt, str | None]:
    """The closest that rounding brings the replay and, if that proves nothing, the reason."""
    if first.fits or not np.isfinite(first.distance()):
        return first, None
    search = _Search(first)
    adaptive = is_adaptive(first.variant.recipe.client_optimizer)
    for remedy in (search.shake, search.flip) if adaptive else (search.flip, search.shake):
        remedy()
    if search.best.fits:
        return search.best, SWAMPED if search.swamped() else None
    if search.may_be_ties():
        return search.best, TIES
    # In a large gap some flips help by chance, and would only be in the way of finding its cause.
    by_chance = search.share_left() > 0.5
    return replace(search.first, noise=search.best.noise) if by_chance else search.best, None


class _Search:
    def __init__(self, first: Attempt) -> None:
        watcher = Watcher(first.flips)
        self.first = self.best = replace(first, uploads=list(first.variant.uploads(watcher)))
        self.ties: dict[Hashable, list[Tie]] = watcher.found
        self.step = float(np.finfo(first.variant.recipe.model.dtype).eps)
        self.largest_flip = 0.0  # as a share of the update, so that it outlasts a wider allowance

    def shake(self) -> None:
        """Ties are held as they are, so that only smooth errors widen the allowance."""
        if self.best.target.strict and self.best.variant.recipe.model.dtype == "float64":
            return
        held = [*self.best.flips, *(tie for ties in self.ties.values() for tie in ties)]
        for seed in range(tolerances.SHAKES):
            if self.best.fits or (seed and worst_of(self.best.gaps).excess > _HOPELESS):
                return
            self.best = self.best.widened(self.best.variant.uploads(Watcher(held, seed)))

    def flip(self) -> None:
        """Turns the likeliest ties one at a time, and keeps each turn that narrows the gap."""
        tried: set[tuple[object, ...]] = set()
        while not self.best.fits:
            best, distance = self.best, self.best.distance()
            length = float(np.linalg.norm(best.update)) or 1.0
            untried = [tie for tie in self._ranked() if _place(tie) not in tried]
            for count, tie in enumerate(untried[: _PATIENCE + len(self.ties)]):
                if count >= 8 and distance > max(0.2, 20 * self.largest_flip) * length:
                    return
                tried.add(_place(tie))
                turned, found = self._turn(tie)
                effect = best.in_allowances(turned.result.state.weights, best.result.state.weights)
                size = float(np.linalg.norm(effect))
                self.largest_flip = max(self.largest_flip, size / length)
                # A true flip is all in the gap; by chance, a large gap holds any multiple of it.
                if np.abs(effect).max() > 0.1 and 0.6 < best.residual() @ effect / size**2 < 4:
                    tried -= {_place(it) for it in best.flips if it not in turned.flips}
                    self.best, self.ties = turned, self.ties | found
                    break
            else:
                return

    def _turn(self, tie: Tie) -> tuple[Attempt, dict[Hashable, list[Tie]]]:
        """Flips that were found further on in the same client may only be this one's echoes."""
        known = self.best.flips
        earlier = tuple(it for it in known if it.client != tie.client or it.call <= tie.call)
        trials = [self._with((*flips, tie.flipped())) for flips in dict.fromkeys([earlier, known])]
        return min(trials, key=lambda trial: trial[0].distance())

    def _with(self, flips: tuple[Tie, ...]) -> tuple[Attempt, dict[Hashable, list[Tie]]]:
        best, variant, tie = self.best, self.best.variant, flips[-1]
        watcher = Watcher(flips)
        if variant.coupled:
            uploads = list(variant.uploads(watcher))
        else:
            again = variant.upload(tie.client, watcher)
            uploads = [again if u.client == tie.client else u for u in best.uploads]
        turned = replace(best, result=variant.finish(uploads), uploads=uploads, flips=flips)
        return turned, watcher.found

    def _ranked(self) -> list[Tie]:
        """By turns: one with much gradient in a channel that holds the gap, and the closest."""
        residual = self.best.variant.broadcast.layout.unpack(np.abs(self.best.residual()))
        channels = {name: r.reshape(-1, r.shape[-1]).max(axis=0) for name, r in residual.items()}
        # A flip higher up spreads over all channels, which says nothing about any one of them.
        channels = {name: gaps / (1 + np.median(gaps)) for name, gaps in channels.items()}

        def promise(tie: Tie) -> float:
            gaps = channels[tie.source or residual.names[0]]
            return (
                float(gaps[tie.channel % len(gaps)]) ** 2
                * tie.stake**0.5
                / (tie.margin + self.step)
            )

        ties = [tie for client in self.best.variant.cohort for tie in self.ties[client]]
        # A flip too small to show in its own channel can set off a large one in a later batch.
        pairs = zip(
            sorted(ties, key=promise, reverse=True),
            sorted(ties, key=lambda tie: tie.margin),
            strict=True,
        )
        return list(dict.fromkeys(tie for pair in pairs for tie in pair))

    def may_be_ties(self) -> bool:
        best = self.best
        reach = tolerances.FLIP_MULTIPLE * self.largest_flip * np.linalg.norm(best.update)
        if best.distance() > reach or self._along_the_update():
            return False
        narrowed = self.share_left() <= 1 - tolerances.FLIPS_EXPLAIN
        return (narrowed and any(map(self._is_close, best.flips))) or self._shaped_like_a_flip()

    def share_left(self) -> float:
        """Of the gap's square, after the flips."""
        return (self.best.distance() / self.best.distance(self.first.result)) ** 2

    def _is_close(self, tie: Tie) -> bool:
        return tie.margin <= tolerances.TIE_STEPS * self.step

    def _shaped_like_a_flip(self) -> bool:
        """A flip moves the whole of its own channel, and hardly the model's last layer."""
        best, recipe = self.best, self.best.variant.recipe
        residual = best.variant.broadcast.layout.unpack(np.abs(best.residual()))
        last = recipe.model.with_role("trainable")[-1].name.rpartition("/")[0]
        if any(not gap.ok for gap in best.gaps if gap.name.rpartition("/")[0] == last):
            return False
        ties = [tie for each in self.ties.values() for tie in each]
        able = {tie.client for tie in ties if self._is_close(tie)}  # to set off any of their others
        own = (
            residual[tie.source][..., tie.channel % residual[tie.source].shape[-1]]
            for tie in ties
            if tie.source and tie.client in able
        )
        largest = max(gaps.max() for gaps in residual)
        return any(np.count_nonzero(gaps > largest / 4) > 2 for gaps in own)

    def _along_the_update(self) -> bool:
        """A wrong rate stretches most of a tensor's update alike, which no flip does."""
        best, layout = self.best, self.best.variant.broadcast.layout
        for gaps, update in zip(*map(layout.unpack, (best.residual(), best.update)), strict=True):
            stretch = gaps[abs(update) > 1] / update[abs(update) > 1]
            if stretch.size >= _MANY:
                limit = tolerances.ALONG_THE_UPDATE * np.median(abs(stretch))
                if abs(np.median(stretch)) > max(limit, tolerances.DELTA_SHARE):
                    return True
        return False

    def swamped(self) -> bool:
        trainable = {p.name for p in self.best.variant.recipe.model.with_role("trainable")}
        return self.best.noise != self.first.noise and all(
            np.median(self.best.allowance[gap.name]) > tolerances.SWAMPED * gap.update
            for gap in self.best.gaps
            if gap.name in trainable
        )


def _place(tie: Tie) -> tuple[object, ...]:
    return tie.client, tie.call, tie.position, frozenset(zip(*tie.cells, strict=True))
