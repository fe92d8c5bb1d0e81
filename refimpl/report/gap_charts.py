"""Charts of the gap between two runs, as a multiple of what rounding is allowed to cause."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from refimpl.report import charts
from refimpl.report.charts import Chart, Spec
from refimpl.weights import Array

Gaps = Mapping[int, Mapping[str, tuple[float, float]]]  # round -> tensor -> (gap, allowance)

MAX_TENSORS = 40
MAX_COLUMNS = 60
_DECADES = 6  # shown on each side of the allowance; the hover text has the true figures
_COLOURS = [(0, "#f1f6fd"), (0.5, "#5b93e0"), (0.5, "#f08a6c"), (1, charts.RED)]
_TICKS: Spec = {
    "tickvals": [-6, -3, 0, 3, 6],
    "ticktext": ["≤ 1e-6×", "0.001×", "1×", "1,000×", "≥ 1e6×"],
}


def gap_charts(gaps: Gaps) -> Iterator[Chart]:
    names = list(dict.fromkeys(name for tensors in gaps.values() for name in tensors))
    if not names:
        return
    rounds = sorted(gaps)
    unseen = (np.nan, np.nan)
    # [tensor, round, (gap, allowance)]
    pairs = np.array([[gaps[round].get(name, unseen) for round in rounds] for name in names])
    excess = _excess(pairs[..., 0], pairs[..., 1])
    yield _worst_of_each_round(names, rounds, pairs, excess)
    yield _each_tensor(names, rounds, pairs, excess)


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
    return f"{charts.label(name)}, round {round}<br>gap {pair[0]:.2g}, allowed {pair[1]:.2g}"


def _worst_of_each_round(
    names: Sequence[str], rounds: Sequence[int], pairs: Array, excess: Array
) -> Chart:
    worst = _shown(excess.max(axis=0))
    line = {
        "type": "scatter",
        "x": rounds,
        "y": worst.tolist(),
        "text": [_hover(names[t], rounds[r], pairs[t, r]) for r, t in enumerate(excess.argmax(0))],
        "hoverinfo": "text",
        "mode": "lines+markers",
        "line": {"color": "#b9c2cf", "width": 1},
        "marker": {
            "color": [charts.RED if each > 0 else charts.BLUE for each in worst],
            "size": 8 if len(rounds) <= 50 else 4,
        },
    }
    across = {"xref": "paper", "x0": 0, "x1": 1, "y0": 0}
    beyond = {"fillcolor": charts.RED, "opacity": 0.06, "line": {"width": 0}, "layer": "below"}
    note = {"xref": "paper", "x": 1, "y": 0, "yanchor": "bottom", "showarrow": False}
    layout = charts.layout(
        260,
        xaxis=charts.round_axis(rounds),
        yaxis=charts.axis(range=[-_DECADES - 0.6, _DECADES + 0.6], **_TICKS),
        shapes=[
            {"type": "rect", **across, "y1": _DECADES + 0.6, **beyond},
            {"type": "line", **across, "y1": 0, "line": {"color": charts.RED, "width": 1}},
        ],
        annotations=[{**note, "text": "allowance", "font": {"color": charts.RED}}],
    )
    caption = "The tensor that is nearest to its allowance, or furthest beyond it."
    return Chart("gap", "Worst gap of each round", caption, [line], layout)


def _each_tensor(names: Sequence[str], rounds: Sequence[int], pairs: Array, excess: Array) -> Chart:
    rows = sorted(np.argsort(-excess.max(axis=1), kind="stable")[:MAX_TENSORS])
    spans = np.array_split(np.arange(len(rounds)), min(len(rounds), MAX_COLUMNS))
    cells = [[(t, span[excess[t, span].argmax()]) for span in spans] for t in rows]
    grid = {
        "type": "heatmap",
        "x": [rounds[span[0]] - 0.5 for span in spans] + [rounds[-1] + 0.5],
        "z": [_shown(np.array([excess[cell] for cell in row])).tolist() for row in cells],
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
        yaxis=charts.named_axis("", [names[t] for t in rows], autorange="reversed"),
    )
    caption = "Blue is within the allowance and red beyond it; darker is larger."
    if len(rows) < len(names):
        caption += f" These are the worst {len(rows)} of {len(names)} tensors."
    if len(spans) < len(rounds):
        caption += " Each cell is the worst of several rounds."
    return Chart("tensors", "Gap of each tensor", caption, [grid], layout, wide=len(rows) > 14)
