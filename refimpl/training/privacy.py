"""The (ε, δ) of a run under GaussianDP, by Google's dp-accounting.

Sampling clients strengthens privacy only if nobody knows who was drawn. Here the cohorts follow
from the run's seed, so no credit is taken for it: a client pays for each round that it was in.
"""

import collections
from dataclasses import dataclass

from refimpl.data.federation import Federation
from refimpl.descriptions.aggregators import Aggregator, GaussianDP, initial_estimates, innermost
from refimpl.extras import require
from refimpl.text import plural
from refimpl.training.rounds import RoundOptions

DELTA = 1e-5  # by default, unless a tenth of one over the number of clients is smaller


@dataclass(frozen=True)
class Privacy:
    epsilon: float
    delta: float
    participations: int  # of the client that took part most often

    def __str__(self) -> str:
        return (
            f"epsilon {self.epsilon:.3g} at delta {self.delta:.2g}, for leaving out all of one "
            f"client's updates. The busiest took part in {plural(self.participations, 'round')}. "
            "The cohorts follow from the seed, so sampling earns no credit. This covers the "
            "weights, and not the losses, logs, report or scaling that come from the data."
        )


def privacy_spent(
    aggregator: Aggregator,
    federation: Federation,
    plan: RoundOptions,
    delta: float | None = None,
) -> Privacy | None:
    """Of `plan.rounds` rounds. None where there is no guarantee to give."""
    private = innermost(aggregator)
    if not (isinstance(private, GaussianDP) and private.noise_multiplier):
        return None
    if initial_estimates(aggregator) != private.initial_estimates:
        return None  # a bound in front adapts to the clients' norms, without any noise
    counts = collections.Counter(
        client for round in range(plan.rounds) for client in plan.cohort(federation, round)
    )
    participations = max(counts.values())
    delta = delta or min(DELTA, 0.1 / len(federation.train))

    accounting = require("dp_accounting", "privacy")
    accountant = accounting.rdp.RdpAccountant()
    accountant.compose(accounting.GaussianDpEvent(private.noise_multiplier), participations)
    return Privacy(float(accountant.get_epsilon(delta)), delta, participations)
