"""The report of `check`, and how it reads."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.checking.check.layer_gap import LayerGap
from refimpl.checking.check.round_check import RoundCheck
from refimpl.checking.findings import Cause, Report
from refimpl.checking.judge.replay import Verdict

_ROWS = 12  # in each table; the report's fields hold all


@dataclass(frozen=True)
class Difference:
    """The first thing that differs."""

    round: int
    quantity: str  # "start weights", "client delta" or "weights"
    tensor: str
    gap: float
    allowance: float
    client: Hashable | None = None
    layer: LayerGap | None = None


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """True only for a match. In a test, `report.assert_ok()` fails with the whole report."""

    verdict: Verdict
    causes: tuple[Cause, ...]
    first: Difference | None
    rounds: tuple[RoundCheck, ...]
    notes: tuple[str, ...]
    unobserved: tuple[str, ...]

    passing = ("match",)

    def headline(self) -> str:
        count = f"{len(self.rounds)} round{'s' * (len(self.rounds) != 1)}"
        if self.ok:
            return f"the reference reproduces {count}, with every weight within its allowance."
        if not (first := self.first):
            return f"nothing in {count} moves the weights by more than rounding could."
        whose = "" if first.client is None else f" of client {first.client}"
        text = (
            f"round {first.round} is the first to differ, in the {first.quantity}{whose}: "
            f"{first.tensor} is off by {first.gap:.2g}, and {first.allowance:.2g} is allowed."
        )
        if first.layer:
            text += f" The live model first parts from the reference in the {first.layer.quantity}"
            text += f" of layer {first.layer.layer}, by {first.layer.gap:.2g}."
        if self.verdict == "mismatch" and not self.causes:
            text += " No known cause removes the gap."
        return text

    def details(self) -> Sequence[Any]:
        reasons = dict.fromkeys(each.reason for each in self.rounds if each.reason)
        off = next((each for each in self.rounds if each.verdict != "match"), None)
        blocks = [
            _sentences("Why no conclusion", list(reasons)),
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
    tensors = sorted(off.tensors, key=lambda tensor: tensor.ok)
    yield _table(
        [f"round {off.round}", "update", "gap", "allowed", ""],
        ([t.name, t.update, t.gap, t.allowance, "" if t.ok else "differs"] for t in tensors),
    )
    deltas = any(client.gap for client in off.clients)
    if deltas or any(client.used is not None for client in off.clients):
        rows = (
            [c.client, c.examples, c.batches, f"{c.expected:.4f}"]
            + ["?" if c.used is None else f"{c.used:.4f}"]
            + ["?" if not c.gap else "right" if c.gap.ok else f"{c.gap.name} differs"] * deltas
            for c in sorted(off.clients, key=lambda client: not client.gap or client.gap.ok)
        )
        yield _table(["client", "examples", "batches", "share", "used"] + ["delta"] * deltas, rows)


def _table(headers: list[str], rows: Iterable[list[Any]]) -> Any:
    from rich.table import Table
    from rich.text import Text

    def cell(value: Any) -> Text:
        return Text(
            f"{value:.1e}" if isinstance(value, float) else "" if value is None else str(value)
        )

    table, rows = Table(box=None, pad_edge=False, caption_justify="left"), list(rows)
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
