"""Charts of the clients: their paths, their updates, and their labels."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from refimpl.report import charts
from refimpl.report.charts import MAX_BARS, PALETTE, Chart, Spec
from refimpl.report.names import label, short_names
from refimpl.report.round_detail import MAX_CLIENTS, ClientPath, Point, RoundDetail, by_interest

MAX_LABELLED = 40  # clients
MAX_CLASSES = 100
_MAX_NAMES = 12  # on the paths; of more clients, only the one that agrees least is named
_MAX_CLASS_NAMES = 50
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
_CHOSEN = (
    " Of more than {} clients, these are the ones that agree least and most, the largest, and "
    "the dropped."
)

Names = Mapping[str, str]  # each client's short name, which is the same in every chart


def client_charts(details: Sequence[RoundDetail], names: Names) -> Iterator[Chart]:
    def chart(
        name: str, title: str, caption: str, limit: int, draw: Callable[[RoundDetail, Names], Spec]
    ) -> Chart:
        frames = [{"name": str(detail.round), **draw(detail, names)} for detail in details]
        if any(detail.cohort_size > limit for detail in details):
            caption += _CHOSEN.format(limit)
        return Chart(name, title, caption, frames[0]["data"], frames[0]["layout"], frames)

    if details:
        yield chart("paths", "Away from the server and back", _PATHS, MAX_CLIENTS, _paths)
        yield chart("updates", "Size and agreement of the updates", _UPDATES, MAX_BARS, _updates)


def _paths(detail: RoundDetail, names: Names) -> Spec:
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
    data += [_ends(clients, [path[-1] for path in paths], names), _server(server)]
    points = [server, (0.0, 0.0), *(point for path in paths for point in path)]
    across, up = (_span(point[part] for point in points) for part in (0, 1))
    layout = charts.layout(
        420,
        xaxis=charts.axis("along the server's step", **charts.between(*across)),
        yaxis=charts.axis("off its line", **charts.between(*up)),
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


def _ends(clients: Sequence[ClientPath], ends: Sequence[Point], names: Names) -> Spec:
    few = len(clients) <= _MAX_NAMES
    named = by_interest(clients)[: None if few else 1]
    texts = [names[each.name] if k in named and each.size else "" for k, each in enumerate(clients)]
    middle = sum(_span([0.0, *(along for along, _ in ends)])) / 2

    def position(text: str, end: Point) -> str:
        """A long name leans towards the middle, so that the chart's edge does not cut it."""
        side = "center" if len(text) <= 6 else "left" if end[0] > middle else "right"
        return f"{'top' if end[1] >= 0 else 'bottom'} {side}"

    colours = [charts.INK if text and not few else _colour(k) for k, text in enumerate(texts)]
    return _points(ends) | {
        "mode": "markers+text",
        "marker": {"color": colours, "size": [10 if text else 6 for text in texts], "opacity": 1},
        "text": [label(text) for text in texts],
        "textposition": list(map(position, texts, ends)),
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


def _updates(detail: RoundDetail, names: Names) -> Spec:
    shown = sorted(by_interest(detail.clients)[:MAX_BARS])
    if detail.cohort_size > MAX_BARS:  # those without a bar first, then by rising agreement
        shown.sort(key=lambda k: np.nan_to_num(detail.clients[k].agreement, nan=-2))
    clients = [detail.clients[k] for k in shown]
    bar = {
        "type": "bar",
        "marker": {"color": [_colour(k) for k in shown]},
        "hovertext": [_hover(client) for client in clients],
        "hoverinfo": "text",
    }
    why_no_bar = {
        "text": ["" if c.size else "dropped" if c.dropped else "did not move" for c in clients],
        "textfont": {"color": [charts.RED if c.dropped else charts.FAINT for c in clients]},
        "textposition": "outside",
        "textangle": -90,
        "constraintext": "none",
    }
    sizes = [client.size for client in clients]
    agreements = [client.agreement if detail.step else math.nan for client in clients]
    lowest = -1.05 if any(agreement < 0 for agreement in agreements) else 0
    xaxis = charts.named_axis(
        charts.some_of(len(clients), detail.cohort_size),
        [names[client.name] for client in clients],
        marked=[k for k, client in enumerate(clients) if client.dropped],
        anchor="y2",
        **charts.between(-0.6, len(clients) - 0.4),
    )
    layout = charts.layout(
        420,
        xaxis=xaxis,
        yaxis=charts.axis("size", domain=[0.55, 1], **charts.between(0, _span([0.0, *sizes])[1])),
        yaxis2=charts.axis("agreement", domain=[0, 0.45], **charts.between(lowest, 1.05)),
        showlegend=False,
    )
    data = [
        bar | why_no_bar | {"y": charts.rounded(sizes)},
        bar | {"y": charts.rounded(agreements), "yaxis": "y2"},
    ]
    return {"data": data, "layout": layout}


def _colour(position: int) -> str:
    return PALETTE[position % len(PALETTE)]


def _hover(client: ClientPath) -> str:
    facts = f"size {client.size:.3g}, agreement {client.agreement:.2f}"
    if not client.size:
        facts = "dropped: its delta was not finite" if client.dropped else "did not move"
    return f"client {label(client.name)}<br>{facts}"


def label_charts(
    labels: Mapping[str, Mapping[int, int]], names: Names, class_names: Sequence[str]
) -> Iterator[Chart]:
    """`labels` has each client's count of each class. A class without a name keeps its number."""
    totals = Counter[int]()
    for counts in labels.values():
        totals.update(counts)
    if not totals:
        return
    classes = sorted(name for name, _ in totals.most_common(MAX_CLASSES))
    titles = [class_names[k] if 0 <= k < len(class_names) else str(k) for k in classes]
    shares = [
        [counts.get(name, 0) / (sum(counts.values()) or 1) for name in classes]
        for counts in labels.values()
    ]
    grid = {
        "type": "heatmap",
        "z": [charts.rounded(row, digits=3) for row in shares],
        "text": [[f"client {label(k)}, class {label(title)}" for title in titles] for k in labels],
        "hovertemplate": "%{text}: %{z:.0%}<extra></extra>",
        "colorscale": [(0, "#f4f6f9"), (0.35, "#7ba9e8"), (1, "#143f86")],
        "zmin": 0,
        "zmax": max(0.5, *map(max, shares)),  # or even clients would look skewed
        "colorbar": {"thickness": 8, "tickformat": ".0%", "outlinewidth": 0, "nticks": 4}
        | {"orientation": "h", "lenmode": "pixels", "len": 170, "y": 1, "ypad": 4}
        | {"x": 1, "xanchor": "right"},
        "xgap": 2 if len(classes) <= 20 else 0,
        "ygap": 2,
    }
    short = short_names(titles, 18)
    xaxis = charts.named_axis("class", [short[title] for title in titles])
    every = math.ceil(len(classes) / _MAX_CLASS_NAMES)
    xaxis |= {key: xaxis[key][::every] for key in ("tickvals", "ticktext")}
    yaxis = charts.named_axis("client", [names[client] for client in labels], autorange="reversed")
    upright = 6 * max(map(len, short.values()))  # room for the classes' names, if they must turn
    layout = charts.layout(max(200, 100 + 18 * len(labels)) + upright, xaxis=xaxis, yaxis=yaxis)
    caption = "Each row is one client's examples. The less alike the rows, the more clients drift."
    if len(labels) == MAX_LABELLED:
        caption += f" At most {MAX_LABELLED} are shown: those that stand out in the rounds above."
    if len(classes) < len(totals):
        caption += f" These are the commonest {len(classes)} of {len(totals):,} classes."
    yield Chart("labels", "Labels of each client", caption, [grid], layout, wide=True)
