"""The second half of a round on TFF: its aggregator and its finalizer, called on their own."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from refimpl.backend import ClientUpdate, RoundResult, State
from refimpl.descriptions.aggregators import Rule
from refimpl.descriptions.recipes import MimeLite, Recipe
from refimpl.weight_checks import check_delta
from refimpl.weight_reading.server_state import read_estimates
from tff_backend import metrics
from tff_backend.aggregators import (
    innermost_state,
    read_measurements,
    rule_of,
    with_estimates,
)
from tff_backend.gathering import unstack
from tff_backend.processes import processes_for
from tff_backend.schedules import round_rates
from tff_backend.states import Translator, write_optimizer


def run_server(recipe: Recipe, state: State, updates: list[ClientUpdate]) -> RoundResult:
    names = Translator(recipe)
    aggregator = processes_for(recipe).aggregator
    start = with_estimates(aggregator.blank_state(), state.estimates, recipe.aggregator)
    deltas = [names.to_delta(update.delta) for update in updates]
    output = aggregator.next(start, deltas, [update.weight for update in updates])
    estimates = read_estimates(output.state)
    rule = rule_of(recipe.aggregator)
    delta = _apply_rule(names, rule, innermost_state(output.state)) if rule else output.result

    stepped = _step(names, state, delta, updates) if delta else None
    if not updates:  # TFF's estimates have turned NaN, unless they divide by a fixed count
        estimates = {n: state.estimates[n] if math.isnan(it) else it for n, it in estimates.items()}
    return RoundResult(
        replace(stepped or state, round=state.round + 1, estimates=estimates),
        metrics.pool(recipe, [update.metrics for update in updates]),
        *round_rates(recipe, state),
        read_measurements(recipe, output.measurements),
        dropped=tuple(u.client for u in updates if u.dropped),
        empty=tuple(u.client for u in updates if not u.dropped and not u.metrics["num_examples"]),
        rejected=stepped is None,
    )


def _apply_rule(names: Translator, rule: Rule, gathered: Any) -> Any:
    """A rule on the deltas that TFF's aggregators hand on; None if no client has weight."""
    deltas = []
    counts = []
    for delta, weight in unstack(gathered):
        if count := 1.0 if names.recipe.weighting == "unweighted" else float(weight):
            deltas.append(names.named(delta))
            counts.append(count)
    if not deltas:
        return None
    combined = check_delta(names.recipe, "the aggregator's result", rule(deltas, counts))
    return names.to_delta(combined)


def _step(names: Translator, state: State, delta: Any, updates: list[ClientUpdate]) -> State | None:
    processes = processes_for(names.recipe)
    weights = names.to_tff(state.weights)
    finalizer = processes.finalizer
    rate = round_rates(names.recipe, state)[1]
    start = write_optimizer(finalizer.blank_state(), rate, state.server_optimizer)
    outputs = [finalizer.next(start, weights, delta)]
    if isinstance(names.recipe, MimeLite):
        mean = processes.gradient_mean
        base = processes.base_finalizer
        gradients = [names.to_delta(update.gradient) for update in updates if update.gradient]
        gradient = mean.next(mean.blank_state(), gradients, [u.weight for u in updates]).result
        start = write_optimizer(base.blank_state(), 0.0, state.base_optimizer)
        zeros = names.to_tff(state.weights.map(np.zeros_like))  # as in stock Mime Lite
        outputs.append(base.next(start, zeros, gradient))
    if any(output.measurements["update_non_finite"] for output in outputs):
        return None
    return names.read_step(state, outputs[0].result, *(output.state for output in outputs))
