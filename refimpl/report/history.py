"""What a training loop keeps of each round, in order to plot it."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

from refimpl.backend import ClientUpdate, Cohort, Evaluation, RoundResult, State
from refimpl.checking.check.noise import NoiseReport
from refimpl.checking.findings import Cause
from refimpl.checking.judge.verdict import VERDICTS, Verdict
from refimpl.descriptions.aggregators import GaussianDP, innermost
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.errors import InputError, brief, check_choice, check_count, check_kind
from refimpl.report.client_charts import MAX_LABELLED, client_charts, label_charts
from refimpl.report.curve_charts import Curves, curve_charts, new_curves, plot
from refimpl.report.gap_charts import gap_charts, worst_tensor
from refimpl.report.incidents import Incident, summarize
from refimpl.report.names import short_names
from refimpl.report.noise_charts import noise_section
from refimpl.report.page import Page, Section, recipe_facts, verdict_counts
from refimpl.report.round_detail import RoundDetail, by_interest, in_turn, replay_round
from refimpl.report.tables import Table, curve_columns, gap_columns, round_table
from refimpl.text import plural

# Rounds that are shown in detail: evenly spread ones, and the first with a dropped client or a
# rejected step. Each is trained a second time, so the limits keep a long run's page cheap.
MAX_SPREAD = 24
MAX_FAILED = 4

_CALL = "The call is history.add(state before the round, cohort, result)."
_NOT_PRIVATE = "The noise does not protect this page: its figures come from the data without any."


@dataclass
class Record:
    """All that a history holds. It is plain data, so that a checkpoint can hold it too.

    Everything is filed by round, so a round that is run again after a stop counts once.
    """

    curves: Curves = field(default_factory=new_curves)
    gaps: dict[int, dict[str, tuple[float, float]]] = field(default_factory=dict)
    verdicts: dict[int, Verdict] = field(default_factory=dict)
    remarks: dict[int, list[str]] = field(default_factory=dict)  # on a verdict
    incidents: dict[int, Incident] = field(default_factory=dict)
    details: dict[int, RoundDetail] = field(default_factory=dict)
    labels: dict[str, dict[int, int]] = field(default_factory=dict)  # of the clients that stand out

    @property
    def rejected(self) -> set[int]:
        return {round for round, incident in self.incidents.items() if incident.rejected}

    @property
    def dropped(self) -> set[int]:
        """The rounds in which any client was."""
        return {round for round, incident in self.incidents.items() if incident.dropped.count}

    @property
    def rounds(self) -> Mapping[int, float]:
        """The rounds that were added, in order, as keys. Every one has a server rate."""
        return next(iter(self.curves["server_rate"].values()), {})


class History:
    """A run's curves, and a few rounds in detail. It keeps no weights, deltas or examples.

    For the detail, the NumPy engine trains the round's clients again. Give `rounds`, the
    number that the run will have, and no round is trained again only to be left out later.
    `details=False` keeps the curves alone. `class_names` name the labels 0, 1, …
    To continue a history, set its `record`.
    """

    def __init__(
        self,
        recipe: Recipe,
        *,
        rounds: int | None = None,
        details: bool = True,
        class_names: Iterable[object] | None = None,
    ) -> None:
        if isinstance(class_names, str | Mapping | Set) or not isinstance(
            class_names, Iterable | None
        ):
            hint = "List them in the order of their numbers, as clients.class_names does."
            raise InputError("History(class_names)", "a list of names", brief(class_names), hint)
        self.record = Record()
        self._recipe = check_recipe(recipe)
        self._planned = 0 if rounds is None else check_count("rounds", rounds, 0)
        self._wants_details = details
        self._class_names = [] if class_names is None else [str(name) for name in class_names]

    def add(
        self,
        state: State,
        cohort: Cohort,
        result: RoundResult,
        *,
        updates: Iterable[ClientUpdate] | None = None,
        tff: RoundResult | None = None,
        gaps: Mapping[str, tuple[float, float]] | None = None,
        verdict: Verdict | None = None,
        remarks: Sequence[str] = (),
    ) -> None:
        """Records the round that took `state` to `result`. Pass `updates` if you edited them.

        In a comparison, `tff` is TFF's result, `gaps` has each tensor's (gap, allowance), and
        `verdict` and `remarks` are the judge's.
        """
        check_kind("History.add(state)", state, (State,), _CALL)
        check_kind("History.add(result)", result, (RoundResult,), _CALL)
        round = state.round
        if result.state.round != round + 1:
            expected = f"the state before round {result.state.round - 1}"
            raise InputError("History.add", expected, f"that before round {round}", _CALL)

        record = self.record
        lines = {"NumPy": result, "TFF": tff} if tff else {"training": result}
        for line, each in lines.items():
            rates = {
                "client_rate": each.client_learning_rate,
                "server_rate": each.server_learning_rate,
            }
            plot(record.curves, line, round, rates | each.metrics)
        if gaps:
            record.gaps[round] = dict(gaps)
        if verdict:
            record.verdicts[round] = check_choice("History.add(verdict)", verdict, VERDICTS)
        if remarks:
            record.remarks[round] = list(remarks)
        record.incidents.pop(round, None)
        if incident := Incident.of(result):
            record.incidents[round] = incident

        if self._wants_details and round in (wanted := self._rounds_in_detail()):
            detail, labels = replay_round(self._engine, state, cohort, result, updates)
            kept = {number: each for number, each in record.details.items() if number in wanted}
            record.details = kept | {round: detail}
            self._keep_labels(labels)

    def add_evaluation(self, state: State, evaluation: Evaluation) -> None:
        """Records the scores of `state`'s weights as the test of the round that made them."""
        hint = "The call is history.add_evaluation(state, backend.evaluate(state, cohort))."
        check_kind("History.add_evaluation(state)", state, (State,), hint)
        check_kind("History.add_evaluation(evaluation)", evaluation, (Evaluation,), hint)
        plot(self.record.curves, "test", state.round - 1, evaluation.pooled)

    def figures(self) -> dict[str, Any]:
        """Each chart of the page as a plotly figure, by name."""
        charts = [chart for section in self._sections() for chart in section.charts]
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
        noise: NoiseReport | None = None,
    ) -> None:
        """Writes one HTML file that works offline. The first of the `findings` is its headline."""
        check_choice("History.write(verdict)", verdict, [None, *VERDICTS])
        headline, *notes = findings or [self.summary()]
        notes += summarize(self.record.incidents)
        if isinstance(innermost(self._recipe.aggregator), GaussianDP):
            notes.append(_NOT_PRIVATE)
        rounds = Section("Rounds", table=self._table())
        page = Page(
            title,
            verdict,
            headline,
            causes,
            notes,
            figures=verdict_counts(self.record.verdicts) | self._latest(),
            sections=[noise_section(noise), *self._sections(), rounds],
            facts={**(facts or {}), **recipe_facts(self._recipe)},
        )
        page.write(path)

    def summary(self) -> str:
        return f"{plural(len(self.record.rounds), 'round')} of {type(self._recipe).__name__}"

    def __repr__(self) -> str:
        return f"<History of {self.summary()}: call .show() or .write('run.html')>"

    @functools.cached_property
    def _engine(self) -> NumpyBackend:
        return NumpyBackend(self._recipe)

    def _rounds_in_detail(self) -> set[int]:
        """The stride is a power of 2, so a run that grows needs only rounds that it has kept."""
        record = self.record
        first = next(iter(record.rounds))
        length = max(self._planned, len(record.rounds))
        stride = 1
        while length > stride * MAX_SPREAD:
            stride *= 2
        failures = (
            n for n, each in record.incidents.items() if each.rejected or each.dropped.count
        )
        failed = itertools.islice(failures, MAX_FAILED)
        last = [first + self._planned - 1] if self._planned else []
        return {*range(first, first + length, stride), *failed, *last}

    def _keep_labels(self, new: Mapping[str, Mapping[int, int]]) -> None:
        """Of too many clients, those stay that matter most in each round on the slider."""
        record = self.record
        known = record.labels | {k: dict(new[k]) for k in new if k not in record.labels}
        rankings = [
            [detail.clients[k].name for k in by_interest(detail.clients)]
            for detail in record.details.values()
        ]
        ranked = dict.fromkeys(k for k in (*in_turn(*rankings), *known) if k in known)
        kept = set(itertools.islice(ranked, MAX_LABELLED))
        record.labels = {client: counts for client, counts in known.items() if client in kept}

    def _latest(self) -> dict[str, str]:
        return {
            f"{line} {quantity}, last": format(curve[max(curve)], style)
            for quantity, style in [("accuracy", ".1%"), ("loss", ".4g")]
            for line, curve in self.record.curves[quantity].items()
        }

    def _sections(self) -> list[Section]:
        record = self.record
        details = [record.details[round] for round in sorted(record.details)]
        names = short_names([*record.labels, *(c.name for each in details for c in each.clients)])
        curves = curve_charts(record.curves, record.rounds, record.dropped, record.rejected)
        return [
            Section("Gap between the backends", [*gap_charts(record.gaps, record.verdicts)]),
            Section("Training", [*curves]),
            Section("Inside a round", [*client_charts(details, names)]),
            Section("Data", [*label_charts(record.labels, names, self._class_names)]),
        ]

    def _table(self) -> Table | None:
        record = self.record
        worst = {round: worst_tensor(tensors) for round, tensors in record.gaps.items()}
        columns = {"verdict": record.verdicts, **gap_columns(worst), **curve_columns(record.curves)}
        remarks = {round: [*each.clauses()] for round, each in record.incidents.items()}
        for round, judged in record.remarks.items():
            remarks.setdefault(round, []).extend(judged)
        return round_table(columns, remarks)
