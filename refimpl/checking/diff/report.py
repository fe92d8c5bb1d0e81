"""What `diff` returns: a verdict for the whole and for each array, and the repaired weights."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from refimpl.checking.findings import Cause, Report
from refimpl.descriptions.shapes import Shape
from refimpl.layouts.table import TITLES
from refimpl.weights import Weights

_ROWS_SHOWN = 24


@dataclass(frozen=True)
class TensorDiff:
    """One array's verdict: "same", "rounding", "different", "missing" or "extra"."""

    verdict: str
    name: str | None = None
    shape: Shape | None = None
    observed_name: str | None = None
    observed_shape: Shape | None = None
    gap: float | None = None  # the largest between finite values, where the shapes agree
    kinds: tuple[str, ...] = ()
    unexplained: str = ""  # what is known of a difference that no cause reproduces


@dataclass(frozen=True, repr=False)
class DiffReport(Report):
    """The verdict is "same" (equal values), "rounding" (a few float32 ulps) or "different".

    Across layouts, "same" means correctly converted. It is "inconclusive" where that depends on
    something unknown, such as a layout; the notes say what.
    """

    verdict: str
    causes: tuple[Cause, ...]
    tensors: tuple[TensorDiff, ...]
    notes: tuple[str, ...]
    _repair: Callable[[], Weights] | None = field(compare=False)
    shapes_fit: bool = True  # whether each array has a partner of the shape that it should have
    conversion: tuple[str, str] | None = (
        None  # the source's layout and the result's, if they differ
    )

    passing = ("same", "rounding")

    @cached_property
    def repaired(self) -> Weights | None:
        """The observed values in the expected order, layout and scale; None if any is lost.

        Across layouts it is the correct conversion, with the result's names and order.
        """
        return self._repair() if self._repair else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "causes": [asdict(cause) for cause in self.causes],
            "tensors": [asdict(tensor) for tensor in self.tensors],
            "notes": list(self.notes),
            "conversion": self.conversion,
            "repairable": self._repair is not None,
        }

    def headline(self) -> str:
        arrays = "1 array" if len(self.tensors) == 1 else f"{len(self.tensors)} arrays"
        route = " to ".join(TITLES[layout] for layout in self.conversion or ())
        if self.verdict == "inconclusive":
            return "no fault was found, but there may be one that could not show."
        if self.verdict == "same" and route:
            return f"{arrays} correctly converted from {route}."
        if self.verdict == "same":
            return f"every value is equal, in {arrays}."
        if self.verdict == "rounding":
            gap = max(tensor.gap or 0.0 for tensor in self.tensors)
            return f"the largest gap, {gap:.1e}, is within a few float32 ulps."
        differing = sum(tensor.verdict not in self.passing for tensor in self.tensors)
        text = f"{differing} of {arrays}" + (f", converted from {route}." if route else ".")
        if unexplained := sum(bool(tensor.unexplained) for tensor in self.tensors):
            return f"{text} No known cause reproduces {unexplained} of them."
        remedy = "The right conversion is known." if route else "All of it can be undone."
        return f"{text} {remedy}" if self._repair else text

    def details(self) -> Sequence[Any]:
        from rich.text import Text

        notes = [Text(note, "dim") for note in self.notes]
        return notes if self.verdict in ("same", "inconclusive") else [self._table(), *notes]

    def _table(self) -> Any:
        from rich.table import Column, Table
        from rich.text import Text

        rows = list(self.tensors)
        if len(rows) > _ROWS_SHOWN:
            left_out = ["same"] if self.ok else self.passing
            rows = [row for row in rows if row.verdict not in left_out][:_ROWS_SHOWN]
        hidden = Counter(t.verdict for t in self.tensors) - Counter(row.verdict for row in rows)
        titles = ["expected", "observed", "largest gap", "verdict"]
        table = Table(
            *(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False
        )
        for row in rows:
            renamed = row.observed_name if row.observed_name != row.name else ""
            cells = [
                _labelled(row.name, row.shape),
                _labelled(renamed, row.observed_shape),
                _gap(row.gap),
                ", ".join(filter(None, [*row.kinds, row.unexplained])) or row.verdict,
            ]
            table.add_row(*map(Text, cells), style="dim" if row.verdict in self.passing else None)
        if hidden:
            table.add_row("…", "", "", ", ".join(f"{n} more {word}" for word, n in hidden.items()))
        return table


def _gap(gap: float | None) -> str:
    if gap is None:
        return ""
    return f"{gap:.1e}" if gap else "0"


def _labelled(name: str | None, shape: Shape | None) -> str:
    return "" if shape is None else f"{name} {'×'.join(map(str, shape)) or 'scalar'}".strip()
