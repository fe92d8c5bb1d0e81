"""Chooses the few rounds of a run that get a close-up, so that a long run costs little more."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterable

from refimpl.backend import ClientUpdate, Cohort, RoundResult, State
from refimpl.descriptions.recipes import Recipe
from refimpl.engine.numpy_backend import NumpyBackend
from refimpl.errors import check_count
from refimpl.report import label_chart
from refimpl.report.closeup import Closeup, look_into
from refimpl.report.thinning import Thinned

MAX_SPREAD = 24
MAX_TROUBLED = 4


class Album:
    """Evenly spread rounds, the last one, and the first few with a dropped client or no step."""

    def __init__(self, recipe: Recipe, rounds: int | None) -> None:
        self.backend = NumpyBackend(recipe)
        self.planned = 0 if rounds is None else check_count("rounds", rounds, 0)
        self.spread = Thinned[Closeup](MAX_SPREAD, stride=-(-self.planned // MAX_SPREAD) or 1)
        self.special: list[Closeup] = []
        self.labels: dict[Hashable, Counter[int]] = {}  # of the first clients seen

    def offer(
        self,
        state: State,
        cohort: Cohort,
        result: RoundResult,
        updates: Iterable[ClientUpdate] | None,
    ) -> None:
        @functools.cache
        def closeup() -> Closeup:
            made, labels = look_into(self.backend, state, cohort, result, updates)
            for client, counts in labels.items():
                if len(self.labels) < label_chart.MAX_CLIENTS:
                    self.labels.setdefault(client, counts)
            return made

        self.spread.offer(closeup)
        troubled = (result.dropped or result.rejected) and len(self.special) < MAX_TROUBLED
        if troubled or self.spread.offered == self.planned:
            self.special.append(closeup())

    @property
    def closeups(self) -> list[Closeup]:
        by_round = {closeup.round: closeup for closeup in [*self.spread.kept, *self.special]}
        return [by_round[round] for round in sorted(by_round)]
