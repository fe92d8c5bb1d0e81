"""Tables of exact figures, which need no pointer and no JavaScript."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from refimpl.report.curve_charts import Curves

PART = 100  # rows, at least, in each part of a long table
MAX_PARTS = 20

Columns = Mapping[str, Mapping[int, str]]  # by heading, then by round


class Row(NamedTuple):
    cells: Sequence[str]
    remark: str = ""


@dataclass(frozen=True)
class Table:
    name: str
    headings: Sequence[str]
    rows: Sequence[Row]
    caption: str = ""

    def parts(self) -> list[Sequence[Row]]:
        """Several parts start folded, so that a browser need not lay out thousands of rows."""
        size = PART * math.ceil(len(self.rows) / PART / MAX_PARTS)
        return [self.rows[start : start + size] for start in range(0, len(self.rows), size)]


def round_table(columns: Columns, remarks: Mapping[int, Sequence[str]]) -> Table | None:
    """Empty columns are left out."""
    columns = {heading: cells for heading, cells in columns.items() if cells}
    rows = [
        Row(
            [str(round) if round >= 0 else "start", *(c.get(round, "-") for c in columns.values())],
            "; ".join(remarks.get(round, ())),
        )
        for round in sorted({round for cells in columns.values() for round in cells})
    ]
    return Table("rounds", ["round", *columns], rows) if rows else None


def gap_columns(worst: Mapping[int, tuple[str, float, float]]) -> Columns:
    """From each round's worst tensor, its gap and its allowance."""
    return {
        heading: {round: format(tensor[index], style) for round, tensor in worst.items()}
        for index, (heading, style) in enumerate(
            [("worst tensor", ""), ("gap", ".1e"), ("allowance", ".1e")]
        )
    }


def curve_columns(curves: Curves) -> Columns:
    """Losses and accuracies have the headings and the digits that the terminal gives them."""
    columns = {}
    for line in curves["loss"] | curves["accuracy"]:
        for quantity in ("loss", "accuracy"):
            heading = f"{'train' if line == 'training' else line} {quantity}"
            curve = curves[quantity].get(line, {})
            columns[heading] = {round: _score(quantity, value) for round, value in curve.items()}
    for side in ("client", "server"):
        for line, curve in curves[f"{side}_rate"].items():
            heading = f"{side} rate" if line == "training" else f"{line} {side} rate"
            columns[heading] = {round: f"{value:.6g}" for round, value in curve.items()}
    return columns


def _score(quantity: str, value: float) -> str:
    if quantity == "accuracy":
        return f"{value:.1%}"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 else f"{value:.4g}"
