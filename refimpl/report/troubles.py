"""What went wrong during a run, as a few sentences however long the run was."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from refimpl.backend import RoundResult
from refimpl.checking.findings import listing

_SENTENCES = {
    "rejected": "The server had no finite update, and kept its weights, in {rounds}.",
    "dropped": "Deltas that were not finite were dropped in {rounds}. They came from {clients}.",
    "empty": "There were no examples on {clients}, in {rounds}.",
}


class Troubles:
    def __init__(self) -> None:
        self.rounds: dict[str, list[int]] = defaultdict(list)
        self.clients: dict[str, dict[Hashable, None]] = defaultdict(dict)  # ordered sets

    def add(self, round: int, result: RoundResult) -> None:
        for kind in _SENTENCES:
            if getattr(result, kind):
                self.rounds[kind].append(round)
        self.clients["dropped"].update(dict.fromkeys(result.dropped))
        self.clients["empty"].update(dict.fromkeys(result.empty))

    def sentences(self) -> Iterator[str]:
        for kind, rounds in self.rounds.items():
            clients = _counted("client", [*self.clients[kind]])
            yield _SENTENCES[kind].format(rounds=_counted("round", [*rounds]), clients=clients)


def _counted(noun: str, names: list[Hashable]) -> str:
    return f"{noun}{'s' * (len(names) > 1)} {listing(names)}"
