"""The page of a checked trace: the verdict and its causes, then the evidence."""

import math
import os
from collections.abc import Iterator, Sequence

from refimpl.checking.check.report import CheckReport
from refimpl.checking.check.round_check import ClientShare, RoundCheck
from refimpl.descriptions.recipes import Recipe, Server
from refimpl.report import charts
from refimpl.report.charts import MAX_BARS, Chart
from refimpl.report.curve_charts import Curves, curve_charts, new_curves, plot
from refimpl.report.gap_charts import gap_charts
from refimpl.report.incidents import MAX_NAMED, Group
from refimpl.report.names import label, short_names
from refimpl.report.noise_charts import noise_section
from refimpl.report.page import Page, Section, recipe_facts, verdict_counts
from refimpl.report.tables import PART, Columns, Row, Table, curve_columns, gap_columns, round_table
from refimpl.text import percentage

_USED = "“Used” is the multiple of each client's delta that best explains the recorded step."


def write_check_page(
    path: str | os.PathLike[str], report: CheckReport, recipe: Recipe | Server, *, title: str
) -> None:
    curves = new_curves()
    for each in report.rounds:
        sides = {"reference": each.expected, "recorded": each.recorded, "used": each.used}
        for line, values in sides.items():
            plot(curves, line, each.round, values)
    gaps = {
        each.round: {tensor.name: (tensor.gap, tensor.allowance) for tensor in each.tensors}
        for each in report.rounds
        if each.tensors
    }
    verdicts = {each.round: each.verdict for each in report.rounds}
    dropped = [each.round for each in report.rounds if each.dropped]
    sections = [
        noise_section(report.noise),
        Section("Gap between the recorded run and the reference", [*gap_charts(gaps, verdicts)]),
        *_clients(report),
        Section("Training", [*curve_charts(curves, verdicts, dropped)]),
        Section("Rounds", table=_round_table(report.rounds, curves)),
        Section("Not observed", notes=report.unobserved),
    ]
    reasons = dict.fromkeys(each.reason for each in report.rounds if each.reason)
    heading = title, report.verdict, report.headline(), report.causes, [*reasons, *report.notes]
    figures = verdict_counts(verdicts)
    Page(*heading, figures=figures, sections=sections, facts=recipe_facts(recipe)).write(path)


def _round_table(rounds: Sequence[RoundCheck], curves: Curves) -> Table | None:
    worst = {each.round: (w.name, w.gap, w.allowance) for each in rounds if (w := each.worst)}
    columns: Columns = {
        "verdict": {each.round: each.verdict for each in rounds},
        "smallest error caught": {
            each.round: percentage(each.smallest_error)
            for each in rounds
            if each.verdict == "consistent" and each.smallest_error
        },
        **gap_columns(worst),
        **curve_columns(curves),
    }
    return round_table(columns, {each.round: [*_remarks(each)] for each in rounds})


def _remarks(checked: RoundCheck) -> Iterator[str]:
    """Its causes, or else the worst difference. Lesser ones can name clients that did no wrong."""
    yield from dict.fromkeys(checked.kinds or checked.differences[:1])
    if checked.dropped:
        yield f"the reference dropped {Group.of(checked.dropped).named(MAX_NAMED)}"


def _clients(report: CheckReport) -> Iterator[Section]:
    """Those of the first round that differs, if they can be told apart."""
    first = report.first
    if not first or report.verdict != "mismatch" or first.quantity == "start weights":
        return
    clients = next(each.clients for each in report.rounds if each.round == first.round)
    has_shares = any(client.used is not None for client in clients)
    if has_shares or any(client.gap for client in clients):
        ranked = sorted(clients, key=_blame, reverse=True)
        shares = [_share_chart(ranked)] if has_shares else []
        yield Section(f"Clients of round {first.round}", shares, _client_table(ranked))


def _blame(client: ClientShare) -> tuple[float, float]:
    """How wrong its delta is, and then how far its share is off, beyond the noise of the fit."""
    excess = client.gap.excess if client.differs and client.gap else 0.0
    off = 0.0 if client.used is None else abs(client.used - client.expected)
    return excess, round(off, 6)


def _share_chart(ranked: Sequence[ClientShare]) -> Chart:
    clients = ranked[:MAX_BARS]
    expected = [client.expected for client in clients]
    used = [math.nan if client.used is None else client.used for client in clients]
    ids = [str(client.client) for client in clients]
    bar = {"type": "bar", "hovertext": [f"client {label(name)}" for name in ids]}
    data = [
        bar | {"name": name, "y": charts.rounded(shares), "marker": {"color": colour}}
        for name, shares, colour in [
            ("reference", expected, charts.BLUE),
            ("used", used, charts.ORANGE),
        ]
    ]
    names = short_names(ids)
    xaxis = charts.named_axis(
        charts.some_of(len(clients), len(ranked)),
        [names[name] for name in ids],
        marked=[k for k, client in enumerate(clients) if client.differs],
    )
    layout = charts.layout(300, xaxis=xaxis, yaxis=charts.axis())
    caption = f"{_USED} The clients that are furthest off come first."
    return Chart("shares", "Each client's share", caption, data, layout, wide=True)


def _client_table(ranked: Sequence[ClientShare]) -> Table:
    def row(client: ClientShare) -> Row:
        used = "-" if client.used is None else f"{client.used:.4g}"
        cells = [str(client.client), f"{client.expected:.4g}", used, f"{client.examples:,}"]
        if not (client.differs and (gap := client.gap)):
            return Row(cells)
        off = f"{gap.name} is off by {gap.gap:.2g}, and {gap.allowance:.2g} is allowed"
        return Row(cells, f"its delta differs: {off}")

    cut = f"These are the {PART} of {len(ranked):,} clients that are furthest off."
    headings = ["client", "reference share", "used share", "examples"]
    return Table("clients", headings, [*map(row, ranked[:PART])], cut * (len(ranked) > PART))
