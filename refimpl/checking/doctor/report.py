"""What `doctor` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refimpl.checking.findings import Cause, Report
from refimpl.text import listing


class Caution(Cause):
    """A warning: training will run in spite of it, and it may be intended."""


@dataclass(frozen=True, repr=False)
class DoctorReport(Report):
    """The verdict is "healthy", "warnings" (training will run) or "faulty"."""

    causes: tuple[Cause, ...]  # faults first
    examined: str
    notes: tuple[str, ...]  # what was assumed, and what could not be checked

    passing = ("healthy", "warnings")

    @property
    def faults(self) -> tuple[Cause, ...]:
        return tuple(cause for cause in self.causes if not isinstance(cause, Caution))

    @property
    def warnings(self) -> tuple[Cause, ...]:
        return tuple(cause for cause in self.causes if isinstance(cause, Caution))

    @property
    def verdict(self) -> str:  # type: ignore[override]
        if self.faults:
            return "faulty"
        return "warnings" if self.warnings else "healthy"

    def to_dict(self) -> dict[str, Any]:
        plain = {"verdict": self.verdict, **super().to_dict()}
        for cause, entry in zip(self.causes, plain["causes"], strict=True):
            entry["severity"] = "warning" if isinstance(cause, Caution) else "fault"
        return plain

    def headline(self) -> str:
        groups = [("Fix", self.faults), ("Consider", self.warnings)]
        advice = [f"{verb} {listing([c.kind for c in found])}." for verb, found in groups if found]
        return " ".join([f"examined {self.examined}.", *advice])

    def details(self) -> Sequence[Any]:
        from rich.text import Text

        return [Text("\n".join(self.notes), "dim")] if self.notes else []
