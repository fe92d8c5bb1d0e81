"""Writes charts into one HTML file that needs nothing else, not even a network."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from refimpl.checking.findings import Cause
from refimpl.checking.judge.verdict import VERDICTS, Verdict
from refimpl.descriptions.aggregators import innermost
from refimpl.descriptions.conventions import Conventions
from refimpl.descriptions.model import Model
from refimpl.descriptions.recipes import Recipe, Server
from refimpl.extras import require
from refimpl.files.atomic import replacing
from refimpl.report.charts import Chart
from refimpl.report.tables import Table
from refimpl.summaries import short
from refimpl.text import listing, plural

MAX_LAYERS = 20

_MEANINGS = {
    "match": "A match passes: every value is within rounding of a replay.",
    "consistent": "A consistent run passes, but proves less than a match: an error can hide in "
    "its variation.",
    "inconclusive": "An inconclusive run does not pass: it was shown neither right nor wrong.",
    "mismatch": "A mismatch does not pass: something differs by more than rounding or the run's "
    "variation explains.",
}


@dataclass(frozen=True)
class Section:
    """One with nothing in it is left out."""

    heading: str
    charts: Sequence[Chart] = ()
    table: Table | None = None
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Page:
    """In the order in which it is read."""

    title: str
    verdict: str | None
    headline: str
    causes: Sequence[Cause] = ()
    notes: Sequence[str] = ()
    _: KW_ONLY
    figures: Mapping[str, str] = field(default_factory=dict)  # a few numbers, shown large
    sections: Sequence[Section] = ()
    facts: Mapping[str, object] = field(default_factory=dict)

    def write(self, path: str | os.PathLike[str]) -> None:
        jinja2 = require("jinja2", "report")
        templates = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "assets"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
        )
        templates.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
        charts = {
            chart.name: chart.frames or [{"data": chart.data, "layout": chart.layout}]
            for section in self.sections
            for chart in section.charts
        }
        plotly = require("plotly.offline", "report").get_plotlyjs()
        text = templates.get_template("page.html").render(
            page=self,
            charts=charts,
            plotly=plotly,
            listing=listing,
            plural=plural,
            meanings=_MEANINGS,
        )
        with replacing(path) as scratch:
            # A file's name may hold bytes that are not text.
            scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def verdict_counts(verdicts: Mapping[int, Verdict]) -> dict[str, str]:
    counts = Counter(verdicts.values())
    return {verdict: plural(counts[verdict], "round") for verdict in VERDICTS if counts[verdict]}


def recipe_facts(recipe: Recipe | Server) -> dict[str, str]:
    facts = {"Algorithm": type(recipe).__name__}
    if model := getattr(recipe, "model", None):
        facts["Model"] = f"{model.size:,} {model.dtype} weights"
    if isinstance(model, Model):
        facts["Model"] += f", on inputs of shape {model.input_shape}"
        facts["Layers"] = listing([short(layer) for layer in model.layers], MAX_LAYERS)
    for name in (each.name for each in dataclasses.fields(recipe)):
        if name != "model" and (value := getattr(recipe, name)) not in (None, Conventions()):
            text = value if isinstance(value, str) else short(value)
            facts[name.replace("_", " ").capitalize()] = text
    rule = innermost(recipe.aggregator)
    if callable(rule):  # the repr of a user's own rule could give away the seed of its noise
        name = getattr(rule, "__name__", type(rule).__name__)
        facts["Aggregator"] = facts["Aggregator"].replace(short(rule), name)
    return facts
