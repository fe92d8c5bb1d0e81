"""What a training loop keeps of each round, in order to plot it."""

import functools
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from refimpl.backend import ClientUpdate, Cohort, Evaluation, RoundResult, State
from refimpl.checking.findings import Cause
from refimpl.checking.judge.verdict import VERDICTS
from refimpl.descriptions.recipes import Recipe, check_recipe
from refimpl.engine.backend import NumpyBackend
from refimpl.errors import InputError, check_choice, check_count, check_kind
from refimpl.report.charts import Chart
from refimpl.report.client_charts import MAX_LABELLED, client_charts, label_charts
from refimpl.report.curve_charts import Curves, curve_charts, new_curves, plot
from refimpl.report.gap_charts import gap_charts
from refimpl.report.page import Page, recipe_facts
from refimpl.report.round_detail import RoundDetail, replay_round
from refimpl.text import listing

# Rounds that are shown in detail: evenly spread ones, and the first with a dropped client or a
# rejected step. Each is trained a second time, so the limits keep a long run's page cheap.
MAX_SPREAD = 24
MAX_FAILED = 4

_CALL = "The call is history.add(state before the round, cohort, result)."


@dataclass
class Incident:
    """One thing that can go wrong: the rounds in which it did, and to which clients."""

    rounds: set[int] = field(default_factory=set)
    clients: dict[str, None] = field(default_factory=dict)  # an ordered set

    def add(self, round: int, clients: Sequence[Hashable]) -> None:
        if clients:
            self.rounds.add(round)
            self.clients.update(dict.fromkeys(map(str, clients)))


@dataclass
class Record:
    """All that a history holds. It is plain data, so that a checkpoint can hold it too.

    Everything is filed by round, so a round that is run again after a stop counts once.
    """

    curves: Curves = field(default_factory=new_curves)
    gaps: dict[int, dict[str, tuple[float, float]]] = field(default_factory=dict)
    rejected: set[int] = field(default_factory=set)
    dropped: Incident = field(default_factory=Incident)
    empty: Incident = field(default_factory=Incident)
    details: dict[int, RoundDetail] = field(default_factory=dict)
    labels: dict[str, dict[int, int]] = field(default_factory=dict)  # of the first clients seen

    @property
    def rounds(self) -> Mapping[int, float]:
        """The rounds that were added, in order, as keys. Every one has a server rate."""
        return next(iter(self.curves["server_rate"].values()), {})


class History:
    """A run's curves, and a few rounds in detail. It keeps no weights, deltas or examples.

    For the detail, the NumPy engine trains the round's first clients again. Give `rounds`, the
    number that the run will have, and no round is trained again only to be left out later.
    `details=False` keeps the curves alone. To continue a history, set its `record`.
    """

    def __init__(self, recipe: Recipe, *, rounds: int | None = None, details: bool = True) -> None:
        self.record = Record()
        self._recipe = check_recipe(recipe)
        self._planned = 0 if rounds is None else check_count("rounds", rounds, 0)
        self._wants_details = details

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
        """Records the round that took `state` to `result`. Pass `updates` if you edited them.

        In a comparison, `tff` is TFF's result, and `gaps` has each tensor's (gap, allowance).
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
            plot(record.curves, line, round, rates)
            if each.metrics["num_examples"]:  # or else the loss of 0 would look like success
                plot(record.curves, line, round, each.metrics)
        if gaps:
            record.gaps[round] = dict(gaps)
        if result.rejected:
            record.rejected.add(round)
        record.dropped.add(round, result.dropped)
        record.empty.add(round, result.empty)

        if self._wants_details and round in (wanted := self._rounds_in_detail()):
            detail, labels = replay_round(self._engine, state, cohort, result, updates)
            kept = {number: each for number, each in record.details.items() if number in wanted}
            record.details = kept | {round: detail}
            for client, counts in labels.items():
                if len(record.labels) < MAX_LABELLED:
                    record.labels.setdefault(str(client), dict(counts))

    def add_evaluation(self, state: State, evaluation: Evaluation) -> None:
        """Records the scores of `state`'s weights under the round that they enter."""
        hint = "The call is history.add_evaluation(state, backend.evaluate(state, cohort))."
        check_kind("History.add_evaluation(state)", state, (State,), hint)
        check_kind("History.add_evaluation(evaluation)", evaluation, (Evaluation,), hint)
        if evaluation.pooled["num_examples"]:
            plot(self.record.curves, "evaluation", state.round, evaluation.pooled)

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
        check_choice("History.write(verdict)", verdict, [None, *VERDICTS])
        headline, *notes = findings or [self.summary()]
        page = Page(
            title,
            verdict,
            headline,
            causes,
            [*notes, *self._incidents()],
            figures=self._latest(),
            sections=self._sections(),
            facts={**(facts or {}), **recipe_facts(self._recipe)},
        )
        page.write(path)

    def summary(self) -> str:
        count = len(self.record.rounds)
        return f"{count:,} {'round' if count == 1 else 'rounds'} of {type(self._recipe).__name__}"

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
        failed = sorted(record.rejected | record.dropped.rounds)[:MAX_FAILED]
        last = [first + self._planned - 1] if self._planned else []
        return {*range(first, first + length, stride), *failed, *last}

    def _incidents(self) -> Iterator[str]:
        dropped = self.record.dropped
        empty = self.record.empty
        if rounds := sorted(self.record.rejected):
            when = _named("round", rounds)
            yield f"The server had no finite update, and kept its weights, in {when}."
        if rounds := sorted(dropped.rounds):
            yield (
                f"Deltas that were not finite were dropped in {_named('round', rounds)}. "
                f"They came from {_named('client', list(dropped.clients))}."
            )
        if rounds := sorted(empty.rounds):
            who = _named("client", list(empty.clients))
            yield f"There were no examples on {who}, in {_named('round', rounds)}."

    def _latest(self) -> dict[str, str]:
        return {
            f"{line} {quantity}, last": format(curve[max(curve)], style)
            for quantity, style in [("accuracy", ".1%"), ("loss", ".4g")]
            for line, curve in self.record.curves[quantity].items()
        }

    def _sections(self) -> dict[str, list[Chart]]:
        record = self.record
        details = [record.details[round] for round in sorted(record.details)]
        return {
            "Gap between the backends": [*gap_charts(record.gaps)],
            "Training": [*curve_charts(record.curves)],
            "Inside a round": [*client_charts(details)],
            "Data": [*label_charts(record.labels)],
        }


def _named(noun: str, names: Sequence[object]) -> str:
    return f"{noun if len(names) == 1 else noun + 's'} {listing(names)}"
