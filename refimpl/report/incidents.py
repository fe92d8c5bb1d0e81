"""What went wrong in a round and to whom, and how the page says it."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from refimpl.backend import RoundResult
from refimpl.text import plural

MAX_NAMED = 50  # clients in a round; the rest are counted
_SUMMARY_NAMES = 10
_SUMMARY_LINES = 6


@dataclass(frozen=True)
class Group:
    """Some clients of a round."""

    count: int
    names: tuple[str, ...]  # the first MAX_NAMED

    @classmethod
    def of(cls, clients: Sequence[Hashable]) -> "Group":
        return cls(len(clients), tuple(map(str, clients[:MAX_NAMED])))

    def named(self, limit: int) -> str:
        if self.count == 1:
            return f"client {self.names[0]}"
        more = f" and {self.count - limit:,} more" if self.count > limit else ""
        return f"{self.count:,} clients ({', '.join(self.names[:limit])}{more})"


@dataclass(frozen=True)
class Incident:
    dropped: Group
    empty: Group
    rejected: bool
    trained: bool  # whether any other client did

    @classmethod
    def of(cls, result: RoundResult) -> "Incident | None":
        if not (result.dropped or result.empty or result.rejected):
            return None
        trained = bool(result.metrics["num_examples"])
        return cls(Group.of(result.dropped), Group.of(result.empty), result.rejected, trained)

    def clauses(self, limit: int = MAX_NAMED) -> Iterator[str]:
        if self.dropped.count == 1:
            yield f"{self.dropped.named(limit)} was dropped, since its delta was not finite"
        elif self.dropped.count:
            who = ("" if self.trained or self.empty.count else "all ") + self.dropped.named(limit)
            yield f"{who} were dropped, since their deltas were not finite"
        if self.empty.count:
            yield f"{self.empty.named(limit)} had no examples"
        if self.rejected:
            yield "the server had no finite update, so it rejected the round and kept its weights"


def summarize(incidents: Mapping[int, Incident]) -> Iterator[str]:
    """A sentence for each incident, with all the rounds in which it was the same."""
    alike: dict[Incident, list[int]] = {}
    for round in sorted(incidents):
        alike.setdefault(incidents[round], []).append(round)
    for incident, rounds in list(alike.items())[:_SUMMARY_LINES]:
        yield f"In {_named(rounds)}, {'; '.join(incident.clauses(_SUMMARY_NAMES))}."
    if len(alike) > _SUMMARY_LINES:
        rejected = [round for round, incident in incidents.items() if incident.rejected]
        total = f"In all, {plural(len(incidents), 'round')} had such trouble"
        total += f", and the server rejected {_named(rejected)}" if rejected else ""
        yield f"{total}. The table of rounds has each."


def spans(rounds: Iterable[int]) -> list[tuple[int, int]]:
    """
    >>> spans([7, 1, 2, 3])
    [(1, 3), (7, 7)]
    """
    known = set(rounds)
    firsts = sorted(round for round in known if round - 1 not in known)
    lasts = sorted(round for round in known if round + 1 not in known)
    return list(zip(firsts, lasts, strict=True))


def _named(rounds: Sequence[int]) -> str:
    if len(rounds) == 1:
        return f"round {rounds[0]}"
    texts = [str(first) if first == last else f"{first}–{last}" for first, last in spans(rounds)]
    if len(texts) <= _SUMMARY_NAMES:
        return f"rounds {', '.join(texts)}"
    return f"{len(rounds):,} rounds ({', '.join(texts[:_SUMMARY_NAMES])}, …)"
