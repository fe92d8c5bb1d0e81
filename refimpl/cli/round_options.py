"""The options that say how many rounds run, and what each one's cohort is."""

from dataclasses import dataclass

import click

from refimpl.backend import Cohort
from refimpl.cli.groups import option_group
from refimpl.data.cohorts import sample_cohort
from refimpl.data.federation import Federation

_TEST_BATCH = 500


@dataclass(frozen=True)
class RoundOptions:
    rounds: int
    cohort_size: int | None
    batch_size: int
    epochs: int
    seed: int

    def cohort(self, federation: Federation, round: int) -> Cohort:
        return sample_cohort(
            federation.train,
            round,
            size=self.cohort_size,
            batch_size=self.batch_size or None,
            epochs=self.epochs,
            seed=self.seed,
        )

    @staticmethod
    def test_cohort(federation: Federation) -> Cohort:
        return sample_cohort(federation.test, batch_size=_TEST_BATCH, shuffle=False)


round_options = option_group(
    "plan",
    RoundOptions,
    click.option("--rounds", type=click.IntRange(1), default=20),
    click.option("--cohort-size", type=click.IntRange(1), help="Clients a round; by default all."),
    click.option("--batch-size", type=click.IntRange(0), default=10, help="0 is a whole client."),
    click.option("--epochs", type=click.IntRange(1), default=1, help="Local passes a round."),
    click.option("--seed", type=click.IntRange(0), default=0),
)
