"""What every report shares: a verdict, named causes, and one way to show and assert them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

from refimpl.display import Displayed
from refimpl.text import listing


@dataclass(frozen=True)
class Cause:
    """One named fault: what was seen, how to put it right, and the arrays or clients it is in."""

    kind: str
    evidence: str
    fix: str
    where: tuple[str, ...] = ()


class Report(Displayed):
    """Subclasses are frozen dataclasses (with `repr=False`) that define `headline`.

    They add to the rendering with `details`, and name the verdicts that are good news in `passing`.
    """

    verdict: str
    causes: tuple[Cause, ...]
    passing: ClassVar[tuple[str, ...]]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    @property
    def ok(self) -> bool:
        return self.verdict in self.passing

    @property
    def kinds(self) -> list[str]:
        """Each cause's kind, once."""
        return list(dict.fromkeys(cause.kind for cause in self.causes))

    def assert_ok(self) -> None:
        """Fails a test with the whole report as its message."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok:
            raise AssertionError(str(self))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        return asdict(self)

    def headline(self) -> str:
        """One sentence, to follow the verdict."""
        raise NotImplementedError

    def details(self) -> Sequence[Any]:
        """Rich renderables, shown after the causes."""
        return ()

    def __bool__(self) -> bool:
        """So that `assert report` cannot pass on a failure."""
        return self.ok

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join([self.verdict, *self.kinds])}>"

    def __rich__(self) -> Any:
        from rich.console import Group
        from rich.text import Text

        style = "bold green" if self.ok else "bold red"
        parts = [Text.assemble((self.verdict.upper(), style), ": ", self.headline())]
        for block in [*map(_cause_block, self.causes), *self.details()]:
            parts += [Text(), block]
        return Group(*parts)


def _cause_block(cause: Cause) -> Any:
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    rows = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    rows.add_column(style="dim", no_wrap=True)
    rows.add_column(overflow="fold")
    for label, text in [("in", listing(cause.where)), ("seen", cause.evidence), ("fix", cause.fix)]:
        if text:
            rows.add_row(label, Text(text))
    return Group(Text(cause.kind, "bold yellow"), rows)
