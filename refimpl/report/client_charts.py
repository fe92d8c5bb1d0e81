"""Charts of the clients: their paths, their updates, and their labels."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from refimpl.report import charts
from refimpl.report.charts import PALETTE, Chart, Spec
from refimpl.report.round_detail import MAX_CLIENTS, ClientPath, Point, RoundDetail

MAX_LABELLED = 40  # clients
MAX_CLASSES = 100
_MAX_NAMES = 12  # more would overlap; hovering still names every client
_BREAK = (math.nan, math.nan)
_PATHS = (
    "Each client leaves the old server model step by step, and the new one draws them together. "
    "Both coordinates are exact distances in weight space. Clients go above and below in turn to "
    "make room, so two that look close need not be."
)
_UPDATES = (
    "Size is the length of a client's delta. Agreement is the cosine between its move and the "
    "server's: 1 is the same way, 0 unrelated, and below 0 against."
)


def client_charts(details: Sequence[RoundDetail]) -> Iterator[Chart]:
    def chart(name: str, title: str, caption: str, draw: Callable[[RoundDetail], Spec]) -> Chart:
        frames = [{"name": str(detail.round), **draw(detail)} for detail in details]
        return Chart(name, title, caption, frames[0]["data"], frames[0]["layout"], frames)

    if details:
        whole = all(detail.complete for detail in details)
        cut = "" if whole else f" Only a round's first {MAX_CLIENTS} clients are shown."
        yield chart("paths", "Away from the server and back", _PATHS + cut, _paths)
        yield chart("updates", "Size and agreement of the updates", _UPDATES + cut, _updates)


def _paths(detail: RoundDetail) -> Spec:
    clients = detail.clients
    server = (detail.step, 0.0)
    paths = [
        [(along, -off if index % 2 else off) for along, off in client.path]
        for index, client in enumerate(clients)
    ]
    few = len(clients) <= _MAX_NAMES
    back = [[path[-1], server] for path, each in zip(paths, clients, strict=True) if each.size]
    data = [_lines(back, mode="lines", line={"color": "#aab3c0", "width": 1, "dash": "dot"})]
    for index, colour in enumerate(PALETTE):  # one trace for a colour keeps the frames small
        look = {"line": {"color": colour, "width": 2 if few else 1}, "marker": {"size": 4}}
        mode = "lines+markers" if few else "lines"
        data.append(_lines(paths[index :: len(PALETTE)], mode=mode, **look))
    data += [_ends(clients, [path[-1] for path in paths], few), _server(server)]
    points = [server, (0.0, 0.0), *(point for path in paths for point in path)]
    across, up = (_span(point[part] for point in points) for part in (0, 1))
    layout = charts.layout(
        420,
        xaxis=charts.axis("along the server's step", range=across),
        yaxis=charts.axis("off its line", range=up),
        showlegend=False,
    )
    return {"data": data, "layout": layout}


def _span(values: Iterable[float]) -> list[float]:
    finite = [value for value in values if math.isfinite(value)]
    margin = 0.14 * (max(finite) - min(finite)) or 1.0
    return [min(finite) - margin, max(finite) + margin]


def _points(points: Sequence[Point]) -> Spec:
    x, y = (charts.rounded((point[part] for point in points), digits=4) for part in (0, 1))
    return {"type": "scatter", "x": x, "y": y}


def _lines(paths: Iterable[Sequence[Point]], **look: object) -> Spec:
    return _points([p for path in paths for p in (*path, _BREAK)]) | {"hoverinfo": "skip", **look}


def _ends(clients: Sequence[ClientPath], ends: Sequence[Point], named: bool) -> Spec:
    colours = _colours(clients)
    return _points(ends) | {
        "mode": "markers+text",
        "marker": {"color": colours, "size": 10 if named else 6},
        "text": [charts.label(each.name, 14) if named and each.size else "" for each in clients],
        "textposition": ["top center" if off >= 0 else "bottom center" for _, off in ends],
        "textfont": {"color": colours},
        "hovertext": [_hover(client) for client in clients],
        "hoverinfo": "text",
        "cliponaxis": False,
    }


def _server(end: Point) -> Spec:
    return _points([(0.0, 0.0), end]) | {
        "mode": "lines+markers+text",
        "line": {"color": charts.INK, "width": 3},
        "marker": {"color": ["white", charts.INK], "size": 12, "opacity": 1}
        | {"line": {"color": charts.INK, "width": 2}},
        "text": ["old", "new" if end[0] else "no step"],
        "textposition": ["middle left", "middle right"],
        "textfont": {"color": charts.INK, "size": 13},
        "hovertext": ["the server's model before", f"and after a step of {end[0]:.3g}"],
        "hoverinfo": "text",
        "cliponaxis": False,
    }


def _updates(detail: RoundDetail) -> Spec:
    clients = detail.clients
    bar = {
        "type": "bar",
        "marker": {"color": _colours(clients)},
        "hovertext": [_hover(client) for client in clients],
        "hoverinfo": "text",
    }
    sizes = [client.size for client in clients]
    agreements = [client.agreement if detail.step else math.nan for client in clients]
    names = [client.name for client in clients] if len(clients) <= 2 * _MAX_NAMES else []
    lowest = -1.05 if any(agreement < 0 for agreement in agreements) else 0
    layout = charts.layout(
        420,
        xaxis=charts.named_axis("client", names, 14, anchor="y2", range=[-0.6, len(clients) - 0.4]),
        yaxis=charts.axis("size", domain=[0.55, 1], range=[0, _span([0.0, *sizes])[1]]),
        yaxis2=charts.axis("agreement", domain=[0, 0.45], range=[lowest, 1.05]),
        showlegend=False,
    )
    data = [
        bar | {"y": charts.rounded(sizes)},
        bar | {"y": charts.rounded(agreements), "yaxis": "y2"},
    ]
    return {"data": data, "layout": layout}


def _colours(clients: Sequence[ClientPath]) -> list[str]:
    return [PALETTE[index % len(PALETTE)] for index in range(len(clients))]


def _hover(client: ClientPath) -> str:
    facts = f"size {client.size:.3g}, agreement {client.agreement:.2f}"
    if not client.size:
        facts = "dropped: its delta was not finite" if client.dropped else "did not move"
    return f"client {charts.label(client.name)}<br>{facts}"


def label_charts(labels: Mapping[str, Mapping[int, int]]) -> Iterator[Chart]:
    """`labels` has each client's count of each class."""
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
    every = math.ceil(len(classes) / 16)
    xaxis |= {key: xaxis[key][::every] for key in ("tickvals", "ticktext")}
    yaxis = charts.named_axis("client", list(labels), 16, autorange="reversed")
    layout = charts.layout(max(200, 70 + 18 * len(labels)), xaxis=xaxis, yaxis=yaxis)
    caption = "Each row is one client's examples. The less alike the rows, the more clients drift."
    if len(labels) == MAX_LABELLED:
        caption += f" These are the first {MAX_LABELLED} clients seen."
    if len(classes) < len(totals):
        caption += f" These are the commonest {len(classes)} of {len(totals):,} classes."
    yield Chart("labels", "Labels of each client", caption, [grid], layout, wide=True)
