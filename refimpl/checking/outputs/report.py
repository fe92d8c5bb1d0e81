"""What `compare_outputs` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.checking.findings import Cause, Report
from refimpl.text import percentage, plural

_ROWS_SHOWN = 8


@dataclass(frozen=True)
class LayerGap:
    """One of the source's arrays. Gaps are shares of its largest value."""

    name: str
    layer: str | None  # the port's, if one is known to correspond
    agrees: bool
    gap: float
    allowance: float
    gap_after: float  # with the causes put right


@dataclass(frozen=True, repr=False)
class OutputsReport(Report):
    """The verdict is "same", "different", or "inconclusive" if the batch can show no fault."""

    verdict: str
    causes: tuple[Cause, ...]
    first_layer: str | None  # that differs: a name in `layers`, or without those one of the port's
    explained: bool  # the causes close the whole gap
    layers: tuple[LayerGap, ...]  # the last is the output
    notes: tuple[str, ...]

    passing = ("same",)

    def headline(self) -> str:
        if self.verdict == "inconclusive":
            return "the outputs agree, but on this batch a wrong port's could too."
        if self.ok:
            count = len(self.layers) - 1
            layers = f", and so do those of {plural(count, 'layer')}" if count else ""
            return f"the outputs agree to {self.layers[-1].gap:.1e} of their size{layers}."
        text = f"the outputs are off by {percentage(self.layers[-1].gap)}."
        text += f" The first layer that differs is {self.first_layer}." if self.first_layer else ""
        if not self.causes:
            return f"{text} No known setting closes the gap."
        reach = "the gap" if self.explained else "it for some layers only"
        return f"{text} Changing {plural(len(self.causes), 'setting')} closes {reach}."

    def details(self) -> Sequence[Any]:
        from rich.text import Text

        notes = [Text(note, "dim") for note in self.notes]
        return [self._table(), *notes] if self.verdict == "different" else notes

    def _table(self) -> Any:
        """The layers around the first that differs, and the output."""
        from rich.table import Column, Table
        from rich.text import Text

        titles = ["source", "port", "gap", "allowance", "gap after"]
        table = Table(*(Column(it, overflow="fold") for it in titles), box=None, pad_edge=False)
        *layers, output = self.layers
        first = next((at for at, row in enumerate(layers) if not row.agrees), len(layers))
        for row in [*layers[max(first - 2, 0) :][:_ROWS_SHOWN], output]:
            gaps = (f"{it:.1e}" for it in (row.gap, row.allowance, row.gap_after))
            cells = map(Text, [row.name, row.layer or "", *gaps])
            table.add_row(*cells, style="dim" if row.agrees else None)
        return table
