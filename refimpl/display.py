"""One rich rendering, shown in a terminal, as plain text and in a notebook."""

import io
from typing import Any

from refimpl.encoding import printable

_HTML = '<pre style="white-space:pre;overflow-x:auto;line-height:1.3">{code}</pre>'


class Displayed:
    """Reports define their own `__rich__`. Users' text goes in as `Text`, never as markup."""

    def __rich__(self) -> Any:
        from refimpl.summaries import SUMMARIES  # it loads rich, which is slow

        kind = next(kind for kind in type(self).__mro__ if kind.__name__ in SUMMARIES)
        return SUMMARIES[kind.__name__](self)

    def _recorded(self) -> Any:
        from rich.console import Console  # a tenth of a second that most programs never need

        console = Console(
            file=io.StringIO(),
            record=True,
            width=100,
            markup=False,
            emoji=False,
            force_jupyter=False,
        )
        console.print(self)
        return console

    def __str__(self) -> str:
        lines = self._recorded().export_text().splitlines()
        return printable("\n".join(line.rstrip() for line in lines).strip("\n"))

    def _repr_html_(self) -> str:
        return str(self._recorded().export_html(inline_styles=True, code_format=_HTML))
