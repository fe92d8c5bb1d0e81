"""Bounds the work of the search for causes. It counts work, not time, so that reports repeat."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

from refimpl.backend import Batch, RoundResult
from refimpl.checking.check import thresholds
from refimpl.checking.check.run import Half, Run
from refimpl.checking.judge.ensemble import Ensemble
from refimpl.checking.judge.tolerances import ENSEMBLE_STAGES
from refimpl.descriptions.model import Model
from refimpl.engine.default_runner import multiplications
from refimpl.engine.fedavg import Broadcast, Round, Upload


class Budget:
    """Work is measured in a forward pass's multiplications."""

    def __init__(self, run: Run, thorough: bool) -> None:
        model = run.recipe.model
        self.run = run
        self.per_row = multiplications(model) if isinstance(model, Model) else model.size
        self.per_step = thresholds.STEP_WORK + thresholds.WEIGHT_WORK * model.size
        rounds = run.trace.rounds
        if run.half == "server":
            whole = sum(self.per_step * (1 + len(recorded.clients)) for recorded in rounds)
        else:
            whole = sum(
                self._of(it) for recorded in rounds for it in (recorded.cohort or {}).values()
            )
        self.is_huge = model.size > thresholds.HUGE
        self.charged = 0.0
        self.per_round = whole / len(rounds)
        self.left = (
            math.inf if thorough else max(thresholds.TRAININGS * whole, thresholds.LEAST_WORK)
        )

    def affords(self, half: Half) -> bool:
        """Questions about the server cost little beside training, and get that much more."""
        reserve = thresholds.SERVER_RESERVE * self.per_round if half == "server" else 0
        return self.left + reserve > 0

    def charge_for(self, ensemble: Ensemble | None) -> None:
        """If one round needs more members than the fewest, the others will probably too."""
        extra = max(0, len(ensemble.members) - ENSEMBLE_STAGES[0][0]) if ensemble else 0
        charge = thresholds.MEMBER_COST * extra * self.per_round * len(self.run.trace)
        self.left -= max(0, charge - self.charged)
        self.charged = max(charge, self.charged)

    def counted(self, round: Round) -> Round:
        def client_half(broadcast: Broadcast, client: Hashable, batches: Iterable[Batch]) -> Upload:
            batches = list(batches)
            self.left -= self.per_step if self.run.half == "server" else self._of(batches)
            return round.client_half(broadcast, client, batches)

        def server_half(current: Round, uploads: Iterable[Upload]) -> RoundResult:
            clients = self.run.trace.rounds[
                current.state.round - self.run.trace.first_round
            ].clients
            self.left -= self.per_step * (1 + len(clients))
            return round.server_half(current, uploads)

        return replace(round, client_half=client_half, server_half=server_half)

    def _of(self, batches: Sequence[Batch]) -> float:
        return sum(self.per_step + self.per_row * len(y) for _, y in batches)
