"""Charts of one number a round: loss, accuracy and the learning rates."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from refimpl.report import charts
from refimpl.report.charts import Chart, Spec
from refimpl.report.incidents import spans

Curve = dict[int, float]  # by round
Curves = dict[str, dict[str, Curve]]  # by quantity, then by the name of the line

_SCORED = "Training scores each batch just before its step, on the client's own weights."
_TITLES = {
    "loss": ("Loss", _SCORED),
    "accuracy": ("Accuracy", _SCORED),
    "client_rate": ("Client learning rate", "The size of the clients' steps in each round."),
    "server_rate": ("Server learning rate", "At 1, plain SGD lands on the clients' average."),
}
_COLOURS = {
    "TFF": charts.ORANGE,
    "recorded": charts.GREEN,
    "used": charts.ORANGE,
    "test": charts.GREEN,
}
_USED = " “Used” is the rate with which a replay reproduces the recorded weights."
_TESTED = " The test scores the server's weights at the end of the round."


def new_curves() -> Curves:
    return {quantity: {} for quantity in _TITLES}


def plot(curves: Curves, line: str, round: int, values: Mapping[str, float | None]) -> None:
    """Adds those of the `values` that have a chart."""
    if values.get("num_examples") == 0:  # its loss of 0 would look like success
        values = {name: value for name, value in values.items() if name.endswith("rate")}
    for quantity, lines in curves.items():
        if (value := values.get(quantity)) is not None:
            lines.setdefault(line, {})[round] = float(value)


def curve_charts(
    curves: Curves,
    rounds: Collection[int],
    dropped: Collection[int] = (),
    rejected: Collection[int] = (),
) -> Iterator[Chart]:
    """A line breaks at any of the `rounds` that it lacks. Rounds in trouble are shaded."""
    bands = [
        *_band("clients dropped", {*dropped} - {*rejected}, charts.AMBER),
        *_band("round rejected", rejected, charts.RED),
    ]
    for quantity, (title, caption) in _TITLES.items():
        if lines := curves[quantity]:
            # Only some rounds are tested, so that line has no breaks.
            data = [_line(n, curve, () if n == "test" else rounds) for n, curve in lines.items()]
            is_rate = quantity.endswith("rate")
            shapes = [] if is_rate else bands
            scale = {"tickformat": ".0%"} if quantity == "accuracy" else {}
            layout = charts.layout(
                200 if is_rate else 280,
                xaxis=charts.round_axis([round for line in data for round in line["x"]]),
                yaxis=charts.axis(rangemode="tozero", **scale, hoverformat=".7~g"),
                hovermode="x unified",
                shapes=shapes,
                showlegend=bool(shapes) or list(lines) != ["training"],
            )
            if "test" in lines:
                caption += _TESTED + " At −1 are the start weights." * (-1 in lines["test"])
            if "used" in lines:
                caption += _USED
            yield Chart(quantity, title, caption, data, layout)


def _band(name: str, rounds: Collection[int], colour: str) -> Iterator[Spec]:
    """One shape for all the rounds, since plotly is slow with thousands of shapes."""
    if rounds:
        path = "".join(f"M{first - 0.5},0V1H{last + 0.5}V0Z" for first, last in spans(rounds))
        look = {"fillcolor": colour, "opacity": 0.2, "line": {"color": colour, "width": 1}}
        place = {"type": "path", "path": path, "yref": "paper", "layer": "below"}
        yield {"name": name, "showlegend": True, **place, **look}


def _line(name: str, curve: Curve, rounds: Collection[int]) -> Spec:
    """The other side of a comparison is dashed, so that two equal lines both show."""
    colour = _COLOURS.get(name, charts.BLUE)
    compared = name in ("TFF", "recorded", "used")
    x = sorted({*curve, *rounds})
    y = charts.rounded((curve.get(round, math.nan) for round in x), digits=9)
    marker: Spec = {"size": 10, "symbol": "circle-open"} if compared else {"size": 5}
    dotted = len(x) <= 30
    if not dotted and any(alone := _alone(y)):
        dotted = True
        marker = {"size": [5 * each for each in alone], "opacity": 1, "line": {"width": 0}}
    return {
        "type": "scatter",
        "name": name,
        "x": x,
        "y": y,
        "mode": "lines+markers" if dotted else "lines",
        "line": {
            "color": colour,
            "width": 2 if len(x) <= 200 else 1,
            "dash": "dash" if compared else "solid",
        },
        "marker": marker,
    }


def _alone(values: Sequence[float | None]) -> list[bool]:
    """Which values lie between two breaks, where a line alone would not show them."""
    known = [False, *(value is not None for value in values), False]
    return [known[k : k + 3] == [False, True, False] for k in range(len(values))]
