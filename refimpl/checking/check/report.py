"""The report of `check`, and how it reads."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from refimpl.checking.check.causes.fitting import same_number
from refimpl.checking.check.layer_gap import LayerGap
from refimpl.checking.check.noise import NoiseReport
from refimpl.checking.check.round_check import ClientShare, RoundCheck
from refimpl.checking.check.run import Half
from refimpl.checking.findings import Cause, Report
from refimpl.checking.judge.gaps import TensorGap
from refimpl.checking.judge.verdict import MASKS, NOISE, PASSING, Verdict
from refimpl.text import listing, percentage, plural

_ROWS = 12  # in each table; the report's fields hold all
_WHICH_HALF: dict[tuple[Half, ...], str] = {
    ("clients",): "The fault is on the clients.",
    ("server",): "The fault is in the server's half: the mean, or the step on it.",
    ("clients", "server"): "There are faults on the clients and on the server.",
    (): "The clients' uploads would show which half is at fault.",
}


@dataclass(frozen=True)
class Difference:
    """The first thing that differs."""

    round: int
    quantity: str  # "start weights", "client delta", "weights" or "recorded figures"
    tensor: str
    gap: float
    allowance: float
    client: Hashable | None = None
    layer: LayerGap | None = None
    # All that differs in that round, as far as the trace can tell.
    halves: tuple[Half, ...] = ()
    clients: tuple[Hashable, ...] = ()
    arrays: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, off: RoundCheck, quantity: str, gap: TensorGap, client: Hashable = None
    ) -> "Difference":
        first = cls(off.round, quantity, gap.name, gap.gap, gap.allowance, client)
        if quantity == "start weights":
            return first
        return replace(
            first,
            halves=tuple(half for half, verdict in off.halves.items() if verdict == "mismatch"),
            clients=tuple(each.client for each in off.clients if each.differs or _miscounted(each)),
            arrays=off.differing,
        )


def _miscounted(client: ClientShare) -> bool:
    return client.used is not None and not same_number(client.used, client.expected)


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """True for a match or a consistent run. `assert_ok()` fails a test with the whole report."""

    verdict: Verdict
    causes: tuple[Cause, ...]
    first: Difference | None
    rounds: tuple[RoundCheck, ...]
    notes: tuple[str, ...]
    unobserved: tuple[str, ...]
    halves: Mapping[Half, Verdict] = field(default_factory=dict)  # if the trace has uploads
    noise: NoiseReport | None = None  # if the recipe's aggregator draws any

    passing = PASSING

    def headline(self) -> str:
        verdicts = [f"{half.capitalize()}: {verdict}." for half, verdict in self.halves.items()]
        return " ".join([self._finding(), *verdicts])

    def _finding(self) -> str:
        count = plural(len(self.rounds), "round")
        if self.verdict == "match":
            return f"the reference reproduces {count}, with every weight within its allowance."
        if self.verdict == "consistent":
            return self._how_consistent(count)
        if not (first := self.first):
            return f"nothing in {count} moves the weights by more than rounding could."
        off = next(each for each in self.rounds if each.round == first.round)
        if self.verdict == "inconclusive":
            return f"round {first.round} varies too much to tell a right update from a wrong one."
        if first.quantity == "recorded figures":
            return f"round {first.round} is the first to differ: {off.differences[0]}."
        whose = "" if first.client is None else f" of client {first.client}"
        tensor = f"array {first.tensor}" if first.tensor.isdecimal() else first.tensor
        text = (
            f"round {first.round} is the first to differ, in the {first.quantity}{whose}: "
            f"{tensor} is off by {first.gap:.2g}, and {first.allowance:.2g} is allowed."
        )
        if first.quantity == "weights" and off.varies in (MASKS, NOISE):
            what = "Dropout's masks explain" if off.varies == MASKS else "the noise explains"
            text = (
                f"round {first.round} is the first to differ, by more than {what}: "
                f"{off.differences[0]}."
            )
        if first.layer:
            text += f" The live model first parts from the reference in the {first.layer.quantity}"
            text += f" of layer {first.layer.layer}, by {first.layer.gap:.2g}."
        if not self.halves and first.quantity != "start weights":
            text += f" {_WHICH_HALF[first.halves]}"
        if not self.causes:
            text += " No known cause removes the gap."
        return text

    def _how_consistent(self, count: str) -> str:
        tested = [each for each in self.rounds if each.varies]
        varies = "; and ".join(dict.fromkeys(str(each.varies) for each in tested))
        error = max(each.smallest_error or 0.0 for each in self.rounds if each.verdict in PASSING)
        text = (
            f"{len(tested)} of {count} cannot be replayed exactly, because of {varies}. Each "
            "passes the tests against that variation."
        )
        if error:
            text += f" They would very likely have caught an error of {percentage(error)} in the"
            with_noise = ", counting its noise" if self.noise and self.noise.multiplier else ""
            text += f" size of a round's update{with_noise}."
        if unclear := [each.round for each in self.rounds if each.verdict == "inconclusive"]:
            text += f" But round {listing(unclear)} varies too much to show a mistake of its own."
        return text

    def details(self) -> Sequence[Any]:
        reasons = dict.fromkeys(each.reason for each in self.rounds if each.reason)
        off = next((r for r in self.rounds if r.verdict == self.verdict and not self.ok), None)
        blocks = [
            _sentences("Why no conclusion", list(reasons)),
            _sentences("Noise", list(self.noise.sentences()) if self.noise else []),
            self._rounds_table(off),
            *(_tables_of(off) if off else ()),
            _sentences("Notes", self.notes),
            _sentences("Not observed", self.unobserved),
        ]
        return [block for block in blocks if block]

    def _rounds_table(self, off: RoundCheck | None) -> Any:
        start = max(0, min(self.rounds.index(off) - 2, len(self.rounds) - _ROWS)) if off else 0
        rows = (
            [
                each.round,
                each.verdict,
                *([w.name, w.gap, w.allowance] if (w := each.worst) else ["", None, None]),
                *(_rate(each, name) for name in ("client_rate", "server_rate")),
            ]
            for each in self.rounds[start:]
        )
        headers = [
            "round",
            "verdict",
            "worst tensor",
            "gap",
            "allowed",
            "client rate",
            "server rate",
        ]
        return _table(headers, rows)


def _rate(each: RoundCheck, name: str) -> str:
    if name not in each.used:
        return "?" if name in each.expected else ""
    used, expected = (f"{rates[name]:.6g}" for rates in (each.used, each.expected))
    return used if used == expected else f"{used}, not {expected}"


def _tables_of(off: RoundCheck) -> Iterator[Any]:
    tensors = sorted(off.tensors, key=lambda tensor: tensor.name not in off.differing)

    def remark(tensor: TensorGap) -> str:
        return "differs" if tensor.name in off.differing else "" if tensor.ok else "varies"

    yield _table(
        [f"round {off.round}", "update", "gap", "allowed", ""],
        ([t.name, t.update, t.gap, t.allowance, remark(t)] for t in tensors),
    )
    has_deltas = any(client.gap for client in off.clients)
    if has_deltas or any(client.used is not None for client in off.clients):
        headers = ["client", "examples", "batches", "share", "used", "delta"][: 5 + has_deltas]
        clients = sorted(off.clients, key=lambda it: (not it.differs, -_share_error(it)))
        yield _table(headers, (_client_row(client)[: len(headers)] for client in clients))


def _share_error(client: ClientShare) -> float:
    """Roughly, so that clients whose share is right keep their order."""
    used = client.expected if client.used is None else client.used
    return round(abs(used - client.expected) / (max(abs(used), client.expected) or 1), 1)


def _client_row(client: ClientShare) -> list[object]:
    used = "?" if client.used is None else f"{client.used:.4f}"
    delta = "?"
    if client.gap:
        delta = f"{client.gap.name} differs" if client.differs else "right"
    return [client.client, client.examples, client.batches, f"{client.expected:.4f}", used, delta]


def _table(headers: list[str], rows: Iterable[list[Any]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    def cell(value: Any) -> Text:
        return Text(
            f"{value:.1e}" if isinstance(value, float) else "" if value is None else str(value)
        )

    table = Table(box=None, pad_edge=False, caption_justify="left")
    rows = list(rows)
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for row in rows[:_ROWS]:
        table.add_row(*map(cell, row))
    if len(rows) > _ROWS:
        table.caption = f"and {len(rows) - _ROWS:,} more"
    return table if rows else None


def _sentences(title: str, sentences: Sequence[str]) -> Any:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    items = Table.grid(padding=(0, 1))
    for sentence in sentences:
        items.add_row("-", Text(sentence))
    return Group(Text(title, "bold"), items) if sentences else None
