"""What a trace could not show, and what in it deserves a word though no weight is wrong."""

import math
from collections.abc import Iterator, Sequence

from refimpl.checking.check import thresholds
from refimpl.checking.check.round_check import RoundCheck
from refimpl.checking.check.run import Run
from refimpl.descriptions.recipes import FedProx
from refimpl.text import listing


def unobserved(run: Run, rounds: Sequence[RoundCheck], start_supplied: bool) -> Iterator[str]:
    recipe = run.recipe
    cohorts = [each.clients for each in rounds]
    optimizers = [it for it in (recipe.client_optimizer, recipe.server_optimizer) if it]
    if not start_supplied:
        yield "Whether the run began with the weights you meant: none were given to compare."
    if not any(recorded.deltas for recorded in run.trace.rounds):
        yield "Each client's own delta: only their combination is in the trace."
    if all(len(clients) < 2 for clients in cohorts):
        yield "Averaging: no round has two clients."
    elif all(len({client.examples for client in clients}) < 2 for clients in cohorts):
        yield "Weighting: in each round, all clients have the same number of examples."
    if run.has_server_state:
        yield "The server's optimizer and aggregator states: the reference carried its own."
    if len(rounds) < 2 and any(
        it.slots or not isinstance(it.learning_rate, float) for it in optimizers
    ):
        yield "Schedules, and what optimizers keep between rounds: there is only one round."
    if isinstance(recipe, FedProx) and all(c.batches < 2 for clients in cohorts for c in clients):
        yield "The proximal term: it is zero at a client's first batch, and none has a second."


def remarks(rounds: Sequence[RoundCheck]) -> Iterator[str]:
    matching = (each for each in rounds if each.verdict == "match" and "loss" in each.recorded)
    if first := next(filter(_loss_differs, matching), None):
        yield (
            f"In round {first.round} the trace gives loss as {first.recorded['loss']:.6g}, and the "
            f"replay as {first.expected['loss']:.6g}."
        )
    if first := next((each for each in rounds if each.dropped), None):
        yield (
            f"In round {first.round} the reference left out client {listing(first.dropped)}, "
            "whose delta was not finite."
        )
    first = next((each for each in rounds if each.verdict == "mismatch"), None)
    if first and not first.kinds and any(client.used is not None for client in first.clients):
        yield "The clients' deltas are right, but they were combined with other coefficients."


def _loss_differs(each: RoundCheck) -> bool:
    share = thresholds.RECORDED_LOSS
    losses = each.recorded["loss"], each.expected["loss"]
    return not math.isclose(*losses, rel_tol=share, abs_tol=share**2)
