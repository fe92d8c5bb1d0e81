"""The chart of which classes each client holds."""

from collections import Counter
from collections.abc import Iterator, Mapping

from refimpl.report import charts
from refimpl.report.charts import Chart

MAX_CLIENTS = 40
MAX_CLASSES = 100

Labels = Mapping[str, Mapping[int, int]]  # client -> class -> examples


def label_charts(labels: Labels) -> Iterator[Chart]:
    totals = Counter[int]()
    for counts in labels.values():
        totals.update(counts)
    if not totals:
        return
    classes = sorted(name for name, _ in totals.most_common(MAX_CLASSES))
    shares = [
        [counts.get(name, 0) / (sum(counts.values()) or 1) for name in classes]
        for counts in labels.values()
    ]
    grid = {
        "type": "heatmap",
        "z": [charts.rounded(row, digits=3) for row in shares],
        "text": [[f"client {charts.label(k)}, class {name}" for name in classes] for k in labels],
        "hovertemplate": "%{text}: %{z:.0%}<extra></extra>",
        "colorscale": [(0, "#f4f6f9"), (0.35, "#7ba9e8"), (1, "#143f86")],
        "zmin": 0,
        "zmax": max(0.5, *map(max, shares)),  # or even clients would look skewed
        "colorbar": {"thickness": 10, "tickformat": ".0%", "outlinewidth": 0, "xpad": 4}
        | {"lenmode": "pixels", "len": 150, "y": 1, "yanchor": "top"},
        "xgap": 2 if len(classes) <= 20 else 0,
        "ygap": 2,
    }
    xaxis = charts.named_axis("class", classes)
    every = -(-len(classes) // 16)
    xaxis |= {key: xaxis[key][::every] for key in ("tickvals", "ticktext")}
    yaxis = charts.named_axis("client", list(labels), 16, autorange="reversed")
    layout = charts.layout(max(200, 70 + 18 * len(labels)), xaxis=xaxis, yaxis=yaxis)
    caption = "Each row is one client's examples. The less alike the rows, the more clients drift."
    if len(labels) == MAX_CLIENTS:
        caption += f" These are the first {MAX_CLIENTS} clients seen."
    if len(classes) < len(totals):
        caption += f" These are the commonest {len(classes)} of {len(totals):,} classes."
    yield Chart("labels", "Labels of each client", caption, [grid], layout, wide=True)
