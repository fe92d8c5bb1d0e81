"""Charts of one number a round: loss, accuracy and the learning rates."""

from collections.abc import Iterator, Mapping

from refimpl.report import charts
from refimpl.report.charts import Chart, Spec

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
    "evaluation": charts.GREEN,
}
_USED = " “Used” is the rate with which a replay reproduces the recorded weights."
_EVALUATED = " The evaluation at n scores the server's weights after n rounds."


def new_curves() -> Curves:
    return {quantity: {} for quantity in _TITLES}


def plot(curves: Curves, line: str, round: int, values: Mapping[str, float | None]) -> None:
    """Adds those of the `values` that have a chart."""
    for quantity, lines in curves.items():
        if (value := values.get(quantity)) is not None:
            lines.setdefault(line, {})[round] = float(value)


def curve_charts(curves: Curves) -> Iterator[Chart]:
    for quantity, (title, caption) in _TITLES.items():
        if lines := curves[quantity]:
            data = [_line(name, curve) for name, curve in lines.items()]
            rounds = [round for curve in lines.values() for round in curve]
            scale = {"tickformat": ".0%"} if quantity == "accuracy" else {}
            layout = charts.layout(
                200 if quantity.endswith("rate") else 280,
                xaxis=charts.round_axis(rounds),
                yaxis=charts.axis(rangemode="tozero", **scale, hoverformat=".7~g"),
                hovermode="x unified",
                showlegend=list(lines) != ["training"],
            )
            if "evaluation" in lines:
                caption += _EVALUATED
            if "used" in lines:
                caption += _USED
            yield Chart(quantity, title, caption, data, layout)


def _line(name: str, curve: Curve) -> Spec:
    """The other side of a comparison is dashed, so that two equal lines both show."""
    colour = _COLOURS.get(name, charts.BLUE)
    compared = name in ("TFF", "recorded", "used")
    marker = {"size": 10, "symbol": "circle-open"} if compared else {"size": 5}
    rounds = sorted(curve)
    return {
        "type": "scatter",
        "name": name,
        "x": rounds,
        "y": charts.rounded((curve[round] for round in rounds), digits=9),
        "mode": "lines+markers" if len(rounds) <= 30 else "lines",
        "line": {
            "color": colour,
            "width": 2 if len(rounds) <= 200 else 1,
            "dash": "dash" if compared else "solid",
        },
        "marker": marker,
    }
