"""What a training loop keeps of each round, in order to plot it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from refimpl.backend import ClientUpdate, Cohort, Evaluation, RoundResult, State
from refimpl.checking.findings import Cause
from refimpl.descriptions.recipes import Recipe
from refimpl.errors import InputError, check_choice, check_kind
from refimpl.report.album import Album
from refimpl.report.charts import Chart
from refimpl.report.client_charts import client_charts
from refimpl.report.curve_charts import curve_charts, new_curves, plot
from refimpl.report.gap_charts import gap_charts
from refimpl.report.label_chart import label_charts
from refimpl.report.page import Page, recipe_facts
from refimpl.report.troubles import Troubles

_CALL = "The call is history.add(state before the round, cohort, result)."


class History:
    """A run's curves, and close-ups of a few rounds. It keeps no weights, deltas or examples.

    For a close-up, the NumPy engine trains the round's first clients again and is watched.
    Give `rounds`, the number to come, and no close-up is made only to be thinned out later.
    """

    def __init__(self, recipe: Recipe, *, rounds: int | None = None) -> None:
        self._recipe, self._album, self._curves = recipe, Album(recipe, rounds), new_curves()
        self._rounds = 0
        self._gaps: dict[int, dict[str, tuple[float, float]]] = {}
        self._troubles = Troubles()

    def add(
        self,
        state: State,
        cohort: Cohort,
        result: RoundResult,
        *,
        updates: Iterable[ClientUpdate] | None = None,
        tff: RoundResult | None = None,
        gaps: Mapping[str, tuple[float, float]] | None = None,
    ) -> None:
        """Files the round that took `state` to `result`. Pass `updates` if you edited them.

        In a comparison, `tff` is TFF's result, and `gaps` has each tensor's (gap, allowance).
        """
        round = check_kind("History.add(state)", state, (State,), _CALL).round
        if (
            check_kind("History.add(result)", result, (RoundResult,), _CALL).state.round
            != round + 1
        ):
            expected = f"the state before round {result.state.round - 1}"
            raise InputError("History.add", expected, f"that before round {round}", _CALL)
        self._album.offer(state, cohort, result, updates)
        self._rounds += 1
        for line, each in ({"NumPy": result, "TFF": tff} if tff else {"training": result}).items():
            rates = {"client_rate": each.client_learning_rate}
            plot(self._curves, line, round, rates | {"server_rate": each.server_learning_rate})
            if each.metrics["num_examples"]:  # or else the loss of 0 would look like success
                plot(self._curves, line, round, each.metrics)
        if gaps:
            self._gaps[round] = dict(gaps)
        self._troubles.add(round, result)

    def add_evaluation(self, state: State, evaluation: Evaluation) -> None:
        """Files the scores of `state`'s weights under the round that they enter."""
        hint = "The call is history.add_evaluation(state, backend.evaluate(state, cohort))."
        check_kind("History.add_evaluation(state)", state, (State,), hint)
        check_kind("History.add_evaluation(evaluation)", evaluation, (Evaluation,), hint)
        if evaluation.pooled["num_examples"]:
            plot(self._curves, "evaluation", state.round, evaluation.pooled)

    def figures(self) -> dict[str, Any]:
        """Each chart of the page as a plotly figure, by name."""
        charts = [chart for section in self._sections().values() for chart in section]
        return {chart.name: chart.to_plotly() for chart in charts}

    def show(self, *names: str) -> None:
        """Shows the named figures, or all of them, in a notebook."""
        figures = self.figures()
        for name in names or figures:
            figures[check_choice("History.show", name, figures)].show()

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        title: str = "A federated run",
        verdict: str | None = None,
        findings: Sequence[str] = (),
        causes: Sequence[Cause] = (),
        facts: Mapping[str, object] | None = None,
    ) -> None:
        """Writes one HTML file that works offline. The first of the `findings` is its headline."""
        check_choice("History.write(verdict)", verdict, [None, "match", "mismatch", "inconclusive"])
        ran = f"{self._rounds:,} round{'s' * (self._rounds != 1)} of {type(self._recipe).__name__}"
        headline, *notes = findings or [ran]
        notes += self._troubles.sentences()
        facts = {**(facts or {}), **recipe_facts(self._recipe)}
        heading = title, verdict, headline, causes, notes
        Page(*heading, figures=self._latest(), sections=self._sections(), facts=facts).write(path)

    def __repr__(self) -> str:
        return f"<History of {self._rounds:,} rounds: call .show() or .write('run.html')>"

    def _latest(self) -> dict[str, str]:
        return {
            f"{line} {quantity}, last": format(curve[max(curve)], style)
            for quantity, style in [("accuracy", ".1%"), ("loss", ".4g")]
            for line, curve in self._curves[quantity].items()
        }

    def _sections(self) -> dict[str, list[Chart]]:
        return {
            "Gap between the backends": [*gap_charts(self._gaps)],
            "Training": [*curve_charts(self._curves)],
            "Inside a round": [*client_charts(self._album.closeups)],
            "Data": [*label_charts(self._album.labels)],
        }
