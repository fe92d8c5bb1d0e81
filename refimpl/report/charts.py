"""What all charts share: a record, colours and axes.

Figures are plain dicts in plotly's schema, so building them needs no plotly.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from refimpl.extras import require
from refimpl.report.names import label

MAX_BARS = 20  # more names would overlap on a phone

INK = "#1c2430"
FAINT = "#5b6675"
GRID = "#e8ebf0"
BLUE = "#2f6fd0"
ORANGE = "#e07b20"
GREEN = "#1f9470"
RED = "#c92f3c"
AMBER = "#d9a21b"
PALETTE = [
    *(BLUE, ORANGE, GREEN, "#c84f8f", "#7a5bc7"),
    *("#2aa3bd", "#b39a12", "#94613f", "#e05c54", "#6c7f99"),
]

Spec = dict[str, Any]


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    caption: str
    data: Sequence[Spec]
    layout: Spec
    frames: Sequence[Spec] = field(default_factory=list)  # one for each stop of the round slider
    wide: bool = False

    def to_plotly(self) -> Any:
        """The chart on its own: with its title, and its own slider if it has frames."""
        layout = self.layout | {"title": {"text": self.title, "x": 0.01, "y": 0.98}}
        layout |= {"template": "none", "margin": layout["margin"] | {"t": 70}}
        layout["height"] += 160 if self.frames else 60
        if self.frames:
            layout["sliders"] = [_slider([frame["name"] for frame in self.frames])]
        figure = require("plotly.graph_objects", "report").Figure
        return figure(data=self.data, layout=layout, frames=self.frames)


def _slider(rounds: Iterable[str]) -> Spec:
    jump = {"mode": "immediate", "frame": {"duration": 0}, "transition": {"duration": 0}}
    steps = [{"method": "animate", "label": name, "args": [[name], jump]} for name in rounds]
    return {"steps": steps, "currentvalue": {"prefix": "Round "}, "pad": {"t": 50}}


def layout(height: int = 280, **settings: Any) -> Spec:
    return {
        "height": height,
        "margin": {"l": 8, "r": 12, "t": 12, "b": 8},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": FAINT},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "hoverlabel": {"namelength": -1},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        **settings,
    }


def axis(title: str = "", **settings: Any) -> Spec:
    look = {"gridcolor": GRID, "zeroline": False, "automargin": True, "exponentformat": "e"}
    spacer = {"ticks": "outside", "ticklen": 4, "tickcolor": "white"}
    return {"title": {"text": title, "standoff": 8}, **look, **spacer, **settings}


def between(low: float, high: float) -> Spec:
    """An axis's limits in one frame.

    With `range` alone, a double-click would bring back the first frame's. Without it, a figure's
    own slider would leave the axis as it was.
    """
    limits = {"minallowed": low, "maxallowed": high}
    return {"range": [low, high], "autorange": True, "autorangeoptions": limits}


def round_axis(rounds: Sequence[int], **settings: Any) -> Spec:
    """Ticks at whole rounds only."""
    whole = {"dtick": 1} if max(rounds) - min(rounds) < 8 else {}
    return axis("round", tickformat="d", tickangle=0, **whole, **settings)


def named_axis(
    title: str, names: Sequence[str], marked: Collection[int] = (), **settings: Any
) -> Spec:
    """Names sit at positions 0, 1, … Those at the `marked` positions are red and bold."""
    texts = [
        f'<b style="color:{RED}">{label(name)}</b>' if index in marked else label(name)
        for index, name in enumerate(names)
    ]
    ticks = {"tickvals": list(range(len(names))), "ticktext": texts, "tickfont": {"size": 11}}
    return axis(title, showgrid=False, autotickangles=[0, 90], **ticks, **settings)


def some_of(shown: int, count: int) -> str:
    """The title of an axis of clients."""
    return "client" if shown == count else f"{shown} of {count:,} clients"


def rounded(values: Iterable[float], digits: int = 5) -> list[float | None]:
    """Short in JSON. What is not finite becomes a break in the line."""
    return [float(f"{value:.{digits}g}") if math.isfinite(value) else None for value in values]
