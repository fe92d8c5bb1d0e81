"""Tries the known mistakes, alone and together, and keeps only those that remove the gap."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from refimpl.checking.check.causes import clients, rates, server
from refimpl.checking.check.causes.fitting import Suspect
from refimpl.checking.check.run import Run
from refimpl.checking.findings import Cause
from refimpl.checking.judge import tolerances
from refimpl.checking.judge.attempt import Attempt, attempt
from refimpl.checking.judge.rounding import TIES, settle

# Where several fit equally, the earlier is named. Those that fit a number to the gap come last.
_SERVER_FITTED: list[Suspect] = [rates.server_rate_wrong, server.mean_scaled]
_ON_SERVER: list[Suspect] = [
    server.unweighted_mean,
    server.weighted_by_batches,
    server.one_client_wins,
    server.client_dropped,
    server.server_state_lost,
    *rates.SERVER_SCHEDULE,
    *_SERVER_FITTED,
]
_ON_CLIENTS: list[Suspect] = [*rates.CLIENT_SCHEDULE, *clients.KNOWN]
_CLIENTS_FITTED: list[Suspect] = [rates.client_rate_wrong, *clients.FITTED]

_FITTED = _SERVER_FITTED + _CLIENTS_FITTED
Suspects = tuple[Suspect, ...]

_AS_CLOSE = 2.0  # a gap within this multiple of the smallest may be the same but for rounding
_MOST_KEPT = 12  # each holds its clients' deltas


@dataclass(frozen=True)
class Explanation:
    replay: Attempt
    suspects: Suspects = ()
    causes: tuple[Cause, ...] = ()

    @property
    def complexity(self) -> tuple[int, int]:
        fitted = sum(it in _FITTED for it in self.suspects)
        return len(self.suspects), fitted

    def adding(self, suspect: Suspect, run: Run) -> "Explanation | None":
        base = self.replay
        if not (guess := suspect(base, run)):
            return None
        if any(cause.kind == guess.cause.kind for cause in self.causes):
            return None
        if suspect in _ON_SERVER:
            replay = replace(attempt(guess.variant, base.target, base.uploads), flips=base.flips)
        else:
            replay = attempt(guess.variant, base.target, list(guess.variant.uploads()))
        if base.distance(replay.result) == base.distance():  # this round hides that mistake
            return None
        return Explanation(replay, (*self.suspects, suspect), (*self.causes, guess.cause))


def explain(root: Attempt, run: Run) -> list[Explanation]:
    """All explanations that remove the gap equally well, the simplest first."""
    start = Explanation(root)
    for _ in range(2):
        known = _shortlist(root, _combinations(start, run))
        if found := confirm(root, known, run):
            return found
        fitted = _shortlist(root, _extended(start, _CLIENTS_FITTED, run))
        if found := confirm(root, fitted, run):
            return found
        # Several mistakes at once: go on from the guess that helps most.
        best = min(known + fitted, key=lambda it: _distance(root, it), default=start)
        if not _distance(root, best) < 0.9 * _distance(root, start):
            break
        # A number that was fitted before all else is known would only be in the way.
        certain = [suspect for suspect in best.suspects if suspect not in _FITTED]
        start = repeat(root, certain, run) or best
    return []


def repeat(root: Attempt, suspects: Sequence[Suspect], run: Run) -> Explanation | None:
    """An earlier round's explanation, applied to this one."""
    explanation = Explanation(root)
    for suspect in suspects:
        explanation = explanation.adding(suspect, run) or explanation
    return explanation if explanation.causes else None


def confirm(root: Attempt, candidates: Sequence[Explanation], run: Run) -> list[Explanation]:
    ordered = sorted(candidates, key=lambda it: it.complexity)
    nearest = min((_distance(root, it) for it in ordered), default=0.0)
    near = [it for it in ordered if it.replay.fits or _distance(root, it) <= _AS_CLOSE * nearest]
    hopeful = [it for it in near if it.replay.fits or _distance(root, it) < 0.9 * root.distance()]
    # Settling ties is dear, so of those that do not fit as they are, only the simplest get it.
    for candidate in [it for at, it in enumerate(hopeful) if at < 2 or it.replay.fits]:
        if best := _settled(root, candidate, run):
            rivals = (it for it in near if it is not candidate and _equals(it, candidate, best))
            return [best, *rivals]
    return []


def _settled(root: Attempt, candidate: Explanation, run: Run) -> Explanation | None:
    replay, doubt = settle(candidate.replay)
    last = candidate.suspects[-1]
    if not replay.fits and replay.flips and last in _SERVER_FITTED:
        # The number was fitted to the flips as well; now that they are known, fit it again.
        guess = last(replay, run)
        if guess:
            refitted = attempt(guess.variant, replay.target, replay.uploads)
            replay, doubt = settle(replace(refitted, flips=replay.flips))
    removed = replay.fits and not doubt
    # Ties, and optimizer states that are rebuilt from earlier rounds, can leave a little over.
    inexact = doubt == TIES or replay.variant.kept is not None
    nearly = inexact and root.distance(replay.result) < tolerances.LEFT_OVER * root.distance()
    return replace(candidate, replay=replay) if removed or nearly else None


def _equals(rival: Explanation, candidate: Explanation, best: Explanation) -> bool:
    apart = best.replay.in_allowances(
        rival.replay.result.state.weights, candidate.replay.result.state.weights
    )
    return len(rival.causes) == len(best.causes) and bool(abs(apart).max() <= 2)


def _combinations(start: Explanation, run: Run) -> Iterator[Explanation]:
    for single in _extended(start, _ON_SERVER + _ON_CLIENTS, run):
        yield single
        if not single.replay.fits and (last := single.suspects[-1]) not in _FITTED:
            yield from _extended(single, _SERVER_FITTED if last in _ON_SERVER else _ON_SERVER, run)


def _extended(start: Explanation, suspects: Iterable[Suspect], run: Run) -> Iterator[Explanation]:
    return filter(None, (start.adding(suspect, run) for suspect in suspects))


def _shortlist(root: Attempt, candidates: Iterable[Explanation]) -> list[Explanation]:
    kept: list[tuple[float, Explanation]] = []
    for candidate in candidates:
        kept.append((0.0 if candidate.replay.fits else _distance(root, candidate), candidate))
        if len(kept) > _MOST_KEPT:
            del kept[max(range(len(kept)), key=lambda i: (kept[i][0], kept[i][1].complexity, i))]
    return [candidate for _, candidate in kept]


def _distance(root: Attempt, explanation: Explanation) -> float:
    return root.distance(explanation.replay.result)
