"""A recipe's aggregator, from TFF's own factories."""

import collections
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow_federated as tff

from refimpl.descriptions.aggregators import AdaptiveNorm, Clipping, Mean, unwrap
from refimpl.descriptions.recipes import Recipe
from tff_backend.gathering import Gathering


def mean_factory(recipe: Recipe) -> Any:
    if recipe.weighting == "unweighted":
        # With uniform client weights, this is all that TFF's unweighted builders add.
        return tff.aggregators.as_weighted_aggregator(tff.aggregators.UnweightedMeanFactory())
    return tff.aggregators.MeanFactory()


def tff_aggregator(recipe: Recipe) -> Any:
    """For a user's rule, the guarded deltas come back unsummed, as the innermost state."""
    guards, centre = unwrap(recipe.aggregator)
    factory = mean_factory(recipe) if isinstance(centre, Mean) else Gathering()
    for guard in reversed(guards):
        norm: Any = guard.norm
        if isinstance(norm, AdaptiveNorm):
            estimator = tff.aggregators.PrivateQuantileEstimationProcess
            norm = estimator.no_noise(**dataclasses.asdict(norm))
        if isinstance(guard, Clipping):
            factory = tff.aggregators.clipping_factory(norm, factory)
        else:
            factory = tff.aggregators.zeroing_factory(norm, factory, float(guard.norm_order))
    return factory


def write_estimates(recipe: Recipe, tff_state: Any, estimates: Mapping[str, float]) -> None:
    for guard in unwrap(recipe.aggregator)[0]:
        if guard.name in estimates:
            query, *rest = tff_state[f"{guard.name}_norm"]
            query = query._replace(current_estimate=np.float32(estimates[guard.name]))
            tff_state[f"{guard.name}_norm"] = (query, *rest)
        tff_state = tff_state["inner_agg"]


def read_estimates(recipe: Recipe, tff_state: Any) -> tuple[dict[str, float], Any]:
    """The adaptive guards' estimates, and the state of what the guards wrap."""
    estimates = {}
    for guard in unwrap(recipe.aggregator)[0]:
        if isinstance(guard.norm, AdaptiveNorm):
            estimates[guard.name] = float(tff_state[f"{guard.name}_norm"][0].current_estimate)
        tff_state = tff_state["inner_agg"]
    return estimates, tff_state


def read_measurements(recipe: Recipe, measured: Any) -> dict[str, float]:
    flat: dict[str, float] = {}
    for guard in unwrap(recipe.aggregator)[0]:
        flat |= {key: measured[key].item() for key in (f"{guard.name}_norm", guard.count_name)}
        measured = measured[guard.name]
    return flat


def with_total_weight(factory: Any) -> Any:
    """Also measures the clients' total weight, which shows whether one was dropped."""
    return tff.aggregators.add_measurements(
        factory,
        client_measurement_fn=lambda value, weight: collections.OrderedDict(
            total_weight=tff.federated_sum(weight)
        ),
    )
