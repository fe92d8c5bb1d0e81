"""Which examples each round sees, and the row of figures that it leaves."""

import math
from dataclasses import dataclass
from typing import Any

from refimpl.backend import Cohort, RoundResult
from refimpl.data.clients import Clients
from refimpl.data.cohorts import sample_cohort
from refimpl.data.federation import Federation
from refimpl.descriptions.recipes import Recipe, own_layers
from refimpl.descriptions.shapes import values_in

TEST_BATCH = 500
_OUTPUTS_AT_ONCE = 2**23  # a score for every word at every step would fill the memory

Row = dict[str, Any]


@dataclass(frozen=True)
class RoundOptions:
    rounds: int = 20
    cohort_size: int | None = None  # None is every client
    batch_size: int = 10  # 0 is a whole client
    epochs: int = 1
    seed: int = 0

    def cohort(self, federation: Federation, round: int) -> Cohort:
        return sample_cohort(
            federation.train,
            round,
            size=self.cohort_size,
            batch_size=self.batch_size or None,
            epochs=self.epochs,
            seed=self.seed,
        )

    def test_cohort(self, clients: Clients, recipe: Recipe) -> Cohort:
        outputs = values_in(own_layers("train", recipe).output_shape)
        size: int | None = min(TEST_BATCH, math.ceil(_OUTPUTS_AT_ONCE / outputs))
        if recipe.loss.reduction == "sum":  # it grows with the batch, so keep that of training
            size = self.batch_size or None
        return sample_cohort(clients, batch_size=size, shuffle=False)


def round_row(result: RoundResult) -> Row:
    # Without examples, TFF's loss of 0 would look like success.
    scored = result.metrics["num_examples"]
    train = {name: value for name, value in result.metrics.items() if scored or "num_" in name}
    return {
        "round": result.state.round - 1,
        "client_learning_rate": result.client_learning_rate,
        "server_learning_rate": result.server_learning_rate,
        **{f"train_{name}": value for name, value in train.items()},
        **result.measurements,
        "dropped": list(result.dropped),
        "empty": list(result.empty),
        "rejected": result.rejected,
    }
