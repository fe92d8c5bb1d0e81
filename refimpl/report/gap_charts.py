"""Charts of the gap between two runs, as a multiple of what rounding is allowed to cause."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from refimpl.checking.judge.verdict import Verdict
from refimpl.report import charts
from refimpl.report.charts import Chart, Spec
from refimpl.report.names import label, short_names
from refimpl.weights import Array

Gaps = Mapping[int, Mapping[str, tuple[float, float]]]  # round -> tensor -> (gap, allowance)

MAX_TENSORS = 40
MAX_COLUMNS = 60
_DECADES = 6  # shown on each side of the allowance; the hover text has the true figures
# Blue below 0, red above it, and grey at 0 itself.
_COLOURS = [
    *[(0, "#f1f6fd"), (0.4996, "#5b93e0"), (0.4996, "#c3c6cc")],
    *[(0.5004, "#c3c6cc"), (0.5004, "#f08a6c"), (1, charts.RED)],
]
_MARKERS: dict[Verdict, Spec] = {
    "match": {"color": charts.BLUE, "symbol": "circle"},
    "consistent": {"color": charts.GREEN, "symbol": "square"},
    "inconclusive": {"color": charts.AMBER, "symbol": "diamond"},
    "mismatch": {"color": charts.RED, "symbol": "x"},
}
_TICKS: Spec = {
    "tickvals": [-6, -3, 0, 3, 6],
    "ticktext": ["≤ 1e-6×", "0.001×", "1×", "1,000×", "≥ 1e6×"],
}


def gap_charts(gaps: Gaps, verdicts: Mapping[int, Verdict]) -> Iterator[Chart]:
    """A gap beyond the allowance is not red in a round whose verdict is no mismatch."""
    names = list(dict.fromkeys(name for tensors in gaps.values() for name in tensors))
    if not names:
        return
    rounds = sorted(gaps)
    unseen = (np.nan, np.nan)
    # [tensor, round, (gap, allowance)]
    pairs = np.array([[gaps[round].get(name, unseen) for round in rounds] for name in names])
    excess = _excess(pairs[..., 0], pairs[..., 1])
    yield _worst_of_each_round(names, rounds, pairs, excess, verdicts)
    varies = np.array([verdicts.get(round, "mismatch") != "mismatch" for round in rounds])
    yield _each_tensor(names, rounds, pairs, np.where(varies & (excess > 0), 0, _shown(excess)))


def worst_tensor(tensors: Mapping[str, tuple[float, float]]) -> tuple[str, float, float]:
    """Its name, gap and allowance."""
    name = list(tensors)[_excess(*np.array([*tensors.values()], float).T).argmax()]
    return name, *tensors[name]


@np.errstate(all="ignore")
def _excess(gap: Array, allowance: Array) -> Array:
    """log₁₀(gap/allowance). What is not a number never passes."""
    decades = np.where(gap == 0, -np.inf, np.log10(gap / allowance))
    return np.nan_to_num(decades, nan=np.inf, posinf=np.inf, neginf=-np.inf)


def _shown(excess: Array) -> Array:
    """Clipped, and kept clear of 0, where the colour turns, on the side where it belongs."""
    size = np.clip(np.abs(excess), 0.01, _DECADES).round(2)
    return np.where(excess > 0, size, -size)


def _hover(name: str, round: int, pair: Array) -> str:
    return f"{label(name)}, round {round}<br>gap {pair[0]:.2g}, allowed {pair[1]:.2g}"


def _worst_of_each_round(
    names: Sequence[str],
    rounds: Sequence[int],
    pairs: Array,
    excess: Array,
    verdicts: Mapping[int, Verdict],
) -> Chart:
    worst = _shown(excess.max(axis=0)).tolist()
    line = {
        "type": "scatter",
        "x": rounds,
        "y": worst,
        "text": [_hover(names[t], rounds[r], pairs[t, r]) for r, t in enumerate(excess.argmax(0))],
        "hoverinfo": "text",
        "mode": "lines" if verdicts else "lines+markers",
        "line": {"color": "#b9c2cf", "width": 1},
        "showlegend": False,
    }
    data = [line]
    for verdict, marker in _MARKERS.items():  # the worst last, so that it is on top
        if own := [r for r, round in enumerate(rounds) if verdicts.get(round) == verdict]:
            points = {"x": [rounds[r] for r in own], "y": [worst[r] for r in own]}
            look = {"mode": "markers", "marker": marker | {"size": 9 if len(own) <= 50 else 4}}
            data.append({"type": "scatter", "name": verdict, "hoverinfo": "skip", **points, **look})
    across = {"xref": "paper", "x0": 0, "x1": 1, "y0": 0}
    beyond = {"fillcolor": charts.FAINT, "opacity": 0.06, "line": {"width": 0}, "layer": "below"}
    note = {"xref": "paper", "x": 1, "y": 0, "yanchor": "bottom", "showarrow": False}
    layout = charts.layout(
        260,
        xaxis=charts.round_axis(rounds),
        yaxis=charts.axis(range=[-_DECADES - 0.6, _DECADES + 0.6], **_TICKS),
        shapes=[
            {"type": "rect", **across, "y1": _DECADES + 0.6, **beyond},
            {"type": "line", **across, "y1": 0, "line": {"color": charts.INK, "width": 1}},
        ],
        annotations=[{**note, "text": "allowance", "font": {"color": charts.INK}}],
        showlegend=True,
    )
    caption = "The tensor that is nearest to its allowance, or furthest beyond it."
    if {"consistent", "inconclusive"} & {*verdicts.values()}:
        caption += " Where a run varies, statistical tests give the verdict, and not this gap."
    return Chart("gap", "Worst gap of each round", caption, data, layout)


def _each_tensor(names: Sequence[str], rounds: Sequence[int], pairs: Array, shades: Array) -> Chart:
    rows = sorted(np.argsort(-shades.max(axis=1), kind="stable")[:MAX_TENSORS])
    spans = np.array_split(np.arange(len(rounds)), min(len(rounds), MAX_COLUMNS))
    cells = [[(t, span[shades[t, span].argmax()]) for span in spans] for t in rows]
    short = short_names((names[t] for t in rows), 22)
    grid = {
        "type": "heatmap",
        "x": [rounds[span[0]] - 0.5 for span in spans] + [rounds[-1] + 0.5],
        "z": [[float(shades[cell]) for cell in row] for row in cells],
        "text": [[_hover(names[t], rounds[r], pairs[t, r]) for t, r in row] for row in cells],
        "hoverinfo": "text",
        "colorscale": _COLOURS,
        "zmin": -_DECADES,
        "zmax": _DECADES,
        "showscale": False,
        "xgap": 2 if len(spans) <= 30 else 0,
        "ygap": 2,
    }
    layout = charts.layout(
        max(260, 60 + 18 * len(rows)),
        xaxis=charts.round_axis(rounds, showgrid=False),
        yaxis=charts.named_axis("", list(short.values()), autorange="reversed"),
    )
    caption = "Blue is within the allowance and red beyond it; darker is larger."
    if (shades == 0).any():
        caption += " Grey is beyond it in a round that varies, and is no mismatch."
    if len(rows) < len(names):
        caption += f" These are the worst {len(rows)} of {len(names)} tensors."
    if len(spans) < len(rounds):
        caption += " Each cell is the worst of several rounds."
    return Chart("tensors", "Gap of each tensor", caption, [grid], layout, wide=len(rows) > 14)
