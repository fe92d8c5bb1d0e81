"""What a trace could not show, and what in it deserves a word though no weight is wrong."""

import math
from collections.abc import Iterator, Sequence

from refimpl.checking.check.round_check import RoundCheck
from refimpl.checking.check.run import Run
from refimpl.checking.findings import listing
from refimpl.checking.judge import tolerances
from refimpl.descriptions.optimizers import slot_names
from refimpl.descriptions.recipes import FedProx

_RECORDED = {
    "client_rate": tolerances.FLOAT32_RATES,
    "server_rate": tolerances.FLOAT32_RATES,
    "num_examples": 0.0,
    "loss": tolerances.RECORDED_LOSS,
}


def unobserved(run: Run, rounds: Sequence[RoundCheck], start_supplied: bool) -> Iterator[str]:
    recipe, cohorts = run.recipe, [each.clients for each in rounds]
    optimizers = [it for it in (recipe.client_optimizer, recipe.server_optimizer) if it]
    if not start_supplied:
        yield "Whether the run began with the weights you meant: none were given to compare."
    if not any(recorded.deltas for recorded in run.trace.rounds):
        yield "Each client's own delta: only their combination is in the trace."
    if all(len(clients) < 2 for clients in cohorts):
        yield "Averaging: no round has two clients."
    elif all(len({client.examples for client in clients}) < 2 for clients in cohorts):
        yield "Weighting: in each round, all clients have the same number of examples."
    if run.remembers:
        yield "The server's optimizer and aggregator states: the reference carried its own."
    if len(rounds) < 2 and any(
        slot_names(it) or not isinstance(it.learning_rate, float) for it in optimizers
    ):
        yield "Schedules, and what optimizers keep between rounds: there is only one round."
    if isinstance(recipe, FedProx) and all(c.batches < 2 for clients in cohorts for c in clients):
        yield "The proximal term: it is zero at a client's first batch, and none has a second."


def remarks(rounds: Sequence[RoundCheck]) -> Iterator[str]:
    for name, share in _RECORDED.items():
        for each in rounds:
            recorded, replayed = each.recorded.get(name), {**each.expected, **each.used}.get(name)
            if recorded is None or replayed is None or (each.kinds and name not in each.used):
                continue
            if not math.isclose(recorded, replayed, rel_tol=share, abs_tol=share**2):
                yield (
                    f"In round {each.round} the trace gives {name} as {recorded:.6g}, and the "
                    f"replay as {replayed:.6g}."
                )
                break
    if first := next((each for each in rounds if each.dropped), None):
        yield (
            f"In round {first.round} the reference left out client {listing(first.dropped)}, "
            "whose delta was not finite."
        )
    if flips := sum(each.flips for each in rounds if each.verdict == "match"):
        yield f"ReLU or pooling ties that rounding had turned, and were replayed so: {flips}."
    first = next((each for each in rounds if each.verdict == "mismatch"), None)
    if first and not first.kinds and any(client.used is not None for client in first.clients):
        yield "The clients' deltas are right, but they were combined with other coefficients."
