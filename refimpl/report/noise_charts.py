"""The audit of a noisy aggregator: what was measured, beside what the recipe claims."""

import math

from refimpl.checking.check.noise import Measured, NoiseReport
from refimpl.report import charts
from refimpl.report.charts import Chart, Spec
from refimpl.report.page import Section

_HEADING = "Noise against its claim"


def noise_section(noise: NoiseReport | None) -> Section:
    if not noise:
        return Section(_HEADING)
    measured = [
        ("noise", "Noise multiplier", noise.multiplier),
        ("clip", "Clipping bound", noise.clip),
    ]
    shown = [_against_claim(name, title, each) for name, title, each in measured if each]
    return Section(_HEADING, shown, notes=list(noise.sentences()))


def _against_claim(name: str, title: str, measured: Measured) -> Chart:
    """An interval without an upper end has no best value, and runs to the chart's edge."""
    is_open = measured.high == math.inf
    edge = 1.25 * max(measured.claimed, measured.low if is_open else measured.high) or 1.0
    interval = [measured.low, 0.98 * edge if is_open else measured.high]
    ends = {"symbol": ["line-ns-open", "triangle-right" if is_open else "line-ns-open"], "size": 12}
    data = [
        _on_row(0, [measured.claimed], charts.INK, {"size": 11, "symbol": "diamond"}),
        _on_row(1, interval, charts.BLUE, ends),
        _on_row(1, [] if is_open else [measured.value], charts.BLUE, {"size": 9}),
    ]
    claim = {"type": "line", "x0": measured.claimed, "x1": measured.claimed, "y0": 0, "y1": 1}
    look = {"line": {"color": charts.INK, "width": 1, "dash": "dot"}, "yref": "paper"}
    layout = charts.layout(
        130,
        xaxis=charts.axis(range=[-0.02 * edge, edge], tickangle=0),
        yaxis=charts.named_axis("", ["claimed", "measured"], range=[1.6, -0.6], fixedrange=True),
        shapes=[claim | look],
        showlegend=False,
    )
    caption = "The bar is a 99.9% interval." + " These rounds give it no upper end." * is_open
    return Chart(name, title, caption, data, layout)


def _on_row(row: int, values: list[float], colour: str, marker: Spec) -> Spec:
    return {
        "type": "scatter",
        "x": charts.rounded(values),
        "y": [row] * len(values),
        "mode": "lines+markers",
        "line": {"color": colour, "width": 2},
        "marker": marker,
        "hoverinfo": "x",
    }
